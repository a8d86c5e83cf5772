"""The in-weights and out-weights of homogeneous layers: their norms, and balancing them."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from tp_mtlasso.balance.scales import Energies, balancing_factors, squared_norms, unit_scales
from tp_mtlasso.graph.adapters import adapter_of
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role


def balance(
    layers: Iterable[HiddenLayer], decayed: Collection[Tensor], frozen: Collection[Tensor]
) -> None:
    """Rescale the homogeneous layers to the least cost, except those with frozen parameters."""
    free = [
        layer
        for layer in layers
        if layer.homogeneous
        and not any(
            p in frozen for port in layer.source_ports + layer.consumers for p in port.parameters()
        )
    ]
    for layer, factors in zip(free, balancing_factors(_energies(free, decayed)), strict=True):
        layer.rescale(*factors)


def neuron_norms(layer: HiddenLayer, decayed: Collection[Tensor]) -> tuple[Tensor, Tensor]:
    """‖wₖ‖ and ‖vₖ‖ for each neuron of a homogeneous layer, in double precision."""
    energies = _energies([layer], decayed)
    inward, outward = squared_norms(energies[0], unit_scales(energies))
    return inward.sqrt(), outward.sqrt()


def _energies(layers: list[HiddenLayer], decayed: Collection[Tensor]) -> list[Energies]:
    found = []
    readers: dict[nn.Module, list[tuple[Energies, Port]]] = defaultdict(list)
    writers: dict[nn.Module, list[tuple[Energies, Port]]] = defaultdict(list)
    for layer in layers:
        zeros = layer.consumers[0].parameters()[0].new_zeros(layer.width, dtype=torch.float64)
        complete = all(p in decayed for port in layer.source_ports for p in port.parameters())
        found.append(energies := Energies(zeros, zeros.clone(), complete))
        for port in layer.consumers:
            readers[port.module].append((energies, port))
        for port in layer.source_ports:
            by_channel = port.parameters()
            if port.role is Role.PRODUCER:
                writers[port.module].append((energies, port))
                by_channel = by_channel[1:]
            for parameter in by_channel:
                if parameter in decayed:
                    squares = parameter.detach().double().square().reshape(port.size, -1)
                    energies.inward += squares.sum(1)[port.index].sum(1)
    for module in readers | writers:
        _share_out(module, readers[module], writers[module])
    return found


def _share_out(
    module: nn.Module, readers: list[tuple[Energies, Port]], writers: list[tuple[Energies, Port]]
) -> None:
    """Give each squared weight to the layer that it leaves, the one that it enters, or both."""
    adapter = adapter_of(module)
    weight = adapter.arranged(module, adapter.weight(module).detach())
    squares = weight.double().square().sum(tuple(range(weight.dim() - 2)))  # inputs × outputs
    unread, unwritten = squares.new_ones(len(squares)), squares.new_ones(squares.shape[1])
    for _, port in readers:
        unread[port.index_in_group] = 0
    for _, port in writers:
        unwritten[port.index_in_group] = 0
    for later, entry in writers:
        later.inward += (unread @ squares)[entry.index_in_group].sum(1)
    for earlier, port in readers:
        earlier.outward += (squares @ unwritten)[port.index_in_group].sum(1)
        for later, entry in writers:
            leaving = squares[port.index_in_group].sum(1)
            earlier.feed(later, leaving[:, entry.index_in_group].sum(2))
