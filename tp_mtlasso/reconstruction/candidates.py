"""From a plan to a finished slim model that is under the cap on the cost, and its error."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
from torch import Tensor, nn

from tp_mtlasso.blocks.finding import Block, stand_ins_of
from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.norms import Spread, measure_spreads, restandardise
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.data.samples import leading
from tp_mtlasso.errors import ArgumentError, InfeasibleError
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.norms import masked_norms
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.cost import decayed_set, sum_of_squares
from tp_mtlasso.model.distance import Distance
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import Plan, Sweep, SweepResult
from tp_mtlasso.reconstruction.tuning import TUNING
from tp_mtlasso.regression.selection import Method
from tp_mtlasso.replacement.stand_ins import bypassing
from tp_mtlasso.size.size import Widths
from tp_mtlasso.solvers.backends import Solver
from tp_mtlasso.utils.arguments import check_choice, check_number


@dataclass(frozen=True)
class FitOptions:
    """The user's choices for selecting neurons and refitting layers.

    Attributes:
        max_cost_ratio: The cap on the weight-decay cost as a share of the dense model's, or None.
        repair: Whether the layers that lose no inputs are refitted too.
        selection: The method that chooses the neurons.
        solver: The solver of each lasso.
        rank_rtol: The relative tolerance of the ranks in the report.
    """

    max_cost_ratio: float | None = 1.0
    repair: bool = True
    selection: Method = "polished"
    solver: Solver = "newton"
    rank_rtol: float = 1e-3

    def __post_init__(self) -> None:
        if self.max_cost_ratio is not None:
            check_number("max_cost_ratio", self.max_cost_ratio, "(0, inf]")
        check_number("rank_rtol", self.rank_rtol, "(0, 1)")
        check_choice("selection", self.selection, get_args(Method))
        check_choice("solver", self.solver, get_args(Solver))
        if self.selection == "greedy" and self.solver != "newton":
            raise ArgumentError("`solver` cannot be honoured: selection='greedy' solves no lasso.")
        check_choice("repair", self.repair, (True, False))


@dataclass(frozen=True)
class Recovery:
    """What distillation did."""

    steps: int
    output_error_before: float
    signal_error_before: float


@dataclass(frozen=True)
class Candidate:
    """A slim model, held as a snapshot."""

    state: Snapshot
    layers: list[HiddenLayer]  # the student's, as they are after the cut
    sweep: SweepResult
    cost: float
    distance: Distance = field(default_factory=Distance)
    cap_bound: bool = False
    exact: bool = False  # whether it is meant to equal the teacher on the fitted samples
    losses: Mapping[HiddenLayer, Tensor] = field(default_factory=dict)  # expected, at each width
    warnings: tuple[str, ...] = ()
    ranks: Mapping[Factorable, int] = field(default_factory=dict)
    blocks: Sequence[Block] = ()  # that have gone
    recovery: Recovery | None = None
    speedup: float | None = None
    score: float | None = None

    def widths(self, student: Student) -> Widths:
        ranks = [self.ranks.get(layer, layer.width) for layer in student.factorable]
        blocks = [block not in self.blocks for block in student.blocks]
        return np.array([layer.width for layer in self.layers] + ranks + blocks, dtype=int)

    @property
    def error(self) -> float:
        """What candidates are compared by. NaN counts as the worst."""
        return math.inf if math.isnan(self.distance.held) else self.distance.held

    def commit(self) -> None:
        """Make it the model."""
        self.state.restore()


def measure_candidate(
    candidate: Candidate, student: Student, validation: Validation, batches: list[Any] | None = None
) -> Candidate:
    """Return `candidate` with its distance from the teacher, by default on the held-out samples."""
    with tentatively(student.model):
        candidate.state.restore()
        distance = validation.distance(batches or validation.samples.measured)
    return replace(candidate, distance=distance)


class Reconstructor:
    """Makes candidates from plans. Between its calls the student is as it was."""

    def __init__(
        self,
        student: Student,
        teacher: Teacher,
        calibration: Calibration,
        validation: Validation,
        sweep: Sweep,
        max_cost_ratio: float | None,
    ) -> None:
        self._student = student
        self._teacher = teacher
        self._calibration = calibration
        self._validation = validation
        self._sweep = sweep
        self._max_cost_ratio = max_cost_ratio

    @property
    def cost_limit(self) -> float:
        """The highest weight-decay cost that a candidate may have. It is infinite with no cap."""
        ratio = self._max_cost_ratio
        return math.inf if ratio is None else ratio * self._teacher.cost

    def check_memory(self, losing_inputs: Collection[nn.Module]) -> None:
        """Raise if a plan that cuts inputs of these modules could not be refitted in memory."""
        sites = self._sweep.sites(losing_inputs)
        is_capped = self._max_cost_ratio is not None
        shared = self._sweep.sharing_inputs(sites, losing_inputs, penalised=is_capped)
        self._calibration.memory.check(sites, shared)

    def candidate(self, plan: Plan) -> Candidate:
        """Cut and refit as `plan` says, under the cap, and return the measured slim model."""
        candidate = self._built(plan)
        if candidate.cost > self.cost_limit:
            plan = replace(plan, choices=candidate.sweep.choices)
            del candidate  # It holds a copy of the weights.
            candidate = self._capped(plan)
        return measure_candidate(candidate, self._student, self._validation)

    def dense_candidate(self) -> Candidate:
        """Return the dense model as a measured candidate, neither cut nor rebalanced."""
        student = self._student
        dense = Candidate(student.original, student.layers, SweepResult(), self._teacher.cost)
        return measure_candidate(dense, student, self._validation)

    def _built(self, plan: Plan) -> Candidate:
        student, probe = self._student, self._calibration.samples.probe
        with tentatively(student.model):
            result = self._sweep(plan)
            dense = self._dense_spreads if result.errors else {}
            with bypassing(stand_ins_of(plan.blocks)):
                with bypassing(masked_norms(result.supports)):
                    spreads = self._spreads(student.run) if dense else {}
                for name, spread in spreads.items():
                    norm = student.model.get_submodule(name)
                    restandardise(norm, spread, dense[name], student.frozen)
                layers = student.cut(student.layers, result.supports, probe)
            if plan.ranks or plan.blocks:
                student.restructure(plan.ranks, plan.blocks, probe)
            student.edit.round_off()
            if not result.errors and student.cost() > self._teacher.cost:
                # Nothing was cut, and rebalancing gained less than it rounded.
                student.original.restore()
            state, cost = Snapshot(student.model), student.cost()
            return Candidate(state, layers, result, cost, ranks=plan.ranks, blocks=plan.blocks)

    def _capped(self, plan: Plan) -> Candidate:
        """The refit with about the least penalty on the kept weights that brings the cost down."""
        if held := self._offsets():
            plan = replace(plan, held=held)
            if (unpenalised := self._built(plan)).cost <= self.cost_limit:
                return unpenalised
            del unpenalised
        costs = []

        def within_cap(ridge: float) -> Candidate | None:
            candidate = self._built(replace(plan, ridge=ridge))
            costs.append(candidate.cost)
            return candidate if candidate.cost <= self.cost_limit else None

        low = TUNING.cap_ridges[0] / 10
        for high in TUNING.cap_ridges:
            if (candidate := within_cap(high)) is not None:
                break
            low = high
        else:
            raise InfeasibleError(
                f"No refit at these widths costs less than {min(costs) / self._teacher.cost:.3g} "
                f"of the dense model, and `max_cost_ratio` is {self._max_cost_ratio}. Raise it, "
                "pass None, or prune more."
            )
        for _ in range(TUNING.cap_bisections):
            middle = math.sqrt(low * high)
            if (trial := within_cap(middle)) is not None:
                high, candidate = middle, trial
            else:
                low = middle
        return replace(candidate, cap_bound=True)

    def _offsets(self) -> frozenset[Tensor]:
        """A bias that is most of the cost, as a regression's mean is. No ridge should move it."""
        decayed = decayed_set(self._student.model, self._student.decayed)
        biases = (parameter for parameter in decayed if parameter.dim() == 1)
        return frozenset(bias for bias in biases if 2 * sum_of_squares(bias) > self._teacher.cost)

    @cached_property
    def _dense_spreads(self) -> dict[str, Spread]:
        with self._teacher.layer_weights.active():
            spreads = self._spreads(self._teacher.run)
        return {name: s.of(self._teacher.kept_outputs.get(name)) for name, s in spreads.items()}

    def _spreads(self, run: Runner) -> dict[str, Spread]:
        batches = leading(self._calibration.samples.fit, TUNING.norm_samples)
        return measure_spreads(run, batches, self._calibration.processes)
