"""A sample of a source that is read once, and may be too large to hold."""

import heapq
import random
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def sample_of(items: Iterable[T], count: int, seed: int) -> list[T]:
    """Up to `count` of them, in a random order."""
    draw = random.Random(seed).random
    return heapq.nsmallest(count, items, key=lambda _: draw())
