"""Sharing a budget among layers: the order in which to narrow them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tp_mtlasso.size.size import Flags, Floats, Size, Widths


@dataclass(frozen=True)
class Path:
    """Ever narrower widths. Each move takes one layer to the next width that it may have."""

    allowed: Sequence[Widths]  # the widths that each layer may have, descending
    moves: Widths

    def __len__(self) -> int:
        return len(self.moves) + 1

    def __getitem__(self, position: int) -> Widths:
        steps = np.bincount(self.moves[:position], minlength=len(self.allowed))
        return np.array(
            [options[r] for options, r in zip(self.allowed, steps, strict=True)], dtype=int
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
                wider[layer] = self.allowed[layer][self.allowed[layer] > widths[layer]][-1]
                if fits(wider):
                    widths = wider
                else:
                    blocked.add(layer)
        return widths


def even_path(allowed: Sequence[Widths], original: Widths) -> Path:
    """All layers lose the same share of their `original` widths."""
    shares = [1 - options[:-1] / width for options, width in zip(allowed, original, strict=True)]
    layers = np.repeat(np.arange(len(shares)), [len(share) for share in shares])
    return Path(allowed, layers[np.argsort(np.concatenate([[], *shares]), kind="stable")])


def cheapest_path(
    allowed: Sequence[Widths], losses: Sequence[Floats], size: Size, held: Flags | None = None
) -> Path:
    """Each move adds the least loss for the size that it saves.

    `losses[i][k]` is what layer i adds to the squared output error at width k. `held[b, i]` says
    that layer i goes with block b, whose loss then takes the place of its own.
    """
    hidden, first_block = size.hidden.stop, size.blocks.start
    held = np.zeros((0, len(allowed)), dtype=bool) if held is None else held
    # Sorted, so that one dear neuron does not shield the cheap ones behind it.
    rates = [
        np.append(np.sort(np.diff(loss[options]) / -np.diff(options)), np.inf)
        for options, loss in zip(allowed[:hidden], losses, strict=False)
    ]
    ranks = _Ranks(allowed[size.ranks], losses[size.ranks], size)
    removals = np.array([loss[0] for loss in losses[size.blocks]])
    steps = np.zeros(len(allowed), dtype=np.int64)
    widths = np.array([options[0] for options in allowed], dtype=int)
    left = np.array([len(options) - 1 for options in allowed])
    upcoming, paid = np.array([rate[0] for rate in rates]), np.zeros(len(allowed))
    moves: list[int] = []
    while left.any():
        prices, jumps = ranks.offers(widths, steps[size.ranks])
        neurons = upcoming / np.maximum(size.slopes(widths), 1e-12)
        blocks = _block_prices(np.maximum(removals - held @ paid, 0), size, widths)
        prices = np.where(left > 0, np.concatenate([neurons, prices, blocks]), np.inf)
        if not np.isfinite(prices[layer := int(np.argmin(prices))]):
            break  # the ranks that are left save nothing
        count = int(jumps[layer - hidden]) if hidden <= layer < first_block else 1
        moves += [layer] * count
        steps[layer] += count
        left[layer] -= count
        widths[layer] = allowed[layer][steps[layer]]
        paid[layer] = losses[layer][widths[layer]]
        if layer < hidden:
            upcoming[layer] = rates[layer][steps[layer]]
        elif layer >= first_block:
            inner = held[layer - first_block]
            left[inner], paid[inner] = 0, 0
    return Path(allowed, np.array(moves, dtype=int))


def _block_prices(added: Floats, size: Size, widths: Widths) -> Floats:
    if not len(added):
        return added
    saved = size.items(widths) @ size.inside
    return np.divide(added, saved, out=np.full_like(saved, np.inf), where=saved > 0)


class _Ranks:
    """A layer loses something by being factorised before it saves anything, so it may jump."""

    def __init__(self, allowed: Sequence[Widths], losses: Sequence[Floats], size: Size) -> None:
        longest = max(map(len, allowed), default=1)
        padded = [np.pad(options, (0, longest - len(options)), "edge") for options in allowed]
        self._options, self._size = np.array(padded, dtype=int).reshape(-1, longest), size
        self._losses = np.array([loss[row] for loss, row in zip(losses, padded, strict=True)])

    def offers(self, widths: Widths, steps: Widths) -> tuple[Floats, Widths]:
        """For each layer, the least loss for each unit of size, and how many steps that takes."""
        if not len(steps):
            return np.zeros(0), steps
        sizes, now = self._size.at_ranks(widths, self._options), (np.arange(len(steps)), steps)
        saved = sizes[now][:, None] - sizes
        added = self._losses - self._losses[now][:, None]
        prices = np.divide(added, saved, out=np.full_like(saved, np.inf), where=saved > 0)
        return prices.min(1), prices.argmin(1) - steps
