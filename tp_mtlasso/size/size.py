"""A count, such as of multiply-accumulates, as a function of the widths.

The widths are those of the hidden layers, then the rank of each layer that may be factorised, and
then a one or a zero for each block that may go.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Widths = NDArray[np.int64]
Flags = NDArray[np.bool_]

ITEM_FIELDS = ("amounts", "inputs", "outputs", "when", "layer", "inside")


class When(IntEnum):
    """When an item of a layer that may be factorised counts."""

    ALWAYS = 0
    WHOLE = 1
    SPLIT = 2
    FOR_EACH_RANK = 3


@dataclass(frozen=True)
class Size:
    """A sum of items, each in proportion to the share of its inputs and of its outputs left."""

    amounts: Floats  # of each item at the full widths
    inputs: Floats  # items × hidden layers: the share of an item's inputs that one neuron is
    outputs: Floats
    when: Widths
    layer: Widths  # the factorable layer that `when` is about, by its place among those
    inside: Flags  # items × blocks
    full: Widths
    macs: Size | None = None  # which decide whether a rank gains anything, unless these are they

    def __call__(self, widths: Widths) -> float:
        return float(self.items(widths).sum())

    @property
    def hidden(self) -> slice:
        return slice(0, self.inputs.shape[1])

    @property
    def ranks(self) -> slice:
        return slice(self.hidden.stop, self.blocks.start)

    @property
    def blocks(self) -> slice:
        return slice(len(self.full) - self.inside.shape[1], len(self.full))

    @property
    def total(self) -> float:
        return self(self.full)

    def items(self, widths: Widths) -> Floats:
        inputs, outputs = self._shares(widths)
        return self._counted(widths) * inputs * outputs

    def slopes(self, widths: Widths) -> Floats:
        """What one neuron of each hidden layer adds."""
        (inputs, outputs), counted = self._shares(widths), self._counted(widths)
        slopes: Floats = (counted * outputs) @ self.inputs + (counted * inputs) @ self.outputs
        return slopes

    def gains(self, widths: Widths) -> Flags:
        """Whether each rank saves anything, given the layer's inputs and outputs that are left."""
        return widths[self.ranks] < self._break_even(widths)

    def at_ranks(self, widths: Widths, ranks: Widths) -> Floats:
        """The size of each layer that may be factorised, at each rank in its row."""
        _, whole, split, each = self._by_layer(widths)[..., None]
        gains = ranks < self._break_even(widths)[:, None]
        sizes: Floats = np.where(gains, split + ranks * each, whole)
        return sizes

    def _shares(self, widths: Widths) -> tuple[Floats, Floats]:
        dropped = (self.full - widths)[self.hidden]
        return 1 - self.inputs @ dropped, 1 - self.outputs @ dropped

    def _present(self, widths: Widths) -> Floats:
        present: Floats = self.amounts * ~self.inside[:, widths[self.blocks] == 0].any(1)
        return present

    def _counted(self, widths: Widths) -> Floats:
        if not len(ranks := widths[self.ranks]):
            return self._present(widths)
        split = self.gains(widths)
        times = np.stack([np.ones(len(split)), ~split, split, split * ranks])
        counted: Floats = self._present(widths) * times[self.when, self.layer]
        return counted

    def _by_layer(self, widths: Widths) -> Floats:
        """Summed by `when` and `layer`."""
        (inputs, outputs), count = self._shares(widths), len(widths[self.ranks])
        sizes, cells = self._present(widths) * inputs * outputs, len(When) * count
        sums = np.bincount(self.when * count + self.layer, sizes, cells)[:cells]
        return sums.reshape(len(When), count).astype(float)

    def _break_even(self, widths: Widths) -> Floats:
        _, whole, _, each = (self.macs or self)._by_layer(widths)
        ranks: Floats = whole / np.maximum(each, 1e-30) - 1e-9
        return ranks

    def joined(self, others: Sequence[Size]) -> Size:
        """With the items of `others` after its own."""
        items = {f: np.concatenate([getattr(s, f) for s in (self, *others)]) for f in ITEM_FIELDS}
        return replace(self, **items, macs=self.macs or self)

    @staticmethod
    def plain(amounts: Floats, inputs: Floats, outputs: Floats, full: Widths) -> Size:
        """Of hidden layers alone."""
        zeros = np.zeros(len(amounts), dtype=int)
        return Size(amounts, inputs, outputs, zeros, zeros, np.zeros((len(zeros), 0), bool), full)

    @staticmethod
    def of_neurons(full: Widths, units: Widths | int = 1) -> Size:
        none = np.zeros((len(full),) * 2)
        return Size.plain((full * units).astype(float), np.diag(1 / full), none, full)
