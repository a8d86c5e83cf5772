"""The hidden layer: a Torch-Pruning group, seen as neurons with in-weights and out-weights."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from operator import attrgetter
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.model.libraries.transformers import set_size
from tp_mtlasso.model.libraries.widths import updating_width_attributes
from tp_mtlasso.model.state import assign
from tp_mtlasso.structure.graph.adapters import adapter_of, find_adapter


class Role(Enum):
    """What a module does with a hidden layer's neurons."""

    PRODUCER = auto()  # Its outputs are the neurons.
    CARRIER = auto()  # It acts on each channel alone, as BatchNorm and depthwise convolution do.
    CONSUMER = auto()  # It reads the neurons and mixes them into other channels.


@dataclass(frozen=True, eq=False)
class Port:
    """The channels that a hidden layer's neurons occupy in one module or bare parameter.

    Attributes:
        name: The qualified name of the module or parameter.
        role: Whether it produces, carries or consumes the neurons.
        dependency: Torch-Pruning's dependency, which knows the module and how to cut it.
        index: The channels of each neuron, as neurons × channels, ascending along both axes.
        size: The number of channels on this side of the module, including those of other hidden
            layers.
        joint_axis: The channel axis if the module is a norm that takes statistics over several
            channels, and otherwise None.
    """

    name: str
    role: Role
    dependency: Any
    index: Tensor
    size: int
    joint_axis: int | None = None

    @property
    def module(self) -> Any:
        """The module or bare parameter that has these channels."""
        return self.dependency.target.module

    @property
    def side(self) -> tuple[str, bool]:
        """The module's name, and whether these channels are its inputs rather than its outputs.

        Ports with equal sides index the same axis of the same module.
        """
        return self.name, self.role is Role.CONSUMER

    @property
    def index_in_group(self) -> Tensor:
        """Each neuron's channels within the first group of a convolution, as neurons × channels.

        All groups lose the same offsets. For an ungrouped layer this equals `index`.
        """
        return self.index[:, : self.index.shape[1] // adapter_of(self.module).groups(self.module)]

    @property
    def columns(self) -> Tensor:
        """The input features of each neuron in a consuming layer, as neurons × features."""
        adapter = adapter_of(self.module)
        device = adapter.weight(self.module).device
        return adapter.columns(self.module, self.index_in_group.to(device))

    def parameters(self) -> list[Tensor]:
        """Return the weight, and then any bias, that rescaling the neurons here would change."""
        adapter = find_adapter(self.module)
        if adapter is None:
            tensors = [self.module.weight, self.module.bias]
        elif self.role is Role.CONSUMER:
            tensors = [adapter.weight(self.module)]
        else:
            tensors = [adapter.weight(self.module), adapter.bias(self.module)]
        return [parameter for parameter in tensors if parameter is not None]

    def expand_factors(self, factors: Tensor) -> Tensor:
        """Expand one factor per neuron into one per channel of the module, with 1 for the rest.

        The result is in float64, on the CPU.
        """
        per_channel = torch.ones(self.size, dtype=torch.float64, device="cpu")
        per_channel[self.index] = factors.to(per_channel)[:, None]
        return per_channel

    def scale(self, factors: Tensor) -> None:
        """Multiply each neuron's weights in this module by its entry in `factors`."""
        if (adapter := find_adapter(self.module)) is not None:
            adapter.scale(
                self.module, self.expand_factors(factors), inputs=self.role is Role.CONSUMER
            )
            return
        for parameter in self.parameters():
            assign(parameter, parameter * self.expand_factors(factors).to(parameter))


@dataclass(frozen=True, eq=False)
class HiddenLayer:
    """A set of neurons that are kept or dropped one by one, in every module that they touch.

    A neuron is usually one channel. It is several where they can only be cut together: an attention
    head, or one offset in each group of a convolution or in each part of a split.

    Attributes:
        name: The name of the layer that identifies the group in reports.
        ports: The neurons' channels in each module. The first is the root, the producer that has
            all the channels.
        width: The number of neurons.
        unit: What one neuron adds to the width that users see, in channels or heads.
        heads: Whether the neurons are attention heads.
        sources: The indices of the ports that hold the in-weights. It is empty unless the layer is
            homogeneous.
        attributes: The integer attributes that a cut scales in proportion to the width, each as a
            module and a name.
        stream: Whether this is a transformer's residual width.
        leader: The name of the hidden layer whose width this one must take, if any.
        allowed_widths: The narrower widths that the layer may have, or None for all.
    """

    name: str
    ports: tuple[Port, ...]
    width: int
    unit: int = 1
    heads: bool = False
    sources: tuple[int, ...] = ()
    attributes: tuple[tuple[nn.Module, str], ...] = ()
    stream: bool = False
    leader: str | None = None
    allowed_widths: tuple[int, ...] | None = None

    @property
    def homogeneous(self) -> bool:
        """Whether scaling a neuron's in-weights up and its out-weights down keeps the outputs."""
        return bool(self.sources)

    @property
    def consumers(self) -> list[Port]:
        """The ports of the linear and convolutional layers that read the neurons."""
        return [port for port in self.ports if port.role is Role.CONSUMER]

    @property
    def is_normalised(self) -> bool:
        """Whether the neurons pass through a LayerNorm, RMSNorm or GroupNorm."""
        return any(port.joint_axis is not None for port in self.ports)

    @property
    def chooses_early(self) -> bool:
        """Whether the neurons to keep must be chosen before the last layer that reads them.

        A sweep refits the model from input to output, and normally chooses neurons at their
        consumer. That is too late if there are several consumers, or a norm over the channels.
        """
        return len(self.consumers) > 1 or self.is_normalised

    @property
    def source_ports(self) -> list[Port]:
        """The ports of the modules that hold the in-weights, if the layer is homogeneous."""
        return [self.ports[source] for source in self.sources]

    def owns(self, modules: Iterable[object]) -> bool:
        """Return whether the outputs of any of `modules` are among this layer's neurons."""
        member_ids = {id(port.module) for port in self.ports if port.role is not Role.CONSUMER}
        return any(id(module) in member_ids for module in modules)

    def dropped(self, kept: Tensor) -> Tensor:
        """Return the ascending indices of the neurons that are not in `kept`."""
        return complement(kept, self.width)

    def rescale(self, inward: Tensor, outward: Tensor) -> None:
        """Multiply each neuron's in-weights by `inward`, and its out-weights by `outward`."""
        for port in self.source_ports:
            port.scale(inward)
        for port in self.consumers:
            port.scale(outward)

    def mask(self, kept: Tensor) -> None:
        """Zero the out-weights of every neuron whose index is not in `kept`."""
        for port in self.consumers:
            port.scale(torch.zeros(self.width, device="cpu").index_fill(0, kept, 1))


# For each hidden layer, this holds the indices of the neurons to keep, ascending and on the CPU.
Supports = Mapping[HiddenLayer, Tensor]


def complement(index: Tensor, size: int) -> Tensor:
    """Return the integers below `size` that are not in `index`, in ascending order."""
    rest = torch.ones(size, dtype=torch.bool, device=index.device)
    return rest.index_fill(0, index.flatten(), False).nonzero().flatten()


def removed_channels(supports: Supports) -> dict[tuple[str, bool], tuple[Port, Tensor]]:
    """Return the channels that each module loses when only the neurons in `supports` are kept.

    Returns:
        A mapping from a module's name and whether its inputs are meant (`Port.side`) to one port on
        that side and the sorted channels that it loses to all hidden layers together.
    """
    removed: dict[tuple[str, bool], tuple[Port, Tensor]] = {}
    for layer, kept in supports.items():
        if len(dropped := layer.dropped(kept)):
            for port in layer.ports:
                earlier = removed[port.side][1:] if port.side in removed else ()
                channels = torch.cat([*earlier, port.index[dropped].flatten()])
                removed[port.side] = port, channels.sort().values
    return removed


def cut(model: nn.Module, layers: Iterable[HiddenLayer], supports: Supports) -> list[HiddenLayer]:
    """Remove from `model` the neurons outside `supports`, and return `layers` renumbered to match.

    `supports` has the neurons to keep in each hidden layer that is cut. Each side of a module is
    cut once for all its hidden layers, so that no offset in a concatenation goes stale.
    """
    removed = removed_channels(supports)
    with preserve_tied_parameters(model), updating_width_attributes(model):
        for port, channels in removed.values():
            _cut_port(model, port, channels.tolist())
        sizes = {
            (module, attribute): attrgetter(attribute)(module) * len(kept) // layer.width
            for layer, kept in supports.items()
            for module, attribute in layer.attributes
        }
        for (module, attribute), size in sizes.items():
            set_size(module, attribute, size)

    def renumber(port: Port, kept: Tensor) -> Port:
        """Return `port` with only the `kept` neurons, at their channel indices after the cut."""
        lost = removed[port.side][1] if port.side in removed else port.index.new_empty(0)
        index = port.index[kept]
        return replace(
            port, index=index - torch.searchsorted(lost, index), size=port.size - len(lost)
        )

    narrowed = []
    for layer in layers:
        kept = supports.get(layer, torch.arange(layer.width, device="cpu"))
        ports = tuple(renumber(port, kept) for port in layer.ports)
        narrowed.append(replace(layer, ports=ports, width=len(kept)))
    return narrowed


@contextmanager
def preserve_tied_parameters(model: nn.Module) -> Iterator[None]:
    """Tie again, on leaving the context, the parameters that modules shared on entering it.

    A cut gives each module a new parameter, even where two shared one. Parameters whose shapes now
    differ stay separate.
    """
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            owners[parameter].append((module, name))
    yield
    for first, *others in owners.values():
        for module, name in others:
            if getattr(module, name).shape == getattr(*first).shape:
                setattr(module, name, getattr(*first))


def _cut_port(model: nn.Module, port: Port, channels: list[int]) -> None:
    """Remove `channels` from the port's module or bare parameter, through Torch-Pruning.

    The new parameters get the old ones' `requires_grad` and channels-last memory format.
    """
    bare = isinstance(port.module, nn.Parameter)
    path, _, attribute = port.name.rpartition(".")
    owner = model.get_submodule(path) if bare else port.module
    before = dict(owner.named_parameters())
    if bare:
        pruner = tp.pruner.function.ParameterPruner(port.dependency.target.pruning_dim)
        setattr(owner, attribute, pruner.prune_out_channels(before[attribute], channels))
    else:
        port.dependency(channels)
    for name, parameter in owner.named_parameters():
        if (old := before[name]) is not parameter:
            parameter.requires_grad_(old.requires_grad)
            if old.dim() == 4 and old.stride(1) == 1 and not old.is_contiguous():
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
