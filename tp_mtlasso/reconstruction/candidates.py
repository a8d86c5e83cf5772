"""From a plan to a finished slim model that is under the cap on the cost, and its error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from tp_mtlasso.blocks.finding import Block, stand_ins_of
from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.norms import Spread, measure_spreads, restandardise
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.config import Settings
from tp_mtlasso.data.samples import leading
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.norms import masked_norms
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.cost import decayed_set, sum_of_squares
from tp_mtlasso.model.distance import Distance
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.reconstruction.ranks import Ranks
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import NORM_SAMPLES, Plan, Sweep, SweepResult
from tp_mtlasso.regression.selection import Selector
from tp_mtlasso.replacement.stand_ins import bypassing
from tp_mtlasso.size.size import Widths
from tp_mtlasso.utils.arguments import as_number

_RIDGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e4)
_BISECTIONS = 2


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


class Reconstructor:
    """Makes candidates. Between its calls the student is as it was."""

    def __init__(
        self,
        student: Student,
        teacher: Teacher,
        calibration: Calibration,
        validation: Validation,
        settings: Settings,
    ) -> None:
        self.student, self.teacher, self.validation = student, teacher, validation
        selector, ranks = Selector(settings.selection, settings.solver), Ranks(settings.rank_rtol)
        self.sweep = Sweep(student, teacher, calibration, selector, ranks, settings.repair)
        self.settings, self.max_cost_ratio = settings, settings.max_cost_ratio
        self.dense_score = self._score(student.original)  # now, so that a fault in it shows early

    @property
    def cost_limit(self) -> float:
        return math.inf if self.max_cost_ratio is None else self.max_cost_ratio * self.teacher.cost

    def candidate(self, plan: Plan) -> Candidate:
        candidate = self._built(plan)
        if candidate.cost > self.cost_limit:
            plan = replace(plan, choices=candidate.sweep.choices)
            del candidate  # which holds a copy of the weights
            candidate = self._capped(plan)
        return self.measured(candidate)

    def measured(self, candidate: Candidate, batches: list[Any] | None = None) -> Candidate:
        """With its distance on `batches`, or on the samples set aside."""
        with tentatively(self.student.model):
            candidate.state.restore()
            distance = self.validation.distance(batches or self.validation.samples.measured)
        return replace(candidate, distance=distance)

    def scored(self, candidate: Candidate) -> Candidate:
        """With what the user's `evaluate` makes of it, if there is one."""
        return replace(candidate, score=self._score(candidate.state))

    def _score(self, state: Snapshot) -> float | None:
        if (evaluate := self.settings.evaluate) is None:
            return None
        with tentatively(self.student.model):
            state.restore()
            with self.student.edit.lent() as model:
                score = as_number("evaluate", evaluate(model))
        return self.sweep.calibration.processes.gather(score)[0]

    def unchanged(self) -> Candidate:
        """The dense model, not even rebalanced."""
        student = self.student
        return self.measured(
            Candidate(student.original, student.layers, SweepResult(), self.teacher.cost)
        )

    def _built(self, plan: Plan) -> Candidate:
        student, probe = self.student, self.validation.samples.probe
        with tentatively(student.model):
            result = self.sweep(plan)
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
            if not result.errors and student.cost() > self.teacher.cost:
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

        low = _RIDGES[0] / 10
        for high in _RIDGES:
            if (candidate := within_cap(high)) is not None:
                break
            low = high
        else:
            raise InfeasibleError(
                f"No refit at these widths costs less than {min(costs) / self.teacher.cost:.3g} of "
                f"the dense model, and `max_cost_ratio` is {self.max_cost_ratio}. Raise it, pass "
                "None, or prune more."
            )
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            if (trial := within_cap(middle)) is not None:
                high, candidate = middle, trial
            else:
                low = middle
        return replace(candidate, cap_bound=True)

    def _offsets(self) -> frozenset[Tensor]:
        """A bias that is most of the cost, as a regression's mean is. No ridge should move it."""
        decayed = decayed_set(self.student.model, self.student.decayed)
        biases = (parameter for parameter in decayed if parameter.dim() == 1)
        return frozenset(bias for bias in biases if 2 * sum_of_squares(bias) > self.teacher.cost)

    @cached_property
    def _dense_spreads(self) -> dict[str, Spread]:
        with self.teacher.layer_weights.active():
            spreads = self._spreads(self.teacher.run)
        return {name: s.of(self.teacher.kept_outputs.get(name)) for name, s in spreads.items()}

    def _spreads(self, run: Runner) -> dict[str, Spread]:
        batches = leading(self.validation.samples.fit, NORM_SAMPLES)
        return measure_spreads(run, batches, self.sweep.calibration.processes)
