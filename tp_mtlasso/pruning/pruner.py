"""The pruner: Torch-Pruning's interface to the whole job."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch_pruning.pruner.algorithms.scheduler import linear_scheduler

from tp_mtlasso.errors import ArgumentError, MTLassoWarning
from tp_mtlasso.graph.adapters import find_adapter, pruning_functions
from tp_mtlasso.graph.structure import Scope
from tp_mtlasso.graph.tracing import TraceOptions
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.model.state import Snapshot, Workbench, editing, tentatively
from tp_mtlasso.pruning.arguments import (
    check_choice,
    check_functions,
    check_integer,
    check_known,
    check_mappings,
    check_number,
    parts_of,
    types_of,
)
from tp_mtlasso.pruning.attempt import Outcome
from tp_mtlasso.pruning.conclusion import announce, conclude
from tp_mtlasso.pruning.groups import Cutter, History, history_of
from tp_mtlasso.pruning.job import Job
from tp_mtlasso.pruning.regularizer import Regularizer
from tp_mtlasso.pruning.report import PruningReport
from tp_mtlasso.pruning.settings import SETTINGS, Data, Keywords, Settings
from tp_mtlasso.pruning.step import follow, pursue
from tp_mtlasso.pruning.survey import Survey
from tp_mtlasso.pruning.targets import Limits, Pin, Stage, Target

Ratios = Mapping[Any, float]

_GROUPS = "the groups of convolutions and splits are found by tracing; leave it out"
_REFUSED = {
    "importance": "the lasso is this pruner's criterion; for another, use a stock pruner and `refit`",
    "in_channel_groups": _GROUPS,
    "out_channel_groups": _GROUPS,
    "channel_groups": _GROUPS,
    "ch_sparsity": "Torch-Pruning has renamed it `pruning_ratio`",
    "ch_sparsity_dict": "Torch-Pruning has renamed it `pruning_ratio_dict`",
}


class MultiTaskLassoPruner(tp.pruner.BasePruner):  # type: ignore[misc]
    """Narrows a trained model in place, with no labels and no fine-tuning.

    For each hidden layer, `step` chooses the neurons to keep with a multi-task lasso on the
    layer's activations, refits the layers after it, and rebalances the weights. If anything goes
    wrong, the model stays as it was. `docs/api.md` describes every keyword.

    Args:
        model: any eager module.
        example_inputs: what it is called with: a tensor, a tuple or a dict.
        calibration: inputs like those that it will see, as a tensor, an array, a Dataset or an
            iterable of batches. It is read once, now. Labels in it are ignored.
        tolerance: the narrowest model found with at most this output error. The default target,
            at 0.01. The other targets follow; pass one at most.
        pruning_ratio: the widths that Torch-Pruning gives for this ratio.
        target_macs: the best model with at most this fraction of the multiply-accumulates.
        target_params: the best model with at most this fraction of the parameters.
        lam_ratio: the plain lasso with no refit, at this fraction of the λ that removes all.
        exact: the same outputs on the fitted samples, at the least variation norm.
        homogeneous_only: leave alone the layers that the theorems do not cover.
        reg: the strength of `regularize` and `proximal_step`, which are for training.

    Torch-Pruning's own keywords keep their meanings; one that cannot be honoured raises.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        *,
        calibration: Any = None,
        tolerance: float | None = None,
        pruning_ratio: float | None = None,
        target_macs: float | None = None,
        target_params: float | None = None,
        lam_ratio: float | None = None,
        exact: bool = False,
        homogeneous_only: bool = False,
        reg: float = 1e-4,
        global_pruning: bool = False,
        pruning_ratio_dict: Ratios | None = None,
        max_pruning_ratio: float = 1.0,
        round_to: int | None = None,
        ignored_layers: Iterable[Any] | None = None,
        iterative_steps: int = 1,
        iterative_pruning_ratio_scheduler: Callable[[float, int], Any] = linear_scheduler,
        isomorphic: bool = False,
        num_heads: Mapping[nn.Module, int] | None = None,
        prune_num_heads: bool = False,
        prune_head_dims: bool = False,
        head_pruning_ratio: float | None = None,
        head_pruning_ratio_dict: Ratios | None = None,
        root_module_types: Iterable[type] = (nn.Module,),
        customized_pruners: Mapping[Any, Any] | None = None,
        unwrapped_parameters: Any = None,
        output_transform: Callable[[Any], Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        # BasePruner.__init__ is not called: it leaves the model in eval mode, fails under
        # no_grad, and never returns on grouped-query attention.
        own = list(inspect.signature(MultiTaskLassoPruner).parameters)[:-1]
        check_known(keywords, [*own, *SETTINGS], _REFUSED)
        check_model(model)
        check_functions(
            output_transform=output_transform,
            iterative_pruning_ratio_scheduler=iterative_pruning_ratio_scheduler,
        )
        check_mappings(num_heads=num_heads, customized_pruners=customized_pruners)
        check_choice("homogeneous_only", homogeneous_only, (True, False))
        check_number("reg", reg, "[0, inf)")
        self._settings, self.reg = Settings(**keywords), reg
        self._target = Target.among(
            exact,
            tolerance=tolerance,
            pruning_ratio=pruning_ratio,
            target_macs=target_macs,
            target_params=target_params,
            lam_ratio=lam_ratio,
        )
        _check_steps(iterative_steps, self._target)
        head_pins = _pins(model, head_pruning_ratio_dict, "head_pruning_ratio_dict")
        if head_pruning_ratio is not None or head_pins:
            check_number("head_pruning_ratio", head_pruning_ratio or 0.0, "[0, 1)")
            head_pins.insert(0, Pin(None, head_pruning_ratio or 0.0, heads=True))
        _check_honoured(isomorphic, prune_head_dims, prune_num_heads, head_pins)
        pins = [*_pins(model, pruning_ratio_dict, "pruning_ratio_dict"), *head_pins]
        self._limits = Limits(pins, max_pruning_ratio, round_to, global_pruning)

        self.model = model
        self.ignored_layers = parts_of(
            model, [] if ignored_layers is None else ignored_layers, "ignored_layers"
        )
        self.num_heads = dict(num_heads or {})
        parts_of(model, self.num_heads, "num_heads")
        self.root_module_types = types_of(root_module_types, "root_module_types")
        self.global_pruning, self.max_pruning_ratio = global_pruning, max_pruning_ratio
        self.pruning_ratio, self.round_to = pruning_ratio, round_to
        self.iterative_steps, self.current_step = iterative_steps, 0
        self.iterative_pruning_ratio_scheduler = iterative_pruning_ratio_scheduler
        self.report: PruningReport | None = None
        adapters = {m: adapter for m in model.modules() if (adapter := find_adapter(m))}
        self.layer_init_in_ch = {m: a.get_in_channels(m) for m, a in adapters.items()}
        self.layer_init_out_ch = {m: a.get_out_channels(m) for m, a in adapters.items()}
        unwrapped = unwrapped_parameters or ()
        self._scope = Scope(
            self.ignored_layers,
            self.root_module_types,
            self.num_heads if prune_num_heads else None,
            homogeneous_only,
            self._settings.decayed,
            TraceOptions(
                output_transform,
                dict(customized_pruners or {}),
                list(unwrapped.items() if isinstance(unwrapped, Mapping) else unwrapped),
            ),
        )
        self._data = Data.read(model, example_inputs, calibration, self._settings)
        self._regularizer = Regularizer(model, self._data, self._settings, self._scope)
        self._history: History = []
        self._first: Stage | None = None

    @overload
    def step(self, interactive: Literal[False] = False) -> PruningReport: ...
    @overload
    def step(self, interactive: Literal[True]) -> Iterator[tp.Group]: ...
    def step(self, interactive: bool = False) -> PruningReport | Iterator[tp.Group]:
        """Prune, refit and rebalance the model in place, and return the report.

        With `interactive`, yield the groups instead. Once the loop over them ends, whatever has
        been cut with `group.prune()` is refitted, and `self.report` is set.
        """
        if self.report is not None and self.current_step >= self.iterative_steps:
            warnings.warn(
                f"All {self.iterative_steps} step(s) have been taken, so nothing more is pruned. "
                "Raise `iterative_steps`, or make a new pruner.",
                MTLassoWarning,
                stacklevel=2,
            )
            return iter(()) if interactive else self.report
        return self._groups() if interactive else self._take_step(self._pursue)

    def regularize(
        self, model: nn.Module, loss: Tensor | None = None, *, reg: float | None = None
    ) -> None:
        """Add `reg` times the variation norm's gradient to `.grad`, before the optimizer's step.

        `loss` is in Torch-Pruning's signature, and is not needed.
        """
        self._regularizer.add_gradient(model, loss, self.reg if reg is None else reg)

    def proximal_step(self, lr: float, *, reg: float | None = None) -> None:
        """After the optimizer's step: take `lr·reg` off each ‖wₖ‖‖vₖ‖, and rebalance the neuron.

        A neuron that has no more than that becomes exactly zero, for `step` to remove.
        """
        self._regularizer.shrink(lr, self.reg if reg is None else reg)

    def pruning_history(self) -> History:
        return self._history

    @property
    def DG(self) -> Any:
        """Torch-Pruning's stock dependency graph of the model as it now is, built afresh."""
        run, tracing = Runner(self.model, self._settings.forward_fn), self._scope.tracing
        with tentatively(self.model), editing(self.model), torch.enable_grad():
            self.model.requires_grad_()
            graph = tp.DependencyGraph().build_dependency(
                self.model,
                self._data.example,
                forward_fn=lambda _, batch: run(batch),
                output_transform=tracing.output_transform,
                customized_pruners={**pruning_functions(self.model), **tracing.customized_pruners},
                verbose=False,
            )
        graph._pruning_history = self._history
        return graph

    def load_pruning_history(self, pruning_history: History) -> None:
        """Repeat the cuts of `pruning_history` on this model, without any refit."""
        with editing(self.model) as bench:
            job = self._job(bench)
            job.original.restore()
            cutter = Cutter(self.model, job.layers)
            for name, outward, channels in pruning_history:
                cutter.cut((name, not outward), channels)
        self._history += pruning_history

    def _job(self, bench: Workbench) -> Job:
        return Job(bench, self._data, self._settings, self._scope)

    def _stage(self, job: Job) -> Stage:
        def share_of(ratio: float) -> float:
            schedule = self.iterative_pruning_ratio_scheduler(ratio, self.iterative_steps)
            return float(schedule[self.current_step + 1])

        if self._first is not None:
            return replace(self._first, share_of=share_of)
        sizes = {"target_macs": job.macs, "target_params": job.parameters}
        widths = {layer.name: layer.width for layer in job.layers}
        return Stage(share_of, widths, {kind: size(size.full) for kind, size in sizes.items()})

    def _pursue(self, job: Job) -> tuple[Outcome, Survey]:
        return pursue(job, self._target, self._limits, self._stage(job))

    def _take_step(
        self, decide: Callable[[Job], tuple[Outcome, Survey]], job: Job | None = None
    ) -> PruningReport:
        check_model(self.model)
        with editing(self.model) as bench:
            job = job or self._job(bench)
            outcome, survey = decide(job)
            report = conclude(job, outcome, survey, exact=self._target.kind == "exact")
            announce(report)  # here, so that a warning turned into an error undoes the step
            stage, cuts = self._stage(job), history_of(outcome.swept.supports)
        self._first, self.report = stage, report
        self._history += cuts
        self.current_step += 1
        for before, after in zip(job.layers, outcome.layers, strict=True):
            for module in (port.module for port in before.ports if before.heads):
                if module in self.num_heads:
                    self.num_heads[module] = after.width * after.unit
        return report

    def _groups(self) -> Iterator[tp.Group]:
        check_model(self.model)
        with tentatively(self.model), editing(self.model) as bench:
            job = self._job(bench)
            planned = self._pursue(job)
        proposed = planned[0].swept.supports
        dense, cutter = Snapshot(self.model), Cutter(self.model, job.layers)
        try:
            for layer in job.layers:
                if len(proposed.get(layer, range(layer.width))) < layer.width:
                    yield cutter.group(layer.name, proposed[layer])
        except GeneratorExit:
            pass  # the loop was left early; what it has cut is refitted all the same
        finally:
            dense.restore()
        kept: dict[str, Tensor] = cutter.kept
        if all(kept[x.name].equal(proposed.get(x, torch.arange(x.width))) for x in job.layers):
            self._take_step(lambda _: planned, job)
        else:
            self._take_step(lambda job: follow(job, kept))


def _pins(model: nn.Module, ratios: Ratios | None, name: str) -> list[Pin]:
    check_mappings(**{name: ratios})
    pins = []
    for modules, ratio in (ratios or {}).items():
        check_number(name, ratio, "[0, 1)")
        if not (parts := parts_of(model, modules, name)):
            raise ArgumentError(f"`{name}` names {modules!r}, and this model has none. Remove it.")
        pins.append(Pin(parts, ratio, heads=name.startswith("head")))
    return pins


def _check_steps(steps: int, target: Target) -> None:
    check_integer("iterative_steps", steps, 1)
    if steps > 1 and target.kind in ("tolerance", "lam_ratio", "exact"):
        raise ArgumentError(
            f"`iterative_steps` cannot be honoured: `{target.kind}` has no share to schedule. Use "
            "`pruning_ratio`, `target_macs` or `target_params`."
        )


def _check_honoured(isomorphic: bool, head_dims: bool, heads: bool, head_pins: list[Pin]) -> None:
    if isomorphic:
        raise ArgumentError(
            "`isomorphic` cannot be honoured, and is not needed: `global_pruning` compares layers "
            "of any kind by their measured effect on the output."
        )
    if head_dims:
        raise ArgumentError(
            "`prune_head_dims` cannot be honoured: narrower heads attend differently. Pass "
            "prune_num_heads=True to drop whole heads."
        )
    if not heads and any(pin.ratio > 0 for pin in head_pins):
        raise ArgumentError("A ratio for the heads needs prune_num_heads=True.")
