"""The pruner, which offers the pruning pipeline through Torch-Pruning's pruner interface."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NoReturn, Unpack, overload

import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch_pruning.pruner.algorithms.scheduler import linear_scheduler

from tp_mtlasso.api.exporting import JudgedFile, export_in_float32
from tp_mtlasso.api.frontier import Frontier
from tp_mtlasso.api.reading import read_data
from tp_mtlasso.api.torch_pruning.history import (
    Cutter,
    History,
    count_remaining_heads,
    make_history,
)
from tp_mtlasso.api.torch_pruning.interactive import InteractiveSession
from tp_mtlasso.api.torch_pruning.keywords import (
    REFUSED_KEYWORDS,
    Ratios,
    Scheduler,
    check_cut_kinds,
    check_steps,
    check_stock,
    check_unsupported_flags,
    parse_head_ratios,
    parse_ratio_dict,
    parse_trace_options,
)
from tp_mtlasso.api.torch_pruning.replay import build_stock_graph
from tp_mtlasso.compression.reconstruction.scoring import Evaluate, LatencyFn
from tp_mtlasso.compression.recovery.augmentation import Augment
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.report.warnings import issue_warnings
from tp_mtlasso.compression.search.targets import GivenNeurons, Target, choose_target
from tp_mtlasso.compression.search.widths import Limits
from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.data.tuning import TUNING as DATA_TUNING
from tp_mtlasso.errors import ArgumentError, DataError, MTLassoWarning
from tp_mtlasso.io.onnx.axes import DynamicShapes
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.model.libraries.detectors import choose_forward_fn
from tp_mtlasso.model.metrics.criterion import Quality
from tp_mtlasso.model.packing import finalise_modules, unpack
from tp_mtlasso.model.state import Snapshot, atomically, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import StepResult, analyse, apply, explore, prune
from tp_mtlasso.structure.balance.regularizer import Regularizer
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.graph.adapters import (
    adapter_of,
    find_adapter,
    pruning_functions,
)
from tp_mtlasso.structure.graph.layer import Supports
from tp_mtlasso.structure.graph.structure import Scope
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.arguments import (
    check_choice,
    check_known,
    check_mappings,
    check_number,
    parts_of,
    types_of,
)
from tp_mtlasso.utils.files import PathLike


class MultiTaskLassoPruner(tp.pruner.BasePruner):  # type: ignore[misc]
    """A pruner that narrows a trained model in place, with no labels.

    For each hidden layer, `step` chooses the neurons to keep with a multi-task lasso on the
    layer's activations. It then refits the later layers to the dense model's outputs, and
    rescales the neurons to their least weight-decay cost (the sum of squared weights). If
    anything goes wrong, the model stays as it was. The layers that produce the model's outputs
    are never narrowed.

    Pass at most one target: `quality`, `tolerance`, `pruning_ratio`, `target_macs`,
    `target_params`, `speedup`, `max_drop`, `lam_ratio` or `exact`. With none, the target is
    `tolerance=0.01`.

    The arguments from `global_pruning` to `output_transform` are Torch-Pruning's. They keep their
    meanings, except for two that are marked as not supported. Those from `validation` on are the
    *shared keywords*, which `refit`, `recover`, `compare` and `MultiTaskLassoImportance` also take.

    Example:
        >>> pruner = mtl.MultiTaskLassoPruner(model, x[:1], calibration=x, target_macs=0.5)
        >>> report = pruner.step()  # `model` now has at most half of its MACs.
        >>> print(report)

    Args:
        model: The trained model, which may be any eager module.
        example_inputs: What the model is called with: a tensor, a tuple of positional arguments
            or a dict of keyword arguments. It is used to trace and to time the model.
        calibration: Required. Inputs like those that the model will see, as a tensor, an array, a
            `Dataset` or an iterable of batches. It is read once, by the constructor, into main
            memory. With `recover`, what the refit does not need waits in a temporary file, and is
            only trained on. Labels in it are ignored.
        quality: Find the fastest model, as measured on `example_inputs`, whose verdict is at least
            "close" (it loses about a point at most) or "changed". Half of `calibration` is then
            held out by default. The model stays as it is if nothing is both faster and that good.
        tolerance: Find the narrowest model whose output error, ‖slim − dense‖ / ‖dense‖ on the
            held-out samples, is at most this. Without an `error_fn`, the signal error (which
            divides by the dense outputs' variation instead) must also be within three times this.
        pruning_ratio: Remove this fraction of each hidden layer's neurons, which gives the same
            widths as Torch-Pruning. This is the fastest target.
        target_macs: Find the best model with at most this fraction of the multiply-accumulate
            operations (MACs).
        target_params: Find the best model with at most this fraction of the parameters.
        speedup: Find the best model that is measured to be this many times as fast on
            `example_inputs`, in ONNX Runtime or by `latency_fn`.
        max_drop: Find the model with the fewest MACs whose `evaluate` score is at most this much
            worse than the dense model's.
        lam_ratio: Run the plain lasso with no refit, at this fraction of the penalty λ that would
            remove every neuron.
        exact: Keep the outputs on the fitted samples unchanged, at the least variation norm
            Σₖ ‖wₖ‖‖vₖ‖, where wₖ and vₖ are a neuron's incoming and outgoing weights.
        homogeneous_only: Prune only the layers that the theorems cover: those whose activation
            satisfies σ(cz) = cσ(z) for c > 0, as ReLU does.
        factorize: Allow a layer to be split into two thinner ones. This cannot be combined with
            `pruning_ratio`, `lam_ratio`, `exact`, `stock` or an interactive step.
        prune_blocks: Allow whole residual blocks to be removed. This cannot be combined with
            `pruning_ratio`, `lam_ratio`, `exact` or an interactive step.
        prune_hidden_size: Allow a transformer's residual width to shrink too.
        stock: For a transformers model, allow only shapes that its configuration can describe,
            and update the configuration, so that `from_pretrained` can open the result.
        int8: Ship an int8 ONNX file, which `export_onnx` writes. Every error, time, score and
            verdict is then that file's, and `evaluate` and `latency_fn` get a module that runs it.
            The torch model stays in floating point. With `pruning_ratio=0` nothing is cut. Under
            `quality`, "auto" uses int8 only if it is faster and good enough.
        recover: The number of steps for which to distil the dense model into the slim one after
            pruning. True chooses the number from the sizes of the model and the data, and stops
            early if training does not pay.
        minutes: With `recover=True`, train for this long instead.
        augment: A function that augments a batch during recovery. None uses the built-in
            augmentation, and False turns augmentation off.
        evaluate: A function that takes a model and returns its score, such as its accuracy.
            `max_drop` requires it. Under any target, the report then includes the scores.
        higher_is_better: Whether a higher `evaluate` score is better. Pass False for a loss.
        latency_fn: A function that takes a model, whose weights may be arbitrary, and returns
            its latency in seconds. Under any target, the report then includes the speed-up.
        timed: Measure the speed-up in ONNX Runtime, even under a target that does not need it.
        threads: The number of threads on which ONNX Runtime is timed.
        reg: The default strength of `regularize` and `proximal_step`, which are used in
            training. It has no effect on `step`.
        global_pruning: Share `pruning_ratio` among the layers by their measured effect on the
            output, instead of applying it to each layer.
        pruning_ratio_dict: Fixed ratios for some layers, which hold under any target. With
            `global_pruning`, the layers of one key share their total.
        max_pruning_ratio: The largest fraction that any one layer may lose. It overrides a larger
            local ratio.
        round_to: Make every width that changes a multiple of this. A ratio rounds the width
            down, but never to zero.
        ignored_layers: Modules, containers, types, parameters, names or glob patterns whose
            outputs keep their width. Their weights may still be refitted.
        iterative_steps: The number of calls to `step` over which to reach the target. More than
            one needs `pruning_ratio`, `target_macs` or `target_params`.
        iterative_pruning_ratio_scheduler: A function of `(ratio, steps)` that returns `steps + 1`
            cumulative ratios: the one before any step, then the one after each step.
        isomorphic: Not supported, and must be False. Use `global_pruning`.
        num_heads: The number of heads of each attention module. It is needed only where the
            number cannot be read from the model.
        prune_num_heads: Allow whole attention heads to be removed.
        prune_head_dims: Not supported, and must be False. Use `prune_num_heads`.
        head_pruning_ratio: A fixed fraction of the heads to remove, with `prune_num_heads`. By
            default the heads follow the target.
        head_pruning_ratio_dict: Fixed fractions of the heads to remove from particular modules.
        root_module_types: The types of the modules whose output channels may be pruned.
        customized_pruners: A mapping from module types to instances of `BasePruningFunc`, for
            layers that Torch-Pruning does not know.
        unwrapped_parameters: Pairs of a parameter that belongs to no standard layer and the axis
            on which to prune it.
        output_transform: A function that picks the tensors to trace from the model's output. It
            does not affect how errors are measured.
        validation: The fraction of `calibration` to hold out (default 0.125), or separate data.
            With 0, errors are measured on the fitted samples.
        test: Separate data for the verdict alone, which then has no say in the search. By default
            some of the held-out samples serve as that, if there are enough.
        seed: The seed for drawing samples and positions (default 0). The global random state is
            left alone.
        batch_fn: A function that turns a batch into the model's inputs. By default a batch is
            trimmed to as many items as `example_inputs` has, or to its keys.
        forward_fn: A function `forward_fn(model, inputs)` that calls the model.
        error_fn: A function `error_fn(slim_output, dense_output)` that replaces the output error.
            It is also called on parts of a batch.
        task: What the first output is: "classes", "multilabel", "tokens", "embeddings",
            "regression", "ranking" (one score for a pair of texts), "answers" (start and end
            logits), "transcripts" (of speech) or "detections" (a YOLO's boxes and scores).
            By default it is inferred from the model.
        decayed: The parameters that the weight-decay cost counts: "all" (the default), "weights"
            (no biases or norms), or a predicate of `(name, parameter)`.
        max_cost_ratio: The most that the slim model's weight-decay cost may be, as a multiple of
            the dense model's (default 1.0). None removes the cap.
        repair: Whether to also refit the later layers that lose no inputs (default True).
        selection: How neurons are chosen. The default, "polished", takes the lasso's choice and
            improves it by greedy removals and swaps. "lasso", "reweighted" and "greedy" each use
            one part of that method.
        solver: The lasso solver: "newton" (the default), or "cvxpy", a slow reference.
        rank_rtol: The fraction of the largest singular value above which a singular value counts
            towards a reported rank (default 0.001).
        memory_limit: The most memory to use, in bytes or as a string such as "4GB". The default
            is 60% of the free memory.
        distributed: Whether to share the work with the other ranks if `torch.distributed` is
            initialised (default True).
        progress: Whether to show a progress bar for long work in a terminal or a notebook
            (default True).

    Attributes:
        model: The model that is pruned in place.
        report: The `PruningReport` of the latest step, or None before the first.
        current_step: The number of steps taken so far.
        num_heads: The `num_heads` argument, updated as heads are removed.

    Raises:
        ArgumentError: An argument is unknown, is out of range or conflicts with another, or is a
            Torch-Pruning keyword that this pruner does not support, such as `importance`.
        DataError: The data is missing, empty, not finite, or not what the model takes.
        ModelError: The model is of a kind that cannot be pruned, such as a quantized one.
        MemoryLimitError: The data does not fit in memory.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        *,
        calibration: Any = None,
        quality: Quality | None = None,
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
        int8: bool | Literal["auto"] = False,
        recover: bool | int = False,
        minutes: float | None = None,
        augment: Augment = None,
        evaluate: Evaluate | None = None,
        higher_is_better: bool = True,
        latency_fn: LatencyFn | None = None,
        timed: bool = False,
        threads: int = 1,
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
        named_keywords = list(inspect.signature(MultiTaskLassoPruner).parameters)[:-1]
        check_known(keywords, [*named_keywords, *SETTINGS], REFUSED_KEYWORDS)
        check_model(model)
        check_mappings(num_heads=num_heads)
        check_choice("homogeneous_only", homogeneous_only, (True, False))
        check_choice("prune_hidden_size", prune_hidden_size, (True, False))
        check_stock(model, stock, factorize)
        if keywords.get("forward_fn") is None:
            keywords["forward_fn"] = choose_forward_fn(model)
        if quality is not None:
            keywords.setdefault("validation", DATA_TUNING.verdict_search_share)
        elif int8 == "auto":
            raise ArgumentError("`int8` can be 'auto' only with `quality`. Pass True or False.")
        check_number("reg", reg, "[0, inf)")
        self.reg = reg
        self._settings = settings = Settings.from_keywords(
            **keywords,
            recover=recover,
            minutes=minutes,
            augment=augment,
            evaluate=evaluate,
            higher_is_better=higher_is_better,
            latency_fn=latency_fn,
            int8=int8,
            timed=timed,
            threads=threads,
            chooses_by_verdict=quality is not None,
        )
        self._target = choose_target(
            exact,
            quality=quality,
            tolerance=tolerance,
            pruning_ratio=pruning_ratio,
            target_macs=target_macs,
            target_params=target_params,
            speedup=speedup,
            max_drop=max_drop,
            lam_ratio=lam_ratio,
        )
        check_steps(iterative_steps, iterative_pruning_ratio_scheduler, self._target)
        check_unsupported_flags(isomorphic, prune_head_dims)
        self._target.check(settings.fit, settings.recovery, settings.scoring)
        check_cut_kinds(self._target, factorize=factorize, prune_blocks=prune_blocks)
        fixed = parse_ratio_dict(model, pruning_ratio_dict, "pruning_ratio_dict")
        fixed += parse_head_ratios(
            model, prune_num_heads, head_pruning_ratio, head_pruning_ratio_dict
        )
        self._limits = Limits(fixed, max_pruning_ratio, round_to, global_pruning)

        self.model = model
        self.ignored_layers = parts_of(
            model, [] if ignored_layers is None else ignored_layers, "ignored_layers"
        )
        self.num_heads = dict(num_heads or {})
        parts_of(model, self.num_heads, "num_heads")  # This only checks the keys.
        self.root_module_types = types_of(root_module_types, "root_module_types")
        self.iterative_steps = iterative_steps
        self.current_step = 0
        self.iterative_pruning_ratio_scheduler = iterative_pruning_ratio_scheduler
        self.report: PruningReport | None = None
        adapters = {m: adapter for m in model.modules() if (adapter := find_adapter(m))}
        self.layer_init_in_ch = {m: a.get_in_channels(m) for m, a in adapters.items()}
        self.layer_init_out_ch = {m: a.get_out_channels(m) for m, a in adapters.items()}
        self._scope = Scope(
            ignored=self.ignored_layers,
            root_types=self.root_module_types,
            num_heads=self.num_heads if prune_num_heads else None,
            homogeneous_only=homogeneous_only,
            decayed=self._settings.decayed,
            tracing=parse_trace_options(output_transform, customized_pruners, unwrapped_parameters),
            factorize=factorize,
            prune_blocks=prune_blocks,
            prune_hidden_size=prune_hidden_size,
            stock=stock,
        )
        if calibration is None:
            raise DataError(
                "`calibration` is missing. Pass some inputs like those that the model will see."
            )
        self._data = read_data(model, example_inputs, calibration, settings)
        self._regularizer = Regularizer(self._runner, self._data, self._scope, self._settings.seed)
        self._history: History = []
        self._initial_sizes: Sizes | None = None
        self._int8: JudgedFile | None = None

    @overload
    def step(self, interactive: Literal[False] = False) -> PruningReport: ...
    @overload
    def step(self, interactive: Literal[True]) -> Iterator[tp.Group]: ...
    def step(self, interactive: bool = False) -> PruningReport | Iterator[tp.Group]:
        """Prune, refit and rebalance the model in place.

        A cut replaces parameters, so make a new optimizer afterwards. Once all `iterative_steps`
        have been taken, a further call warns and changes nothing.

        Example:
            >>> for group in pruner.step(interactive=True):
            ...     group.prune()  # Or `group.prune(channels)`, or nothing to skip the cut.
            >>> print(pruner.report)

        Args:
            interactive: Yield each proposed cut as a group, for the caller to accept, change or
                skip. When the loop ends, even early, the cuts that were made are refitted and
                `self.report` is set. If you keep a reference to the iterator and leave the loop
                early, call its `close()`. Changing weights in the loop forfeits the refit.

        Returns:
            The report, which is also kept as `self.report`, or with `interactive` an iterator
            over the groups.

        Raises:
            ArgumentError: `interactive` is combined with `factorize` or `prune_blocks`.
            DataError: The model cannot run on the calibration data.
            ModelError: The model cannot be traced, run or narrowed.
            InfeasibleError: No model meets the target.
            MemoryLimitError: The work does not fit in `memory_limit`.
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
        return self._step_interactively() if interactive else self._take_step(self._target)

    def frontier(self) -> Frontier:
        """Build up to five slim models, from mildly to severely pruned, to choose from.

        Each is timed, and scored if there is an `evaluate`. With `recover`, each gets only a
        part of the recovery steps. The model does not change until `Frontier.apply` is called.

        Example:
            >>> frontier = pruner.frontier()
            >>> print(frontier)
            >>> report = frontier.apply(2)

        Returns:
            A `Frontier`, which holds the report and the weights of each candidate.

        Raises:
            InfeasibleError: Nothing in the model can be cut.
            ModelError: The model cannot be traced, run or narrowed.
            MemoryLimitError: The work does not fit in `memory_limit`.
        """
        check_model(self.model)
        results = explore(
            self.model, self._data, self._target, self._limits, self._scope, self._settings
        )
        return Frontier(self.model, results, self._apply_candidate)

    def export_onnx(self, path: PathLike, *, dynamic_shapes: DynamicShapes | None = None) -> Path:
        """Write the model that the latest step judged to an ONNX file, in int8 if that was asked.

        Args:
            path: Where to write the file.
            dynamic_shapes: The dynamic axes beside the batch's, as `tp_mtlasso.export_onnx` takes
                them. By default these are the axes that vary in the calibration data, and the
                length of any sequence of token ids.

        Returns:
            The path of the file.

        Raises:
            ArgumentError: No step has been taken, or the weights have changed since an int8 step.
            ModelError: The model cannot be exported.
            FileError: The file cannot be written.
        """
        if self.current_step == 0:
            raise ArgumentError("There is no slim model to export yet. Call `step` first.")
        if self._int8 is not None:
            return self._int8.write(path, dynamic_shapes)
        if self._settings.scoring.int8 is True:
            raise ArgumentError(
                "The latest step made no int8 file. Call `tp_mtlasso.export_onnx` for float32."
            )
        return export_in_float32(self._runner, self._data, path, dynamic_shapes)

    def regularize(
        self, model: nn.Module, loss: Tensor | None = None, *, reg: float | None = None
    ) -> None:
        """Add `reg` times the gradient of the variation norm to the parameters' `.grad`.

        The variation norm is Σₖ ‖wₖ‖‖vₖ‖ over the neurons of the homogeneous (ReLU-like) layers
        outside `ignored_layers`. Training with it favours few neurons. Call this after
        `backward` and any `unscale_`, and before the optimizer's step.

        Args:
            model: The pruner's model.
            loss: Not needed. It is accepted to match Torch-Pruning's signature.
            reg: The strength for this call. None uses the pruner's `reg`.

        Raises:
            ArgumentError: An argument is invalid, such as a negative `reg`.
            ModelError: The model has no homogeneous layer.
        """
        self._regularizer.add_gradient(model, loss, self.reg if reg is None else reg)

    def proximal_step(self, lr: float, *, reg: float | None = None) -> None:
        """Shrink each neuron's ‖wₖ‖‖vₖ‖ by `lr·reg` in place, and rebalance the neuron.

        Call this after the optimizer's step. Here wₖ and vₖ are the neuron's incoming and
        outgoing weights. A neuron whose product is at most `lr·reg` becomes exactly zero, for
        `step` to remove. Only homogeneous (ReLU-like) layers that are neither ignored nor frozen
        are shrunk. A warning names any layer that loses all of its neurons.

        Args:
            lr: The optimizer's current learning rate.
            reg: The strength for this call. None uses the pruner's `reg`. Every neuron shrinks
                by the same amount, so a good value is on another scale than for `regularize`.

        Raises:
            ArgumentError: `lr` or `reg` is not a finite, non-negative number.
            ModelError: There is no homogeneous layer, or each one has a frozen parameter.
        """
        self._regularizer.shrink(lr, self.reg if reg is None else reg)

    # These are read-only, since the target and its limits are fixed when the pruner is made.
    global_pruning = property(
        lambda self: self._limits.global_pruning, doc="Whether the layers share the pruning ratio."
    )
    max_pruning_ratio = property(
        lambda self: self._limits.max_pruning_ratio, doc="The largest fraction a layer may lose."
    )
    round_to = property(
        lambda self: self._limits.round_to,
        doc="The multiple that new widths are rounded to, or None.",
    )
    pruning_ratio = property(
        lambda self: self._target.ratio, doc="The target ratio, or None under any other target."
    )

    def get_target_pruning_ratio(self, module: nn.Module, step: int = -1) -> float:
        """Return the scheduled pruning ratio of a module, capped at `max_pruning_ratio`.

        Args:
            module: A module of the model.
            step: The number of steps after which the ratio applies. A negative value means the
                number taken so far, so the default schedule gives 0 before the first step.

        Raises:
            ArgumentError: Neither `pruning_ratio` nor `pruning_ratio_dict` gives the module a
                ratio. Other targets decide the widths only during `step`.
        """
        return min(self._scheduled_ratio(module, step, heads=False), self._limits.max_pruning_ratio)

    def get_target_head_pruning_ratio(self, module: nn.Module) -> float:
        """Return the fraction of a module's attention heads scheduled to be gone by now.

        Args:
            module: An attention module of the model.

        Raises:
            ArgumentError: Neither a head ratio nor `pruning_ratio` applies to the module.
        """
        return self._scheduled_ratio(module, -1, heads=True)

    def estimate_importance(self, group: tp.Group) -> NoReturn:
        """Raise an error, since this pruner chooses sets of neurons and does not score them.

        Raises:
            ArgumentError: Always. Use `MultiTaskLassoImportance` for scores.
        """
        raise ArgumentError(
            "This pruner chooses sets of neurons and does not score them. For scores, use "
            "MultiTaskLassoImportance."
        )

    def manual_prune_width(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raise an error, since a cut that is made outside a step would not be refitted.

        Raises:
            ArgumentError: Always. Use `pruning_ratio_dict` or `step(interactive=True)`.
        """
        raise ArgumentError(
            "A manual cut would not be refitted. Use `pruning_ratio_dict`, or `group.prune(idxs)` "
            "in `step(interactive=True)`."
        )

    def pruning_history(self) -> History:
        """Return the channel cuts made so far, in Torch-Pruning's format.

        Factorised layers and removed blocks are not recorded. Use `save` to keep those.

        Returns:
            One `[module name, is_output_side, removed channels]` for each cut, oldest first.
        """
        return self._history

    @property
    def DG(self) -> Any:
        """Torch-Pruning's dependency graph of the current model, traced anew on each access."""
        tracing = self._scope.tracing
        functions = {**pruning_functions(self.model), **tracing.customized_pruners}
        options = replace(tracing, customized_pruners=functions)
        with tentatively(self.model), transaction(self.model):
            graph = build_stock_graph(self._runner, self._data.example, options)
        compat.share_history(graph, self._history)
        return graph

    def load_pruning_history(self, pruning_history: History) -> None:
        """Repeat recorded channel cuts on this pruner's model, in place and without a refit.

        This gives a dense model the shapes of a slim one, so that it can load the slim model's
        `state_dict`. The cuts are appended to this pruner's history.

        Args:
            pruning_history: What `pruning_history()` returned for a model of this architecture.

        Raises:
            ArgumentError: A cut names a module that cannot be cut, splits a neuron that spans
                several channels, or removes a whole layer.
        """
        settings = self._settings
        with transaction(self.model) as model_transaction:
            unpack(self._runner, self._data.example, self._scope.unpacking, self._scope.ignored)
            teacher = Teacher.of(self._runner, settings.decayed)
            student, _, _ = analyse(model_transaction, teacher, self._data, self._scope, settings)
            cutter = Cutter(self.model, student.layers)
            for name, outward, channels in pruning_history:
                cutter.cut((name, not outward), channels)
        finalise_modules(self.model)
        self._history += pruning_history

    @property
    def _runner(self) -> Runner:
        """A callable that runs the model on a batch, through the user's `forward_fn` if any."""
        return Runner(self.model, self._settings.forward_fn)

    def _scheduled_ratio(self, module: nn.Module, step: int, *, heads: bool) -> float:
        """Return the cumulative pruning ratio that `module` is to reach after `step` steps.

        A negative `step` means the steps taken so far. With `heads`, the ratio is that of the
        attention heads and not of the channels. The last fixed ratio that names the module
        overrides the target's. Raises `ArgumentError` if there is neither.
        """
        ratio = self._target.ratio
        for entry in self._limits.ratios:
            if entry.heads == heads and (
                entry.modules is None or any(m is module for m in entry.modules)
            ):
                ratio = entry.ratio
        if ratio is None:
            raise ArgumentError(
                f"`{self._target.keyword}` sets no ratio ahead of the step. Call `step`, and "
                "read the widths from its report."
            )
        schedule = self.iterative_pruning_ratio_scheduler(ratio, self.iterative_steps)
        return float(schedule[self.current_step if step < 0 else step])

    def _run_pipeline(self, target: Target) -> StepResult:
        """Prune the model in place to the part of `target` that is due at the next step.

        The pruner's history, step count and report are not updated.
        """

        def share_due(ratio: float) -> float:
            schedule = self.iterative_pruning_ratio_scheduler(ratio, self.iterative_steps)
            return float(schedule[min(self.current_step + 1, self.iterative_steps)])

        limits = replace(self._limits, share_due=share_due, first=self._initial_sizes)
        return prune(self.model, self._data, target, limits, self._scope, self._settings)

    def _take_step(self, target: Target) -> PruningReport:
        """Prune the model towards `target`, record the step and return its report, atomically."""
        check_model(self.model)
        with atomically(self.model):
            result = self._run_pipeline(target)
            self._accept_result(result)
        return result.report

    def _apply_candidate(self, result: StepResult) -> None:
        """Turn the model into a slim one from `frontier`, and record that as a step, atomically."""
        with atomically(self.model):
            apply(self.model, result, self._scope)
            self._accept_result(result)

    def _accept_result(self, result: StepResult) -> None:
        """Issue a finished step's warnings, then update the pruner's records and `report`."""
        # Warn before recording anything, since a warnings filter may turn a warning into an error.
        self._issue_warnings(result.report)
        int8 = JudgedFile.of(result.file) if result.file else None
        self._record_factor_widths(result.factors)
        self._record_step(result.sizes, result.supports)
        self.report, self._int8 = result.report, int8

    def _record_factor_widths(self, factors: Mapping[nn.Module, nn.Module]) -> None:
        """Add the two factors of each factorised layer to the tables of initial widths.

        `factors` maps each new pair to the layer that it replaces. The pair inherits that
        layer's initial input and output widths, and the width between the factors is the rank.
        """
        for pair, old in factors.items():
            first, second = pair.children()
            rank = adapter_of(first).get_out_channels(first)
            self.layer_init_in_ch |= {first: self.layer_init_in_ch[old], second: rank}
            self.layer_init_out_ch |= {first: rank, second: self.layer_init_out_ch[old]}

    def _issue_warnings(self, report: PruningReport) -> None:
        """Issue the report's warnings, attributed to the user's call of `step` or `apply`."""
        issue_warnings(report, stacklevel=5)

    def _record_step(self, sizes: Sizes, supports: Supports) -> None:
        """Count a step, append its cuts to the history and update `num_heads`.

        Args:
            sizes: The model's sizes before the step. Those of the first step are kept, since
                later budgets are fractions of them.
            supports: The indices of the neurons that each hidden layer has kept.
        """
        cuts, heads = make_history(supports), count_remaining_heads(supports)
        # No function is called from here on, so that Ctrl-C cannot leave the record half updated.
        self._initial_sizes, self.current_step = self._initial_sizes or sizes, self.current_step + 1
        self._history += cuts
        self.num_heads |= {module: heads[module] for module in heads.keys() & self.num_heads}

    def _step_interactively(self) -> Iterator[tp.Group]:
        """Yield a group for each proposed cut, then refit whatever the caller has cut.

        The proposals come from a trial step that is undone. If the caller accepts them all, the
        trial's result is reused. If the caller changes any weights meanwhile, the cuts are
        recorded but not refitted, with a warning.
        """
        check_model(self.model)
        # The groups must refer to the user's modules, so none is replaced by an unpacked version.
        self._scope = replace(self._scope, unpack=False)
        with tentatively(self.model):
            planned = self._run_pipeline(self._target)
            slim = Snapshot(self.model)
        proposed = {
            x: planned.supports.get(x, torch.arange(x.width, device="cpu")) for x in planned.layers
        }
        session = InteractiveSession(self.model, planned.layers)
        try:
            for layer, kept in proposed.items():
                if len(kept) < layer.width:
                    yield session.make_group(layer, kept)
        except GeneratorExit:
            pass  # The caller left the loop early. The cuts so far are still refitted.
        finally:
            dense_restored = session.close()
        supports = session.supports
        if not dense_restored:
            self._record_step(planned.sizes, supports)
            warnings.warn(
                "The model's weights were changed during an interactive step, so its cuts are not "
                "refitted. Call `refit`; to train between cuts, use `iterative_steps`.",
                MTLassoWarning,
                stacklevel=2,
            )
        elif all(supports[layer].equal(kept) for layer, kept in proposed.items()):
            with atomically(self.model):
                slim.restore()
                self._accept_result(planned)
        else:
            self._take_step(GivenNeurons({layer.name: kept for layer, kept in supports.items()}))
