"""Finding out what a pruner has cut, by repeating its history on the dense model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.layer import complement
from tp_mtlasso.graph.tracing import TraceOptions
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.plugin.history import History
from tp_mtlasso.utils.process import quietly
from tp_mtlasso.utils.trees import tensors


@dataclass
class Cuts:
    """All by the names of modules."""

    kept_outputs: dict[str, Tensor] = field(default_factory=dict)  # in the dense model's numbers
    groups: dict[frozenset[str], set[str]] = field(default_factory=dict)  # producers: consumers

    @property
    def losing_inputs(self) -> set[str]:
        return {name for consumers in self.groups.values() for name in consumers}


def tracing_options(graph: Any, model: nn.Module) -> TraceOptions:
    """What the dependency graph `graph` was built with, for `model` in place of its own."""
    parameters = dict(model.named_parameters())
    names = {parameter: name for name, parameter in graph.model.named_parameters()}
    unwrapped = [
        (parameters[names[part]], node.pruning_dim)
        for part, node in graph.module2node.items()
        if names.get(part) in parameters
    ]
    customized = {key: p for key, p in graph.CUSTOMIZED_PRUNERS.items() if isinstance(key, type)}
    return TraceOptions(None, customized, unwrapped)


def replay(
    history: History, slim: nn.Module, run: Runner, example: Any, options: TraceOptions
) -> Cuts:
    """The cuts that lead from `run.model` to `slim`: the whole history, or its last steps."""
    dense, cuts = run.model, Cuts()
    with tentatively(dense):
        graph = stock_graph(run, example, options)
        for name, outward, channels in _since_dense(history, graph, slim):
            root = dense.get_submodule(name)
            function = graph.get_pruner_of_module(root)
            handler = function.prune_out_channels if outward else function.prune_in_channels
            group = graph.get_pruning_group(root, handler, list(map(int, channels)))
            _repeat(group, graph, slim, cuts)
        _check_shapes(dense, slim)
    return cuts


def stock_graph(run: Runner, example: Any, options: TraceOptions) -> Any:
    """Not our `Trace`: the history has to mean what it meant to the pruner, slips included."""
    for parameter in run.model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    with torch.enable_grad(), quietly():
        return tp.DependencyGraph().build_dependency(
            run.model,
            example,
            forward_fn=lambda _, batch: run(batch),
            output_transform=lambda output: [y for y in tensors(output) if y.requires_grad],
            unwrapped_parameters=list(options.unwrapped_parameters),
            customized_pruners=options.customized_pruners,
            verbose=False,
        )


def _surplus(graph: Any, slim: nn.Module, name: str, *, outward: bool) -> int:
    """How many more channels one side of a module has in the graph's model than in `slim`."""
    ours, theirs = graph.model.get_submodule(name), slim.get_submodule(name)
    function = graph.get_pruner_of_module(ours)
    count = function.get_out_channels if outward else function.get_in_channels
    return int((count(ours) or 0) - (count(theirs) or 0))


def _since_dense(history: History, graph: Any, slim: nn.Module) -> History:
    removed: Counter[tuple[str, bool]] = Counter()
    for position in reversed(range(len(history))):
        name, outward, channels = history[position]
        removed[name, outward] += len(set(map(int, channels)))
        if removed[name, outward] > _surplus(graph, slim, name, outward=outward):
            return history[position + 1 :]
    return history


def _repeat(group: Any, graph: Any, slim: nn.Module, cuts: Cuts) -> None:
    names = {module: name for name, module in graph.model.named_modules()}
    producers, consumers = set(), set()
    for position, (dependency, channels) in enumerate(group):
        if (name := names.get(module := dependency.target.module)) is None:
            continue
        outward = graph.is_out_channel_pruning_fn(dependency.handler)
        if not _surplus(graph, slim, name, outward=outward):
            # The pruner spared it without a record, as it does shared keys and values.
            group[position] = dependency, []
            continue
        if graph.is_in_channel_pruning_fn(dependency.handler):
            consumers.add(name)
        if outward:
            producers.add(name)
            kept = cuts.kept_outputs.get(
                name, torch.arange(graph.get_out_channels(module), device="cpu")
            )
            gone = torch.tensor(
                [c for c in channels if c < len(kept)], dtype=torch.long, device="cpu"
            )
            cuts.kept_outputs[name] = kept[complement(gone, len(kept))]
    group.prune(record_history=False)
    cuts.groups.setdefault(frozenset(producers), set()).update(consumers)


def _check_shapes(replayed: nn.Module, slim: nn.Module) -> None:
    # Bare parameters do not count: the pruner may have been told to ignore them.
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
