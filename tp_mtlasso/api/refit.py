"""The public `refit` function, which repairs a model that any Torch-Pruning pruner has cut."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import torch_pruning as tp
from torch import nn

from tp_mtlasso.api.pairs import (
    add_dense_figures,
    check_outputs,
    check_pair,
    drop_nothing_to_prune_warning,
)
from tp_mtlasso.api.reading import read_data
from tp_mtlasso.api.torch_pruning.replay import Cuts, copy_trace_options, replay_history
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Plan
from tp_mtlasso.compression.report.layers import LayerReport
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.report.summary import summarise
from tp_mtlasso.compression.report.warnings import issue_warnings
from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import prepare
from tp_mtlasso.structure.graph.adapters import adapter_of
from tp_mtlasso.structure.graph.structure import Scope
from tp_mtlasso.structure.graph.tracing import Trace
from tp_mtlasso.utils.arguments import check_known

_REFUSED_KEYWORDS = dict.fromkeys(
    ("selection", "solver", "rank_rtol"), "`refit` chooses no neurons"
)


def refit(
    pruner: tp.pruner.BasePruner,
    dense: nn.Module,
    calibration: Any,
    *,
    example_inputs: Any = None,
    **keywords: Unpack[Keywords],
) -> PruningReport:
    """Refit and rebalance `pruner.model` in place, so that it approximates `dense`.

    Every linear or convolutional layer at or after a cut is fitted by least squares to the dense
    model's outputs at that layer. `nn.MultiheadAttention`, recurrent and tied layers are not
    refitted, with a warning. No width changes, and `dense` is not changed. If anything goes wrong,
    the model stays as the pruner left it.

    Example:
        >>> dense = copy.deepcopy(model)
        >>> pruner.step()  # Any Torch-Pruning pruner of `model`.
        >>> report = mtl.refit(pruner, dense, loader)

    Args:
        pruner: Any Torch-Pruning pruner that has taken a step. Its cuts must be in
            `pruner.pruning_history()`, and its model must run, so first update attributes such as
            `num_heads`.
        dense: A deep copy of the model from before that step or an earlier one. If you fine-tune
            between steps, take a new copy before each step.
        calibration: Inputs like those that the model will see, as a tensor, an array, a `Dataset`
            or an iterable of batches.
        example_inputs: What the model is called with. By default, the part of the first batch
            that `forward` requires.
        **keywords: The shared keywords that `MultiTaskLassoPruner` describes, except for
            `selection`, `solver` and `rank_rtol`.

    Returns:
        A report that compares the refitted model with `dense`.

    Raises:
        ArgumentError: An argument is unknown or invalid, or `dense` is not a separate copy, on the
            same device, from which the pruner's history leads to its model.
        DataError: The data is empty, not finite, or not what the model takes.
        ModelError: The pruned model cannot be traced or run, or its outputs were cut.
        InfeasibleError: The refit cannot meet `max_cost_ratio`.
        MemoryLimitError: The work or the data does not fit in `memory_limit`.
    """
    check_known(keywords, ["example_inputs", *SETTINGS], _REFUSED_KEYWORDS)
    settings = Settings.from_keywords(**keywords)
    model = _check_pruner(pruner, dense)
    data = read_data(dense, example_inputs, calibration, settings, guess=True)
    graph, run = pruner.DG, Runner(dense, settings.forward_fn)
    with (
        tentatively(dense),
        transaction(dense) as dense_transaction,
        transaction(model) as slim_transaction,
    ):
        check_outputs(Runner(model, settings.forward_fn), run, data.example)
        dense_scope = _scope_from_pruner(pruner, graph, dense, settings)
        cuts = replay_history(
            pruner.pruning_history(), model, run, data.example, dense_scope.tracing
        )
        teacher = replace(Teacher.of(run, settings.decayed), kept_outputs=cuts.kept_outputs)
        scope = _scope_from_pruner(pruner, graph, model, settings)
        context = prepare(slim_transaction, teacher, data, scope, settings)
        student = context.student

        losing_inputs = {model.get_submodule(name) for name in cuts.losing_inputs}
        losing_inputs &= student.trace.module2node.keys()
        context.calibration.memory.check(context.sweep.sites_to_refit(losing_inputs))
        best = context.reconstructor.build_candidate(Plan(losing_inputs=losing_inputs))
        best.commit()

        report = summarise(best, context)
        report = _add_cuts_to_report(report, student, dense, cuts, best.sweep.errors)
        probe = context.calibration.samples.probe
        report = add_dense_figures(
            report, run, dense_transaction.frozen, dense_scope, data.example, probe
        )
        issue_warnings(report, stacklevel=2)
    return report


def _check_pruner(pruner: Any, dense: nn.Module) -> nn.Module:
    """Check that `pruner` is a Torch-Pruning pruner that matches `dense`, and return its model.

    That model must have the same module names and types as `dense`, and be a separate model on the
    same device. Otherwise `ArgumentError` is raised.
    """
    if not isinstance(pruner, tp.pruner.BasePruner):
        raise ArgumentError(
            f"`pruner` must be a Torch-Pruning pruner, not a {type(pruner).__name__}. The call is "
            "refit(pruner, dense, calibration)."
        )
    model: nn.Module = pruner.model
    check_pair(model, dense)
    slim_modules, dense_modules = (
        {(n, type(m).__name__) for n, m in x.named_modules()} for x in (model, dense)
    )
    if slim_modules != dense_modules:
        name, kind = min(slim_modules ^ dense_modules)
        raise ArgumentError(
            f"`dense` is another architecture than the pruner's model: only one of them has the "
            f"{kind} {name!r}. Pass a copy of the model from before `pruner.step()`."
        )
    return model


def _scope_from_pruner(pruner: Any, graph: Any, model: nn.Module, settings: Settings) -> Scope:
    """Return a `Scope` that applies the pruner's ignored layers and tracing options to `model`.

    `model` is the pruner's model or its dense copy, and layers are matched by name. `graph` is the
    pruner's dependency graph.
    """
    ignored = {id(part) for part in pruner.ignored_layers}
    names = [name for name, module in pruner.model.named_modules() if id(module) in ignored]
    return Scope(
        ignored=[model.get_submodule(name) for name in names],
        decayed=settings.decayed,
        tracing=copy_trace_options(graph, model),
    )


def _add_cuts_to_report(
    report: PruningReport, student: Student, dense: nn.Module, cuts: Cuts, errors: dict[str, float]
) -> PruningReport:
    """Return `report` with the widths that the pruner cut and the layers that were not refitted.

    The pipeline has seen only the slim model, so its report shows no cut. `errors` holds the error
    of each refitted module, by name.
    """
    hidden = {layer.name: layer for layer in report.layers}
    layers = hidden | {
        layer.name: layer
        for layer in _report_cut_layers(student.trace, dense, cuts, errors, hidden)
    }
    order = [name for name, _ in student.model.named_modules()]
    skipped = {
        name: "it has lost inputs, but is not a plain linear or convolutional layer with weights "
        "of its own, so it was not refitted"
        for name in order
        if name in cuts.losing_inputs - errors.keys()
        and _mixes_channels(student.model.get_submodule(name))
    }
    messages = drop_nothing_to_prune_warning(report)
    if not cuts.groups:
        messages += (
            "`dense` is no wider than the pruner's model, so nothing was refitted. Either the step "
            "cut nothing, or `dense` was copied after it.",
        )
    if skipped:
        messages += (f"{len(skipped)} layer(s) could not be refitted, such as {min(skipped)!r}.",)
    ordered = tuple(layers[name] for name in order if name in layers)
    return replace(report, layers=ordered, skipped=skipped, warnings=messages)


def _mixes_channels(module: nn.Module) -> bool:
    """Return whether `module` has a weight matrix or kernel, and is not an embedding table.

    Such a module combines its input channels, so it needs a refit when it loses some.
    """
    return not isinstance(module, nn.Embedding) and any(p.dim() > 1 for p in module.parameters())


def _report_cut_layers(
    trace: Trace,
    dense: nn.Module,
    cuts: Cuts,
    errors: dict[str, float],
    hidden: dict[str, LayerReport],
) -> Iterator[LayerReport]:
    """Yield a `LayerReport`, with the widths before and after, for each group that was cut.

    A group is named after the first of its producers that the model calls. Its error is the
    largest among its refitted consumers.

    Args:
        trace: The trace of the slim model, which gives the order of calls.
        errors: The error of each refitted module, by name.
        hidden: The pipeline's reports on the slim model's hidden layers, by name.
    """
    called = [trace.name_of(module) for module in trace.calls]
    for producers, consumers in cuts.groups.items():
        if (name := next((name for name in called if name in producers), None)) is None:
            continue
        module = dense.get_submodule(name)
        yield LayerReport(
            name,
            adapter_of(module).get_out_channels(module),
            len(cuts.kept_outputs[name]),
            homogeneous=name in hidden and hidden[name].homogeneous,
            error=max((errors[c] for c in consumers if errors.get(c, -1) >= 0), default=None),
        )
