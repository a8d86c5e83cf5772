"""Choosing one way of computing each layer, by the error that it adds against the time it takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """One way of computing a layer: its time, and what it adds to the squared relative error."""

    seconds: float
    squared_error: float


@dataclass(frozen=True)
class Preference:
    """How much time a lower error is worth.

    Attributes:
        price: The share of the time that may be spent to lower the relative error by one unit. At
            2, a percent of the time is worth half a percent of error.
        negligible_error: No time is spent to get below this error.
        max_error: Any time is spent to get down to this error.
        other_error: The error that the model has anyway. The squares of the two add up, so a large
            one hides that of int8.
    """

    price: float
    negligible_error: float
    max_error: float = math.inf
    other_error: float = 0.0


def choose_options(layers: Sequence[Sequence[Option]], preference: Preference) -> list[int]:
    """Return the index of the chosen option of each layer.

    The layers' times and squared errors are taken to add up.
    """

    def penalty(choice: list[int]) -> tuple[float, float]:
        chosen = [options[i] for options, i in zip(layers, choice, strict=True)]
        error = math.sqrt(sum(option.squared_error for option in chosen))
        time = math.log(sum(option.seconds for option in chosen))
        excess = max(error - preference.max_error, 0)
        total = math.hypot(max(error, preference.negligible_error), preference.other_error)
        return excess, time + preference.price * total

    return min(_list_efficient_choices(layers), key=penalty) if layers else []


def _list_efficient_choices(layers: Sequence[Sequence[Option]]) -> Iterator[list[int]]:
    """Yield choices from the fastest to the most accurate, each with the least error for its time.

    Each differs from the one before in one layer: that which removes most error for each second.
    """
    choice = [
        min(range(len(options)), key=lambda i: (options[i].seconds, options[i].squared_error))
        for options in layers
    ]
    yield list(choice)
    upgrades = [
        (-gain, step, layer, index)
        for layer, options in enumerate(layers)
        for step, (gain, index) in enumerate(_list_upgrades(options, choice[layer]))
    ]
    for _, _, layer, index in sorted(upgrades):
        choice[layer] = index
        yield list(choice)


def _list_upgrades(options: Sequence[Option], index: int) -> Iterator[tuple[float, int]]:
    """Yield the options on the lower convex hull beyond `index`, after their gain per second."""
    while True:
        now = options[index]
        gains = [
            ((now.squared_error - other.squared_error) / (other.seconds - now.seconds), i)
            for i, other in enumerate(options)
            if other.seconds > now.seconds and other.squared_error < now.squared_error
        ]
        if not gains:
            return
        gain, index = max(gains)
        yield gain, index
