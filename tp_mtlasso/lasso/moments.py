"""The second moments of features and targets, gathered a batch at a time.

Every tensor has a leading axis for the groups of a convolution, which are separate regressions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tp_mtlasso.lasso import dense
from tp_mtlasso.lasso.forms import Form, GramForm, SampleForm, take_columns


@dataclass(frozen=True)
class Rows:
    """Weighted samples of a regression."""

    features: Tensor  # groups × N × P
    targets: Tensor  # groups × N × D
    weights: Tensor  # N
    # Where a ReLU would mute the target, how far above it (or below, if negative) a prediction
    # may be and still be muted, as it is anywhere on the other side. Elsewhere zero.
    slack: Tensor | None = None

    def double(self) -> Rows:
        return Rows(self.features.double(), self.targets.double(), self.weights.double())

    def on_features(self, columns: Tensor) -> Rows:
        return replace(self, features=take_columns(self.features, columns))

    def on_outputs(self, outputs: slice | Tensor) -> Rows:
        slack = None if self.slack is None else self.slack[..., outputs]
        return replace(self, targets=self.targets[..., outputs], slack=slack)

    def errors(self, weights: Tensor, intercept: Tensor) -> Tensor:
        return (intercept - self.targets).baddbmm_(self.features, weights)

    def hidden(self, errors: Tensor) -> Tensor:
        """The part of each error that the ReLU hides."""
        assert self.slack is not None
        side = self.slack.sign()
        return torch.minimum(errors * side, self.slack.abs()).mul_(side)

    @staticmethod
    def joined(parts: list[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        slacks = [part.slack for part in parts if part.slack is not None]
        return Rows(
            torch.cat([part.features for part in parts], 1),
            torch.cat([part.targets for part in parts], 1),
            torch.cat([part.weights for part in parts]),
            torch.cat(slacks, 1) if len(slacks) == len(parts) else None,
        )


@dataclass(frozen=True)
class Moments:
    """Weighted averages over `count` samples: the means, and the second moments about them."""

    centred: Form
    feature_mean: Tensor  # groups × 1 × P
    target_mean: Tensor  # groups × 1 × D
    count: int

    def about_zero(self, share: float = 1.0, columns: Tensor | None = None) -> Form:
        """The second moments, of `columns` or of all, with `share` of the means put back."""
        form, mean = self.centred, self.feature_mean
        if columns is not None:
            form, mean = form.restricted(columns), take_columns(mean, columns)
        return form.with_row(mean * share**0.5, self.target_mean * share**0.5) if share else form


class Accumulator:
    """Keeps the rows while they are fewer than the features, and their Gram matrix after that."""

    def __init__(self) -> None:
        self._rows: list[Rows] = []
        self._sums: list[Tensor] = []  # of w, wx, wy, wxxᵀ and wxyᵀ, with the origin moved
        self._origin: tuple[Tensor, Tensor] | None = None
        self._count = 0

    def add(self, rows: Rows) -> None:
        self._rows.append(rows)
        self._count += len(rows.weights)
        if self._count > rows.features.shape[2] and sum(len(r.weights) for r in self._rows) >= 512:
            self._fold()

    def moments(self, gather: Callable[[Accumulator], list[Accumulator]]) -> Moments | None:
        """The moments of the rows, if any, of all accumulators that `gather` brings together."""
        first, *others = gather(self)
        for other in others:
            first._merge(other)
        return first._finished() if first._count else None

    def _finished(self) -> Moments:
        if self._origin is None and self._count < self._rows[0].features.shape[2]:
            rows = Rows.joined(self._rows)
            weights = rows.weights / rows.weights.sum()
            mean_x, mean_y = (weights @ rows.features)[:, None], (weights @ rows.targets)[:, None]
            root = weights.sqrt()[:, None]
            form = SampleForm((rows.features - mean_x).mul_(root), (rows.targets - mean_y) * root)
            return Moments(form, mean_x, mean_y, self._count)
        self._fold()
        return self._folded()

    def _folded(self) -> Moments:
        assert self._origin is not None
        total = self._sums[0]
        mean_x, mean_y, upper, cross = (part.div_(total) for part in self._sums[1:])
        gram = dense.mirrored(upper).baddbmm_(mean_x.mT, mean_x, alpha=-1)
        form = GramForm(gram, cross.baddbmm_(mean_x.mT, mean_y, alpha=-1))
        return Moments(form, mean_x + self._origin[0], mean_y + self._origin[1], self._count)

    def _fold(self) -> None:
        if not self._rows:
            return
        rows, self._rows = Rows.joined(self._rows), []
        x, y, root = rows.features, rows.targets, rows.weights.sqrt()
        if self._origin is None:
            # Summing about the first rows' mean avoids cancellation when centring later.
            self._origin = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
            groups, inputs, outputs = len(x), x.shape[2], y.shape[2]
            shapes = ((1, inputs), (1, outputs), (inputs, inputs), (inputs, outputs))
            self._sums = [x.new_zeros(()), *(x.new_zeros(groups, *shape) for shape in shapes)]
        x, y = (
            (x - self._origin[0]).mul_(root[:, None]),
            (y - self._origin[1]).mul_(root[:, None]),
        )
        total, sum_x, sum_y, upper, cross = self._sums
        total += rows.weights.sum()
        sum_x += (root @ x)[:, None]
        sum_y += (root @ y)[:, None]
        dense.add_upper_gram(upper, x)
        cross.baddbmm_(x.mT, y)

    def _merge(self, other: Accumulator) -> None:
        self._count += other._count
        self._rows += other._rows
        if other._origin is None:
            return
        if self._origin is None:
            self._origin, self._sums = other._origin, other._sums
            return
        total, sum_x, sum_y, upper, cross = other._sums
        dx, dy = other._origin[0] - self._origin[0], other._origin[1] - self._origin[1]
        moved_x, moved_y = sum_x + total * dx, sum_y + total * dy
        upper = upper + sum_x.mT @ dx + dx.mT @ moved_x
        cross = cross + sum_x.mT @ dy + dx.mT @ moved_y
        moved = (total, moved_x, moved_y, upper, cross)
        self._sums = [ours + theirs for ours, theirs in zip(self._sums, moved, strict=True)]
