"""Decide how many rows the regression of one layer uses, and estimate its memory."""

from dataclasses import dataclass

from tp_mtlasso.calibration.memory.tuning import TUNING
from tp_mtlasso.numerics.regression.tuning import TUNING as REGRESSION_TUNING


@dataclass(frozen=True)
class RegressionShape:
    """The dimensions of the regression that refits one linear or convolutional layer.

    Attributes:
        groups: The groups of a convolution, each of which is a separate regression.
        features: The inputs of each group, which for a convolution are channels × kernel taps.
        outputs: The targets of each group.
        positions: The output positions in all the fitted samples, from which rows are drawn.
        held_out_rows: The number of held-out rows.
        exact: Whether every position is a row, in double precision.
    """

    groups: int
    features: int
    outputs: int
    positions: int
    held_out_rows: int
    exact: bool = False

    def __str__(self) -> str:
        return f"{self.features:,} inputs, {self.outputs:,} outputs, {self.rows:,} rows of data"

    @property
    def rows(self) -> int:
        """The number of rows to fit: all positions if `exact`, and otherwise at most a quota."""
        quota = max(TUNING.rows_per_feature * self.features, TUNING.min_row_quota)
        return self.positions if self.exact else min(self.positions, quota)

    @property
    def keeps_rows(self) -> bool:
        """Whether to keep the rows beside their moments, for a refit that allows for a ReLU.

        They must outnumber the features, and still be small enough to store.
        """
        max_rows = TUNING.max_kept_numbers // (self.groups * self._row_size)
        return self.features < self.rows <= max_rows

    def working_bytes(self, *, choosing: bool = True) -> int:
        """Return the peak bytes of accumulating and solving this regression.

        With `choosing`, that includes choosing which input neurons to keep. Each coefficient in the
        formulas is the number of copies that are alive at once, times 4 or 8 bytes for their
        precision.
        """
        side = min(self.features, self.rows)  # The refit factorises a square matrix of this size.
        data, weights = side * (self.features + self.outputs), self.features * self.outputs
        if self.exact:
            solving = 16 * data + 96 * (self.features**2 + weights)
            return self.groups * (solving + 16 * self.held_out_rows * self._row_size)
        rows = 8 * (self.rows * self.keeps_rows + self.held_out_rows) * self._row_size
        # The three terms are the moments with three copies; two factors and a trial; and the
        # prior, the right-hand side and the solution.
        refit = 16 * data + 24 * side**2 + 16 * weights
        columns = (
            min(self.features, max(REGRESSION_TUNING.max_selection_features, side))
            if choosing
            else 0
        )
        # The choice holds its terms and a tableau, and the lasso's matrices in single precision.
        return self.groups * (rows + max(refit, 8 * data + 36 * columns * (columns + self.outputs)))

    def factoring_bytes(self) -> int:
        """Return the bytes that a low-rank factorisation needs in addition to `working_bytes`.

        That covers two copies of the curvature matrix, and an SVD's matrices in double precision.
        """
        return 8 * self.features**2 + 48 * self.features * self.outputs

    @property
    def _row_size(self) -> int:
        """The numbers in one row of one group: its features, its targets and their ReLU slack."""
        return self.features + 2 * self.outputs
