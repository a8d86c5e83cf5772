"""What a user can ask for. Each target is a class that searches for the model which meets it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from tp_mtlasso.errors import ArgumentError, InfeasibleError
from tp_mtlasso.reconstruction.candidates import Candidate, FitOptions, measure_candidate
from tp_mtlasso.reconstruction.paper import compress
from tp_mtlasso.reconstruction.scoring import ScoringOptions
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import Plan
from tp_mtlasso.recovery.distillation import RecoveryOptions
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.search.context import Context
from tp_mtlasso.search.score import cheapest_within
from tp_mtlasso.search.search import Search
from tp_mtlasso.search.speed import SpeedSearch
from tp_mtlasso.search.tolerance import narrowest_within
from tp_mtlasso.search.widths import Limits, allowed_widths
from tp_mtlasso.size.counts import Sizes
from tp_mtlasso.size.size import Size, Widths
from tp_mtlasso.utils.arguments import check_choice, check_number

_DEFAULT_TOLERANCE = 0.01
_COST_ROUNDING = 1e-6  # at the paper's optimum the cost comes out the same


class Target(ABC):
    keyword: ClassVar[str] = ""  # the pruner's, if users can ask for it
    iterative: ClassVar[bool] = False  # whether `iterative_steps` can approach it
    shares_out: ClassVar[bool] = False  # whether it decides where to cut, and so may factorise
    in_half: ClassVar[bool] = True  # whether it can do with matrices that stay in half precision

    @property
    def ratio(self) -> float | None:
        """The share of each layer that goes, if that is known before the search."""
        return None

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:  # noqa: B027
        """Raise if this target conflicts with the user's other options."""

    @abstractmethod
    def search(self, context: Context, limits: Limits) -> Candidate:
        """The slim model that meets it. The student is left as it is."""


@dataclass(frozen=True)
class NumericTarget(Target):
    interval: ClassVar[str]
    value: float

    def __post_init__(self) -> None:
        check_number(self.keyword, self.value, self.interval)


class Tolerance(NumericTarget):
    keyword, interval, shares_out = "tolerance", "(0, inf)", True

    def search(self, context: Context, limits: Limits) -> Candidate:
        allowed = allowed_widths(context.student, limits)
        return narrowest_within(context, Search.start(context, allowed), self.value)


class Ratio(NumericTarget):
    keyword, interval, iterative = "pruning_ratio", "[0, 1)", True

    @property
    def ratio(self) -> float:
        return self.value

    def search(self, context: Context, limits: Limits) -> Candidate:
        allowed = allowed_widths(context.student, limits, self.value)
        return Search.start(context, allowed).for_ratios()


class Budget(NumericTarget):
    """A share of a size, which is spent by sensitivity unless even widths turn out better."""

    interval, iterative, shares_out = "(0, 1]", True, True

    @abstractmethod
    def size(self, sizes: Sizes) -> Size: ...

    def search(self, context: Context, limits: Limits) -> Candidate:
        student = context.student
        allowed, size = allowed_widths(student, limits), self.size(student.sizes)
        share = 1 - limits.share_due(1 - self.value)
        budget = self.size(limits.first or student.sizes).total * share * (1 + 1e-12)
        self._check_reach(student, allowed.options, budget)  # before the work that takes long
        search = Search.start(context, allowed)
        self._check_reach(student, options := search.settled(), budget)

        def fits(widths: Widths) -> bool:
            return size(widths) <= budget

        return search.best_that(fits, options, size)

    def _check_reach(self, student: Student, options: list[Widths], budget: float) -> None:
        least = self.size(student.sizes)(np.array([own[-1] for own in options], dtype=int))
        if least > budget:
            reasons = [*student.skipped.items(), *student.whole.items()][:3]
            raise InfeasibleError(
                f"`{self.keyword}` allows {budget:,.0f}, but the narrowest model has {least:,.0f}. "
                "Raise the target, or relax `ignored_layers`, `max_pruning_ratio` or `round_to`."
                + "".join(f" {name!r} is skipped: {why}." for name, why in reasons)
            )


class Macs(Budget):
    keyword = "target_macs"

    def size(self, sizes: Sizes) -> Size:
        return sizes.macs


class Parameters(Budget):
    keyword = "target_params"

    def size(self, sizes: Sizes) -> Size:
        return sizes.parameters


class Speedup(NumericTarget):
    keyword, interval, shares_out = "speedup", "(1, inf)", True
    in_half = False  # the models that it times are exported

    def search(self, context: Context, limits: Limits) -> Candidate:
        return SpeedSearch(context, limits).best(self.value)


class MaxDrop(NumericTarget):
    keyword, interval, shares_out = "max_drop", "[0, inf)", True

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:
        if scoring.evaluate is None:
            raise ArgumentError("`max_drop` needs `evaluate`, a function that scores a model.")

    def search(self, context: Context, limits: Limits) -> Candidate:
        if not math.isfinite(score := context.scorer.dense_score or 0.0):
            raise ArgumentError(f"`evaluate` gives {score} for the dense model, and no number.")
        allowed = allowed_widths(context.student, limits)
        return cheapest_within(context, Search.start(context, allowed), self.value)


class Lasso(NumericTarget):
    """The paper's procedure, for the layers that have no ratio of their own."""

    keyword, interval, in_half = "lam_ratio", "(0, 1)", False

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:
        if fit.selection != FitOptions.selection:
            raise ArgumentError(
                f"`selection` cannot be honoured: `{self.keyword}` is the plain lasso."
            )

    def search(self, context: Context, limits: Limits) -> Candidate:
        student = context.student
        allowed = allowed_widths(student, limits)
        options = dict(enumerate(allowed.options))
        free = {i: own for i, own in options.items() if len(own) > 1 and i not in allowed.pooled}
        others = [own[:1] if i in free else own for i, own in options.items()]
        # The paper's lasso knows neither of statistics that change nor of widths that are tied.
        tied = np.bincount(student.leaders) > 1
        free = {
            i: own for i, own in free.items() if not (student.layers[i].is_normalised or tied[i])
        }
        start = Search.start(context, replace(allowed, options=others)).for_ratios()
        sweep = context.sweep
        candidate = compress(
            start,
            free,
            self.value,
            student,
            context.calibration,
            sweep.ranks,
            sweep.selector.solver,
        )
        if candidate.cost > (1 + _COST_ROUNDING) * context.reconstructor.cost_limit:
            share = candidate.cost / context.teacher.cost
            raise InfeasibleError(
                f"With `{self.keyword}` the cost would be {share:.4g} of the dense model's, above "
                "`max_cost_ratio`. The theorem bounds it for homogeneous layers only: pass "
                "homogeneous_only=True, or max_cost_ratio=None."
            )
        return measure_candidate(
            replace(candidate, exact=self.value == 0), student, context.validation
        )


class Exact(Lasso):
    """The lasso in the limit of λ = 0."""

    keyword, interval = "exact", "[0, 0]"

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:
        super().check(fit, recovery, scoring)
        if recovery.recover:
            raise ArgumentError("`recover` cannot be honoured: it would undo what `exact` keeps.")


@dataclass(frozen=True)
class GivenNeurons(Target):
    """The neurons that someone else has chosen to keep, by the names of their layers."""

    kept: Mapping[str, Tensor]

    def search(self, context: Context, limits: Limits) -> Candidate:
        narrowed = [x for x in context.student.layers if len(self.kept[x.name]) < x.width]
        choices = {layer: Choice(self.kept[layer.name]) for layer in narrowed}
        widths = {layer: len(choice.kept) for layer, choice in choices.items()}
        return context.reconstructor.candidate(Plan(widths, choices))


TARGETS = {
    kind.keyword: kind
    for kind in (Tolerance, Ratio, Macs, Parameters, Speedup, MaxDrop, Lasso, Exact)
}


def target_among(exact: bool, **values: Any) -> Target:
    """The one target that the pruner's keywords name."""
    check_choice("exact", exact, (True, False))
    values["exact"] = 0.0 if exact else None
    given = [TARGETS[keyword](value) for keyword, value in values.items() if value is not None]
    if len(given) > 1:
        named = " and ".join(target.keyword for target in given)
        raise ArgumentError(f"Pass one target at most, not {named}.")
    return given[0] if given else Tolerance(_DEFAULT_TOLERANCE)
