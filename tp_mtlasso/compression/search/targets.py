"""What a user can ask for. Each target is a class that searches for the model which meets it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import numpy as np
from torch import Tensor

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import (
    Candidate,
    FitOptions,
    measure_candidate,
)
from tp_mtlasso.compression.reconstruction.paper import compress
from tp_mtlasso.compression.reconstruction.scoring import ScoringOptions
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Plan
from tp_mtlasso.compression.recovery.distillation import RecoveryOptions
from tp_mtlasso.compression.search.max_drop import find_cheapest_within
from tp_mtlasso.compression.search.quality import QualitySearch
from tp_mtlasso.compression.search.search import Search
from tp_mtlasso.compression.search.speed import SpeedSearch
from tp_mtlasso.compression.search.tolerance import find_narrowest_within
from tp_mtlasso.compression.search.widths import Limits, find_allowed_widths
from tp_mtlasso.compression.timing.clocks import INT8_WIDTH_STEP
from tp_mtlasso.errors import ArgumentError, InfeasibleError
from tp_mtlasso.model.metrics.criterion import Quality
from tp_mtlasso.numerics.regression.selection import Choice
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.size import Size, Widths
from tp_mtlasso.utils.arguments import check_choice, check_number

_DEFAULT_TOLERANCE = 0.01
# At the paper's optimum the cost equals the dense model's, up to this rounding error.
_COST_ROUNDING = 1e-6


class Target(ABC):
    """A goal for one pruning step, with the search for a model that meets it.

    Attributes:
        keyword: The pruner's keyword for this target, or "" if users cannot ask for it.
        iterative: Whether `iterative_steps` can approach the target gradually.
        chooses_where_to_cut: Whether the search decides where to cut, and so may factorise layers.
        allows_half_precision: Whether weight matrices may stay in half precision in the search.
    """

    keyword: ClassVar[str] = ""
    iterative: ClassVar[bool] = False
    chooses_where_to_cut: ClassVar[bool] = False
    allows_half_precision: ClassVar[bool] = True

    @property
    def ratio(self) -> float | None:
        """The share of each layer that is removed, or None if only the search can tell."""
        return None

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:  # noqa: B027
        """Raise if this target conflicts with the user's other options."""

    @abstractmethod
    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return a slim model that meets this target, leaving the student unchanged."""


@dataclass(frozen=True)
class NumericTarget(Target):
    """A target that is one number, `value`, which must lie in the class's `interval`."""

    interval: ClassVar[str]
    value: float

    def __post_init__(self) -> None:
        """Raise `ArgumentError` unless `value` is a number in `interval`."""
        check_number(self.keyword, self.value, self.interval)


class Tolerance(NumericTarget):
    """The target of the fewest parameters with an output error of at most `value`."""

    keyword, interval, chooses_where_to_cut = "tolerance", "(0, inf)", True

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the smallest candidate found whose output error is within the tolerance."""
        allowed = find_allowed_widths(context.student, _follow_kernels(limits, context))
        return find_narrowest_within(context, Search.start(context, allowed), self.value)


class Ratio(NumericTarget):
    """The target of removing the share `value` of the hidden layers' neurons."""

    keyword, interval, iterative = "pruning_ratio", "[0, 1)", True

    @property
    def ratio(self) -> float:
        """The share of the neurons that is removed."""
        return self.value

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the candidate cut by this ratio, in every layer without a ratio of its own."""
        allowed = find_allowed_widths(context.student, limits, self.value)
        return Search.start(context, allowed).build_for_ratios()


class Budget(NumericTarget):
    """The target of keeping the share `value` of a count, such as MACs or parameters.

    The budget is spent by sensitivity, unless uniform widths measure better.
    """

    interval, iterative, chooses_where_to_cut = "(0, 1]", True, True
    unit: ClassVar[str]  # what is counted, for messages

    @abstractmethod
    def size(self, sizes: Sizes) -> Size:
        """Return the one of the model's counts that this budget limits."""

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the most accurate candidate found within this iterative step's budget."""
        student = context.student
        allowed, size = find_allowed_widths(student, limits), self.size(student.sizes)
        share = 1 - limits.share_due(1 - self.value)
        budget = self.size(limits.first or student.sizes).total * share * (1 + 1e-12)
        # An impossible budget should fail before the slow measurements.
        self._check_reach(student, allowed.options, budget)
        search = Search.start(context, allowed)
        self._check_reach(student, options := search.options_after_global_ratios(), budget)

        def fits(widths: Widths) -> bool:
            return size(widths) <= budget

        return search.build_best_within(fits, options, size)

    def _check_reach(self, student: Student, options: list[Widths], budget: float) -> None:
        """Raise `InfeasibleError` if even the narrowest widths in `options` exceed `budget`."""
        least = self.size(student.sizes)(np.array([choices[-1] for choices in options], dtype=int))
        if least > budget:
            reasons = [*student.skipped.items(), *student.intact_reasons.items()][:3]
            raise InfeasibleError(
                f"`{self.keyword}` allows {budget:,.0f} {self.unit}, but the narrowest model has "
                f"{least:,.0f}, which is {least / self.size(student.sizes).total:.2g} of them. "
                "Raise the target, or relax `ignored_layers`, `max_pruning_ratio` or `round_to`."
                + "".join(f" {name!r} is skipped: {why}." for name, why in reasons)
            )


class Macs(Budget):
    """The target of keeping a share of the multiply-accumulates (MACs)."""

    keyword, unit = "target_macs", "MACs"

    def size(self, sizes: Sizes) -> Size:
        """Return the model's MACs as a function of its widths."""
        return sizes.macs


class Parameters(Budget):
    """The target of keeping a share of the parameters."""

    keyword, unit = "target_params", "parameters"

    def size(self, sizes: Sizes) -> Size:
        """Return the model's parameter count as a function of its widths."""
        return sizes.parameters


class Speedup(NumericTarget):
    """The target of being measured at `value` times the speed of the dense model."""

    keyword, interval, chooses_where_to_cut = "speedup", "(1, inf)", True
    allows_half_precision = False  # The models that it times are exported.

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the most accurate candidate found that is measured to reach the speed-up."""
        return SpeedSearch(context, limits).find_best(self.value)


@dataclass(frozen=True)
class Grade(Target):
    """The target of the fastest model whose verdict is at least `value`."""

    keyword, chooses_where_to_cut, allows_half_precision = "quality", True, False
    value: Quality

    def __post_init__(self) -> None:
        """Raise `ArgumentError` unless `value` is a grade that can be asked for."""
        check_choice(self.keyword, self.value, get_args(Quality))

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the fastest candidate found that is measured to be good enough."""
        return QualitySearch(context, limits, self.value).find_fastest()


class MaxDrop(NumericTarget):
    """The target of the fewest MACs with a drop of at most `value` in the user's score."""

    keyword, interval, chooses_where_to_cut = "max_drop", "[0, inf)", True

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:
        """Raise `ArgumentError` if the user gave no `evaluate` function."""
        if scoring.evaluate is None:
            raise ArgumentError("`max_drop` needs `evaluate`, a function that scores a model.")

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the candidate with the fewest MACs found whose score is within the drop."""
        if not math.isfinite(score := context.scorer.dense_score or 0.0):
            raise ArgumentError(
                f"`evaluate` gives {score} for the dense model. It must return a finite number."
            )
        allowed = find_allowed_widths(context.student, _follow_kernels(limits, context))
        return find_cheapest_within(context, Search.start(context, allowed), self.value)


class Lasso(NumericTarget):
    """The paper's multi-task lasso, with `value` as its relative penalty `lam_ratio`.

    It applies to the layers that have no ratio of their own.
    """

    keyword, interval, allows_half_precision = "lam_ratio", "(0, 1)", False

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:
        """Raise `ArgumentError` if the user chose a `selection` other than the default."""
        if fit.selection != FitOptions.selection:
            raise ArgumentError(
                f"`selection` cannot be honoured: `{self.keyword}` is the plain lasso."
            )

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Apply any fixed ratios, and return the candidate with the other layers cut by the lasso.

        Raises:
            InfeasibleError: The result's weight-decay cost is above `max_cost_ratio`.
        """
        student = context.student
        allowed = find_allowed_widths(student, limits)
        options = dict(enumerate(allowed.options))
        free = {
            i: choices
            for i, choices in options.items()
            if len(choices) > 1 and i not in allowed.pooled
        }
        others = [choices[:1] if i in free else choices for i, choices in options.items()]
        # The paper's lasso handles neither norms whose statistics change nor tied widths.
        tied = np.bincount(student.leaders) > 1
        free = {
            i: choices
            for i, choices in free.items()
            if not (student.layers[i].is_normalised or tied[i])
        }
        start = Search.start(context, replace(allowed, options=others)).build_for_ratios()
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
    """The lasso in the limit of λ = 0, which keeps the outputs on the fitted samples."""

    keyword, interval = "exact", "[0, 0]"

    def check(self, fit: FitOptions, recovery: RecoveryOptions, scoring: ScoringOptions) -> None:
        """Raise `ArgumentError` if the user asked for recovery or another `selection`."""
        super().check(fit, recovery, scoring)
        if recovery.recover:
            raise ArgumentError("`recover` cannot be honoured: it would undo what `exact` keeps.")


@dataclass(frozen=True)
class GivenNeurons(Target):
    """The target of keeping given neurons: `kept` has their indices, by layer name."""

    kept: Mapping[str, Tensor]

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the candidate that is refitted on exactly the given neurons."""
        narrowed = [x for x in context.student.layers if len(self.kept[x.name]) < x.width]
        choices = {layer: Choice(self.kept[layer.name]) for layer in narrowed}
        widths = {layer: len(choice.kept) for layer, choice in choices.items()}
        return context.reconstructor.build_candidate(Plan(widths, choices))


def _follow_kernels(limits: Limits, context: Context) -> Limits:
    """Return `limits` with the integer kernels' step under int8, unless they have a step."""
    step = INT8_WIDTH_STEP if context.shipper.options.int8 else None
    return replace(limits, round_to=limits.round_to or step)


TARGETS: dict[str, Callable[[Any], Target]] = {
    kind.keyword: kind
    for kind in (Grade, Tolerance, Ratio, Macs, Parameters, Speedup, MaxDrop, Lasso, Exact)
}


def choose_target(exact: bool, **values: Any) -> Target:
    """Return the target that the pruner's keywords ask for, or else the default tolerance.

    `values` maps each target's keyword to the user's number, or to None if it was not given.

    Raises:
        ArgumentError: Several targets were given, or a value is out of range.
    """
    check_choice("exact", exact, (True, False))
    values["exact"] = 0.0 if exact else None
    given = [TARGETS[keyword](value) for keyword, value in values.items() if value is not None]
    if len(given) > 1:
        named = " and ".join(target.keyword for target in given)
        raise ArgumentError(f"Pass one target at most, not {named}.")
    return given[0] if given else Tolerance(_DEFAULT_TOLERANCE)
