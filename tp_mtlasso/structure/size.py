"""A count, such as of multiply-accumulates (MACs), as a function of a model's widths.

A widths array has the number of neurons in each hidden layer, then the rank of each layer that may
be factorised, and then a 1 (kept) or 0 (removed) for each removable block.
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

# These fields of `Size` have one entry or row for each item.
ITEM_FIELDS = ("amounts", "inputs", "outputs", "when", "layer", "inside")


class CountedWhen(IntEnum):
    """The condition under which an item counts, given whether its layer is factorised."""

    ALWAYS = 0
    UNFACTORISED = 1
    FACTORISED = 2
    FOR_EACH_RANK = 3  # The item counts once per unit of rank, if the layer is factorised.


@dataclass(frozen=True)
class Size:
    """A count, such as of MACs or parameters, that can be evaluated at any widths.

    The count is a sum of items. Each is proportional to the share of its inputs that is kept, and
    to the share of its outputs. A widths array has the neurons of each hidden layer, then the rank
    of each factorable layer, and then 1 or 0 for each removable block.

    Attributes:
        amounts: The value of each item at the full widths.
        inputs: The share of an item's inputs that one neuron makes up, as items × hidden layers.
        outputs: Likewise, the share of its outputs.
        when: The `CountedWhen` condition under which each item counts.
        layer: For each item, the index of the factorable layer that its condition refers to.
        inside: Whether an item is removed with a block, as items × blocks.
        full: The widths of the unpruned model.
        macs: The model's MACs, which decide whether a layer is factorised at a given rank. None
            means that this count decides, as when it is the MACs itself.
    """

    amounts: Floats
    inputs: Floats
    outputs: Floats
    when: Widths
    layer: Widths
    inside: Flags
    full: Widths
    macs: Size | None = None

    def __call__(self, widths: Widths) -> float:
        """Return the total count at `widths`."""
        return float(self.items(widths).sum())

    @property
    def hidden(self) -> slice:
        """The slice of a widths array that has the widths of the hidden layers."""
        return slice(0, self.inputs.shape[1])

    @property
    def ranks(self) -> slice:
        """The slice of a widths array that has the ranks of the factorable layers."""
        return slice(self.hidden.stop, self.blocks.start)

    @property
    def blocks(self) -> slice:
        """The slice of a widths array that has the 1 or 0 of each removable block."""
        return slice(len(self.full) - self.inside.shape[1], len(self.full))

    @property
    def total(self) -> float:
        """The count for the unpruned model."""
        return self(self.full)

    def items(self, widths: Widths) -> Floats:
        """Return what each item adds to the count at `widths`."""
        inputs, outputs = self._kept_shares(widths)
        return self._active_amounts(widths) * inputs * outputs

    def slopes(self, widths: Widths) -> Floats:
        """Return how much the count grows per neuron of each hidden layer, at `widths`."""
        (inputs, outputs), counted = self._kept_shares(widths), self._active_amounts(widths)
        slopes: Floats = (counted * outputs) @ self.inputs + (counted * inputs) @ self.outputs
        return slopes

    def is_worth_factorising(self, widths: Widths) -> Flags:
        """Return whether each factorable layer's rank in `widths` is low enough to save MACs.

        Only such layers are factorised. The answer depends on how many of the layer's inputs and
        outputs `widths` keeps.
        """
        return widths[self.ranks] < self._break_even_ranks(widths)

    def at_ranks(self, widths: Widths, ranks: Widths) -> Floats:
        """Return the count of each factorable layer at each of several ranks.

        `ranks` and the result are factorable layers × options, and `widths` gives the rest of the
        model. A rank that saves no MACs gets the count of the unfactorised layer.
        """
        _, unfactorised, fixed, per_rank = self._sum_by_condition_and_layer(widths)[..., None]
        saves = ranks < self._break_even_ranks(widths)[:, None]
        sizes: Floats = np.where(saves, fixed + ranks * per_rank, unfactorised)
        return sizes

    def _kept_shares(self, widths: Widths) -> tuple[Floats, Floats]:
        """Return the share of each item's inputs, and of its outputs, that `widths` keeps."""
        dropped = (self.full - widths)[self.hidden]
        return 1 - self.inputs @ dropped, 1 - self.outputs @ dropped

    def _amounts_in_kept_blocks(self, widths: Widths) -> Floats:
        """Return each item's full amount, or zero if `widths` removes a block that contains it."""
        present: Floats = self.amounts * ~self.inside[:, widths[self.blocks] == 0].any(1)
        return present

    def _active_amounts(self, widths: Widths) -> Floats:
        """Return each item's amount under the ranks and blocks in `widths`, with no neuron cut."""
        if not len(ranks := widths[self.ranks]):
            return self._amounts_in_kept_blocks(widths)
        factorised = self.is_worth_factorising(widths)
        # The rows follow the order of `CountedWhen`.
        times = np.stack([np.ones(len(factorised)), ~factorised, factorised, factorised * ranks])
        counted: Floats = self._amounts_in_kept_blocks(widths) * times[self.when, self.layer]
        return counted

    def _sum_by_condition_and_layer(self, widths: Widths) -> Floats:
        """Return the items at `widths`, summed into `CountedWhen` conditions × factorable layers.

        Every item is included whether or not its condition holds, and none is multiplied by a rank.
        """
        (inputs, outputs), count = self._kept_shares(widths), len(widths[self.ranks])
        sizes, cells = (
            self._amounts_in_kept_blocks(widths) * inputs * outputs,
            len(CountedWhen) * count,
        )
        sums = np.bincount(self.when * count + self.layer, sizes, cells)[:cells]
        return sums.reshape(len(CountedWhen), count).astype(float)

    def _break_even_ranks(self, widths: Widths) -> Floats:
        """Return the rank at which each layer's factors cost as many MACs as the layer itself."""
        _, unfactorised, _, per_rank = (self.macs or self)._sum_by_condition_and_layer(widths)
        ranks: Floats = unfactorised / np.maximum(per_rank, 1e-30) - 1e-9
        return ranks

    def concatenate(self, others: Sequence[Size]) -> Size:
        """Return a count with this one's items, followed by the items of each of `others`."""
        items = {f: np.concatenate([getattr(s, f) for s in (self, *others)]) for f in ITEM_FIELDS}
        return replace(self, **items, macs=self.macs or self)

    @staticmethod
    def of_hidden_layers(amounts: Floats, inputs: Floats, outputs: Floats, full: Widths) -> Size:
        """Return a count that depends only on hidden layers' widths, with no ranks or blocks.

        The arguments are the fields of `Size` with the same names.
        """
        zeros = np.zeros(len(amounts), dtype=int)
        return Size(amounts, inputs, outputs, zeros, zeros, np.zeros((len(zeros), 0), bool), full)

    @staticmethod
    def of_neurons(full: Widths, units: Widths | int = 1) -> Size:
        """Return the count of all kept neurons, each weighted by its hidden layer's `units`.

        `full` has the unpruned width of each hidden layer.
        """
        zeros = np.zeros((len(full),) * 2)
        return Size.of_hidden_layers((full * units).astype(float), np.diag(1 / full), zeros, full)
