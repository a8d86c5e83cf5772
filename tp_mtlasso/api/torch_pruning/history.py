"""Conversion between kept neurons and Torch-Pruning's history of channels cut from modules."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.structure.graph.layer import (
    HiddenLayer,
    Supports,
    complement,
    cut,
    removed_channels,
)

# Each cut is [the root module's name, whether its output side is cut, the removed channels].
History = list[list[Any]]


def make_history(supports: Supports) -> History:
    """Return a Torch-Pruning history entry for each hidden layer that loses neurons.

    `supports` maps each hidden layer to the indices of the neurons that it keeps.
    """
    entries = []
    for layer, kept in supports.items():
        if len(kept) < layer.width:
            _, channels = removed_channels({layer: kept})[layer.ports[0].side]
            entries.append([layer.ports[0].name, True, channels.tolist()])
    return entries


def count_remaining_heads(supports: Supports) -> dict[nn.Module, int]:
    """Return the number of attention heads that each module of an attention block has after a cut.

    `supports` maps each hidden layer to the indices of the neurons that it keeps.
    """
    return {
        port.module: len(kept) * layer.unit
        for layer, kept in supports.items()
        if layer.heads
        for port in layer.ports
    }


def find_remaining_neurons(
    layer: HiddenLayer, side: tuple[str, bool], channels: Iterable[Any]
) -> Tensor:
    """Return the indices of the neurons that remain when `channels` of one module are removed.

    Args:
        layer: The hidden layer that is cut. A neuron may span several channels, as a head does.
        side: The module's name, and whether its input (not output) channels are meant.
        channels: The indices of the channels to remove.

    Raises:
        ArgumentError: The channels are not whole neurons, or no neuron would remain.
    """
    removed = torch.tensor(
        sorted({int(channel) for channel in channels}), dtype=torch.long, device="cpu"
    )
    index = torch.cat([port.index for port in layer.ports if port.side == side], 1)
    is_removed = torch.isin(index, removed)
    if int(is_removed.all(1).sum()) * index.shape[1] != len(removed) or is_removed.all():
        raise ArgumentError(
            f"These channels of {side[0]!r} cannot be cut: they must be whole neurons of "
            f"{index.shape[1]} channel(s) each, such as {index[0].tolist()[:8]}, "
            "and at least one neuron must remain."
        )
    return complement(is_removed.all(1).nonzero(), layer.width)


class Cutter:
    """A helper that cuts a model in place, one hidden layer at a time, and tracks what remains.

    Attributes:
        layers: The hidden layers at their current widths.
        kept: For each layer's name, its remaining neurons as indices into the original layer.
    """

    def __init__(self, model: nn.Module, layers: Sequence[HiddenLayer]) -> None:
        self._model = model
        self.layers = list(layers)
        self.kept = {layer.name: torch.arange(layer.width, device="cpu") for layer in layers}

    def cut(self, side: tuple[str, bool], channels: Iterable[Any]) -> None:
        """Remove `channels` from one module, and the channels coupled to them, without a refit.

        `side` is the module's name and whether its input (not output) channels are meant.
        `channels` are indices at the module's current width. An invalid cut raises
        `ArgumentError`.
        """
        layer = next((x for x in self.layers if any(port.side == side for port in x.ports)), None)
        if layer is None:
            raise ArgumentError(f"{side[0]!r} is not part of a hidden layer that can be cut.")
        kept = find_remaining_neurons(layer, side, channels)
        with torch.inference_mode(False), torch.no_grad():
            self.layers = cut(self._model, self.layers, {layer: kept})
        self.kept[layer.name] = self.kept[layer.name][kept]
