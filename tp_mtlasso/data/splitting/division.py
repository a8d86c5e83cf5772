"""Giving each sample its purpose: to fit, to guide the search, to judge the result or to train.

A model that was chosen for doing well on some samples does a little worse on others, so a verdict
is honest only on samples that chose nothing.
"""

from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

from torch import Tensor

from tp_mtlasso.data.pieces import Piece
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.splitting.holdout import drop_copies, hold_out
from tp_mtlasso.data.splitting.topics import find_topics
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Uses:
    """What a step does with its samples, beside fitting and validating.

    Attributes:
        chooses_by_verdict: Whether the search goes by the verdict, which takes many samples.
        trains: Whether recovery will train on the samples that the refit does not need.
    """

    chooses_by_verdict: bool = False
    trains: bool = False


@dataclass(frozen=True)
class Division:
    """This process's samples by their purpose. `Samples` describes the attributes."""

    fit: list[Piece]
    validation: list[Piece]
    test: list[Piece]
    spare: list[Piece] = field(default_factory=list)
    dropped_copies: int = 0
    all_copies: bool = False


def divide_samples(
    given: Division,
    validation: float | list[Any],
    padding: Padding,
    processes: Processes,
    uses: Uses,
    widest: int,
) -> Division:
    """Complete the division that the user has `given`, and drop copies from the held-out parts.

    Args:
        validation: The share of the samples to hold out, or the user's own validation batches.
        widest: The most inputs that one of the model's linear layers has.

    Raises:
        DataError: There are too few distinct samples to hold any out, or all test samples are
            copies.
    """
    fit, held_out, test, all_copies = given.fit, given.validation, given.test, False
    chooses_by_verdict = uses.chooses_by_verdict
    if isinstance(validation, list):
        independent = drop_copies(held_out, fit, padding, processes)
        # If only copies remain, they still give the error on fitted samples. The verdict says so.
        all_copies = not processes.sum(len(independent)) and bool(processes.sum(len(held_out)))
        held_out = held_out if all_copies else independent
    elif validation > 0:
        if chooses_by_verdict:
            validation = limit_held_out_share(validation, processes.sum(len(fit)))
        fit, held_out, all_copies = hold_out(fit, validation, padding, processes)
    if has_test := processes.sum(len(test)):
        test = drop_copies(test, fit + held_out, padding, processes)
        if not processes.sum(len(test)):
            raise DataError(
                "All samples of `test` are copies of others that are fitted or guide the search. "
                "Pass other data, or leave `test` out."
            )
    dropped = len(given.fit + given.validation + given.test) - len(fit + held_out + test)
    # A search by the verdict refits many times, so it too should fit on no more than it needs.
    is_limited = uses.trains or chooses_by_verdict
    fit, spare = _divide_fitted(fit, widest, processes) if is_limited else (fit, [])
    # An explicit target is a promise about the user's validation data, so all of that must count.
    if not has_test and (chooses_by_verdict or not isinstance(validation, list)):
        topics = find_topics(held_out, padding, processes)
        held_out, test = _divide_held_out(held_out, topics, processes.sum(len(fit)), uses)
    return Division(fit, held_out, test, spare, processes.sum(dropped), all_copies)


def limit_held_out_share(share: float, count: int) -> float:
    """Return `share`, lowered if it would hold out more of `count` samples than a verdict needs."""
    return min(share, (TUNING.max_choosing_samples + TUNING.max_judging_samples) / max(count, 1))


def _divide_held_out(
    held_out: list[Piece], topics: list[list[bytes]], fitted: int, uses: Uses
) -> tuple[list[Piece], list[Piece]]:
    """Divide held-out samples into those that guide the search, and those that judge its result.

    The second list is empty if there are too few for both.

    Args:
        topics: The digests of all processes' held-out samples, in groups that stay together.
        fitted: The number of fitted samples in all processes.
    """
    digests = list(chain(*topics))
    if uses.chooses_by_verdict:
        count = max(min(len(digests) // 2, TUNING.max_choosing_samples), TUNING.min_part_samples)
        least = TUNING.min_part_samples
    else:
        count = max(round(fitted * TUNING.choosing_per_fitted), TUNING.enough_choosing_samples)
        # Training is stopped and its weights are chosen by small differences in the loss.
        count = max(count, len(digests) // 2) if uses.trains else count
        least = TUNING.enough_choosing_samples
    if len(digests) - count < least:
        return held_out, []
    # The division moves back to the start of a topic, unless one topic would take most samples.
    start = max(end for end in accumulate(map(len, topics), initial=0) if end <= count)
    count = start if 2 * start > count and start >= least else count
    judging = set(digests[count:])
    return (
        [piece for piece in held_out if piece.digest not in judging],
        [piece for piece in held_out if piece.digest in judging],
    )


def _divide_fitted(
    pieces: list[Piece], widest: int, processes: Processes
) -> tuple[list[Piece], list[Piece]]:
    """Divide shuffled samples into those that the refits need, and spare ones for recovery.

    A table's rows are all fitted, since each gives a layer's regression just one row. `widest`
    is the most inputs that a layer has.
    """
    first = [tensors(piece.batch)[0] for piece in pieces]
    if not first[0].is_floating_point():
        tokens = max(TUNING.enough_fitted_tokens, TUNING.fitted_tokens_per_feature * widest)
        shares = [ids.numel() / tokens for ids in first]
    else:
        shares = [len(x) / _count_enough_images(x) if x.dim() > 2 else 0 for x in first]
    count = sum(total * processes.count < 1 for total in accumulate(shares)) + 1
    count = max(count, TUNING.min_fitted_samples)
    return pieces[:count], pieces[count:]


def _count_enough_images(images: Tensor) -> float:
    """Return how many samples of the size of those in `images` a refit needs."""
    by_size = TUNING.enough_fitted_values / max(images.shape[1:].numel(), 1)
    return min(max(by_size, TUNING.enough_fitted_images), TUNING.max_fitted_images)
