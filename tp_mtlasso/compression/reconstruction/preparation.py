"""The five jobs that come before a search. None of them changes the model.

They split the samples, plan the memory, trace the model, select the hidden layers that can be
narrowed, and describe the student. `pipeline.analyse` runs them in order.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from tp_mtlasso.calibration.influence import measure_influence
from tp_mtlasso.calibration.memory.activations import Activations, run_and_measure_memory
from tp_mtlasso.calibration.memory.limit import HeapTrimmer, default_limit
from tp_mtlasso.calibration.memory.plan import MemoryPlan, Overhead
from tp_mtlasso.calibration.routing import find_rarely_used_experts
from tp_mtlasso.calibration.sequential.schedule import Schedule, make_schedule
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import Samples, arrange_samples
from tp_mtlasso.data.shortening import recording_calls, shorten_sequences
from tp_mtlasso.data.splitting.division import Uses
from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.comparison.distance import ErrorFn, check_error_fn
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.outputs.tensors import side_outputs
from tp_mtlasso.model.state import Snapshot
from tp_mtlasso.model.tasks.schema import OutputSchema
from tp_mtlasso.model.transaction import Transaction
from tp_mtlasso.structure.blocks import find_blocks
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.fusing import FusingTrials
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.factors import Factorable, find_factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.peers import tie_peer_widths, without_peers
from tp_mtlasso.structure.graph.structure import Scope, Structure, find_structure
from tp_mtlasso.structure.graph.tracing import saving_shapes
from tp_mtlasso.structure.stock import UNDESCRIBED, stock_blocks, stock_layers
from tp_mtlasso.utils.units import parse_limit


def join_processes(model: nn.Module, distributed: bool, seed: int) -> Processes:
    """Return the ranks that share the work, after checking that their models and seeds agree."""
    processes = Processes.current(distributed, device_of(model))
    if not processes.are_consistent(model, seed):
        raise ModelError(
            "The ranks differ in their models or in `seed`. Load one checkpoint in all of them "
            "(including BatchNorm statistics), or pass distributed=False."
        )
    return processes


def split_samples(
    dense: Runner,
    data: Data,
    seed: int,
    stated_task: TaskName | None,
    processes: Processes,
    uses: Uses,
) -> tuple[Samples, OutputSchema]:
    """Split the data into fitted and held-out samples, and infer the model's task from them."""
    samples = arrange_samples(dense, data, seed, processes, uses)
    schema = OutputSchema.of(dense, samples.first, samples.padding, stated_task)
    return samples, replace(schema, outputs=processes.gather(schema.outputs)[0])


@dataclass(frozen=True)
class ProbeRun:
    """The result of one forward pass on the probe, a batch of a few samples."""

    output: Any
    activations: Activations  # The memory that the pass took.
    route: list[nn.Module]  # The modules that were called, in order.


def run_probe(run: Runner, dense: Runner, samples: Samples) -> ProbeRun:
    """Run the model on the probe, and return its output, memory use and order of module calls.

    The memory use also covers the `dense` model, and the largest batch.
    """
    with recording_calls(run.model) as route:
        output, activations = run_and_measure_memory(run, samples.probe)
    if dense.model is not run.model or samples.largest is not None:
        largest = samples.probe if samples.largest is None else samples.largest
        activations = activations.or_else(run_and_measure_memory(dense, largest)[1])
    return ProbeRun(output, activations, route)


def find_unmeasured_outputs(output: Any, error_fn: ErrorFn | None) -> list[str]:
    """Return the names of the outputs that the error leaves out. Raise if `error_fn` is faulty."""
    if error_fn is None:
        return list(side_outputs(output))
    check_error_fn(error_fn, output)
    return []


class MemoryPlanner:
    """A builder of the memory plan, in stages, so that too large a model is refused early.

    It is made before the samples are split, since it takes the memory in use then as its baseline.
    """

    def __init__(
        self,
        transaction: Transaction,
        data: Data,
        memory_limit: float | str | None,
        processes: Processes,
    ) -> None:
        self._transaction = transaction
        self._example = data.example
        self._processes = processes
        default = default_limit(device_of(transaction.model), processes.count)
        self._limit = min(processes.gather(parse_limit(memory_limit) or default))
        self._aim = min(self._limit, transaction.half.nbytes or self._limit)
        self._heap = HeapTrimmer(self._aim - data.nbytes)  # The data is in memory already.

    def check_overhead(self, activations: Activations, samples: Samples) -> Overhead:
        """Return the memory that a step needs whatever it cuts. Raise if that exceeds the limit."""
        overhead = Overhead.of(self._transaction, activations, self._example, samples)
        overhead.check(self._limit, self._processes)
        return overhead

    def plan(
        self,
        overhead: Overhead,
        activations: Activations,
        samples: Samples,
        schedule: Schedule,
        layers: list[HiddenLayer],
    ) -> MemoryPlan:
        """Return the plan that divides the memory among the layers' regressions.

        They get what remains of the limit after `overhead` and a forward pass's `activations`. The
        size of each regression follows from `samples` and from the layer's entry in `schedule`.
        """
        return MemoryPlan(
            self._limit,
            self._aim,
            self._heap,
            overhead,
            activations,
            samples,
            self._processes,
            schedule.stops,
            layers,
        )


@dataclass(frozen=True)
class TracedModel:
    """A model, its groups of channels, and the order in which its layers run."""

    run: Runner
    example: Any  # The input that it was traced on.
    short_probe: Any  # The probe, shortened where that is possible, for trial cuts.
    structure: Structure
    schedule: Schedule
    fusing: FusingTrials


def trace_model(
    run: Runner, example: Any, samples: Samples, probe: ProbeRun, scope: Scope, *, in_half: bool
) -> TracedModel:
    """Trace the model, try a cut of each group, and find the order in which its layers run.

    `in_half` says that the matrices stayed in half precision, so tracing must save memory too.
    """
    short_probe = shorten_sequences(run, samples.probe, probe.route, samples.padding)
    with saving_shapes() if in_half else nullcontext():
        structure = find_structure(run, example, short_probe, scope)
    schedule = make_schedule(run, structure.sites.values(), samples, probe.output)
    return TracedModel(
        run, example, short_probe, structure, schedule, FusingTrials.of(run, short_probe)
    )


def select_layers(
    traced: TracedModel,
    samples: Samples,
    schema: OutputSchema,
    processes: Processes,
    *,
    must_reach_logits: bool,
    skip_rare_experts: bool,
    stock: bool,
) -> tuple[list[HiddenLayer], dict[str, str]]:
    """Return the hidden layers that may be narrowed, and why each other one may not, by name.

    Args:
        must_reach_logits: Skip the layers that affect only outputs which the error leaves out.
        skip_rare_experts: Skip the experts of a mixture that too few samples are routed to.
        stock: Skip the layers whose widths no transformers configuration can describe.
    """
    structure, model = traced.structure, traced.run.model
    skipped = structure.skipped | _find_layers_off_route(structure.layers, traced.schedule)
    skipped |= traced.fusing.explain_layers(structure.layers)
    if must_reach_logits:
        skipped |= _find_layers_missing_logits(traced, schema, samples.probe, processes)
    if skip_rare_experts:
        skipped |= find_rarely_used_experts(traced.run, structure, samples, processes)
    skipped |= without_peers(model, structure.layers, skipped)
    layers = tie_peer_widths(
        model, [layer for layer in structure.layers if layer.name not in skipped]
    )
    if stock:
        described = stock_layers(model, layers)
        names = {layer.name for layer in described}
        skipped |= {layer.name: UNDESCRIBED for layer in layers if layer.name not in names}
        layers = described
    return layers, skipped


def make_student(
    transaction: Transaction,
    traced: TracedModel,
    layers: list[HiddenLayer],
    skipped: dict[str, str],
    memory: MemoryPlan,
    scope: Scope,
) -> Student:
    """Return the student: the hidden `layers`, and any factorisations and blocks in `scope`."""
    model, run, trace = transaction.model, traced.run, traced.structure.trace
    example, probe = traced.example, traced.short_probe
    ignored = [*scope.ignored, *transaction.frozen]
    factorable, unfactorable = (
        _find_factorable_layers(traced, memory, ignored, scope.root_types)
        if scope.factorize
        else ([], {})
    )
    blocks, unremovable = find_blocks(run, probe, ignored) if scope.prune_blocks else ([], {})
    blocks, needed_to_fuse = traced.fusing.select_blocks(blocks)
    if scope.stock:
        blocks = stock_blocks(model, blocks)

    def retrace() -> list[HiddenLayer]:
        # A model that consisted of blocks alone may have no matrix layer left.
        is_empty = not any(map(find_adapter, model.modules()))
        return [] if is_empty else find_structure(run, example, probe, scope).layers

    return Student(
        run=run,
        transaction=transaction,
        decayed=scope.decayed,
        trace=trace,
        layers=layers,
        skipped=skipped,
        members=traced.structure.members,
        sizes=Sizes.of(trace, layers, count_samples(example), factorable, blocks),
        original=Snapshot(model),
        factorable=factorable,
        blocks=blocks,
        intact_reasons=unfactorable | unremovable | needed_to_fuse,
        example=example,
        retrace=retrace,
    )


def _find_factorable_layers(
    traced: TracedModel, memory: MemoryPlan, ignored: list[Any], root_types: tuple[type, ...]
) -> tuple[list[Factorable], dict[str, str]]:
    """Return the layers that may be split in two, and why each other one may not, by name."""
    structure, schedule = traced.structure, traced.schedule
    ignored = ignored + [module for module in structure.sites if not isinstance(module, root_types)]
    sites = schedule.sites(schedule.stops)
    layers, reasons = find_factorable(
        structure.trace, sites, traced.run, traced.short_probe, ignored
    )
    too_large = [layer.name for layer in layers if not memory.can_factorise(layer.site)]
    reasons |= dict.fromkeys(
        too_large, "it is not factorised, because its factors would not fit in `memory_limit`"
    )
    layers, unfusable = traced.fusing.select_factorable(
        [layer for layer in layers if layer.name not in too_large]
    )
    return layers, reasons | unfusable


def _find_layers_off_route(layers: Iterable[HiddenLayer], schedule: Schedule) -> dict[str, str]:
    """Return a reason to skip each layer that the model reads on some inputs only, by name."""
    return {
        layer.name: "the model runs it on some inputs only"
        for layer in layers
        if not all(port.module in schedule.stops for port in layer.consumers)
    }


def _find_layers_missing_logits(
    traced: TracedModel, schema: OutputSchema, probe: Any, processes: Processes
) -> dict[str, str]:
    """Return a reason to skip each layer that has no influence on the logits, by name."""
    sites = traced.schedule.sites(traced.structure.sites)
    influences = measure_influence(traced.run, schema, sites, [probe], 0, processes)
    idle = {name for name, influence in influences.items() if influence.channels is None}
    return {
        layer.name: "it does not affect the logits, which are all that the output error measures; "
        "pass a forward_fn that returns all outputs as a tuple"
        for layer in traced.structure.layers
        if all(port.name in idle for port in layer.consumers)
    }
