"""Sharing a budget among layers: the order in which to narrow them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tp_mtlasso.graph.size import Floats, Size, Widths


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


def cheapest_path(allowed: Sequence[Widths], losses: Sequence[Floats], size: Size) -> Path:
    """Each move adds the least loss for the size that it saves.

    `losses[i][k]` is what layer i adds to the squared output error at width k.
    """
    hidden = size.hidden
    # Sorted, so that one dear neuron does not shield the cheap ones behind it.
    rates = [
        np.append(np.sort(np.diff(loss[options]) / -np.diff(options)), np.inf)
        for options, loss in zip(allowed[:hidden], losses, strict=False)
    ]
    ranks = _Ranks(allowed[hidden:], losses[hidden:], size)
    steps = np.zeros(len(allowed), dtype=np.int64)
    widths = np.array([options[0] for options in allowed], dtype=int)
    upcoming = np.array([rate[0] for rate in rates])
    moves: list[int] = []
    total = sum(len(options) - 1 for options in allowed)
    while len(moves) < total:
        prices, jumps = ranks.offers(widths, steps[hidden:])
        prices = np.append(upcoming / np.maximum(size.slopes(widths), 1e-12), prices)
        if not np.isfinite(prices[layer := int(np.argmin(prices))]):
            break  # the ranks that are left save nothing
        count = 1 if layer < hidden else int(jumps[layer - hidden])
        moves += [layer] * count
        steps[layer] += count
        widths[layer] = allowed[layer][steps[layer]]
        if layer < hidden:
            upcoming[layer] = rates[layer][steps[layer]]
    return Path(allowed, np.array(moves, dtype=int))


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
