"""One pruning step from start to finish: analyse, search, recover, commit and report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.exporting import Exporter
from tp_mtlasso.compression.finishing import finish
from tp_mtlasso.compression.judging import Judge
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Reconstructor
from tp_mtlasso.compression.reconstruction.preparation import (
    MemoryPlanner,
    find_unmeasured_outputs,
    join_processes,
    make_student,
    run_probe,
    select_layers,
    split_samples,
    trace_model,
)
from tp_mtlasso.compression.reconstruction.ranks import Ranks
from tp_mtlasso.compression.reconstruction.scoring import Scorer
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Sweep
from tp_mtlasso.compression.recovery.distillation import Recoverer, check_recovery
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.report.summary import summarise
from tp_mtlasso.compression.report.survey import Survey
from tp_mtlasso.compression.search.frontier import RECOVERY_EFFORT, search_frontier
from tp_mtlasso.compression.search.targets import Target
from tp_mtlasso.compression.search.widths import Limits
from tp_mtlasso.compression.shipping import Shipper
from tp_mtlasso.config import Settings
from tp_mtlasso.data.example import read_example
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.splitting.division import Uses
from tp_mtlasso.errors import ModelError
from tp_mtlasso.io.onnx.int8.file import Int8File
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.libraries.detectors import choose_forward_fn
from tp_mtlasso.model.packing import check_generation, check_packing, finalise_modules, unpack
from tp_mtlasso.model.state import Snapshot, atomically, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import Transaction, transaction
from tp_mtlasso.numerics.regression.selection import Selector
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.graph.layer import HiddenLayer, Supports
from tp_mtlasso.structure.graph.structure import Scope
from tp_mtlasso.structure.stock import update_stock_config
from tp_mtlasso.utils.dispatch.kernels import fastest_products
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD


@dataclass(frozen=True)
class StepResult:
    """The outcome of one pruning step: its report, its cuts and the slim model's state.

    Attributes:
        report: What the step did, for the user.
        layers: The hidden layers as they were before the step.
        sizes: The MACs, parameters and activations as functions of the widths, before the step.
        supports: The indices of the neurons that each narrowed layer kept.
        factors: Maps each new pair of low-rank factors to the layer that it replaces.
        state: A snapshot of the slim model. It must be restored inside a transaction.
        file: The int8 file that the report is about, or None without int8.
    """

    report: PruningReport
    layers: list[HiddenLayer]
    sizes: Sizes
    supports: Supports
    factors: dict[nn.Module, nn.Module]
    state: Snapshot
    file: Int8File | None


def prune(
    model: nn.Module, data: Data, target: Target, limits: Limits, scope: Scope, settings: Settings
) -> StepResult:
    """Prune `model` in place so that it meets `target`. If anything fails, it stays as it was.

    Args:
        model: The dense model, which becomes the slim one.
        data: The calibration inputs.
        target: What the slim model must achieve, such as a pruning ratio or a tolerance.
        limits: The constraints on the layers' widths.
        scope: Which parts of the model may be cut, and by which kinds of cut.
        settings: The user's remaining keywords.
    """
    with atomically(model):
        needs_float32 = bool(settings.recovery.recover or settings.scoring.int8)
        needs_float32 = needs_float32 or scope.factorize or scope.homogeneous_only
        in_half = target.allows_half_precision and not needs_float32
        with _open_step(model, data, scope, settings, in_half=in_half) as context:
            best = target.search(context, limits)
            SAFEGUARD.protect()  # From here on, the command has a model to save.
            result = _commit_and_report(finish(best, context), context)
        _finalise_for_user(model, scope)
    return result


def explore(
    model: nn.Module, data: Data, target: Target, limits: Limits, scope: Scope, settings: Settings
) -> list[StepResult]:
    """Return a series of slim models from mild to severe pruning, leaving `model` unchanged.

    The arguments are those of `prune`. Pass one of the results to `apply` to adopt it.
    """
    results = []
    with tentatively(model), _open_step(model, data, scope, settings) as context:
        for candidate in search_frontier(context, limits, target):
            finished = finish(candidate, context, RECOVERY_EFFORT)
            with tentatively(model):
                results.append(_commit_and_report(finished, context))
    return results


def apply(model: nn.Module, result: StepResult, scope: Scope) -> None:
    """Turn `model`, in place, into the slim model of a `result` that `explore` returned."""
    with atomically(model):
        with transaction(model):
            result.state.restore()
        _finalise_for_user(model, scope)


def survey(model: nn.Module, example: Any, scope: Scope) -> Survey:
    """Return what could be cut in `model`, judging by one input. The model does not change."""
    example = read_example(example)
    data = Data(example, [example], 0.0)
    run = Runner(model, choose_forward_fn(model))
    with tentatively(model), transaction(model, partial(run, example)) as active_transaction:
        unpack(run, example, scope.unpacking, scope.ignored)
        teacher = Teacher.of(run, "all")
        student, _, _ = analyse(
            active_transaction, teacher, data, scope, Settings(), skip_rare_experts=False
        )
        return Survey.of(student)


def prepare(
    active_transaction: Transaction,
    teacher: Teacher,
    data: Data,
    scope: Scope,
    settings: Settings,
    *,
    rebalance: bool = False,
) -> Context:
    """Analyse the model in `active_transaction`, and return the shared parts of a step.

    With `rebalance`, the model's neurons are rescaled first, so that their scales do not affect
    which of them are chosen. The teacher must then be that same model. Without `rebalance`,
    the model does not change.
    """
    student, calibration, validation = analyse(active_transaction, teacher, data, scope, settings)
    check_recovery(student, calibration, settings.recovery)
    if rebalance:
        teacher = _rebalance(student, teacher)
    fit = settings.fit
    selector = Selector(fit.selection, fit.solver)
    sweep = Sweep(student, teacher, calibration, selector, Ranks(fit.rank_rtol), fit.repair)
    reconstructor = Reconstructor(
        student, teacher, calibration, validation, sweep, fit.max_cost_ratio
    )
    recoverer = None
    if settings.recovery.recover:
        recoverer = Recoverer(
            student, teacher, calibration, validation, settings.recovery, reconstructor.cost_limit
        )
    scoring = settings.scoring
    exporter, quantizer = Exporter(student, calibration.samples, bool(scoring.int8)), None
    if scoring.int8:
        from tp_mtlasso.compression.int8.quantizer import Quantizer  # It loads ONNX's libraries.

        quantizer = Quantizer(student, calibration, validation, exporter)
        quantizer.check()
    return Context(
        student=student,
        teacher=teacher,
        calibration=calibration,
        validation=validation,
        sweep=sweep,
        reconstructor=reconstructor,
        recoverer=recoverer,
        scorer=Scorer(student, calibration.processes, scoring),
        judge=Judge(student, validation),
        shipper=Shipper(exporter, quantizer, reconstructor, calibration.processes, scoring),
        stated_task=settings.task,
    )


def analyse(
    active_transaction: Transaction,
    teacher: Teacher,
    data: Data,
    scope: Scope,
    settings: Settings,
    *,
    skip_rare_experts: bool = True,
) -> tuple[Student, Calibration, Validation]:
    """Split the samples, trace the model, find what can be cut and plan the memory.

    The model does not change. Without `skip_rare_experts`, an expert of a mixture counts as
    cuttable however few samples reach it.
    """
    run = replace(teacher.run, model=active_transaction.model)
    processes = join_processes(active_transaction.model, settings.distributed, settings.seed)
    planner = MemoryPlanner(active_transaction, data, settings.memory_limit, processes)
    uses = Uses(settings.chooses_by_verdict, trains=bool(settings.recovery.recover))
    samples, schema = split_samples(
        teacher.run, data, settings.seed, settings.task, processes, uses
    )

    probe = run_probe(run, teacher.run, samples)
    unmeasured = find_unmeasured_outputs(probe.output, settings.error_fn)
    overhead = planner.check_overhead(probe.activations, samples)

    traced = trace_model(
        run, data.example, samples, probe, scope, in_half=bool(active_transaction.half)
    )
    layers, skipped = select_layers(
        traced,
        samples,
        schema,
        processes,
        must_reach_logits=bool(unmeasured),
        skip_rare_experts=skip_rare_experts,
        stock=scope.stock,
    )
    memory = planner.plan(overhead, probe.activations, samples, traced.schedule, layers)

    student = make_student(active_transaction, traced, layers, skipped, memory, scope)
    calibration = Calibration(
        run, schema, samples, traced.schedule, memory, processes, settings.seed, settings.progress
    )
    return student, calibration, Validation(teacher, calibration, settings.error_fn, unmeasured)


@contextmanager
def _open_step(
    model: nn.Module, data: Data, scope: Scope, settings: Settings, *, in_half: bool = False
) -> Iterator[Context]:
    """Open a transaction on `model`, and yield the context for pruning it as its own teacher.

    With `in_half`, a large model's matrices may stay in half precision.
    """
    run = Runner(model, settings.forward_fn)
    trial = partial(run, data.example) if in_half else None
    with transaction(model, trial) as active_transaction, fastest_products(model):
        unpack(run, data.example, scope.unpacking, [*scope.ignored, *active_transaction.frozen])
        teacher = Teacher.of(run, settings.decayed)
        yield prepare(active_transaction, teacher, data, scope, settings, rebalance=True)


def _rebalance(student: Student, teacher: Teacher) -> Teacher:
    """Rescale the student's neurons to their least cost, and return the teacher in that scale."""
    student.rebalance(student.layers)
    balanced = teacher.with_current_weights(student.decayed)
    if student.transaction.half:
        # A second copy of a large model's weights would be too expensive, so only the cost is kept.
        teacher.layer_weights.restore()
        return replace(balanced, layer_weights=teacher.layer_weights)
    return balanced


def _commit_and_report(best: Candidate, context: Context) -> StepResult:
    """Load `best` into the model, check that it still works, and return the step's result."""
    student = context.student
    best.commit()
    check_packing(student.run, student.example)
    if best.blocks:
        check_generation(student.run, context.teacher, student.example)
    factors = {student.model.get_submodule(x.name): x.site.module for x in best.ranks}
    report = summarise(best, context)
    return StepResult(
        report, student.layers, student.sizes, best.sweep.supports, factors, best.state, best.file
    )


def _finalise_for_user(model: nn.Module, scope: Scope) -> None:
    """Put the slim model in its final form and, with `stock`, update its configuration."""
    finalise_modules(model)
    if scope.stock and not update_stock_config(model):
        raise ModelError(
            "No configuration describes these cuts together, although each kind of cut can be "
            "described alone. Turn off `prune_hidden_size`, `prune_num_heads` or `stock`."
        )
