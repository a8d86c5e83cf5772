"""The reasons for which training ends, and the tests of whether it is still worth its time."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from tp_mtlasso.compression.recovery.tuning import TUNING


class Ending(Enum):
    """The reason why training ended."""

    COMPLETED = auto()  # All the steps were taken, or the time is up.
    NO_GAIN = auto()  # The held-out loss did not fall, has stopped falling, or falls too slowly.
    GOOD_ENOUGH = auto()
    OUT_OF_BATCHES = auto()
    INTERRUPTED = auto()  # A signal such as Ctrl-C arrived, and `SAFEGUARD` deferred it.
    STALLED = auto()  # The held-out loss kept rising, even at lower learning rates.
    NAN_GRADIENTS = auto()
    BACKWARD_FAILS = auto()
    NOTHING_TO_TRAIN = auto()  # The student has no unfrozen linear or convolutional layer.


class Losses(NamedTuple):
    """A loss summed over samples: its first term, and the sum of all its terms."""

    deciding: float
    total: float


def has_gained(history: Sequence[Losses], *, has_new_data: bool) -> bool:
    """Return whether any check of the held-out losses was better than the first of `history`.

    Where most samples are new to the student, a lower total is enough, since the deciding term
    alone is noisy.
    """
    lowest = Losses(*map(min, zip(*history, strict=True)))
    first = history[0]
    return lowest.total < first.total and (has_new_data or lowest.deciding < first.deciding)


def is_behind(history: Sequence[Losses], progress: float, needed: float) -> bool:
    """Return whether the deciding loss will not fall to the share `needed` of its first value.

    Training gains most at its start. So a run that has used the share `progress` of its steps
    should have come at least that share of the way.
    """
    lowest, first = min(x.deciding for x in history), history[0].deciding
    is_late_enough = progress >= TUNING.min_progress_to_judge
    return is_late_enough and first - lowest < progress * (1 - needed) * first


def is_still_gaining(history: Sequence[Losses]) -> bool:
    """Return whether either held-out loss has fallen clearly in the last few checks."""
    earlier, recent = history[: -TUNING.patience], history[-TUNING.patience :]
    if len(earlier) < TUNING.patience:  # The first checks follow each other too closely to tell.
        return True
    return any(
        min(x[term] for x in recent) < (1 - TUNING.min_gain) * min(x[term] for x in earlier)
        for term in range(len(history[0]))
    )
