"""One layer as a regression: refitting it, and posing the choice of its inputs.

With few samples per unknown the plain least-squares fit is noise, so the weights are damped
towards those that the layer has. That is the same as mixing in samples of independent noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tp_mtlasso.knobs import knob
from tp_mtlasso.lasso.moments import Form, Moments, Rows, SampleForm

# Of a feature's variance. Below this, the rounding of single-precision moments takes over.
_LEAST_DAMPING = {torch.float32: 1e-5, torch.float64: 1e-10}
_DAMPING_STEP = 5.0
MOST_COLUMNS = 4096  # for a choice among more features than samples


@dataclass(frozen=True)
class LeastSquares:
    """A damped regression whose features are neurons' blocks of equal size, one after another."""

    gram: Tensor  # P×P, positive definite
    cross: Tensor  # P×D


@dataclass(frozen=True)
class Refit:
    weights: Tensor  # groups × P × D, zero in the rows of dropped features
    intercept: Tensor  # groups × 1 × D
    loss: float  # on the held-out rows
    energy: float  # of their targets


@dataclass(frozen=True)
class Regression:
    moments: Moments
    prior: Tensor  # the present weights, groups × P × D
    has_intercept: bool
    importance: Tensor  # of each output, groups × 1 × D
    held_out: Rows | None
    metric: Tensor | None = None

    @cached_property
    def _spread(self) -> Tensor:
        """What each feature is damped in proportion to: its variance, but not far below most."""
        variances = self._form().variances()
        if not (variances > 0).any():
            return torch.ones_like(variances)
        mode = knob("SPREAD", "mix")
        if mode == "mean":
            return variances.mean().expand_as(variances)
        return (variances + knob("MED", 1.0) * variances[variances > 0].median()) / 2

    @property
    def _damping(self) -> float:
        unknowns_per_sample = self.prior.shape[1] / self.moments.count
        return max(knob("DAMP", 0.1) * unknowns_per_sample, _LEAST_DAMPING[self.prior.dtype])

    def _form(self, ridge: float = 0.0) -> Form:
        # Eliminating an intercept that is penalised by `ridge` leaves this share of the means.
        return self.moments.about_zero(ridge / (1 + ridge) if self.has_intercept else 1.0)

    def choice(self, columns: Tensor, others: Tensor) -> list[LeastSquares]:
        """For each group, the problem of choosing among the rows of `columns` (neurons × block).

        The features `others` are sure to stay, and are eliminated.
        """
        used = torch.cat([columns.flatten(), others])
        form, prior, spread = (
            self._form().restricted(used),
            self.prior[:, used],
            self._spread[:, used],
        )
        if isinstance(form, SampleForm) and len(used) > MOST_COLUMNS and not len(others):
            form, prior, spread = _leading_components(form, prior, spread, len(columns))
        moments, penalty = form.as_gram(), self._damping * spread
        gram = moments.gram.to(torch.float64, copy=True)
        gram.diagonal(dim1=1, dim2=2).add_(penalty)
        cross = torch.addcmul(moments.cross, penalty[..., None], prior)
        cross = (
            cross * self.importance.sqrt() if self.metric is None else cross @ self.metric
        ).double()
        if len(others):
            own = columns.numel()
            factor = torch.linalg.cholesky(gram[:, own:, own:])
            explained = torch.cholesky_solve(gram[:, own:, :own], factor).mT
            cross = cross[:, :own] - explained @ cross[:, own:]
            gram = gram[:, :own, :own] - explained @ gram[:, own:, :own]
        return [LeastSquares(*pair) for pair in zip(gram, cross, strict=True)]

    def refit(self, kept: Tensor, ridge: float = 0.0, *, tune: bool = True) -> Refit:
        """The best weights on the features `kept`, with the damping that suits the held-out rows.

        `ridge` is a penalty on the squared weights, relative to the features' mean variance.
        """
        ridge *= float(self._spread.mean())
        form, prior, spread = (
            self._form(ridge).restricted(kept),
            self.prior[:, kept],
            self._spread[:, kept],
        )
        mean = self.moments.feature_mean[:, :, kept]
        held_out = None if self.held_out is None else self.held_out.features[:, :, kept]

        def fit(damping: float) -> Refit:
            penalty = damping * spread + ridge
            weights = form.ridge(penalty, prior * (1 - ridge / penalty)[..., None])
            intercept = (
                (self.moments.target_mean - mean @ weights) * self.has_intercept / (1 + ridge)
            )
            return Refit(weights, intercept, *self._held_out_loss(held_out, weights, intercept))

        if tune and held_out is not None:
            best = _descend(fit, self._damping, _LEAST_DAMPING[self.prior.dtype])
        else:
            best = fit(self._damping)
        weights = torch.zeros_like(self.prior).index_copy_(1, kept, best.weights)
        return Refit(weights, best.intercept, best.loss, best.energy)

    def _held_out_loss(
        self, features: Tensor | None, weights: Tensor, intercept: Tensor
    ) -> tuple[float, float]:
        if features is None or self.held_out is None:
            return math.nan, math.nan
        rows = self.held_out

        def energy(values: Tensor) -> float:
            return float(((rows.weights @ values.square())[:, None] * self.importance).sum())

        return energy(torch.baddbmm(intercept - rows.targets, features, weights)), energy(
            rows.targets
        )


def _descend(fit: Callable[[float], Refit], start: float, least: float) -> Refit:
    """Step the damping up, or else down, for as long as the loss falls by much."""
    best = fit(start)
    for step in (_DAMPING_STEP, 1 / _DAMPING_STEP):
        damping, moved = start * step, False
        while least <= damping <= 1e3 and (trial := fit(damping)).loss < best.loss:
            worthwhile = trial.loss < 0.99 * best.loss
            best, damping, moved = trial, damping * step, True
            if not worthwhile:
                break
        if moved:
            break
    return best


def _leading_components(
    form: SampleForm, prior: Tensor, spread: Tensor, width: int
) -> tuple[Form, Tensor, Tensor]:
    """The regression on each neuron's first principal components, in place of its whole block."""
    blocks = form.features.unflatten(2, (width, -1)).transpose(1, 2)  # groups × K × N × block
    count = min(max(MOST_COLUMNS // width, 1), blocks.shape[3])
    axes = torch.linalg.eigh(blocks.mT @ blocks).eigenvectors[..., -count:]
    return (
        SampleForm((blocks @ axes).transpose(1, 2).flatten(2), form.targets),
        (axes.mT @ prior.unflatten(1, (width, -1))).flatten(1, 2),
        spread.unflatten(1, (width, -1)).mean(2).repeat_interleave(count, 1),
    )
