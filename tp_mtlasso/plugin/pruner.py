"""The pruner: Torch-Pruning's interface to the pipeline."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn, Unpack, overload

import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch_pruning.pruner.algorithms.scheduler import linear_scheduler

from tp_mtlasso.balance.regularizer import Regularizer
from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.errors import ArgumentError, DataError, MTLassoWarning
from tp_mtlasso.graph.adapters import adapter_of, find_adapter, pruning_functions
from tp_mtlasso.graph.layer import Supports
from tp_mtlasso.graph.structure import Scope
from tp_mtlasso.libraries.torchvision import before_postprocessing, is_detector
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.model.delivery import settle, unpack
from tp_mtlasso.model.state import Snapshot, atomically, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import Result, analyse, apply, explore, prune
from tp_mtlasso.plugin.frontier import Frontier
from tp_mtlasso.plugin.history import Cutter, History, heads_left, history_of
from tp_mtlasso.plugin.interactive import Session
from tp_mtlasso.plugin.keywords import (
    REFUSED,
    Ratios,
    Scheduler,
    check_honoured,
    check_shared_out,
    check_steps,
    check_stock,
    fixed_head_ratios,
    fixed_ratios,
    trace_options,
)
from tp_mtlasso.plugin.reading import read_data
from tp_mtlasso.plugin.replay import stock_graph
from tp_mtlasso.reconstruction.scoring import Evaluate, LatencyFn
from tp_mtlasso.recovery.augmentation import Augment
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.report.warnings import warn_of
from tp_mtlasso.search.targets import GivenNeurons, Target, target_among
from tp_mtlasso.search.widths import Limits
from tp_mtlasso.size.counts import Sizes
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.arguments import (
    check_choice,
    check_known,
    check_mappings,
    check_number,
    parts_of,
    types_of,
)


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
        speedup: the best model that is measured to be this many times as fast on
            `example_inputs`, in ONNX Runtime or by `latency_fn(model)`, which returns seconds.
        max_drop: the cheapest model whose `evaluate(model)` is at most this much below the dense
            one's, or above it without `higher_is_better`.
        lam_ratio: the plain lasso with no refit, at this fraction of the λ that removes all.
        exact: the same outputs on the fitted samples, at the least variation norm.
        homogeneous_only: leave alone the layers that the theorems do not cover.
        factorize: a layer may become two thinner ones, where the target decides what to cut.
        prune_blocks: whole residual blocks may go, likewise.
        prune_hidden_size: a transformer's residual width may shrink too.
        stock: only shapes that a transformers configuration describes, which then follows.
        recover: distil from the dense model afterwards, for that many steps. True chooses them.
        augment: a function of a batch, or False, in place of recovery's own augmentation.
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
        speedup: float | None = None,
        max_drop: float | None = None,
        lam_ratio: float | None = None,
        exact: bool = False,
        homogeneous_only: bool = False,
        factorize: bool = False,
        prune_blocks: bool = False,
        prune_hidden_size: bool = False,
        stock: bool = False,
        recover: bool | int = False,
        augment: Augment = None,
        evaluate: Evaluate | None = None,
        higher_is_better: bool = True,
        latency_fn: LatencyFn | None = None,
        reg: float = 1e-4,
        global_pruning: bool = False,
        pruning_ratio_dict: Ratios | None = None,
        max_pruning_ratio: float = 1.0,
        round_to: int | None = None,
        ignored_layers: Iterable[Any] | None = None,
        iterative_steps: int = 1,
        iterative_pruning_ratio_scheduler: Scheduler = linear_scheduler,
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
        check_known(keywords, [*own, *SETTINGS], REFUSED)
        check_model(model)
        check_mappings(num_heads=num_heads)
        check_choice("homogeneous_only", homogeneous_only, (True, False))
        check_choice("prune_hidden_size", prune_hidden_size, (True, False))
        check_stock(model, stock, factorize)
        if is_detector(model) and keywords.get("forward_fn") is None:
            keywords["forward_fn"] = before_postprocessing
        check_number("reg", reg, "[0, inf)")
        self.reg = reg
        self._settings = settings = Settings.from_keywords(
            **keywords,
            recover=recover,
            augment=augment,
            evaluate=evaluate,
            higher_is_better=higher_is_better,
            latency_fn=latency_fn,
        )
        self._target = target_among(
            exact,
            tolerance=tolerance,
            pruning_ratio=pruning_ratio,
            target_macs=target_macs,
            target_params=target_params,
            speedup=speedup,
            max_drop=max_drop,
            lam_ratio=lam_ratio,
        )
        check_steps(iterative_steps, iterative_pruning_ratio_scheduler, self._target)
        check_honoured(isomorphic, prune_head_dims)
        self._target.check(settings.fit, settings.recovery, settings.scoring)
        check_shared_out(self._target, factorize=factorize, prune_blocks=prune_blocks)
        fixed = fixed_ratios(model, pruning_ratio_dict, "pruning_ratio_dict")
        fixed += fixed_head_ratios(
            model, prune_num_heads, head_pruning_ratio, head_pruning_ratio_dict
        )
        self._limits = Limits(fixed, max_pruning_ratio, round_to, global_pruning)

        self.model = model
        self.ignored_layers = parts_of(
            model, [] if ignored_layers is None else ignored_layers, "ignored_layers"
        )
        self.num_heads = dict(num_heads or {})
        parts_of(model, self.num_heads, "num_heads")
        self.root_module_types = types_of(root_module_types, "root_module_types")
        self.iterative_steps, self.current_step = iterative_steps, 0
        self.iterative_pruning_ratio_scheduler = iterative_pruning_ratio_scheduler
        self.report: PruningReport | None = None
        adapters = {m: adapter for m in model.modules() if (adapter := find_adapter(m))}
        self.layer_init_in_ch = {m: a.get_in_channels(m) for m, a in adapters.items()}
        self.layer_init_out_ch = {m: a.get_out_channels(m) for m, a in adapters.items()}
        self._scope = Scope(
            self.ignored_layers,
            self.root_module_types,
            self.num_heads if prune_num_heads else None,
            homogeneous_only,
            self._settings.decayed,
            trace_options(output_transform, customized_pruners, unwrapped_parameters),
            factorize,
            prune_blocks,
            prune_hidden_size,
            stock,
        )
        if calibration is None:
            raise DataError(
                "`calibration` is missing. Pass some inputs like those that the model will see."
            )
        self._data = read_data(model, example_inputs, calibration, settings)
        self._regularizer = Regularizer(self._run, self._data, self._scope, self._settings.seed)
        self._history: History = []
        self._first: Sizes | None = None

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
        if interactive and (self._scope.factorize or self._scope.prune_blocks):
            raise ArgumentError(
                "An interactive step cuts channels only: leave `factorize` and `prune_blocks` out."
            )
        return self._groups() if interactive else self._take_step(self._target)

    def frontier(self) -> Frontier:
        """Five slim models from mild to severe, timed and scored. The model stays as it is.

        Print or plot it, and pass the number of the one that you like to its `apply`.
        """
        check_model(self.model)
        results = explore(
            self.model, self._data, self._target, self._limits, self._scope, self._settings
        )
        return Frontier(self.model, results, self._apply)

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

    # Read-only, since the target is fixed when the pruner is made.
    global_pruning = property(lambda self: self._limits.global_pruning)
    max_pruning_ratio = property(lambda self: self._limits.max_pruning_ratio)
    round_to = property(lambda self: self._limits.round_to)
    pruning_ratio = property(lambda self: self._target.ratio)

    def get_target_pruning_ratio(self, module: nn.Module, step: int = -1) -> float:
        return min(self._ratio_due(module, step, heads=False), self._limits.max_pruning_ratio)

    def get_target_head_pruning_ratio(self, module: nn.Module) -> float:
        return self._ratio_due(module, -1, heads=True)

    def estimate_importance(self, group: tp.Group) -> NoReturn:
        raise ArgumentError("This pruner chooses sets, not scores. Use MultiTaskLassoImportance.")

    def manual_prune_width(self, *args: Any, **keywords: Any) -> NoReturn:
        raise ArgumentError(
            "A manual cut would not be refitted. Use `pruning_ratio_dict`, or `group.prune(idxs)` "
            "in `step(interactive=True)`."
        )

    def pruning_history(self) -> History:
        return self._history

    @property
    def DG(self) -> Any:
        """Torch-Pruning's stock dependency graph of the model as it now is, built afresh."""
        tracing = self._scope.tracing
        functions = {**pruning_functions(self.model), **tracing.customized_pruners}
        options = replace(tracing, customized_pruners=functions)
        with tentatively(self.model), transaction(self.model):
            graph = stock_graph(self._run, self._data.example, options)
        compat.share_history(graph, self._history)
        return graph

    def load_pruning_history(self, pruning_history: History) -> None:
        """Repeat the cuts of `pruning_history` on this model, without any refit."""
        settings = self._settings
        with transaction(self.model) as edit:
            unpack(self._run, self._data.example, self._scope.unpacking, self._scope.ignored)
            teacher = Teacher.of(self._run, settings.decayed)
            student, _, _ = analyse(edit, teacher, self._data, self._scope, settings)
            cutter = Cutter(self.model, student.layers)
            for name, outward, channels in pruning_history:
                cutter.cut((name, not outward), channels)
        settle(self.model)
        self._history += pruning_history

    @property
    def _run(self) -> Runner:
        return Runner(self.model, self._settings.forward_fn)

    def _ratio_due(self, module: nn.Module, step: int, *, heads: bool) -> float:
        ratio = self._target.ratio
        for entry in self._limits.ratios:
            if entry.heads == heads and (
                entry.modules is None or any(m is module for m in entry.modules)
            ):
                ratio = entry.ratio
        if ratio is None:
            raise ArgumentError(
                f"`{self._target.keyword}` sets no ratio ahead; see the report's widths."
            )
        schedule = self.iterative_pruning_ratio_scheduler(ratio, self.iterative_steps)
        return float(schedule[self.current_step if step < 0 else step])

    def _prune(self, target: Target) -> Result:
        def share_due(ratio: float) -> float:
            schedule = self.iterative_pruning_ratio_scheduler(ratio, self.iterative_steps)
            return float(schedule[min(self.current_step + 1, self.iterative_steps)])

        limits = replace(self._limits, share_due=share_due, first=self._first)
        return prune(self.model, self._data, target, limits, self._scope, self._settings)

    def _take_step(self, target: Target) -> PruningReport:
        check_model(self.model)
        with atomically(self.model):
            result = self._prune(target)
            self._accept(result)
        return result.report

    def _apply(self, result: Result) -> None:
        with atomically(self.model):
            apply(self.model, result, self._scope)
            self._accept(result)

    def _accept(self, result: Result) -> None:
        self._warn_of(result.report)  # first, since a warning may be made an error
        self._note_factors(result.factors)
        self._record(result.sizes, result.supports)
        self.report = result.report

    def _note_factors(self, factors: Mapping[nn.Module, nn.Module]) -> None:
        """Each pair inherits the first widths of the layer that it stands for."""
        for pair, old in factors.items():
            first, second = pair.children()
            rank = adapter_of(first).get_out_channels(first)
            self.layer_init_in_ch |= {first: self.layer_init_in_ch[old], second: rank}
            self.layer_init_out_ch |= {first: rank, second: self.layer_init_out_ch[old]}

    def _warn_of(self, report: PruningReport) -> None:
        warn_of(report, stacklevel=5)

    def _record(self, sizes: Sizes, supports: Supports) -> None:
        cuts, heads = history_of(supports), heads_left(supports)
        # No call from here on, so that Ctrl-C cannot leave the record half made.
        self._first, self.current_step = self._first or sizes, self.current_step + 1
        self._history += cuts
        self.num_heads |= {module: heads[module] for module in heads.keys() & self.num_heads}

    def _groups(self) -> Iterator[tp.Group]:
        check_model(self.model)
        self._scope = replace(self._scope, unpack=False)  # the groups are the model's own modules
        with tentatively(self.model):
            planned, slim = self._prune(self._target), Snapshot(self.model)
        proposed = {
            x: planned.supports.get(x, torch.arange(x.width, device="cpu")) for x in planned.layers
        }
        session = Session(self.model, planned.layers)
        try:
            for layer, kept in proposed.items():
                if len(kept) < layer.width:
                    yield session.group(layer, kept)
        except GeneratorExit:
            pass  # the loop was left early; what it has cut is refitted all the same
        finally:
            untouched = session.close()
        supports = session.supports
        if not untouched:
            self._record(planned.sizes, supports)
            warnings.warn(
                "The model's weights were changed during an interactive step, so its cuts are not "
                "refitted. Call `refit`; to train between cuts, use `iterative_steps`.",
                MTLassoWarning,
                stacklevel=2,
            )
        elif all(supports[layer].equal(kept) for layer, kept in proposed.items()):
            with atomically(self.model):
                slim.restore()
                self._accept(planned)
        else:
            self._take_step(GivenNeurons({layer.name: kept for layer, kept in supports.items()}))
