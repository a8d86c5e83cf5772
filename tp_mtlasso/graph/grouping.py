"""From the dependency graph to hidden layers, before any of them has been tried."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn

from tp_mtlasso.graph.adapters import adapter_of, find_adapter
from tp_mtlasso.graph.channels import Channels, Owners, Reach
from tp_mtlasso.graph.cutting import is_joint_norm
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.libraries.peft import makes_rank
from tp_mtlasso.replacement.modules import ancestors
from tp_mtlasso.utils import compat

_STATED_WIDTH = re.compile("chan|dim|size|feat|width|hidden|planes|d_model")
OUTPUTS = "its channels are the model's outputs"
_HIDDEN_SIZE = "pass prune_hidden_size=True to narrow it"


class Unsupported(Exception):
    """A group has to be left alone. The message is the reason that the report gives."""


@dataclass(frozen=True)
class CandidateGroup:
    """A group, with the ways in which it might be a hidden layer or the reason why it is none."""

    name: str
    members: list[Any]  # the modules and bare parameters that would lose outputs
    layers: Sequence[HiddenLayer] = ()  # the likeliest first
    reason: str = ""


def candidate_groups(
    trace: Trace, taken: set[nn.Module], *, streams: bool = False
) -> Iterator[CandidateGroup]:
    """Every group with a root outside `taken`. With `streams`, residual widths may be cut too."""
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
        members, name = losing_outputs(trace, list(reach.dependencies.values())), trace.name(node)
        taken.update(member for member in members if isinstance(member, nn.Module))
        if any(operation(node) == "Output" for node, _ in reach.owners):
            yield CandidateGroup(name, members, reason=OUTPUTS)
            continue
        try:
            yield CandidateGroup(name, members, _hidden_layers(trace, name, reach, streams))
        except Unsupported as reason:
            yield CandidateGroup(name, members, reason=str(reason))


def losing_outputs(trace: Trace, dependencies: list[Any]) -> list[Any]:
    cut = (d.target for d in dependencies if trace.is_out_channel_pruning_fn(d.handler))
    return [node.module for node in cut if not operation(node)]


def role_of(trace: Trace, dependency: Any, *, in_stream: bool = False) -> Role:
    """What a module is to the neurons that `dependency` brings to it."""
    module, name = dependency.target.module, trace.name(dependency.target)
    inward = trace.is_in_channel_pruning_fn(dependency.handler)
    outward = trace.is_out_channel_pruning_fn(dependency.handler)
    if isinstance(module, nn.Parameter):
        return Role.CARRIER
    known = find_adapter(module) or isinstance(
        module, compat.BatchNorm | compat.InstanceNorm | nn.PReLU | nn.Embedding
    )
    if not known and not (type(module) in trace.CUSTOMIZED_PRUNERS and inward and outward):
        raise Unsupported(
            f"these channels reach {name!r} ({type(module).__name__}), which has no adapter; if "
            "it is a matrix product, see register_adapter"
        )
    if isinstance(module, nn.Embedding) and not in_stream:
        raise Unsupported(f"these channels come from the embedding {name!r}; {_HIDDEN_SIZE}")
    if module in trace.irregular:
        raise Unsupported(
            f"{name!r} does not just apply its own weight (it is parametrized, weight-normed, "
            "masked or hooked, or has a forward of its own); fold that into a plain layer first"
        )
    if trace.shared.intersection(module.parameters()) and in_stream:
        return Role.CARRIER  # a head that is tied to the embedding follows it, with no refit
    if trace.shared.intersection(module.parameters()):
        raise Unsupported(
            f"the weights of {name!r} are tied to another layer or used outside its forward; "
            "give it weights of its own and call it as a module"
        )
    return Role.CARRIER if inward and outward else Role.CONSUMER if inward else Role.PRODUCER


def joint_axis(node: Node, size: int) -> int | None:
    """The axis of the channels, if `node` is a norm that takes statistics over them."""
    if not is_joint_norm(norm := node.module):
        return None
    first = isinstance(norm, nn.GroupNorm) or type(norm).__name__.endswith("2d")
    first |= getattr(norm, "data_format", None) == "channels_first"
    return 1 if first or shape_of(node)[-1] != size else -1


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


def _hidden_layers(trace: Trace, name: str, reach: Reach, streams: bool) -> list[HiddenLayer]:
    if makes_rank(name):
        raise Unsupported("it is the rank of a LoRA adapter, which its configuration fixes")
    modules = [node.module for node, _ in reach.owners if not operation(node)]
    norms = [module for module in modules if is_joint_norm(module)]
    is_stream = sum(not isinstance(norm, nn.GroupNorm) for norm in norms) > 1 and any(
        operation(node) == "Add" and len(node.inputs) > 1 for node, _ in reach.owners
    )
    if is_stream and not streams:
        raise Unsupported(f"it is a residual width, normalised together; {_HIDDEN_SIZE}")
    members = [
        (
            reach.dependencies[key],
            role_of(trace, reach.dependencies[key], in_stream=streams),
            owners,
        )
        for key, owners in reach.owners.items()
        if not operation(key[0]) and _size(trace, reach.dependencies[key]) is not None
    ]
    mixing = [d.target.module for d, role, _ in members if role is not Role.CARRIER]
    grouped = [
        n.num_groups for n in norms if isinstance(n, nn.GroupNorm) and n.num_groups < n.num_channels
    ]
    parts = math.lcm(*reach.splits, *grouped, *(adapter_of(m).groups(m) for m in mixing))
    if (channels := len(members[0][2])) % parts:
        raise Unsupported("its channels are split into unequal parts; use `chunk` or two layers")
    guesses, faults = [], []
    for neurons in _neurons(channels, parts, reach.pairs):
        try:
            layer = replace(_layer(trace, name, members, neurons), stream=is_stream)
        except Unsupported as fault:
            faults.append(fault)
            continue
        guesses += _with_split_sizes(trace, layer, {channels // count for count in reach.splits})
        guesses += _with_stated_widths(trace, layer, channels)
    if not guesses:
        raise faults[0]
    return guesses


def _neurons(channels: int, parts: int, pairs: list[Owners]) -> Iterator[Owners]:
    """The neuron of each channel: one offset in each part, and then with `pairs` together too."""
    yield (offsets := np.arange(channels) % (channels // parts))
    first, second = np.concatenate([np.stack([np.arange(channels), offsets]), *pairs], 1)
    links = coo_array((np.ones(len(first)), (first, second)), (channels, channels))
    count, neurons = connected_components(links, directed=False)
    if count < channels // parts:
        yield neurons.astype(np.int64)


def _layer(
    trace: Trace, name: str, members: list[tuple[Any, Role, Owners]], neurons: Owners
) -> HiddenLayer:
    if (width := int(neurons.max()) + 1) == 1:
        raise Unsupported("it has one channel, or one in each group, so there is none to spare")
    ports = tuple(
        _port(trace, dependency, role, np.where(owners < 0, -1, neurons[owners]), width)
        for dependency, role, owners in members
    )
    layer = HiddenLayer(name, ports, width, unit=len(neurons) // width)
    if not layer.consumers:
        raise Unsupported("no linear or convolutional layer reads these channels as a module")
    return layer


def _with_stated_widths(trace: Trace, layer: HiddenLayer, channels: int) -> list[HiddenLayer]:
    """A module around the layer may assert its width, reshape to it, or make a state that wide."""
    around = {module: None for port in layer.ports for module in ancestors(trace.model, port.name)}
    attributes = tuple(
        (module, name)
        for module in around
        for name, value in integer_attributes(module).items()
        if value in (channels, layer.width)
        and _STATED_WIDTH.search(name)
        and name in _read_by(module)
    )
    return [replace(layer, attributes=attributes)] if attributes else []


def _read_by(module: nn.Module, calling: str | None = None) -> set[str]:
    """The names in the methods that its class adds, or in those of them that use `calling`."""
    kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.nn"))
    methods = (
        inspect.unwrap(m)
        for kind in kinds
        for n, m in vars(kind).items()
        if inspect.isfunction(m) and n != "__init__"
    )
    names = (set(method.__code__.co_names) for method in methods if inspect.isfunction(method))
    return {name for own in names if calling is None or calling in own for name in own}


def _with_split_sizes(trace: Trace, layer: HiddenLayer, sizes: set[int]) -> list[HiddenLayer]:
    """`split` takes its sizes from somewhere, most often an attribute of the block around it."""
    block = common_ancestor(trace.model, [layer.name])
    around = common_ancestor(trace.model, [port.name for port in layer.ports])
    likely: list[HiddenLayer] = []
    unlikely: list[HiddenLayer] = []
    for module in around.modules() if sizes else ():
        if any(inner is block for inner in module.modules()):
            code = getattr(module.forward, "__code__", None)
            read = _read_by(module, "split").union(code.co_names if code else ())
            for name, value in integer_attributes(module).items():
                if value in sizes:
                    guesses = likely if name in read else unlikely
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
    neurons = owners[owned]
    counts = np.bincount(neurons, minlength=width)
    if len(owners) != _size(trace, dependency) or counts.min() != counts.max():
        raise Unsupported(
            f"its channels are sliced, padded or reshaped on the way to {name!r}, so they cannot "
            "be followed one by one"
        )
    if role is not Role.CARRIER:
        module = dependency.target.module
        by_group = owners.reshape(adapter_of(module).groups(module), -1)
        if (by_group != by_group[0]).any():
            raise Unsupported(
                f"the groups of {name!r} would not all lose the same offsets, as they must"
            )
    index = owned[np.argsort(neurons, kind="stable")].reshape(width, -1)
    axis = joint_axis(dependency.target, len(owners))
    return Port(name, role, dependency, torch.from_numpy(index), len(owners), axis)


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
        elif is_joint_norm(node.module) or isinstance(node.module, compat.ChannelNorm):
            continue  # it undoes any scale in train(), though at a mean of zero eval() hides that
        elif find_adapter(node.module) is None:
            pending.extend(node.inputs)
    together = tuple(sorted(last))
    alone = [(position,) for position in together[::-1]] if len(together) == 2 else []
    return [together, *alone] if together else []


def _can_scale(module: Any) -> bool:
    affine = isinstance(module, compat.BatchNorm | compat.InstanceNorm) and module.affine
    return affine or find_adapter(module) is not None
