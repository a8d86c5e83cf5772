"""The best weights on the features that are kept."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tp_mtlasso.regression.forms import Form, GramForm, take_rows
from tp_mtlasso.regression.least_squares import Regression
from tp_mtlasso.regression.low_rank import LowRank, Rank
from tp_mtlasso.regression.moments import Rows
from tp_mtlasso.utils.linalg import cholesky_solve

_DAMPING_STEP = 5.0
_MOST_DAMPING = 1e3
_TUNING_OUTPUTS = 192  # enough to choose one number by
_RELU_ROUNDS = 3
_WORTHWHILE = 0.995  # a search goes on while each step leaves less than this of the loss


@dataclass(frozen=True)
class Refit:
    weights: Tensor  # groups × P × D, zero in the rows of dropped features
    intercept: Tensor  # groups × 1 × D
    error: float = math.nan  # relative, on the held-out rows
    damping: float = math.nan


def refit(
    regression: Regression,
    kept: Tensor,
    ridge: float = 0.0,
    *,
    tune: bool = True,
    rank: Rank | None = None,
) -> Refit:
    """Least squares on the features `kept`, with the damping that suits the held-out rows.

    `ridge` is a penalty on the squared weights, in the regression's `ridge_unit`. Without
    `tune` this is one solve, at the damping that the number of samples suggests. With a
    `rank`, the weights are the product of two factors.
    """
    fit = _Fit.of(regression, kept, ridge and ridge * regression.ridge_unit)
    damped = fit.damped(regression.damping)
    if tune and fit.held_out is not None:
        few = fit.on_outputs(slice(None, None, math.ceil(fit.prior.shape[2] / _TUNING_OUTPUTS)))
        damped = _descend(few, damped, regression.safe)
    best = fit.solved(damped)
    if tune and regression.rectified and isinstance(fit.form, GramForm):
        best = fit.relu_aware(
            best, damped, [rows.on_features(kept) for rows in regression.rectified]
        )
    if rank is not None:
        best = fit.of_rank(best, damped, rank)
    if len(kept) < regression.prior.shape[1]:
        weights = regression.prior.new_zeros(regression.prior.shape)
        best = replace(best, weights=weights.index_copy_(1, kept, best.weights))
    return replace(best, damping=damped.damping)


@dataclass(frozen=True)
class _Damped:
    """A fit's system at one damping, factorised for any outputs."""

    damping: float
    penalty: Tensor
    factor: Tensor


@dataclass(frozen=True)
class _Fit:
    """A regression on the kept features alone."""

    form: Form
    prior: Tensor
    spread: Tensor
    ridge: float
    feature_mean: Tensor
    target_mean: Tensor
    freedom: float  # the share of the mean error that the intercept takes up
    importance: Tensor
    held_out: Rows | None

    @classmethod
    def of(cls, regression: Regression, kept: Tensor, ridge: float) -> _Fit:
        moments, held_out = regression.moments, regression.held_out
        freedom = regression.has_intercept / (1 + ridge)  # the intercept is penalised too
        return cls(
            moments.about_zero(1 - freedom, kept).smallest(),
            take_rows(regression.prior, kept),
            regression.spread[:, kept],
            ridge,
            moments.feature_mean[:, :, kept],
            moments.target_mean,
            freedom,
            regression.importance,
            None if held_out is None else held_out.on_features(kept),
        )

    def on_outputs(self, outputs: slice) -> _Fit:
        return replace(
            self,
            form=self.form.on_outputs(outputs),
            prior=self.prior[..., outputs],
            target_mean=self.target_mean[..., outputs],
            importance=self.importance[..., outputs],
            held_out=None if self.held_out is None else self.held_out.on_outputs(outputs),
        )

    def damped(self, damping: float) -> _Damped:
        penalty = damping * self.spread + self.ridge
        return _Damped(damping, penalty, self.form.factor(penalty))

    def solved(self, damped: _Damped) -> Refit:
        penalty = damped.penalty
        centre = self.prior * (1 - self.ridge / penalty)[..., None] if self.ridge else self.prior
        return self._scored(self.form.ridge(damped.factor, penalty, centre), self.target_mean)

    def relu_aware(self, plain: Refit, damped: _Damped, batches: list[Rows]) -> Refit:
        """Spend nothing on errors that the next ReLU hides.

        Each round moves the targets by the hidden part of the errors and solves again, which
        never raises the loss; Nesterov's momentum makes a few rounds enough.
        """
        total = sum(rows.weights.sum() for rows in batches)
        best = previous = plain
        for count in range(_RELU_ROUNDS):
            weights = torch.lerp(previous.weights, best.weights, 1 + count / (count + 2))
            intercept = torch.lerp(previous.intercept, best.intercept, 1 + count / (count + 2))
            cross, shift = torch.zeros_like(weights), torch.zeros_like(intercept)
            for rows in batches:
                hidden = rows.hidden(rows.errors(weights, intercept))
                hidden *= (rows.weights / total)[:, None]
                cross.baddbmm_(rows.features.mT, hidden)
                shift += hidden.sum(1, keepdim=True)
            cross.baddbmm_(self.feature_mean.mT, shift, alpha=-self.freedom)
            change = cholesky_solve(damped.factor, cross.to(damped.factor)).to(cross)
            trial = self._scored(plain.weights + change, self.target_mean + shift)
            if trial.error >= best.error:
                break
            previous, best = best, trial
            if best.error**2 > _WORTHWHILE * previous.error**2:
                break
        return best

    def of_rank(self, free: Refit, damped: _Damped, rank: Rank) -> Refit:
        gram, importance = self.form.as_gram().gram[0], self.importance.flatten()
        problem = LowRank.of(gram, damped.penalty[0], free.weights[0], importance, rank.taps)
        weights = problem.solve(problem.spectrum()[1][:, : rank.count])[None]
        return self._scored(
            weights, free.intercept / (self.freedom or 1) + self.feature_mean @ free.weights
        )

    def _scored(self, weights: Tensor, target_mean: Tensor) -> Refit:
        intercept = (target_mean - self.feature_mean @ weights) * self.freedom
        if (rows := self.held_out) is None:
            return Refit(weights, intercept)
        errors = rows.errors(weights, intercept)
        if rows.slack is not None:
            errors -= rows.hidden(errors)
        loss, energy = (
            float(((rows.weights @ values.square())[:, None].double() * self.importance).sum())
            for values in (errors, rows.targets)
        )
        return Refit(weights, intercept, math.sqrt(loss / energy) if energy else 0.0)


def _descend(fit: _Fit, start: _Damped, safe: Callable[[float], float]) -> _Damped:
    """Step the damping up, or else down, for as long as that pays."""
    best, error = start, fit.solved(start).error
    for step in (_DAMPING_STEP, 1 / _DAMPING_STEP):
        while best.damping != (damping := safe(best.damping * step)) <= _MOST_DAMPING:
            if not (found := fit.solved(trial := fit.damped(damping)).error) < error:
                break
            best, error, worthwhile = trial, found, found**2 < _WORTHWHILE * error**2
            if not worthwhile:
                break
        if best is not start:
            break
    return best
