"""One step of pruning, from top to bottom."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from tp_mtlasso.blocks.finding import find_blocks
from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.influence import measure_influence
from tp_mtlasso.calibration.routing import seldom_routed
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.config import Settings
from tp_mtlasso.data.example import read_example
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import Samples, arrange
from tp_mtlasso.data.shortening import following, shortened
from tp_mtlasso.errors import ModelError
from tp_mtlasso.export.stock import UNDESCRIBED, describe, stock_blocks, stock_layers
from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.factors import Factorable, find_factorable
from tp_mtlasso.graph.layer import HiddenLayer, Supports
from tp_mtlasso.graph.peers import tied, without_peers
from tp_mtlasso.graph.structure import Scope, Structure, find_structure
from tp_mtlasso.graph.tracing import saving_shapes
from tp_mtlasso.libraries.torchvision import before_postprocessing, is_detector
from tp_mtlasso.memory.activations import watched_run
from tp_mtlasso.memory.limit import HeapTrimmer, default_limit
from tp_mtlasso.memory.plan import MemoryPlan, Overhead
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.delivery import check_generation, check_packing, settle, unpack
from tp_mtlasso.model.distance import check_error_fn
from tp_mtlasso.model.outputs import side_outputs
from tp_mtlasso.model.state import Snapshot, atomically, tentatively
from tp_mtlasso.model.task import Task
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import Transaction, transaction
from tp_mtlasso.reconstruction.candidates import Candidate, Reconstructor
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.recovery.distillation import check_recovery, recovered
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.report.summary import summarise
from tp_mtlasso.report.survey import Survey
from tp_mtlasso.search.frontier import RECOVERY_EFFORT, spread
from tp_mtlasso.search.targets import Target
from tp_mtlasso.search.widths import Limits
from tp_mtlasso.sequential.schedule import Schedule, make_schedule
from tp_mtlasso.size.counts import Sizes
from tp_mtlasso.timing.clocks import clock_for
from tp_mtlasso.utils.safeguard import SAFEGUARD
from tp_mtlasso.utils.units import parse_limit


@dataclass(frozen=True)
class Result:
    report: PruningReport
    layers: list[HiddenLayer]  # as they were before the step
    sizes: Sizes  # likewise
    supports: Supports
    factors: dict[nn.Module, nn.Module]  # each new pair, and the layer that it stands for
    state: Snapshot  # of the slim model, within its transaction


def prune(
    model: nn.Module, data: Data, target: Target, limits: Limits, scope: Scope, settings: Settings
) -> Result:
    """Make `model` the slim one that meets `target`. If anything fails, it stays as it was."""
    with atomically(model):
        widening = settings.recover or scope.factorize or scope.homogeneous_only
        in_half = target.in_half and not widening
        with _reconstructing(model, data, scope, settings, in_half=in_half) as reconstructor:
            best = target.search(reconstructor, limits)
            SAFEGUARD.protect()  # from here on, the command has a model to save
            result = _committed(_finished(best, reconstructor), reconstructor)
        _deliver(model, scope)
    return result


def explore(
    model: nn.Module, data: Data, target: Target, limits: Limits, scope: Scope, settings: Settings
) -> list[Result]:
    """Slim models from mild to severe, for `apply`. `model` stays as it is."""
    results = []
    with tentatively(model), _reconstructing(model, data, scope, settings) as reconstructor:
        for candidate in spread(reconstructor, limits, target):
            finished = _finished(candidate, reconstructor, RECOVERY_EFFORT)
            with tentatively(model):
                results.append(_committed(finished, reconstructor))
    return results


def apply(model: nn.Module, result: Result, scope: Scope) -> None:
    with atomically(model):
        with transaction(model):
            result.state.restore()
        _deliver(model, scope)


def survey(model: nn.Module, example: Any, scope: Scope) -> Survey:
    """What could be cut, from one input. `model` stays as it is."""
    data = Data(example := read_example(example), [example], 0.0)
    run = Runner(model, before_postprocessing if is_detector(model) else None)
    with tentatively(model), transaction(model, partial(run, example)) as edit:
        unpack(run, example, scope.unpacking, scope.ignored)
        student, _, _ = prepare(
            edit, Teacher.of(run, "all"), data, scope, Settings(), counting=False
        )
        return Survey.of(student)


def _deliver(model: nn.Module, scope: Scope) -> None:
    settle(model)
    if scope.stock and not describe(model):
        raise ModelError(
            "No configuration describes these cuts together, although each kind had one. Leave "
            "`prune_hidden_size` or `prune_num_heads` out, or `stock`."
        )


@contextmanager
def _reconstructing(
    model: nn.Module, data: Data, scope: Scope, settings: Settings, *, in_half: bool = False
) -> Iterator[Reconstructor]:
    """With `in_half`, a large model's matrices may stay in half precision."""
    run = Runner(model, settings.forward_fn)
    with transaction(model, partial(run, data.example) if in_half else None) as edit:
        unpack(run, data.example, scope.unpacking, [*scope.ignored, *edit.frozen])
        teacher = Teacher.of(run, settings.decayed)
        student, calibration, validation = prepare(edit, teacher, data, scope, settings)
        check_recovery(student, calibration, settings)
        student.rebalance(student.layers)  # so that the neurons' scales have no say in the choice
        balanced = teacher.rebalanced(settings.decayed)
        if edit.half:  # but a copy of its weights would be too dear, so only the cost is kept
            teacher.layer_weights.restore()
            balanced = replace(balanced, layer_weights=teacher.layer_weights)
        yield Reconstructor(student, balanced, calibration, validation, settings)


def _finished(best: Candidate, reconstructor: Reconstructor, effort: float = 1.0) -> Candidate:
    """Recovered, scored and timed, as far as that is asked for and the search has not done it."""
    settings = reconstructor.settings
    if settings.latency_fn and best.speedup is None:
        share = clock_for(reconstructor).share(best.widths(reconstructor.student))
        best = replace(best, speedup=1 / share)
    if best.score is not None:
        return best
    return reconstructor.scored(
        recovered(best, reconstructor, effort) if settings.recover else best
    )


def _committed(best: Candidate, reconstructor: Reconstructor) -> Result:
    student = reconstructor.student
    best.commit()
    check_packing(student.run, student.example)
    if best.blocks:
        check_generation(student.run, reconstructor.teacher, student.example)
    factors = {student.model.get_submodule(x.name): x.site.module for x in best.ranks}
    report = summarise(best, reconstructor)
    return Result(report, student.layers, student.sizes, best.sweep.supports, factors, best.state)


def prepare(
    edit: Transaction,
    teacher: Teacher,
    data: Data,
    scope: Scope,
    settings: Settings,
    *,
    counting: bool = True,
) -> tuple[Student, Calibration, Validation]:
    """Split the samples, trace the model, try each group and plan the memory. Nothing changes.

    Without `counting`, an expert counts as cuttable however few samples reach it.
    """
    model, run = edit.model, replace(teacher.run, model=edit.model)
    processes = Processes.current(settings.distributed, device_of(model))
    limit = _agreed_limit(model, settings, processes)
    aim = min(limit, edit.half.nbytes or limit)
    heap = HeapTrimmer(aim - data.nbytes)  # the copy of the data is there already
    samples = arrange(teacher.run, data.batches, data.validation, settings.seed, processes)

    task = Task.of(teacher.run, samples.first, samples.padding, settings.task)
    task = replace(task, heads=processes.gather(task.heads)[0])

    with following(model) as route:
        output, activations = watched_run(run, samples.probe)
    if teacher.run.model is not model or samples.largest is not None:
        largest = samples.probe if samples.largest is None else samples.largest
        activations = activations.or_else(watched_run(teacher.run, largest)[1])
    unmeasured = _unmeasured_outputs(output, settings)
    overhead = Overhead.of(edit, activations, data.example, samples)
    overhead.check(limit, processes)

    short = shortened(run, samples.probe, route, samples.padding)
    with saving_shapes() if edit.half else nullcontext():
        structure = find_structure(run, data.example, short, scope)
    schedule = make_schedule(run, structure.sites.values(), samples, output)
    skipped = structure.skipped | _not_on_every_route(structure, schedule)
    if unmeasured:
        skipped |= _not_reaching_logits(structure, schedule, run, task, samples, processes)
    skipped |= seldom_routed(run, structure, samples, processes) if counting else {}
    skipped |= without_peers(model, structure.layers, skipped)
    layers = [layer for layer in structure.layers if layer.name not in skipped]
    layers = tied(model, layers)
    if scope.stock:
        names, layers = [layer.name for layer in layers], stock_layers(model, layers)
        skipped |= {n: UNDESCRIBED for n in names if n not in {layer.name for layer in layers}}
    memory = MemoryPlan(
        limit, aim, heap, overhead, activations, samples, processes, schedule.stops, layers
    )
    left, factorable, whole = [*scope.ignored, *edit.frozen], list[Factorable](), dict[str, str]()
    if scope.factorize:
        factorable, whole = _factorable(structure, schedule, memory, run, short, left, scope)
    blocks, staying = find_blocks(run, short, left) if scope.prune_blocks else ([], {})
    blocks = stock_blocks(model, blocks) if scope.stock else blocks

    def retrace() -> list[HiddenLayer]:
        is_empty = not any(map(find_adapter, model.modules()))  # as a model of blocks alone may be
        return [] if is_empty else find_structure(run, data.example, short, scope).layers

    student = Student(
        run=run,
        edit=edit,
        decayed=settings.decayed,
        trace=structure.trace,
        layers=layers,
        skipped=skipped,
        members=structure.members,
        sizes=Sizes.of(structure.trace, layers, count_of(data.example), factorable, blocks),
        original=Snapshot(model),
        factorable=factorable,
        blocks=blocks,
        whole=whole | staying,
        example=data.example,
        retrace=retrace,
    )
    calibration = Calibration(
        run, task, samples, schedule, memory, processes, settings.seed, settings.progress
    )
    return student, calibration, Validation(teacher, calibration, settings.error_fn, unmeasured)


def _factorable(
    structure: Structure,
    schedule: Schedule,
    memory: MemoryPlan,
    run: Runner,
    probe: Any,
    left: list[Any],
    scope: Scope,
) -> tuple[list[Factorable], dict[str, str]]:
    left = left + [m for m in structure.sites if not isinstance(m, scope.root_types)]
    sites = schedule.sites(schedule.stops)
    found, reasons = find_factorable(structure.trace, sites, run, probe, left)
    too_large = [layer.name for layer in found if not memory.can_factorise(layer.site)]
    reasons |= dict.fromkeys(
        too_large, "it stays in one piece, since its factors would not fit in `memory_limit`"
    )
    return [layer for layer in found if layer.name not in too_large], reasons


def _agreed_limit(model: nn.Module, settings: Settings, processes: Processes) -> int:
    """The least memory limit among the ranks, once they are known to start alike."""
    if not processes.agree(model, settings.seed):
        raise ModelError(
            "The ranks differ in their models or in `seed`. Load one checkpoint in all of them "
            "(a BatchNorm's statistics too), or pass distributed=False."
        )
    default = default_limit(device_of(model), processes.count)
    return min(processes.gather(parse_limit(settings.memory_limit) or default))


def _unmeasured_outputs(output: Any, settings: Settings) -> list[str]:
    if settings.error_fn is None:
        return list(side_outputs(output))
    check_error_fn(settings.error_fn, output)
    return []


def _not_on_every_route(structure: Structure, schedule: Schedule) -> dict[str, str]:
    return {
        layer.name: "the model runs it on some inputs only"
        for layer in structure.layers
        if not all(port.module in schedule.stops for port in layer.consumers)
    }


def _not_reaching_logits(
    structure: Structure,
    schedule: Schedule,
    run: Runner,
    task: Task,
    samples: Samples,
    processes: Processes,
) -> dict[str, str]:
    sites = schedule.sites(structure.sites)
    influence = measure_influence(run, task, sites, [samples.probe], 0, processes)
    idle = {name for name, found in influence.items() if found.channels is None}
    return {
        layer.name: "it does not affect the logits, which are all that the output error measures; "
        "pass a forward_fn that returns all outputs as a tuple"
        for layer in structure.layers
        if all(port.name in idle for port in layer.consumers)
    }
