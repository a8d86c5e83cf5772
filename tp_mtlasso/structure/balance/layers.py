"""Measuring and balancing the in-weights and out-weights of homogeneous layers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tp_mtlasso.structure.balance.scales import (
    SquaredWeights,
    balancing_factors,
    squared_norms,
    unit_scales,
)
from tp_mtlasso.structure.graph.adapters import adapter_of
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Role


def balance(
    layers: Iterable[HiddenLayer], decayed: Collection[Tensor], frozen: Collection[Tensor]
) -> None:
    """Rescale the neurons of the homogeneous layers in place, to the least weight-decay cost.

    The model's outputs do not change. Only the parameters in `decayed` count towards the cost, and
    a layer with a parameter in `frozen` is left alone.
    """
    rescalable = [
        layer
        for layer in layers
        if layer.homogeneous
        and not any(
            p in frozen for port in layer.source_ports + layer.consumers for p in port.parameters()
        )
    ]
    with _gathering_squared_weights(rescalable, decayed) as squared:
        all_factors = balancing_factors(squared)
    for layer, factors in zip(rescalable, all_factors, strict=True):
        layer.rescale(*factors)


def neuron_norms(layer: HiddenLayer, decayed: Collection[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the norms of each neuron's in-weights and out-weights, ‖wₖ‖ and ‖vₖ‖, in float64.

    The layer must be homogeneous. A bias or a norm's scale counts only if it is in `decayed`.
    """
    with _gathering_squared_weights([layer], decayed) as squared:
        inward, outward = squared_norms(squared[0], unit_scales(squared))
    return inward.sqrt(), outward.sqrt()


@contextmanager
def _gathering_squared_weights(
    layers: list[HiddenLayer], decayed: Collection[Tensor]
) -> Iterator[list[SquaredWeights]]:
    """Sum the squared in-weights and out-weights of each neuron, and yield one record per layer.

    Where one weight matrix connects two of the layers, their records are linked during the block.
    The links are reference cycles, which would keep twice the weights' memory until Python next
    collects garbage.
    """
    per_layer = []
    readers: dict[nn.Module, list[tuple[SquaredWeights, Port]]] = defaultdict(list)
    writers: dict[nn.Module, list[tuple[SquaredWeights, Port]]] = defaultdict(list)
    for layer in layers:
        zeros = layer.consumers[0].parameters()[0].new_zeros(layer.width, dtype=torch.float64)
        all_decayed = all(p in decayed for port in layer.source_ports for p in port.parameters())
        squared = SquaredWeights(zeros, zeros.clone(), all_decayed)
        per_layer.append(squared)
        for port in layer.consumers:
            readers[port.module].append((squared, port))
        for port in layer.source_ports:
            by_channel = port.parameters()
            if port.role is Role.PRODUCER:
                writers[port.module].append((squared, port))
                by_channel = by_channel[1:]  # The weight matrix is counted below, with its module.
            for parameter in by_channel:
                if parameter in decayed:
                    squares = parameter.detach().double().square().reshape(port.size, -1)
                    squared.inward += squares.sum(1)[port.index].sum(1)
    for module in readers | writers:
        _add_module_weights(module, readers[module], writers[module])
    yield per_layer
    for squared in per_layer:
        squared.before, squared.after = [], []


def _add_module_weights(
    module: nn.Module,
    readers: list[tuple[SquaredWeights, Port]],
    writers: list[tuple[SquaredWeights, Port]],
) -> None:
    """Add a module's squared weights to the totals of the hidden layers that it reads and writes.

    A weight counts as an out-weight of the layer that it reads, an in-weight of the layer that it
    writes, or a link between the two if it does both. `readers` and `writers` pair the totals of
    each such layer with its port, which locates the layer's channels in this module.
    """
    adapter = adapter_of(module)
    weight = adapter.arranged(module, adapter.weight(module).detach())
    squares = weight.double().square().sum(tuple(range(weight.dim() - 2)))  # inputs × outputs
    unread, unwritten = squares.new_ones(len(squares)), squares.new_ones(squares.shape[1])
    for _, port in readers:
        unread[port.index_in_group] = 0
    for _, port in writers:
        unwritten[port.index_in_group] = 0
    for later, writer_port in writers:
        later.inward += (unread @ squares)[writer_port.index_in_group].sum(1)
    for earlier, port in readers:
        earlier.outward += (squares @ unwritten)[port.index_in_group].sum(1)
        for later, writer_port in writers:
            leaving = squares[port.index_in_group].sum(1)
            earlier.link_to(later, leaving[:, writer_port.index_in_group].sum(2))
