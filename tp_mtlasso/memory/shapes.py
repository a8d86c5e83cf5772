"""How many rows a site's regression takes, and how much memory."""

from dataclasses import dataclass

from tp_mtlasso.regression.least_squares import MOST_COLUMNS

HELD_OUT_ROWS = 4096
# Positions are sampled beyond this: the fit's excess error is about features over rows.
_ROWS_PER_FEATURE, _LEAST_ROWS = 24, 12288
_KEPT_NUMBERS = 1 << 25


@dataclass(frozen=True)
class Shape:
    """The sizes of one site's regression."""

    groups: int
    features: int
    outputs: int
    positions: int  # in all the samples to fit
    held_out: int  # rows
    exact: bool = False  # whether every position is a row, in double precision

    def __str__(self) -> str:
        return f"{self.features:,} inputs, {self.outputs:,} outputs, {self.rows:,} rows of data"

    @property
    def rows(self) -> int:
        quota = max(_ROWS_PER_FEATURE * self.features, _LEAST_ROWS)
        return self.positions if self.exact else min(self.positions, quota)

    @property
    def keeps_rows(self) -> bool:
        """Whether the rows may be kept beside their moments, for a refit that heeds a ReLU."""
        return self.features < self.rows <= _KEPT_NUMBERS // (self.groups * self._row_size)

    def working_bytes(self, *, choosing: bool = True) -> int:
        """The peak of gathering and refitting it and, if `choosing`, of choosing its inputs.

        Each factor is the copies that are alive at once, times 4 or 8 bytes for their precision.
        """
        side = min(self.features, self.rows)  # of the matrix that the refit factorises
        data, weights = side * (self.features + self.outputs), self.features * self.outputs
        if self.exact:
            solving = 16 * data + 96 * (self.features**2 + weights)
            return self.groups * (solving + 16 * self.held_out * self._row_size)
        rows = 8 * (self.rows * self.keeps_rows + self.held_out) * self._row_size
        # The moments and three copies; two factors and a trial; prior, right side, solution.
        refit = 16 * data + 24 * side**2 + 16 * weights
        columns = min(self.features, max(MOST_COLUMNS, side)) if choosing else 0
        # The choice holds its terms and a tableau, and the lasso's matrices in single precision.
        return self.groups * (rows + max(refit, 8 * data + 36 * columns * (columns + self.outputs)))

    def factoring_bytes(self) -> int:
        """Beyond that: the curvature twice, and an SVD's matrices in double precision."""
        return 8 * self.features**2 + 48 * self.features * self.outputs

    @property
    def _row_size(self) -> int:
        return self.features + 2 * self.outputs  # with the targets' slack
