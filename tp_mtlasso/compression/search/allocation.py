"""The order in which to narrow layers, which decides how a budget is shared among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tp_mtlasso.structure.size import Flags, Floats, Size, Widths


@dataclass(frozen=True)
class Path:
    """A sequence of ever narrower widths arrays, in which each move narrows one layer.

    `path[k]` is the widths array after k moves.

    Attributes:
        allowed: The widths that each layer may have, in descending order.
        moves: For each move, the index of the layer that goes to its next allowed width.
    """

    allowed: Sequence[Widths]
    moves: Widths

    def __len__(self) -> int:
        return len(self.moves) + 1

    def __getitem__(self, position: int) -> Widths:
        steps = np.bincount(self.moves[:position], minlength=len(self.allowed))
        return np.array(
            [options[r] for options, r in zip(self.allowed, steps, strict=True)], dtype=int
        )

    def first_position(self, reached: Callable[[Widths], bool]) -> int:
        """Return the first position whose widths satisfy `reached`, or `len(self)` if none do.

        This is a binary search, so `reached` must stay true once it is true.
        """
        low, high = 0, len(self)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if reached(self[middle]) else (middle + 1, high)
        return low

    def widest_that_fits(self, fits: Callable[[Widths], bool]) -> Widths:
        """Return the first widths that satisfy `fits`, widened again as far as they still do.

        The last move may overshoot the budget, so earlier moves are undone, latest first. If
        nothing fits, the result is the narrowest widths.
        """
        position = self.first_position(fits)
        widths = self[position]
        blocked: set[int] = set()
        for layer in self.moves[:position][::-1].tolist():
            if layer not in blocked:
                wider = widths.copy()
                wider[layer] = self.allowed[layer][self.allowed[layer] > widths[layer]][-1]
                if fits(wider):
                    widths = wider
                else:
                    blocked.add(layer)
        return widths


def even_path(allowed: Sequence[Widths], original: Widths) -> Path:
    """Return the path on which all layers lose the same share of their `original` widths."""
    shares = [1 - options[:-1] / width for options, width in zip(allowed, original, strict=True)]
    layers = np.repeat(np.arange(len(shares)), [len(share) for share in shares])
    return Path(allowed, layers[np.argsort(np.concatenate([[], *shares]), kind="stable")])


def cheapest_path(
    allowed: Sequence[Widths], losses: Sequence[Floats], size: Size, in_block: Flags | None = None
) -> Path:
    """Return the greedy path on which each move adds the least loss per unit of size saved.

    Args:
        allowed: The widths that each layer may have, in descending order.
        losses: `losses[i][k]` is what layer i adds to the squared output error at width k.
        size: The count to be reduced, such as MACs.
        in_block: `in_block[b, i]` says that layer i is removed with block b, whose loss then
            replaces the layer's. None means that there are no blocks.
    """
    hidden, first_block = size.hidden.stop, size.blocks.start
    in_block = np.zeros((0, len(allowed)), dtype=bool) if in_block is None else in_block
    # The rates are sorted, so that one expensive neuron does not shield cheap ones behind it.
    rates = [
        np.append(np.sort(np.diff(loss[options]) / -np.diff(options)), np.inf)
        for options, loss in zip(allowed[:hidden], losses, strict=False)
    ]
    ranks = _RankPrices(allowed[size.ranks], losses[size.ranks], size)
    removals = np.array([loss[0] for loss in losses[size.blocks]])
    steps = np.zeros(len(allowed), dtype=np.int64)
    widths = np.array([options[0] for options in allowed], dtype=int)
    remaining = np.array([len(options) - 1 for options in allowed])
    upcoming, incurred = np.array([rate[0] for rate in rates]), np.zeros(len(allowed))
    moves: list[int] = []
    while remaining.any():
        prices, jumps = ranks.find_best_offers(widths, steps[size.ranks])
        neurons = upcoming / np.maximum(size.slopes(widths), 1e-12)
        blocks = _block_prices(np.maximum(removals - in_block @ incurred, 0), size, widths)
        prices = np.where(remaining > 0, np.concatenate([neurons, prices, blocks]), np.inf)
        if not np.isfinite(prices[layer := int(np.argmin(prices))]):
            break  # The remaining moves, to lower ranks, save nothing.
        count = int(jumps[layer - hidden]) if hidden <= layer < first_block else 1
        moves += [layer] * count
        steps[layer] += count
        remaining[layer] -= count
        widths[layer] = allowed[layer][steps[layer]]
        incurred[layer] = losses[layer][widths[layer]]
        if layer < hidden:
            upcoming[layer] = rates[layer][steps[layer]]
        elif layer >= first_block:
            inner = in_block[layer - first_block]
            remaining[inner], incurred[inner] = 0, 0
    return Path(allowed, np.array(moves, dtype=int))


def _block_prices(added: Floats, size: Size, widths: Widths) -> Floats:
    """Return each block's `added` loss per unit of size that its removal saves at `widths`.

    The price is infinite for a block whose removal saves nothing.
    """
    if not len(added):
        return added
    saved = size.items(widths) @ size.inside
    return np.divide(added, saved, out=np.full_like(saved, np.inf), where=saved > 0)


class _RankPrices:
    """The loss per unit of size saved by lowering the rank of each factorable layer.

    A factorised layer loses accuracy at ranks that do not yet save anything, so one offer may jump
    over several allowed ranks.
    """

    def __init__(self, allowed: Sequence[Widths], losses: Sequence[Floats], size: Size) -> None:
        longest = max(map(len, allowed), default=1)
        padded = [np.pad(options, (0, longest - len(options)), "edge") for options in allowed]
        self._options, self._size = np.array(padded, dtype=int).reshape(-1, longest), size
        self._losses = np.array([loss[row] for loss, row in zip(losses, padded, strict=True)])

    def find_best_offers(self, widths: Widths, steps: Widths) -> tuple[Floats, Widths]:
        """Return each layer's least loss per unit of size saved, and the moves that reach it.

        `widths` is the current widths array, and `steps` has the index of each factorable layer's
        current rank among its allowed ranks.
        """
        if not len(steps):
            return np.zeros(0), steps
        sizes, now = self._size.at_ranks(widths, self._options), (np.arange(len(steps)), steps)
        saved = sizes[now][:, None] - sizes
        added = self._losses - self._losses[now][:, None]
        prices = np.divide(added, saved, out=np.full_like(saved, np.inf), where=saved > 0)
        return prices.min(1), prices.argmin(1) - steps
