"""Random sampling from a stream that is read once, and may be too large for memory."""

import heapq
import random
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def draw_sample(items: Iterable[T], count: int, seed: int) -> list[T]:
    """Return up to `count` of `items`, drawn uniformly and in a random order, in one pass."""
    draw = random.Random(seed).random
    return heapq.nsmallest(count, items, key=lambda _: draw())
