"""Refitting a layer's weights on the features that are kept, by damped least squares."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.forms import Form, GramForm, take_rows
from tp_mtlasso.numerics.regression.least_squares import Regression
from tp_mtlasso.numerics.regression.low_rank import LowRank, Rank
from tp_mtlasso.numerics.regression.moments import RegressionRows
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.utils.linalg import cholesky_solve


@dataclass(frozen=True)
class Refit:
    """A layer's refitted weights and intercept, with their held-out error."""

    weights: Tensor  # groups × P × D, zero in the rows of dropped features
    intercept: Tensor  # groups × 1 × D
    error: float = math.nan  # the relative RMS error on the held-out rows, or NaN without them
    damping: float = math.nan  # the relative damping that was used


def refit(
    regression: Regression,
    kept: Tensor,
    ridge: float = 0.0,
    *,
    tune: bool = True,
    rank: Rank | None = None,
) -> Refit:
    """Refit a layer's weights on the kept features, by least squares damped towards the old ones.

    Args:
        regression: The layer's moments, current weights and held-out rows.
        kept: The indices of the features to use. The others get zero weights.
        ridge: A penalty on the squared weights, in units of `regression.ridge_unit`.
        tune: Whether to choose the damping on the held-out rows, and to exploit a following ReLU.
            Otherwise there is one solve, at the damping that the number of samples suggests.
        rank: If given, the weights are constrained to be a product of two factors of this rank.
    """
    fit = _KeptRegression.from_regression(regression, kept, ridge and ridge * regression.ridge_unit)
    system = fit.factorise(regression.damping)
    if tune and fit.held_out is not None:
        stride = math.ceil(fit.prior.shape[2] / TUNING.damping_search_outputs)
        output_subset = fit.select_outputs(slice(None, None, stride))
        system = _search_damping(output_subset, system, regression.clamp_damping)
    best = fit.solve(system)
    if tune and regression.relu_rows and isinstance(fit.form, GramForm):
        best = fit.refine_for_relu(
            best, system, [rows.on_features(kept) for rows in regression.relu_rows]
        )
    if rank is not None:
        best = fit.reduce_rank(best, system, rank, regression.mixing)
    if len(kept) < regression.prior.shape[1]:
        weights = regression.prior.new_zeros(regression.prior.shape)
        best = replace(best, weights=weights.index_copy_(1, kept, best.weights))
    return replace(best, damping=system.damping)


@dataclass(frozen=True)
class _DampedSystem:
    """A regression's normal equations at one damping, factorised for use with any outputs.

    Attributes:
        damping: The relative damping.
        penalty: The damping and ridge penalty on each feature, of shape groups × P.
        factor: The Cholesky factor of the penalised system.
    """

    damping: float
    penalty: Tensor
    factor: Tensor


@dataclass(frozen=True)
class _KeptRegression:
    """A `Regression` restricted to the kept features, ready to be solved at any damping.

    Attributes:
        ridge: The absolute penalty on the squared weights.
        intercept_share: The share of the mean error that the intercept absorbs. It is 0 without an
            intercept, 1 with a free one, and in between under a ridge penalty.
    """

    form: Form
    prior: Tensor
    damping_scale: Tensor
    ridge: float
    feature_mean: Tensor
    target_mean: Tensor
    intercept_share: float
    importance: Tensor
    held_out: RegressionRows | None

    @classmethod
    def from_regression(cls, regression: Regression, kept: Tensor, ridge: float) -> _KeptRegression:
        """Restrict `regression` to the features `kept`, with the absolute penalty `ridge`."""
        moments, held_out = regression.moments, regression.held_out
        # The ridge penalty applies to the intercept too.
        intercept_share = regression.has_intercept / (1 + ridge)
        return cls(
            moments.about_zero(1 - intercept_share, kept).as_smallest(),
            take_rows(regression.prior, kept),
            regression.feature_variance[:, kept],
            ridge,
            moments.feature_mean[:, :, kept],
            moments.target_mean,
            intercept_share,
            regression.importance,
            None if held_out is None else held_out.on_features(kept),
        )

    def select_outputs(self, outputs: slice) -> _KeptRegression:
        """Return the regression on only a slice of its outputs."""
        return replace(
            self,
            form=self.form.select_outputs(outputs),
            prior=self.prior[..., outputs],
            target_mean=self.target_mean[..., outputs],
            importance=self.importance[..., outputs],
            held_out=None if self.held_out is None else self.held_out.on_outputs(outputs),
        )

    def factorise(self, damping: float) -> _DampedSystem:
        """Factorise the normal equations at the given relative damping."""
        penalty = damping * self.damping_scale + self.ridge
        return _DampedSystem(damping, penalty, self.form.factorise(penalty))

    def solve(self, system: _DampedSystem) -> Refit:
        """Solve the factorised system, and return the fit with its held-out error."""
        penalty = system.penalty
        centre = self.prior * (1 - self.ridge / penalty)[..., None] if self.ridge else self.prior
        return self._score(self.form.solve_ridge(system.factor, penalty, centre), self.target_mean)

    def refine_for_relu(
        self, plain: Refit, system: _DampedSystem, batches: list[RegressionRows]
    ) -> Refit:
        """Improve the least-squares fit `plain` by ignoring errors that the following ReLU hides.

        Each round moves the targets of the fitted rows, `batches`, by the hidden part of the errors
        and solves again, which never raises the loss. Nesterov's momentum makes a few rounds
        enough. The rounds stop early once the held-out error no longer falls.
        """
        total = sum(rows.weights.sum() for rows in batches)
        best = previous = plain
        for count in range(TUNING.max_relu_rounds):
            weights = torch.lerp(previous.weights, best.weights, 1 + count / (count + 2))
            intercept = torch.lerp(previous.intercept, best.intercept, 1 + count / (count + 2))
            cross, shift = torch.zeros_like(weights), torch.zeros_like(intercept)
            for rows in batches:
                hidden = rows.hidden_by_relu(rows.errors(weights, intercept))
                hidden *= (rows.weights / total)[:, None]
                cross.baddbmm_(rows.features.mT, hidden)
                shift += hidden.sum(1, keepdim=True)
            cross.baddbmm_(self.feature_mean.mT, shift, alpha=-self.intercept_share)
            change = cholesky_solve(system.factor, cross.to(system.factor)).to(cross)
            trial = self._score(plain.weights + change, self.target_mean + shift)
            if trial.error >= best.error:
                break
            previous, best = best, trial
            if best.error**2 > TUNING.refit_progress_ratio * previous.error**2:
                break
        return best

    def reduce_rank(
        self, full_rank: Refit, system: _DampedSystem, rank: Rank, mixing: Tensor | None
    ) -> Refit:
        """Return the best approximation of the fit `full_rank` by a product of two thin factors."""
        gram = self.form.as_gram().gram[0]
        importance = self.importance.flatten()
        problem = LowRank.of(
            gram, system.penalty[0], full_rank.weights[0], importance, rank.taps, mixing
        )
        weights = problem.solve(problem.spectrum()[1][:, : rank.count])[None]
        return self._score(
            weights,
            full_rank.intercept / (self.intercept_share or 1)
            + self.feature_mean @ full_rank.weights,
        )

    def _score(self, weights: Tensor, target_mean: Tensor) -> Refit:
        """Complete `weights` to a `Refit`, by computing their intercept and their held-out error.

        The intercept moves the mean prediction towards `target_mean`. The error is weighted by the
        outputs' importance, and leaves out what a following ReLU hides.
        """
        intercept = (target_mean - self.feature_mean @ weights) * self.intercept_share
        if (rows := self.held_out) is None:
            return Refit(weights, intercept)
        errors = rows.errors(weights, intercept)
        if rows.slack is not None:
            errors -= rows.hidden_by_relu(errors)
        loss, energy = (
            float(((rows.weights @ values.square())[:, None].double() * self.importance).sum())
            for values in (errors, rows.targets)
        )
        return Refit(weights, intercept, math.sqrt(loss / energy) if energy else 0.0)


def _search_damping(
    fit: _KeptRegression, start: _DampedSystem, clamp: Callable[[float], float]
) -> _DampedSystem:
    """Search for the damping with the lowest held-out error, and return its factorised system.

    From `start`, the damping is multiplied by a fixed factor while the error falls, or else divided
    by it. `clamp` raises a damping that is too small to be numerically safe.
    """
    best, error = start, fit.solve(start).error
    for step in (TUNING.damping_step, 1 / TUNING.damping_step):
        while True:
            damping = clamp(best.damping * step)
            if damping == best.damping or not damping <= TUNING.max_damping:
                break
            trial = fit.factorise(damping)
            trial_error = fit.solve(trial).error
            if not trial_error < error:
                break
            worthwhile = trial_error**2 < TUNING.refit_progress_ratio * error**2
            best, error = trial, trial_error
            if not worthwhile:
                break
        if best is not start:
            break
    return best
