"""Dividing the samples further: some only judge the result, and some only train it.

A model that was chosen for doing well on some samples does a little worse on others, so a verdict
is honest only on samples that chose nothing.
"""

from itertools import accumulate

from tp_mtlasso.data.pieces import Piece
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.utils.trees import tensors


def limit_held_out_share(share: float, count: int) -> float:
    """Return `share`, lowered if it would hold out more of `count` samples than a verdict needs."""
    return min(share, (TUNING.max_choosing_samples + TUNING.max_judging_samples) / max(count, 1))


def divide_held_out(
    held_out: list[Piece], fitted: int, processes: Processes, *, chooses_by_verdict: bool
) -> tuple[list[Piece], list[Piece]]:
    """Divide held-out samples into those that guide the search, and those that judge its result.

    The second list is empty if there are too few for both.

    Args:
        fitted: The number of fitted samples in all processes.
        chooses_by_verdict: Whether the search goes by the verdict, and so needs as many samples.
    """
    digests = sorted(processes.gather_lists([piece.digest for piece in held_out]))
    if chooses_by_verdict:
        count = max(min(len(digests) // 2, TUNING.max_choosing_samples), TUNING.min_part_samples)
        least = TUNING.min_part_samples
    else:
        count = max(round(fitted * TUNING.choosing_per_fitted), TUNING.enough_choosing_samples)
        least = TUNING.enough_choosing_samples
    if len(digests) - count < least:
        return held_out, []
    judging = set(digests[count:])
    return (
        [piece for piece in held_out if piece.digest not in judging],
        [piece for piece in held_out if piece.digest in judging],
    )


def divide_fitted(pieces: list[Piece], processes: Processes) -> tuple[list[Piece], list[Piece]]:
    """Divide shuffled samples into those that the refits need, and spare ones for recovery.

    A table's rows are all fitted, since each gives a layer's regression just one row.
    """
    first = [tensors(piece.batch)[0] for piece in pieces]
    if not first[0].is_floating_point():
        shares = [ids.numel() / TUNING.enough_fitted_tokens for ids in first]
    else:
        shares = [len(x) * (x.dim() > 2) / TUNING.enough_fitted_images for x in first]
    count = sum(total * processes.count < 1 for total in accumulate(shares)) + 1
    count = max(count, TUNING.min_fitted_samples)
    return pieces[:count], pieces[count:]
