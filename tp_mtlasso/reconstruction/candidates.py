"""From a plan to a finished slim model that is under the cap on the cost, and its error."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tp_mtlasso.calibration.norms import restandardise
from tp_mtlasso.errors import InfeasibleError, ModelError
from tp_mtlasso.graph.layer import HiddenLayer, Supports, cut
from tp_mtlasso.graph.trials import rounding_tolerance
from tp_mtlasso.model.calling import outcome_of
from tp_mtlasso.model.outputs import output_error
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.sweep import Plan, Swept, sweep
from tp_mtlasso.search.allocation import Widths
from tp_mtlasso.search.sensitivity import Survey

_RIDGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e4)
_BISECTIONS = 2


@dataclass(frozen=True)
class Outcome:
    """A slim model, held as a snapshot."""

    state: Snapshot
    layers: list[HiddenLayer]  # the job's, as they are after the cut
    swept: Swept
    cost: float
    error: float = math.nan
    cap_bound: bool = False

    @property
    def widths(self) -> Widths:
        return np.array([layer.width for layer in self.layers], dtype=int)


def cost_limit(job: Job) -> float:
    ratio = job.settings.max_cost_ratio
    return math.inf if ratio is None else ratio * job.cost_before


def attempt(job: Job, plan: Plan, survey: Survey) -> Outcome:
    """Carry out `plan`. The model itself is left as it is."""
    outcome = _carried_out(job, plan, survey)
    if outcome.cost > cost_limit(job):
        plan = replace(plan, choices=outcome.swept.choices)
        del outcome  # which holds a copy of the weights
        outcome = _capped(job, plan, survey)
    return judged(job, outcome)


def judged(job: Job, outcome: Outcome) -> Outcome:
    with tentatively(job.model):
        outcome.state.restore()
        return replace(outcome, error=job.referee.error(job.samples.measured))


def checked_cut(job: Job, layers: list[HiddenLayer], supports: Supports) -> list[HiddenLayer]:
    """Cut what has been masked, rebalance, and make sure that neither changed the outputs."""
    masked = job.run(job.samples.probe)
    layers = cut(job.model, layers, supports)
    job.balance(layers)
    apart = outcome_of(lambda: output_error(job.run, job.samples.probe, masked))
    if isinstance(apart, Exception) or not apart <= 10 * rounding_tolerance(job.model):
        widths = {layer.name: len(kept) * layer.unit for layer, kept in supports.items()}
        what = f"fails ({apart})" if isinstance(apart, Exception) else f"is off by {apart:.2g}"
        raise ModelError(
            f"Cut to the widths {widths}, the model {what}, although trial cuts went well. Its "
            "forward may depend on a width, as `squeeze()` does at one: set `max_pruning_ratio` "
            "or `round_to`, or put the layer in `ignored_layers`."
        )
    return layers


def _carried_out(job: Job, plan: Plan, survey: Survey) -> Outcome:
    with tentatively(job.model):
        swept = sweep(job, plan, survey)
        if swept.errors:
            for name, spread in job.spreads(job.run).items():
                norm = job.model.get_submodule(name)
                restandardise(norm, spread, job.dense_spreads[name], job.bench.frozen)
        layers = checked_cut(job, job.layers, swept.supports)
        job.bench.round_off()
        if not swept.errors and job.cost() > job.cost_before:
            job.original.restore()  # nothing was cut, and rebalancing gained less than it rounded
        return Outcome(Snapshot(job.model), layers, swept, job.cost())


def _capped(job: Job, plan: Plan, survey: Survey) -> Outcome:
    """The refit with about the least penalty on the kept weights that brings the cost down."""
    costs = []

    def within_cap(ridge: float) -> Outcome | None:
        outcome = _carried_out(job, replace(plan, ridge=ridge), survey)
        costs.append(outcome.cost)
        return outcome if outcome.cost <= cost_limit(job) else None

    low = _RIDGES[0] / 10
    for high in _RIDGES:
        if (outcome := within_cap(high)) is not None:
            break
        low = high
    else:
        raise InfeasibleError(
            f"No refit at these widths costs less than {min(costs) / job.cost_before:.3g} of the "
            f"dense model, and `max_cost_ratio` is {job.settings.max_cost_ratio}. Raise it, pass "
            "None, or prune more."
        )
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        if (trial := within_cap(middle)) is not None:
            high, outcome = middle, trial
        else:
            low = middle
    return replace(outcome, cap_bound=True)
