"""The second moments of features and targets, gathered a batch at a time.

Every tensor has a leading axis for the groups of a convolution, which are separate regressions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.forms import Form, GramForm, SampleForm, take_columns
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.utils import linalg

T = TypeVar("T")


@dataclass(frozen=True)
class RegressionRows:
    """A batch of N weighted samples of a regression.

    Attributes:
        features: The inputs, of shape groups × N × P.
        targets: The outputs to reproduce, of shape groups × N × D.
        weights: The weight of each sample, of shape (N,).
        slack: None unless a ReLU follows, and otherwise shaped like `targets`. Where the ReLU turns
            the target into zero, this is how far above the target (or below, if negative) a
            prediction may be and still become zero. Any error in the opposite direction is hidden
            too. Elsewhere it is zero.
    """

    features: Tensor
    targets: Tensor
    weights: Tensor
    slack: Tensor | None = None

    def double(self) -> RegressionRows:
        """Return the rows in double precision, without their ReLU slack."""
        return RegressionRows(self.features.double(), self.targets.double(), self.weights.double())

    def on_features(self, columns: Tensor) -> RegressionRows:
        """Return the rows with only the features whose indices are `columns`."""
        return replace(self, features=take_columns(self.features, columns))

    def on_outputs(self, outputs: slice | Tensor) -> RegressionRows:
        """Return the rows with only the target columns `outputs`."""
        slack = None if self.slack is None else self.slack[..., outputs]
        return replace(self, targets=self.targets[..., outputs], slack=slack)

    def errors(self, weights: Tensor, intercept: Tensor) -> Tensor:
        """Return the predictions of a linear map minus the targets, of shape groups × N × D."""
        return (intercept - self.targets).baddbmm_(self.features, weights)

    def hidden_by_relu(self, errors: Tensor) -> Tensor:
        """Return the part of each prediction error that the following ReLU makes invisible."""
        assert self.slack is not None
        side = self.slack.sign()
        return torch.minimum(errors * side, self.slack.abs()).mul_(side)

    @staticmethod
    def concatenate(parts: list[RegressionRows]) -> RegressionRows:
        """Concatenate batches of rows. The ReLU slack is kept only if every batch has one."""
        if len(parts) == 1:
            return parts[0]
        slacks = [part.slack for part in parts if part.slack is not None]
        return RegressionRows(
            torch.cat([part.features for part in parts], 1),
            torch.cat([part.targets for part in parts], 1),
            torch.cat([part.weights for part in parts]),
            torch.cat(slacks, 1) if len(slacks) == len(parts) else None,
        )


@dataclass(frozen=True)
class Moments:
    """The weighted means of `count` samples, and their second moments about those means."""

    centred: Form
    feature_mean: Tensor  # groups × 1 × P
    target_mean: Tensor  # groups × 1 × D
    count: int

    def about_zero(self, mean_share: float = 1.0, columns: Tensor | None = None) -> Form:
        """Return the second moments, with a share of the means' contribution added back.

        Args:
            mean_share: 1 gives the moments about zero, for a fit without an intercept. 0 gives the
                centred moments, for a fit with a free intercept.
            columns: The indices of the features to include, or None for all.
        """
        form, mean = self.centred, self.feature_mean
        if columns is not None:
            form, mean = form.select_features(columns), take_columns(mean, columns)
        return (
            form.with_row(mean * mean_share**0.5, self.target_mean * mean_share**0.5)
            if mean_share
            else form
        )


class ProcessGroup(Protocol):
    """The processes among which the rows are divided, each with an accumulator of its own."""

    def gather_lists(self, items: list[T]) -> list[T]:
        """Return the `items` of all processes, concatenated in the order of their ranks."""

    def sum_in_place(self, part: Tensor) -> None:
        """Replace `part`, in place, with its sum over all processes."""


@dataclass(frozen=True)
class _Sums:
    """Running weighted sums of features x and targets y, both measured from a fixed origin."""

    origin: tuple[Tensor, Tensor]  # of x (groups × 1 × P) and of y (groups × 1 × D)
    total: Tensor  # Σ w
    x: Tensor  # Σ wx
    y: Tensor  # Σ wy
    upper: Tensor  # Σ wxxᵀ, of which only the upper triangle is valid
    cross: Tensor  # Σ wxyᵀ

    @classmethod
    def zeros(cls, x: Tensor, y: Tensor) -> _Sums:
        """Return empty sums whose origin is the feature vector `x` and the target vector `y`."""
        groups, _, size = x.shape
        squares = (x.new_zeros(groups, size, other.shape[2]) for other in (x, y))
        return cls((x, y), x.new_zeros(1), x.new_zeros(x.shape), x.new_zeros(y.shape), *squares)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The five tensors of sums, which are to be added up across processes."""
        return self.total, self.x, self.y, self.upper, self.cross

    def add(self, rows: RegressionRows) -> None:
        """Add a batch of rows to the sums, in place."""
        root = rows.weights.sqrt()
        x = (rows.features - self.origin[0]).mul_(root[:, None])
        y = (rows.targets - self.origin[1]).mul_(root[:, None])
        self.total.add_(rows.weights.sum())
        self.x.add_((root @ x)[:, None])
        self.y.add_((root @ y)[:, None])
        linalg.add_upper_gram(self.upper, x)
        self.cross.baddbmm_(x.mT, y)

    def move_origin(self, x: Tensor, y: Tensor) -> _Sums:
        """Return the same sums measured from the new origin (`x`, `y`), reusing this memory.

        This also writes below the diagonal of `upper`, which is never read.
        """
        if self.origin[0] is x:
            return self
        dx, dy = self.origin[0] - x, self.origin[1] - y
        self.upper.baddbmm_(self.x.mT, dx)
        self.cross.baddbmm_(self.x.mT, dy)
        self.upper.baddbmm_(dx.mT, self.x.addcmul_(self.total, dx))
        self.cross.baddbmm_(dx.mT, self.y.addcmul_(self.total, dy))
        return replace(self, origin=(x, y))

    def as_moments(self, count: int) -> Moments:
        """Convert the sums of `count` rows to means and centred moments, overwriting the sums."""
        x, y, upper, cross = (part.div_(self.total) for part in self.parts[1:])
        gram = linalg.mirror_upper(upper).baddbmm_(x.mT, x, alpha=-1)
        form = GramForm(gram, cross.baddbmm_(x.mT, y, alpha=-1))
        return Moments(form, x + self.origin[0], y + self.origin[1], count)


class Accumulator:
    """A collector that turns batches of rows into their `Moments`.

    It keeps the rows themselves while they are fewer than the features, and only their sums after
    that.
    """

    def __init__(self) -> None:
        self._rows: list[RegressionRows] = []
        self._sums: _Sums | None = None
        self._count = 0

    def add(self, rows: RegressionRows) -> None:
        """Add a batch of rows, which is buffered until there are enough to add to the sums."""
        self._rows.append(rows)
        self._count += len(rows.weights)
        if (
            self._count > rows.features.shape[2]
            and sum(len(r.weights) for r in self._rows) >= TUNING.min_buffered_rows
        ):
            self._flush()

    def moments(self, processes: ProcessGroup) -> Moments | None:
        """Return the moments of the rows that all processes added, or None if there are no rows.

        Every process must call this, and the accumulator cannot be used afterwards.
        """
        shares = processes.gather_lists([(self._count, self._origin())] if self._count else [])
        if not shares:
            return None
        count = sum(count for count, _ in shares)
        origin = shares[0][1]
        if count < origin[0].shape[2]:
            return _moments_in_sample_form(
                RegressionRows.concatenate(processes.gather_lists(self._rows))
            )
        self._sums = _Sums.zeros(*origin) if self._sums is None else self._sums.move_origin(*origin)
        self._flush()
        for part in self._sums.parts:
            processes.sum_in_place(part)
        return self._sums.as_moments(count)

    def _origin(self) -> tuple[Tensor, Tensor]:
        """Return the origin of the sums: the mean features and mean targets of the first rows.

        Summing about that point avoids cancellation when the moments are centred later.
        """
        if self._sums is not None:
            return self._sums.origin
        rows = RegressionRows.concatenate(self._rows)
        self._rows = [rows]
        return rows.features.mean(1, keepdim=True), rows.targets.mean(1, keepdim=True)

    def _flush(self) -> None:
        """Add the buffered rows to the running sums, and empty the buffer."""
        if self._rows:
            self._sums = self._sums or _Sums.zeros(*self._origin())
            rows, self._rows = RegressionRows.concatenate(self._rows), []
            self._sums.add(rows)


def _moments_in_sample_form(rows: RegressionRows) -> Moments:
    """Return the moments of `rows` in sample form: centred, and scaled by their weights' roots."""
    weights = rows.weights / rows.weights.sum()
    mean_x, mean_y = (weights @ rows.features)[:, None], (weights @ rows.targets)[:, None]
    root = weights.sqrt()[:, None]
    form = SampleForm((rows.features - mean_x).mul_(root), (rows.targets - mean_y).mul_(root))
    return Moments(form, mean_x, mean_y, len(weights))
