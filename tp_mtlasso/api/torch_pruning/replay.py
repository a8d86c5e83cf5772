"""Finding out what a pruner has cut, by repeating its history on the dense model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.api.torch_pruning.history import History
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.graph.layer import complement
from tp_mtlasso.structure.graph.tracing import TraceOptions
from tp_mtlasso.utils.process import suppressing_warnings
from tp_mtlasso.utils.trees import tensors


@dataclass
class Cuts:
    """The channels that a pruner has removed, with modules identified by name.

    Attributes:
        kept_outputs: For each module that lost output channels, the remaining ones, as indices
            into the dense module's.
        groups: For each group that was cut, a mapping from the modules that lost outputs
            (producers) to those that lost inputs (consumers).
    """

    kept_outputs: dict[str, Tensor] = field(default_factory=dict)
    groups: dict[frozenset[str], set[str]] = field(default_factory=dict)

    @property
    def losing_inputs(self) -> set[str]:
        """The names of the modules that have lost input channels."""
        return {name for consumers in self.groups.values() for name in consumers}


def copy_trace_options(graph: Any, model: nn.Module) -> TraceOptions:
    """Return the options that the dependency graph `graph` was built with, adapted to `model`.

    These are its customized pruners and unwrapped parameters. Parameters are matched by name, so
    `model` may be a copy of the graph's model.
    """
    parameters = dict(model.named_parameters())
    names = {parameter: name for name, parameter in graph.model.named_parameters()}
    unwrapped = [
        (parameters[names[part]], node.pruning_dim)
        for part, node in graph.module2node.items()
        if names.get(part) in parameters
    ]
    customized = {key: p for key, p in graph.CUSTOMIZED_PRUNERS.items() if isinstance(key, type)}
    return TraceOptions(None, customized, unwrapped)


def replay_history(
    history: History, slim: nn.Module, run: Runner, example: Any, options: TraceOptions
) -> Cuts:
    """Return the cuts that lead from the dense model to `slim`, by repeating a pruner's history.

    The dense model is `run.model`, and is restored afterwards. If it was copied between two steps,
    only the later part of `history` is repeated.

    Raises:
        ArgumentError: The history does not lead to the shapes of `slim`.
    """
    dense, cuts = run.model, Cuts()
    with tentatively(dense):
        graph = build_stock_graph(run, example, options)
        for name, outward, channels in _history_since_dense(history, graph, slim):
            root = dense.get_submodule(name)
            function = graph.get_pruner_of_module(root)
            handler = function.prune_out_channels if outward else function.prune_in_channels
            group = graph.get_pruning_group(root, handler, list(map(int, channels)))
            _repeat_cut(group, graph, slim, cuts)
        _check_shapes(dense, slim)
    return cuts


def build_stock_graph(run: Runner, example: Any, options: TraceOptions) -> Any:
    """Build Torch-Pruning's own dependency graph of `run.model`.

    This package's `Trace` would not do here: a history must mean what it meant to the stock
    pruner, including any mistakes in that pruner's graph. Tracing turns on `requires_grad` for all
    floating-point parameters, and the caller must undo that.
    """
    for parameter in run.model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    with torch.enable_grad(), suppressing_warnings():
        return tp.DependencyGraph().build_dependency(
            run.model,
            example,
            forward_fn=lambda _, batch: run(batch),
            output_transform=lambda output: [y for y in tensors(output) if y.requires_grad],
            unwrapped_parameters=list(options.unwrapped_parameters),
            customized_pruners=options.customized_pruners,
            verbose=False,
        )


def _count_surplus_channels(graph: Any, slim: nn.Module, name: str, *, outward: bool) -> int:
    """Return how many more channels the module `name` has in `graph.model` than in `slim`.

    Output channels are counted if `outward` is true, and otherwise input channels.
    """
    dense_module, slim_module = graph.model.get_submodule(name), slim.get_submodule(name)
    function = graph.get_pruner_of_module(dense_module)
    count = function.get_out_channels if outward else function.get_in_channels
    return int((count(dense_module) or 0) - (count(slim_module) or 0))


def _history_since_dense(history: History, graph: Any, slim: nn.Module) -> History:
    """Return the final part of `history`: the cuts made after the dense model was copied.

    The dense model is `graph.model`. Going backwards, a cut is too old once the cuts add up to
    more channels than the dense module has beyond its counterpart in `slim`.
    """
    removed: Counter[tuple[str, bool]] = Counter()
    for position in reversed(range(len(history))):
        name, outward, channels = history[position]
        removed[name, outward] += len(set(map(int, channels)))
        if removed[name, outward] > _count_surplus_channels(graph, slim, name, outward=outward):
            return history[position + 1 :]
    return history


def _repeat_cut(group: Any, graph: Any, slim: nn.Module, cuts: Cuts) -> None:
    """Prune `group` from the dense model `graph.model`, and record what it removes in `cuts`.

    Modules that are already as narrow as their counterparts in `slim` are left out of the cut.
    """
    names = {module: name for name, module in graph.model.named_modules()}
    producers, consumers = set(), set()
    for position, (dependency, channels) in enumerate(group):
        if (name := names.get(module := dependency.target.module)) is None:
            continue
        outward = graph.is_out_channel_pruning_fn(dependency.handler)
        if not _count_surplus_channels(graph, slim, name, outward=outward):
            # The pruner skipped this module without recording that, as it does for key and value
            # projections that several heads share.
            group[position] = dependency, []
            continue
        if graph.is_in_channel_pruning_fn(dependency.handler):
            consumers.add(name)
        if outward:
            producers.add(name)
            kept = cuts.kept_outputs.get(
                name, torch.arange(graph.get_out_channels(module), device="cpu")
            )
            removed = torch.tensor(
                [c for c in channels if c < len(kept)], dtype=torch.long, device="cpu"
            )
            cuts.kept_outputs[name] = kept[complement(removed, len(kept))]
    group.prune(record_history=False)
    cuts.groups.setdefault(frozenset(producers), set()).update(consumers)


def _check_shapes(replayed: nn.Module, slim: nn.Module) -> None:
    """Raise `ArgumentError` if a leaf module's parameter shapes differ between the two models."""
    # Parameters outside leaf modules are skipped: the pruner may have been told to ignore them.
    for name, module in slim.named_modules():
        if next(module.children(), None) is not None:
            continue
        for attribute, parameter in module.named_parameters():
            other = replayed.get_submodule(name).get_parameter(attribute)
            if parameter.shape != other.shape:
                raise ArgumentError(
                    f"The pruner's history does not lead from `dense` to its model: "
                    f"'{name}.{attribute}' comes out as {tuple(other.shape)}, not "
                    f"{tuple(parameter.shape)}. `dense` must be a copy taken before one of this "
                    "pruner's steps, and every cut since must be in `pruner.pruning_history()`."
                )
