"""Repairing what any Torch-Pruning pruner has cut."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import torch_pruning as tp
from torch import nn

from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.adapters import adapter_of
from tp_mtlasso.graph.structure import Scope
from tp_mtlasso.graph.tracing import Trace
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import prepare
from tp_mtlasso.plugin.pairs import about_dense, check_outputs, check_pair, without_nothing_to_prune
from tp_mtlasso.plugin.reading import read_data
from tp_mtlasso.plugin.replay import Cuts, replay, tracing_options
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import Plan
from tp_mtlasso.report.layers import LayerReport
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.report.summary import summarise
from tp_mtlasso.report.warnings import warn_of
from tp_mtlasso.utils.arguments import check_known

_REFUSED = dict.fromkeys(("selection", "solver", "rank_rtol"), "`refit` chooses no neurons")


def refit(
    pruner: tp.pruner.BasePruner,
    dense: nn.Module,
    calibration: Any,
    *,
    example_inputs: Any = None,
    **keywords: Unpack[Keywords],
) -> PruningReport:
    """Refit and rebalance `pruner.model` in place, so that it computes what `dense` does.

    Every linear or convolutional layer at or after a cut is fitted to the dense model's outputs
    there. No width changes, and `dense` stays as it is. If anything goes wrong, the model stays
    as the pruner left it.

    Args:
        pruner: any Torch-Pruning pruner that has taken a step.
        dense: a copy of the model from before that step, or from before an earlier one.
        calibration: inputs like those that the model will see.
        example_inputs: by default, what `forward` requires of the first batch.
    """
    check_known(keywords, ["example_inputs", *SETTINGS], _REFUSED)
    settings = Settings.from_keywords(**keywords)
    model = _checked_model(pruner, dense)
    data = read_data(dense, example_inputs, calibration, settings, guess=True)
    graph, run = pruner.DG, Runner(dense, settings.forward_fn)
    with tentatively(dense), transaction(dense) as dense_edit, transaction(model) as edit:
        check_outputs(Runner(model, settings.forward_fn), run, data.example)
        dense_scope = _scope(pruner, graph, dense, settings)
        cuts = replay(pruner.pruning_history(), model, run, data.example, dense_scope.tracing)
        teacher = replace(Teacher.of(run, settings.decayed), kept_outputs=cuts.kept_outputs)
        scope = _scope(pruner, graph, model, settings)
        context = prepare(edit, teacher, data, scope, settings)
        student, calibrated = context.student, context.calibration

        losing_inputs = {model.get_submodule(name) for name in cuts.losing_inputs}
        losing_inputs &= student.trace.module2node.keys()
        calibrated.memory.check(context.sweep.sites(losing_inputs))
        best = context.reconstructor.candidate(Plan(losing_inputs=losing_inputs))
        best.commit()

        report = summarise(best, context)
        report = _about_the_cuts(report, student, dense, cuts, best.sweep.errors)
        probe = calibrated.samples.probe
        report = about_dense(report, run, dense_edit.frozen, dense_scope, data.example, probe)
        warn_of(report, stacklevel=2)
    return report


def _checked_model(pruner: Any, dense: nn.Module) -> nn.Module:
    if not isinstance(pruner, tp.pruner.BasePruner):
        raise ArgumentError(
            f"`pruner` must be a Torch-Pruning pruner, not a {type(pruner).__name__}. The call is "
            "refit(pruner, dense, calibration)."
        )
    model: nn.Module = pruner.model
    check_pair(model, dense)
    ours, theirs = ({(n, type(m).__name__) for n, m in x.named_modules()} for x in (model, dense))
    if ours != theirs:
        name, kind = min(ours ^ theirs)
        raise ArgumentError(
            f"`dense` is another architecture than the pruner's model: only one of them has the "
            f"{kind} {name!r}. Pass a copy of the model from before `pruner.step()`."
        )
    return model


def _scope(pruner: Any, graph: Any, model: nn.Module, settings: Settings) -> Scope:
    """The pruner's, for its own model or the dense one."""
    ignored = {id(part) for part in pruner.ignored_layers}
    names = [name for name, module in pruner.model.named_modules() if id(module) in ignored]
    return Scope(
        [model.get_submodule(name) for name in names],
        decayed=settings.decayed,
        tracing=tracing_options(graph, model),
    )


def _about_the_cuts(
    report: PruningReport, student: Student, dense: nn.Module, cuts: Cuts, errors: dict[str, float]
) -> PruningReport:
    """The pipeline has seen the slim model only, so its report knows of no cut."""
    hidden = {layer.name: layer for layer in report.layers}
    layers = hidden | {
        layer.name: layer for layer in _cut_layers(student.trace, dense, cuts, errors, hidden)
    }
    order = [name for name, _ in student.model.named_modules()]
    skipped = {
        name: "it has lost inputs, but is not a plain linear or convolutional layer with weights "
        "of its own, so it was not refitted"
        for name in order
        if name in cuts.losing_inputs - errors.keys()
        and _mixes_channels(student.model.get_submodule(name))
    }
    messages = without_nothing_to_prune(report)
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
    return not isinstance(module, nn.Embedding) and any(p.dim() > 1 for p in module.parameters())


def _cut_layers(
    trace: Trace,
    dense: nn.Module,
    cuts: Cuts,
    errors: dict[str, float],
    hidden: dict[str, LayerReport],
) -> Iterator[LayerReport]:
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
