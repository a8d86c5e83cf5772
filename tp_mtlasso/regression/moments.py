"""The second moments of features and targets, gathered a batch at a time.

Every tensor has a leading axis for the groups of a convolution, which are separate regressions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from tp_mtlasso.regression.forms import Form, GramForm, SampleForm, take_columns
from tp_mtlasso.utils import linalg

T = TypeVar("T")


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


class Team(Protocol):
    """Accumulators that each see a share of the rows."""

    def chain(self, items: list[T]) -> list[T]: ...

    def add_up(self, part: Tensor) -> None: ...


@dataclass(frozen=True)
class _Sums:
    """Of w, wx, wy, wxxᵀ (its upper triangle) and wxyᵀ, with x and y taken from an origin."""

    origin: tuple[Tensor, Tensor]
    total: Tensor
    x: Tensor
    y: Tensor
    upper: Tensor
    cross: Tensor

    @classmethod
    def about(cls, x: Tensor, y: Tensor) -> _Sums:
        groups, _, size = x.shape
        squares = (x.new_zeros(groups, size, other.shape[2]) for other in (x, y))
        return cls((x, y), x.new_zeros(1), x.new_zeros(x.shape), x.new_zeros(y.shape), *squares)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.total, self.x, self.y, self.upper, self.cross

    def add(self, rows: Rows) -> None:
        root = rows.weights.sqrt()
        x = (rows.features - self.origin[0]).mul_(root[:, None])
        y = (rows.targets - self.origin[1]).mul_(root[:, None])
        self.total.add_(rows.weights.sum())
        self.x.add_((root @ x)[:, None])
        self.y.add_((root @ y)[:, None])
        linalg.add_upper_gram(self.upper, x)
        self.cross.baddbmm_(x.mT, y)

    def moved_to(self, x: Tensor, y: Tensor) -> _Sums:
        """The same sums from another origin, in the memory of these.

        This writes below the diagonal too, where nothing reads.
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
        """In the memory of these sums."""
        x, y, upper, cross = (part.div_(self.total) for part in self.parts[1:])
        gram = linalg.mirrored(upper).baddbmm_(x.mT, x, alpha=-1)
        form = GramForm(gram, cross.baddbmm_(x.mT, y, alpha=-1))
        return Moments(form, x + self.origin[0], y + self.origin[1], count)


class Accumulator:
    """Keeps the rows while they are fewer than the features, and their Gram matrix after that."""

    def __init__(self) -> None:
        self._rows: list[Rows] = []
        self._sums: _Sums | None = None
        self._count = 0

    def add(self, rows: Rows) -> None:
        self._rows.append(rows)
        self._count += len(rows.weights)
        if self._count > rows.features.shape[2] and sum(len(r.weights) for r in self._rows) >= 512:
            self._fold()

    def moments(self, team: Team) -> Moments | None:
        """The moments of all the team's rows, if it has any. This uses the accumulator up."""
        if not (shares := team.chain([(self._count, self._origin())] if self._count else [])):
            return None
        count, origin = sum(count for count, _ in shares), shares[0][1]
        if count < origin[0].shape[2]:
            return _as_samples(Rows.joined(team.chain(self._rows)))
        self._sums = _Sums.about(*origin) if self._sums is None else self._sums.moved_to(*origin)
        self._fold()
        for part in self._sums.parts:
            team.add_up(part)
        return self._sums.as_moments(count)

    def _origin(self) -> tuple[Tensor, Tensor]:
        """The mean of the first rows. Summing about it avoids cancellation when centring later."""
        if self._sums is not None:
            return self._sums.origin
        (rows,) = self._rows = [Rows.joined(self._rows)]
        return rows.features.mean(1, keepdim=True), rows.targets.mean(1, keepdim=True)

    def _fold(self) -> None:
        if self._rows:
            self._sums = self._sums or _Sums.about(*self._origin())
            rows, self._rows = Rows.joined(self._rows), []
            self._sums.add(rows)


def _as_samples(rows: Rows) -> Moments:
    weights = rows.weights / rows.weights.sum()
    mean_x, mean_y = (weights @ rows.features)[:, None], (weights @ rows.targets)[:, None]
    root = weights.sqrt()[:, None]
    form = SampleForm((rows.features - mean_x).mul_(root), (rows.targets - mean_y).mul_(root))
    return Moments(form, mean_x, mean_y, len(weights))
