"""Sharing a budget among layers: the order in which to narrow them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Widths = NDArray[np.int64]


@dataclass(frozen=True)
class Size:
    """A count, such as of MACs or parameters, as a function of the layers' widths.

    It is a sum of items, each in proportion to the share of its inputs and of its outputs left.
    """

    amounts: Floats  # of each item at the full widths
    inputs: Floats  # items × layers: the share of an item's inputs that one neuron is
    outputs: Floats
    full: Widths

    def __call__(self, widths: Widths) -> float:
        dropped = self.full - widths
        return float(self.amounts @ ((1 - self.inputs @ dropped) * (1 - self.outputs @ dropped)))

    def slopes(self, widths: Widths) -> Floats:
        """What one neuron of each layer adds."""
        dropped = self.full - widths
        by_inputs = (self.amounts * (1 - self.outputs @ dropped)) @ self.inputs
        slopes: Floats = by_inputs + (self.amounts * (1 - self.inputs @ dropped)) @ self.outputs
        return slopes

    @staticmethod
    def of_neurons(full: Widths, units: Widths | int = 1) -> Size:
        return Size(
            (full * units).astype(float), np.diag(1 / full), np.zeros((len(full),) * 2), full
        )


@dataclass(frozen=True)
class Path:
    """Ever narrower widths. Each move takes one layer down one rung of its ladder."""

    ladders: Sequence[Widths]  # the widths that each layer may have, descending
    moves: Widths

    def __len__(self) -> int:
        return len(self.moves) + 1

    def __getitem__(self, position: int) -> Widths:
        rungs = np.bincount(self.moves[:position], minlength=len(self.ladders))
        return np.array(
            [ladder[r] for ladder, r in zip(self.ladders, rungs, strict=True)], dtype=int
        )

    def first(self, reached: Callable[[Widths], bool]) -> int:
        """The first position from which on `reached` holds, or the length of the path."""
        low, high = 0, len(self)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if reached(self[middle]) else (middle + 1, high)
        return low

    def filling(self, fits: Callable[[Widths], bool]) -> Widths:
        """The first widths that fit, with earlier moves undone where the last has left room."""
        widths = self[position := self.first(fits)]
        blocked: set[int] = set()
        for layer in self.moves[:position][::-1].tolist():
            if layer not in blocked:
                wider = widths.copy()
                wider[layer] = self.ladders[layer][self.ladders[layer] > widths[layer]][-1]
                if fits(wider):
                    widths = wider
                else:
                    blocked.add(layer)
        return widths


def even_path(ladders: Sequence[Widths], original: Widths) -> Path:
    """All layers lose the same share of their `original` widths."""
    shares = [1 - ladder[:-1] / width for ladder, width in zip(ladders, original, strict=True)]
    layers = np.repeat(np.arange(len(shares)), [len(share) for share in shares])
    return Path(ladders, layers[np.argsort(np.concatenate([[], *shares]), kind="stable")])


def cheapest_path(ladders: Sequence[Widths], losses: Sequence[Floats], size: Size) -> Path:
    """Each move adds the least loss for the size that it saves.

    `losses[i][k]` is what layer i adds to the squared output error at width k.
    """
    rates = [
        np.append(_convex(np.diff(loss[ladder]) / -np.diff(ladder)), np.inf)
        for ladder, loss in zip(ladders, losses, strict=True)
    ]
    rungs = np.zeros(len(ladders), dtype=np.int64)
    widths = np.array([ladder[0] for ladder in ladders])
    upcoming = np.array([rate[0] for rate in rates])
    moves = np.empty(sum(len(ladder) - 1 for ladder in ladders), dtype=np.int64)
    for position in range(len(moves)):
        moves[position] = layer = int(np.argmin(upcoming / np.maximum(size.slopes(widths), 1e-12)))
        rungs[layer] += 1
        widths[layer], upcoming[layer] = ladders[layer][rungs[layer]], rates[layer][rungs[layer]]
    return Path(ladders, moves)


def _convex(rates: Floats) -> Floats:
    """The rates in ascending order, so that one dear neuron does not shield the cheap behind it."""
    return np.sort(rates)
