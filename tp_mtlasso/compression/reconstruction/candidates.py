"""Turning a plan of cuts into a measured slim model whose weight-decay cost is under the cap."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.norms import NormInputStatistics, measure_norm_inputs, restandardise
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Plan, Sweep, SweepResult
from tp_mtlasso.compression.reconstruction.tuning import TUNING
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.errors import ArgumentError, InfeasibleError
from tp_mtlasso.io.onnx.int8.file import Int8File
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.distance import Distance
from tp_mtlasso.model.cost import decayed_set, sum_of_squares
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.replacement.stand_ins import bypassing
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.numerics.regression.selection import Method
from tp_mtlasso.numerics.solvers.backends import Solver
from tp_mtlasso.structure.blocks import Block, stand_ins_of
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.norms import masked_norms
from tp_mtlasso.structure.size import Widths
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
            raise ArgumentError(
                "`solver` cannot be honoured: selection='greedy' solves no lasso. Leave `solver` "
                "out, or choose another `selection`."
            )
        check_choice("repair", self.repair, (True, False))


@dataclass(frozen=True)
class Recovery:
    """The number of distillation steps taken, and the slim model's errors before them."""

    steps: int
    output_error_before: float
    signal_error_before: float


@dataclass(frozen=True)
class Trial:
    """One model that a search by the verdict tried, as it measured on the validation samples.

    Attributes:
        kind: "int8 alone", "cut", or "recovered" for a cut that was then distilled.
        macs: Its share of the dense model's MACs.
        speedup: Its measured speed-up.
        measure: The measure that decides its grade.
    """

    kind: str
    macs: float
    speedup: float
    measure: Measure


@dataclass(frozen=True)
class Candidate:
    """One possible slim model, stored as a snapshot, with what is known about it.

    Attributes:
        state: The slim model's modules and weights.
        layers: The student's hidden layers as they are after the cut.
        sweep: The neurons that were kept, and the error of each refitted layer.
        cost: The weight-decay cost.
        distance: The measured error of the outputs against the teacher's.
        cap_bound: Whether the refit needed a ridge penalty to get under the cap on the cost.
        exact: Whether the model is meant to equal the teacher on the fitted samples.
        losses: The predicted loss of each hidden layer at each of its widths.
        warnings: Messages for the user, should this candidate be chosen.
        ranks: The rank of each layer that was factorised.
        blocks: The residual blocks that were removed.
        recovery: What distillation did, or None if there was none.
        file: The int8 file that would ship, or None. With one, the distance, the speed-up and the
            score are those of the file.
        speedup: The dense model's latency over this one's, or None if it was not timed.
        score: The result of the user's `evaluate`, or None if it was not called.
        trials: All the models that the search tried, if it went by the verdict.
        is_final: Whether the search has judged these very weights, so no recovery may follow.
    """

    state: Snapshot
    layers: list[HiddenLayer]
    sweep: SweepResult
    cost: float
    distance: Distance = field(default_factory=Distance)
    cap_bound: bool = False
    exact: bool = False
    losses: Mapping[HiddenLayer, Tensor] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    ranks: Mapping[Factorable, int] = field(default_factory=dict)
    blocks: Sequence[Block] = ()
    recovery: Recovery | None = None
    file: Int8File | None = None
    speedup: float | None = None
    score: float | None = None
    trials: tuple[Trial, ...] = ()
    is_final: bool = False

    def widths(self, student: Student) -> Widths:
        """Return the candidate's shape as one vector, in the order of `student.choosable`.

        It has each hidden layer's width, each factorable layer's rank, and 1 or 0 for each block
        that is kept or removed.
        """
        ranks = [self.ranks.get(layer, layer.width) for layer in student.factorable]
        blocks = [block not in self.blocks for block in student.blocks]
        return np.array([layer.width for layer in self.layers] + ranks + blocks, dtype=int)

    @property
    def is_dense(self) -> bool:
        """Whether nothing was cut or refitted, so that it computes what the dense model does."""
        return not (self.sweep.errors or self.sweep.choices or self.ranks or self.blocks)

    @property
    def error(self) -> float:
        """The output error by which candidates are compared. NaN counts as infinite."""
        return math.inf if math.isnan(self.distance.bounded_error) else self.distance.bounded_error

    def commit(self) -> None:
        """Load this candidate's modules and weights into the student model, in place."""
        self.state.restore()


def measure_candidate(
    candidate: Candidate, student: Student, validation: Validation, batches: list[Any] | None = None
) -> Candidate:
    """Return `candidate` with its distance from the teacher, by default on the held-out samples."""
    with tentatively(student.model):
        candidate.state.restore()
        if candidate.file is not None:
            validation = validation.of_file(candidate.file.open())
        distance = validation.measure_distance(batches or validation.samples.measured)
    return replace(candidate, distance=distance)


class Reconstructor:
    """A builder of candidates from plans. Each call leaves the student model unchanged."""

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
        sites = self._sweep.sites_to_refit(losing_inputs)
        is_capped = self._max_cost_ratio is not None
        shared = self._sweep.group_shared_inputs(sites, losing_inputs, penalised=is_capped)
        self._calibration.memory.check(sites, shared)

    def build_candidate(self, plan: Plan) -> Candidate:
        """Cut and refit as `plan` says, under the cap, and return the measured slim model."""
        candidate = self._build(plan)
        if candidate.cost > self.cost_limit:
            plan = replace(plan, choices=candidate.sweep.choices)
            del candidate  # It holds a copy of the weights.
            candidate = self._build_under_cap(plan)
        return measure_candidate(candidate, self._student, self._validation)

    def dense_candidate(self) -> Candidate:
        """Return the dense model as a measured candidate, neither cut nor rebalanced."""
        student = self._student
        dense = Candidate(student.original, student.layers, SweepResult(), self._teacher.cost)
        # It is the teacher, so one batch shows its errors as well as all would.
        batches = self._calibration.samples.measured[:1]
        return measure_candidate(dense, student, self._validation, batches)

    def _build(self, plan: Plan) -> Candidate:
        """Refit and cut as `plan` says, and return a candidate whose error is not yet measured.

        The cap on the cost is not enforced here, and the student model is restored afterwards.
        """
        student, probe = self._student, self._calibration.samples.probe
        with tentatively(student.model):
            result = self._sweep(plan)
            dense = self._dense_norm_statistics if result.errors else {}
            with bypassing(stand_ins_of(plan.blocks)):
                with bypassing(masked_norms(result.supports)):
                    statistics = self._measure_norm_statistics(student.run) if dense else {}
                for name, current in statistics.items():
                    norm = student.model.get_submodule(name)
                    restandardise(norm, current, dense[name], student.frozen)
                layers = student.cut(student.layers, result.supports, probe)
            if plan.ranks or plan.blocks:
                student.restructure(plan.ranks, plan.blocks, probe)
            student.transaction.round_off()
            if not result.errors and student.cost() > self._teacher.cost:
                # Nothing was cut, and rounding added more cost than rebalancing had saved.
                student.original.restore()
            state, cost = Snapshot(student.model), student.cost()
            return Candidate(state, layers, result, cost, ranks=plan.ranks, blocks=plan.blocks)

    def _build_under_cap(self, plan: Plan) -> Candidate:
        """Return the candidate with about the smallest ridge penalty that meets the cost cap.

        Raises:
            InfeasibleError: Even the largest penalty leaves the cost above the cap.
        """
        if biases := self._find_dominant_biases():
            plan = replace(plan, fixed_biases=biases)
            if (unpenalised := self._build(plan)).cost <= self.cost_limit:
                return unpenalised
            del unpenalised
        costs = []

        def build_if_under_cap(ridge: float) -> Candidate | None:
            candidate = self._build(replace(plan, ridge=ridge))
            costs.append(candidate.cost)
            return candidate if candidate.cost <= self.cost_limit else None

        low = TUNING.cap_ridges[0] / 10
        for high in TUNING.cap_ridges:
            if (candidate := build_if_under_cap(high)) is not None:
                break
            low = high
        else:
            raise InfeasibleError(
                f"No refit at these widths costs less than {min(costs) / self._teacher.cost:.3g} "
                "of the dense model's weight-decay cost, and `max_cost_ratio` is "
                f"{self._max_cost_ratio}. Raise it, pass None, or prune more."
            )
        for _ in range(TUNING.cap_bisections):
            middle = math.sqrt(low * high)
            if (trial := build_if_under_cap(middle)) is not None:
                high, candidate = middle, trial
            else:
                low = middle
        return replace(candidate, cap_bound=True)

    def _find_dominant_biases(self) -> frozenset[Tensor]:
        """Return any bias that alone makes up over half of the dense model's weight-decay cost.

        The output bias of a regression model whose targets have a large mean is an example. A
        penalised refit must leave such a bias unchanged.
        """
        decayed = decayed_set(self._student.model, self._student.decayed)
        biases = (parameter for parameter in decayed if parameter.dim() == 1)
        return frozenset(bias for bias in biases if 2 * sum_of_squares(bias) > self._teacher.cost)

    @cached_property
    def _dense_norm_statistics(self) -> dict[str, NormInputStatistics]:
        """The statistics of each BatchNorm's input in the teacher, by the module's name."""
        with self._teacher.layer_weights.active():
            statistics = self._measure_norm_statistics(self._teacher.run)
        return {
            name: s.select(self._teacher.kept_outputs.get(name)) for name, s in statistics.items()
        }

    def _measure_norm_statistics(self, run: Runner) -> dict[str, NormInputStatistics]:
        """Run a model on a few samples, and return each BatchNorm's input statistics by name."""
        batches = take_first_batches(self._calibration.samples.fit, TUNING.norm_samples)
        return measure_norm_inputs(run, batches, self._calibration.processes)
