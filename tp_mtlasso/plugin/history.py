"""Cuts as Torch-Pruning's history has them: the channels of one module at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.layer import HiddenLayer, Supports, complement, cut, removed_channels

History = list[list[Any]]  # [the root's name, whether outputs are meant, the channels] for each cut


def history_of(supports: Supports) -> History:
    entries = []
    for layer, kept in supports.items():
        if len(kept) < layer.width:
            _, channels = removed_channels({layer: kept})[layer.ports[0].side]
            entries.append([layer.ports[0].name, True, channels.tolist()])
    return entries


def heads_left(supports: Supports) -> dict[nn.Module, int]:
    """The number of heads after the cuts, for each module of an attention block."""
    return {
        port.module: len(kept) * layer.unit
        for layer, kept in supports.items()
        if layer.heads
        for port in layer.ports
    }


def neurons_left(layer: HiddenLayer, side: tuple[str, bool], channels: Iterable[Any]) -> Tensor:
    """The neurons that stay when `channels` of one of the layer's modules go."""
    gone = torch.tensor(
        sorted({int(channel) for channel in channels}), dtype=torch.long, device="cpu"
    )
    index = torch.cat([port.index for port in layer.ports if port.side == side], 1)
    hit = torch.isin(index, gone)
    if int(hit.all(1).sum()) * index.shape[1] != len(gone) or hit.all():
        raise ArgumentError(
            f"These channels of {side[0]!r} cannot be cut: they must be whole neurons of "
            f"{index.shape[1]} channel(s) each, such as {index[0].tolist()[:8]}, and leave one."
        )
    return complement(hit.all(1).nonzero(), layer.width)


class Cutter:
    """Cuts a model one group at a time, and remembers which of the first neurons are left."""

    def __init__(self, model: nn.Module, layers: Sequence[HiddenLayer]) -> None:
        self._model = model
        self.layers = list(layers)
        self.kept = {layer.name: torch.arange(layer.width, device="cpu") for layer in layers}

    def cut(self, side: tuple[str, bool], channels: Iterable[Any]) -> None:
        layer = next((x for x in self.layers if any(port.side == side for port in x.ports)), None)
        if layer is None:
            raise ArgumentError(f"{side[0]!r} is not part of a hidden layer that can be cut.")
        kept = neurons_left(layer, side, channels)
        with torch.inference_mode(False), torch.no_grad():
            self.layers = cut(self._model, self.layers, {layer: kept})
        self.kept[layer.name] = self.kept[layer.name][kept]
