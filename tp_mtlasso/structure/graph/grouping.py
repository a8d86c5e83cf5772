"""Code that turns the dependency graph into candidate hidden layers, which are not yet tested."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn

from tp_mtlasso.model.libraries.peft import makes_rank
from tp_mtlasso.structure.graph.adapters import adapter_of, find_adapter
from tp_mtlasso.structure.graph.channels import ChannelFollower, CoupledGroup, Owners
from tp_mtlasso.structure.graph.cutting import is_joint_norm
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.structure.graph.tracing import Node, Trace, find_weight, operation_name, shape_of
from tp_mtlasso.structure.graph.width_attributes import (
    guess_split_attributes,
    guess_width_attributes,
)
from tp_mtlasso.utils import compat

OUTPUTS = "its channels are the model's outputs"
_HIDDEN_SIZE_ADVICE = "pass `prune_hidden_size=True` to narrow it"


class Unsupported(Exception):
    """The signal that a group must be skipped. Its message is the reason that the report gives."""


@dataclass(frozen=True)
class CandidateGroup:
    """A group of coupled channels, with guesses at its hidden layer or the reason to skip it.

    Attributes:
        name: The name of the layer at the group's root.
        members: The modules and bare parameters that would lose outputs in a cut.
        layers: The ways in which the group might form a hidden layer, the likeliest first.
        reason: Why the group is skipped, if `layers` is empty.
    """

    name: str
    members: list[Any]
    layers: Sequence[HiddenLayer] = ()
    reason: str = ""


def find_candidate_groups(
    trace: Trace, taken: set[nn.Module], *, streams: bool = False
) -> Iterator[CandidateGroup]:
    """Yield a candidate for each group of channels that must be cut together.

    Args:
        trace: The model's dependency graph.
        taken: The layers that belong to a group already, and so do not start a new one.
        streams: Whether a transformer's residual width may be cut too.
    """
    follower = ChannelFollower(trace)
    taken = set(taken)
    roots = [layer for layer in trace.calls if layer in trace.module2node]
    # The widest layers go first, since a narrower layer of the same group covers only part of it.
    for root in sorted(roots, key=trace.get_out_channels, reverse=True):
        handler = trace.get_pruner_of_module(root).prune_out_channels
        if root in taken or handler == trace.get_pruner_of_module(root).prune_in_channels:
            continue
        node = trace.module2node[root]
        group = follower.follow(
            tp.Dependency(handler, handler, node, node), trace.get_out_channels(root)
        )
        members, name = (
            members_losing_outputs(trace, list(group.dependencies.values())),
            trace.name(node),
        )
        taken.update(member for member in members if isinstance(member, nn.Module))
        if any(operation_name(node) == "Output" for node, _ in group.owners):
            yield CandidateGroup(name, members, reason=_explain_outputs(trace, node))
            continue
        try:
            yield CandidateGroup(name, members, _guess_hidden_layers(trace, name, group, streams))
        except Unsupported as reason:
            yield CandidateGroup(name, members, reason=str(reason))


def _explain_outputs(trace: Trace, root: Node) -> str:
    """Return why the layer at `root`, whose channels seem to be the outputs, cannot be narrowed.

    The graph follows channels through a product that is no layer, though they end there.
    """
    pending, seen, weights = list(root.outputs), set(), set()
    while pending:
        if (node := pending.pop()) in seen or find_adapter(node.module):
            continue
        if operation_name(node) == "Output":
            return OUTPUTS
        seen.add(node)
        if (weight := find_weight(node)) is None:
            pending += node.outputs
        else:
            weights.add(weight)
    names = [name for name, parameter in trace.model.named_parameters() if parameter in weights]
    if not names:
        return OUTPUTS
    return (
        f"these channels are multiplied by {names[0]!r} outside a linear layer, so nothing can be "
        "refitted to make up for a cut; apply that weight by calling an `nn.Linear`"
    )


def members_losing_outputs(trace: Trace, dependencies: list[Any]) -> list[Any]:
    """Return the modules and bare parameters whose output channels `dependencies` would cut."""
    cut = (d.target for d in dependencies if trace.is_out_channel_pruning_fn(d.handler))
    return [node.module for node in cut if not operation_name(node)]


def role_of(trace: Trace, dependency: Any, *, in_stream: bool = False) -> Role:
    """Return whether the target of `dependency` produces, carries or consumes the channels.

    Args:
        trace: The model's dependency graph.
        dependency: Torch-Pruning's dependency that leads to the module or bare parameter.
        in_stream: Whether residual widths may be cut, which allows embeddings and tied weights.

    Raises:
        Unsupported: If the module cannot be cut.
    """
    module, name = dependency.target.module, trace.name(dependency.target)
    cuts_inputs = trace.is_in_channel_pruning_fn(dependency.handler)
    cuts_outputs = trace.is_out_channel_pruning_fn(dependency.handler)
    if isinstance(module, nn.Parameter):
        return Role.CARRIER
    known = find_adapter(module) or isinstance(
        module, compat.BatchNorm | compat.InstanceNorm | nn.PReLU | nn.Embedding
    )
    if not known and not (
        type(module) in trace.CUSTOMIZED_PRUNERS and cuts_inputs and cuts_outputs
    ):
        raise Unsupported(
            f"these channels reach {name!r} ({type(module).__name__}), which has no adapter and "
            "does not act as a plain matrix product or convolution; if it holds one, move that "
            "into an `nn.Linear` or a convolution, or see `register_adapter`"
        )
    if isinstance(module, nn.Embedding) and not in_stream:
        raise Unsupported(f"these channels come from the embedding {name!r}; {_HIDDEN_SIZE_ADVICE}")
    if module in trace.irregular:
        raise Unsupported(
            f"{name!r} does not just apply its own weight (it is parametrized, weight-normed, "
            "masked or hooked, or its forward does more); fold that into a plain layer first"
        )
    if trace.shared.intersection(module.parameters()) and in_stream:
        return Role.CARRIER  # A head that is tied to the embedding is cut with it, not refitted.
    if trace.shared.intersection(module.parameters()):
        raise Unsupported(
            f"the weights of {name!r} are tied to another layer or used outside its forward; "
            "give it weights of its own and call it as a module"
        )
    return (
        Role.CARRIER
        if cuts_inputs and cuts_outputs
        else Role.CONSUMER
        if cuts_inputs
        else Role.PRODUCER
    )


def joint_axis(node: Node, size: int) -> int | None:
    """Return the channel axis, 1 or -1, if `node` is a norm over its `size` channels, else None.

    Such norms are LayerNorm, RMSNorm and GroupNorm.
    """
    if not is_joint_norm(norm := node.module):
        return None
    channels_first = isinstance(norm, nn.GroupNorm) or type(norm).__name__.endswith("2d")
    channels_first |= getattr(norm, "data_format", None) == "channels_first"
    return 1 if channels_first or shape_of(node)[-1] != size else -1


def _guess_hidden_layers(
    trace: Trace, name: str, group: CoupledGroup, streams: bool
) -> list[HiddenLayer]:
    """Return the ways in which a group of coupled channels might form a hidden layer.

    The guesses differ in which channels make one neuron, and in which integer attributes follow the
    width. The likeliest comes first. `streams` allows a transformer's residual width.

    Raises:
        Unsupported: If the group cannot be cut in any way.
    """
    if makes_rank(name):
        raise Unsupported("it is the rank of a LoRA adapter, which its configuration fixes")
    modules = [node.module for node, _ in group.owners if not operation_name(node)]
    norms = [module for module in modules if is_joint_norm(module)]
    is_stream = sum(not isinstance(norm, nn.GroupNorm) for norm in norms) > 1 and any(
        operation_name(node) == "Add" and len(node.inputs) > 1 for node, _ in group.owners
    )
    if is_stream and not streams:
        raise Unsupported(f"it is a residual width that several norms share; {_HIDDEN_SIZE_ADVICE}")
    members = [
        (
            group.dependencies[key],
            role_of(trace, group.dependencies[key], in_stream=streams),
            owners,
        )
        for key, owners in group.owners.items()
        if not operation_name(key[0])
        and _count_channels(trace, group.dependencies[key]) is not None
    ]
    matrix_layers = [d.target.module for d, role, _ in members if role is not Role.CARRIER]
    norm_groups = [
        n.num_groups for n in norms if isinstance(n, nn.GroupNorm) and n.num_groups < n.num_channels
    ]
    parts = math.lcm(*group.splits, *norm_groups, *(adapter_of(m).groups(m) for m in matrix_layers))
    if (channels := len(members[0][2])) % parts:
        raise Unsupported("its channels are split into unequal parts; use `chunk` or two layers")
    guesses, errors = [], []
    for neurons in _guess_neuron_indices(channels, parts, group.pairs):
        try:
            layer = replace(_build_hidden_layer(trace, name, members, neurons), stream=is_stream)
        except Unsupported as error:
            errors.append(error)
            continue
        guesses += guess_split_attributes(
            trace, layer, {channels // count for count in group.splits}
        )
        guesses += guess_width_attributes(trace, layer, channels)
    if not guesses:
        raise errors[0]
    return guesses


def _guess_neuron_indices(channels: int, parts: int, pairs: list[Owners]) -> Iterator[Owners]:
    """Yield ways to group a layer's channels into neurons, as each channel's neuron index.

    The first way divides the channels into `parts` equal parts, and makes one neuron of each offset
    in all of them. The second, if it differs, also merges the neurons of the channels in each
    column of the 2 × N arrays `pairs`.
    """
    yield (offsets := np.arange(channels) % (channels // parts))
    first, second = np.concatenate([np.stack([np.arange(channels), offsets]), *pairs], 1)
    links = coo_array((np.ones(len(first)), (first, second)), (channels, channels))
    count, neurons = connected_components(links, directed=False)
    if count < channels // parts:
        yield neurons.astype(np.int64)


def _build_hidden_layer(
    trace: Trace, name: str, members: list[tuple[Any, Role, Owners]], neurons: Owners
) -> HiddenLayer:
    """Return the hidden layer in which the root's channel i belongs to neuron `neurons[i]`.

    `members` describes each module in the group: its dependency, its role, and for each of its
    channels the root's channel that it goes with, or -1.

    Raises:
        Unsupported: If there is only one neuron, a module cannot lose whole neurons, or no layer
            reads them.
    """
    if (width := int(neurons.max()) + 1) == 1:
        raise Unsupported("it has one channel, or one in each group, so there is none to spare")
    ports = tuple(
        _build_port(trace, dependency, role, np.where(owners < 0, -1, neurons[owners]), width)
        for dependency, role, owners in members
    )
    layer = HiddenLayer(name, ports, width, unit=len(neurons) // width)
    if not layer.consumers:
        raise Unsupported("no linear or convolutional layer reads these channels as a module")
    return layer


def _count_channels(trace: Trace, dependency: Any) -> int | None:
    """Return the number of channels on the side that `dependency` cuts, or None if unknown."""
    cuts_outputs = trace.is_out_channel_pruning_fn(dependency.handler)
    count = trace.get_out_channels if cuts_outputs else trace.get_in_channels
    size: int | None = count(dependency.target)
    return size


def _build_port(trace: Trace, dependency: Any, role: Role, owners: Owners, width: int) -> Port:
    """Return the port that locates a hidden layer's neurons in the target of `dependency`.

    `owners` has the neuron of each of the module's channels, from 0 to `width` - 1, or -1 for a
    channel that belongs to none.

    Raises:
        Unsupported: If the neurons do not all have equally many channels there, or differ between
            the groups of a convolution.
    """
    name = trace.name(dependency.target)
    owned = np.flatnonzero(owners >= 0)
    neurons = owners[owned]
    counts = np.bincount(neurons, minlength=width)
    if len(owners) != _count_channels(trace, dependency) or counts.min() != counts.max():
        raise Unsupported(
            f"its channels are sliced, padded or reshaped on the way to {name!r}, so they cannot "
            "be followed one by one"
        )
    if role is not Role.CARRIER:
        module = dependency.target.module
        by_group = owners.reshape(adapter_of(module).groups(module), -1)
        if (by_group != by_group[0]).any():
            raise Unsupported(
                f"the groups of {name!r} would not all lose the same offsets, which a grouped "
                "convolution requires; if it reads a concatenation, use one convolution for each "
                "part"
            )
    index = owned[np.argsort(neurons, kind="stable")].reshape(width, -1)
    axis = joint_axis(dependency.target, len(owners))
    return Port(name, role, dependency, torch.from_numpy(index), len(owners), axis)


def guess_source_ports(layer: HiddenLayer) -> list[tuple[int, ...]]:
    """Return guesses at which modules hold a hidden layer's in-weights, the likeliest first.

    The in-weights are those that rescaling a neuron multiplies, and each guess is a tuple of
    indices into `layer.ports`. The first has the last scalable module on every path to the
    consumers. If there are two, as in a gated unit, each is also a guess alone. For attention, each
    input projection is one guess.
    """
    if layer.heads:
        producers = [i for i, port in enumerate(layer.ports) if port.role is Role.PRODUCER]
        return [(i,) for i in reversed(producers)]
    scalable = {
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
        if node in scalable:
            last.add(scalable[node])
        elif is_joint_norm(node.module) or isinstance(node.module, compat.ChannelNorm):
            # A norm undoes any earlier scaling in train(), though eval() hides that if the running
            # mean is zero.
            continue
        elif find_adapter(node.module) is None:
            pending.extend(node.inputs)
    together = tuple(sorted(last))
    alone = [(position,) for position in together[::-1]] if len(together) == 2 else []
    return [together, *alone] if together else []


def _can_scale(module: Any) -> bool:
    """Return whether `module` has weights that can scale each of its output channels."""
    affine = isinstance(module, compat.BatchNorm | compat.InstanceNorm) and module.affine
    return affine or find_adapter(module) is not None
