"""From the dependency graph to hidden layers, before any of them has been tried."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from torch import nn

from tp_mtlasso.graph.adapters import adapter_of, find_adapter
from tp_mtlasso.graph.channels import Channels, Owners, Reach
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation
from tp_mtlasso.utils import compat

_JOINT_NORMS = re.compile("(Layer|Group|RMS)Norm")  # most libraries have classes of their own


class Unsupported(Exception):
    """A group has to be left alone. The message is the reason that the report gives."""


@dataclass(frozen=True)
class CandidateGroup:
    """A group, with the ways in which it might be a hidden layer or the reason why it is none."""

    name: str
    members: list[Any]  # the modules and bare parameters that would lose outputs
    layers: Sequence[HiddenLayer] = ()  # the likeliest first
    reason: str = ""


def candidate_groups(trace: Trace, taken: set[nn.Module]) -> Iterator[CandidateGroup]:
    """Every group with a root outside `taken`, but those that make the model's outputs."""
    channels = Channels(trace)
    taken = set(taken)
    roots = [layer for layer in trace.calls if layer in trace.module2node]
    # The widest first, since a narrower layer of the same group covers only part of it.
    for root in sorted(roots, key=trace.get_out_channels, reverse=True):
        handler = trace.get_pruner_of_module(root).prune_out_channels
        if root in taken or handler == trace.get_pruner_of_module(root).prune_in_channels:
            continue
        node = trace.module2node[root]
        reach = channels.follow(
            tp.Dependency(handler, handler, node, node), trace.get_out_channels(root)
        )
        members = losing_outputs(trace, list(reach.dependencies.values()))
        taken.update(member for member in members if isinstance(member, nn.Module))
        if any(operation(node) == "Output" for node, _ in reach.owners):
            continue
        name = trace.name(node)
        try:
            yield CandidateGroup(name, members, _hidden_layers(trace, name, reach))
        except Unsupported as reason:
            yield CandidateGroup(name, members, reason=str(reason))


def losing_outputs(trace: Trace, dependencies: list[Any]) -> list[Any]:
    cut = (d.target for d in dependencies if trace.is_out_channel_pruning_fn(d.handler))
    return [node.module for node in cut if not operation(node)]


def role_of(trace: Trace, dependency: Any) -> Role:
    """What a module is to the neurons that `dependency` brings to it."""
    module, name = dependency.target.module, trace.name(dependency.target)
    inward = trace.is_in_channel_pruning_fn(dependency.handler)
    outward = trace.is_out_channel_pruning_fn(dependency.handler)
    if isinstance(module, nn.Parameter):
        return Role.CARRIER
    known = find_adapter(module) or isinstance(
        module, compat.BatchNorm | compat.InstanceNorm | nn.PReLU
    )
    if not known and not (type(module) in trace.CUSTOMIZED_PRUNERS and inward and outward):
        raise Unsupported(
            f"these channels reach {name!r} ({type(module).__name__}), which has no adapter; if "
            "it is a matrix product, see register_adapter"
        )
    if module in trace.irregular:
        raise Unsupported(
            f"{name!r} does not just apply its own weight (it is parametrized, weight-normed, "
            "masked or hooked, or has a forward of its own); fold that into a plain layer first"
        )
    if trace.shared.intersection(module.parameters()):
        raise Unsupported(
            f"the weights of {name!r} are tied to another layer or used outside its forward; "
            "give it weights of its own and call it as a module"
        )
    return Role.CARRIER if inward and outward else Role.CONSUMER if inward else Role.PRODUCER


def joint_norm(trace: Trace, node: Node) -> str | None:
    """The name of the norm that `node` is, or is a parameter of, if that mixes channels."""
    if operation(node):
        return None
    name = trace.name(node)
    name = name.rpartition(".")[0] if isinstance(node.module, nn.Parameter) else name
    kinds = type(trace.model.get_submodule(name)).__mro__
    return name if any(_JOINT_NORMS.search(kind.__name__) for kind in kinds) else None


def common_ancestor(model: nn.Module, names: list[str]) -> nn.Module:
    paths = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = []
    for parts in paths:
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return model.get_submodule(".".join(shared))


def integer_attributes(module: nn.Module) -> dict[str, int]:
    return {name: value for name, value in vars(module).items() if type(value) is int}


def _hidden_layers(trace: Trace, name: str, reach: Reach) -> list[HiddenLayer]:
    if norm := min(filter(None, (joint_norm(trace, node) for node, _ in reach.owners)), default=""):
        raise Unsupported(
            f"{norm!r} normalises these channels together, so dropping one would change the others"
        )
    members = [
        (reach.dependencies[key], role_of(trace, reach.dependencies[key]), owners)
        for key, owners in reach.owners.items()
        if not operation(key[0]) and _size(trace, reach.dependencies[key]) is not None
    ]
    mixing = [d.target.module for d, role, _ in members if role is not Role.CARRIER]
    parts = math.lcm(*reach.splits, *(adapter_of(layer).groups(layer) for layer in mixing))
    channels = len(members[0][2])
    if channels % parts:
        raise Unsupported("its channels are split into unequal parts; use `chunk` or two layers")
    if channels == parts:
        raise Unsupported("it has one channel, or one in each group, so there is none to spare")
    width = channels // parts
    ports = tuple(_port(trace, *member, width) for member in members)
    layer = HiddenLayer(name, ports, width, unit=parts)
    if not layer.consumers:
        raise Unsupported("no linear or convolutional layer reads these channels as a module")
    return _with_split_sizes(trace, layer, {channels // count for count in reach.splits})


def _with_split_sizes(trace: Trace, layer: HiddenLayer, sizes: set[int]) -> list[HiddenLayer]:
    """`split` takes its sizes from somewhere, most often an attribute of the block around it."""
    block = common_ancestor(trace.model, [layer.name])
    around = common_ancestor(trace.model, [port.name for port in layer.ports])
    likely: list[HiddenLayer] = []
    unlikely: list[HiddenLayer] = []
    for module in around.modules() if sizes else ():
        if any(inner is block for inner in module.modules()):
            code = getattr(module.forward, "__code__", None)
            for name, value in integer_attributes(module).items():
                if value in sizes:
                    guesses = likely if code and name in code.co_names else unlikely
                    guesses.append(replace(layer, attributes=((module, name),)))
    return [*likely, layer, *unlikely]


def _size(trace: Trace, dependency: Any) -> int | None:
    outward = trace.is_out_channel_pruning_fn(dependency.handler)
    count = trace.get_out_channels if outward else trace.get_in_channels
    size: int | None = count(dependency.target)
    return size


def _port(trace: Trace, dependency: Any, role: Role, owners: Owners, width: int) -> Port:
    name = trace.name(dependency.target)
    owned = np.flatnonzero(owners >= 0)
    neurons = owners[owned] % width
    counts = np.bincount(neurons, minlength=width)
    if len(owners) != _size(trace, dependency) or counts.min() != counts.max():
        raise Unsupported(
            f"its channels are sliced, padded or reshaped on the way to {name!r}, so they cannot "
            "be followed one by one"
        )
    if role is not Role.CARRIER:
        module = dependency.target.module
        by_group = np.where(owners < 0, -1, owners % width).reshape(
            adapter_of(module).groups(module), -1
        )
        if (by_group != by_group[0]).any():
            raise Unsupported(
                f"the groups of {name!r} would not all lose the same offsets, as they must"
            )
    index = owned[np.argsort(neurons, kind="stable")].reshape(width, -1)
    return Port(name, role, dependency, torch.from_numpy(index), len(owners))


def source_guesses(layer: HiddenLayer) -> list[tuple[int, ...]]:
    """Which ports may hold the in-weights: those last before the consumers, or one of a gate's."""
    if layer.heads:
        producers = [i for i, port in enumerate(layer.ports) if port.role is Role.PRODUCER]
        return [(i,) for i in reversed(producers)]
    scaling = {
        port.dependency.target: position
        for position, port in enumerate(layer.ports)
        if port.role is not Role.CONSUMER and _can_scale(port.module)
    }
    last: set[int] = set()
    seen: set[Node] = set()
    pending = [node for port in layer.consumers for node in port.dependency.target.inputs]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node in scaling:
            last.add(scaling[node])
        elif isinstance(node.module, compat.BatchNorm | compat.InstanceNorm):
            continue  # it undoes any scale in train(), though at a mean of zero eval() hides that
        elif find_adapter(node.module) is None:
            pending.extend(node.inputs)
    together = tuple(sorted(last))
    alone = [(position,) for position in together[::-1]] if len(together) == 2 else []
    return [together, *alone] if together else []


def _can_scale(module: Any) -> bool:
    affine = isinstance(module, compat.BatchNorm | compat.InstanceNorm) and module.affine
    return affine or find_adapter(module) is not None
