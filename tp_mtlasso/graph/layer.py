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

from tp_mtlasso.graph.adapters import adapter_of, find_adapter
from tp_mtlasso.libraries.transformers import set_size
from tp_mtlasso.libraries.widths import following_widths
from tp_mtlasso.model.state import assign


class Role(Enum):
    PRODUCER = auto()  # its outputs are the neurons
    CARRIER = auto()  # it acts on each channel alone, as BatchNorm and depthwise convolution do
    CONSUMER = auto()  # it mixes the neurons into something else


@dataclass(frozen=True, eq=False)
class Port:
    """Where a hidden layer's neurons are in one module or bare parameter."""

    name: str
    role: Role
    dependency: Any  # Torch-Pruning's, which knows the module and how to cut it
    index: Tensor  # neurons × the channels of each, ascending along both axes
    size: int  # how many channels this side of the module has, other layers' included
    joint_axis: int | None = None  # of the channels, in a norm that takes statistics over them

    @property
    def module(self) -> Any:
        return self.dependency.target.module

    @property
    def side(self) -> tuple[str, bool]:
        """The same for all ports that number their channels alike."""
        return self.name, self.role is Role.CONSUMER

    @property
    def index_in_group(self) -> Tensor:
        """`index` within one group of a convolution. All groups lose the same offsets."""
        return self.index[:, : self.index.shape[1] // adapter_of(self.module).groups(self.module)]

    @property
    def columns(self) -> Tensor:
        """The features of a consumer that each neuron owns."""
        adapter = adapter_of(self.module)
        device = adapter.weight(self.module).device
        return adapter.columns(self.module, self.index_in_group.to(device))

    def parameters(self) -> list[Tensor]:
        """The weight, then any bias, that rescaling the neurons here would change."""
        adapter = find_adapter(self.module)
        if adapter is None:
            found = [self.module.weight, self.module.bias]
        elif self.role is Role.CONSUMER:
            found = [adapter.weight(self.module)]
        else:
            found = [adapter.weight(self.module), adapter.bias(self.module)]
        return [parameter for parameter in found if parameter is not None]

    def spread(self, factors: Tensor) -> Tensor:
        """One factor for each channel, given one for each neuron."""
        spread = torch.ones(self.size, dtype=torch.float64, device="cpu")
        spread[self.index] = factors.to(spread)[:, None]
        return spread

    def scale(self, factors: Tensor) -> None:
        if (adapter := find_adapter(self.module)) is not None:
            adapter.scale(self.module, self.spread(factors), inputs=self.role is Role.CONSUMER)
            return
        for parameter in self.parameters():
            assign(parameter, parameter * self.spread(factors).to(parameter))


@dataclass(frozen=True, eq=False)
class HiddenLayer:
    """Neurons that are kept or dropped one by one, in every module that they pass through.

    A neuron is usually one channel. It is several where they can only go together: an attention
    head, or one offset in each group of a convolution or in each part of a split.
    """

    name: str
    ports: tuple[Port, ...]  # the first is the root: the producer that has all the channels
    width: int  # in neurons
    unit: int = 1  # what one neuron adds to the width that users see, in channels or heads
    heads: bool = False
    sources: tuple[int, ...] = ()  # the ports that hold the in-weights, if it is homogeneous
    attributes: tuple[tuple[nn.Module, str], ...] = ()  # integers in proportion to the width
    stream: bool = False  # whether it is a transformer's residual width
    leader: str | None = None  # the layer whose width it takes
    only: tuple[int, ...] | None = None  # the narrower widths that it may have, if not all

    @property
    def homogeneous(self) -> bool:
        return bool(self.sources)

    @property
    def consumers(self) -> list[Port]:
        return [port for port in self.ports if port.role is Role.CONSUMER]

    @property
    def is_normalised(self) -> bool:
        return any(port.joint_axis is not None for port in self.ports)

    @property
    def chooses_early(self) -> bool:
        """Whether its neurons must be known before a sweep has come to its last consumer."""
        return len(self.consumers) > 1 or self.is_normalised

    @property
    def source_ports(self) -> list[Port]:
        return [self.ports[source] for source in self.sources]

    def owns(self, modules: Iterable[object]) -> bool:
        """Whether the outputs of one of `modules` are among this layer's neurons."""
        own = {id(port.module) for port in self.ports if port.role is not Role.CONSUMER}
        return any(id(module) in own for module in modules)

    def dropped(self, kept: Tensor) -> Tensor:
        return complement(kept, self.width)

    def rescale(self, inward: Tensor, outward: Tensor) -> None:
        """Multiply each neuron's in-weights and its out-weights."""
        for port in self.source_ports:
            port.scale(inward)
        for port in self.consumers:
            port.scale(outward)

    def mask(self, kept: Tensor) -> None:
        """Silence all other neurons, by zeroing their out-weights."""
        for port in self.consumers:
            port.scale(torch.zeros(self.width, device="cpu").index_fill(0, kept, 1))


Supports = Mapping[HiddenLayer, Tensor]  # the neurons to keep, ascending, on the CPU


def complement(index: Tensor, size: int) -> Tensor:
    rest = torch.ones(size, dtype=torch.bool, device=index.device)
    return rest.index_fill(0, index.flatten(), False).nonzero().flatten()


def removed_channels(supports: Supports) -> dict[tuple[str, bool], tuple[Port, Tensor]]:
    """The channels that each side of each module loses, to all hidden layers together."""
    removed: dict[tuple[str, bool], tuple[Port, Tensor]] = {}
    for layer, kept in supports.items():
        if len(dropped := layer.dropped(kept)):
            for port in layer.ports:
                earlier = removed[port.side][1:] if port.side in removed else ()
                channels = torch.cat([*earlier, port.index[dropped].flatten()])
                removed[port.side] = port, channels.sort().values
    return removed


def cut(model: nn.Module, layers: Iterable[HiddenLayer], supports: Supports) -> list[HiddenLayer]:
    """Remove the neurons outside `supports`, and return `layers` as they are afterwards.

    Each module is cut once for all its groups, so that no offset in a concatenation goes stale.
    """
    removed = removed_channels(supports)
    with keeping_ties(model), following_widths(model):
        for port, channels in removed.values():
            _cut_port(model, port, channels.tolist())
        sizes = {
            (module, attribute): attrgetter(attribute)(module) * len(kept) // layer.width
            for layer, kept in supports.items()
            for module, attribute in layer.attributes
        }
        for (module, attribute), size in sizes.items():
            set_size(module, attribute, size)

    def renumbered(port: Port, kept: Tensor) -> Port:
        gone = removed[port.side][1] if port.side in removed else port.index.new_empty(0)
        index = port.index[kept]
        return replace(
            port, index=index - torch.searchsorted(gone, index), size=port.size - len(gone)
        )

    narrowed = []
    for layer in layers:
        kept = supports.get(layer, torch.arange(layer.width, device="cpu"))
        ports = tuple(renumbered(port, kept) for port in layer.ports)
        narrowed.append(replace(layer, ports=ports, width=len(kept)))
    return narrowed


@contextmanager
def keeping_ties(model: nn.Module) -> Iterator[None]:
    """A cut gives each module a new parameter, even where two shared one."""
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
    """Call Torch-Pruning's pruning function, and give the new parameters the old ones' traits."""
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
