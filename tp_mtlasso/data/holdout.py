"""Choosing held-out samples that are independent of the fitted ones, and of each other."""

import math
from typing import Any, NamedTuple

from torch import nn

from tp_mtlasso.data.copies.groups import Copies
from tp_mtlasso.data.pieces import Piece, pieces_of, shared_positions
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.padding import Padding

# A group with over this share of the distinct samples may be a whole class, so the fit needs it.
_LARGE_GROUP_SHARE = 1 / 16
_LARGE_GROUP_SIZE = 8  # It must also have more samples than this, however small the data is.
_ENOUGH_HELD_OUT = 30  # This many independent samples are enough for a verdict.


class Split(NamedTuple):
    """The fitted and the held-out samples of this process.

    Attributes:
        all_copies: Whether groups of near-copies had to be divided between the two sides, so
            that the held-out samples are no independent test.
    """

    fit: list[Piece]
    held_out: list[Piece]
    all_copies: bool


def hold_out(pieces: list[Piece], share: float, padding: Padding, processes: Processes) -> Split:
    """Return the pieces to fit on, and those to validate on.

    A group of near-copies goes to one side. If that is the held-out side, only one of them is
    kept, since the others would raise the count and narrow the intervals without telling more.

    A large group is always fitted, since a tight cluster of independent samples looks exactly like
    noisy copies of one. If such groups leave too little to validate on, the split ignores groups.
    """
    copies = Copies.of(pieces, padding, processes)
    groups = sorted(copies.groups(), key=_rank_group)
    size_limit = max(_LARGE_GROUP_SHARE * len(copies.digests), _LARGE_GROUP_SIZE)
    eligible = [group for group in groups if len(group) <= size_limit]
    is_mostly_large_groups = 2 * sum(map(len, eligible)) < len(copies.digests)
    has_too_few_groups = is_mostly_large_groups and share * len(eligible) < _ENOUGH_HELD_OUT
    all_copies = has_too_few_groups and len(groups) > 1
    if all_copies:
        groups = eligible = [[digest] for digest in copies.digests]
    chosen = eligible[: min(math.ceil(share * len(eligible)), len(groups) - 1)]
    fitted = set(copies.digests).difference(*chosen)
    counted = {group[0] for group in chosen}
    if len(groups) < len(copies.digests):  # a stretch of a recording borders on fitted ones
        independent = copies.independent_of(fitted)
        counted = {min(own) for group in chosen if (own := independent.intersection(group))}
    fit = [piece for piece in pieces if piece.digest in fitted]
    if not counted or not all(processes.gather(bool(fit))):
        separable = any(pieces[0].source.stacked)
        unit = "distinct sample" if separable else "batch (and the model's batches cannot be split)"
        raise DataError(
            f"`calibration` has too few samples to set any aside: {len(groups)} {unit}, with "
            "copies and near-copies counted once. Pass more, separate `validation` data, or "
            "validation=0."
        )
    return Split(fit, _one_of_each(pieces, counted, processes), all_copies)


def drop_copies(
    held_out: list[Piece], fit: list[Piece], padding: Padding, processes: Processes
) -> list[Piece]:
    """Return `held_out` without the copies and near-copies of fitted pieces or of each other."""
    fitted = set(processes.chain([piece.digest for piece in fit]))
    counted = Copies.of(fit + held_out, padding, processes).independent_of(fitted)
    return _one_of_each(held_out, counted, processes)


def split_samples(samples: list[Any], share: float, seed: int) -> tuple[list[Any], list[Any]]:
    """Split unpadded batches of one sample each, as `hold_out` does, and keep their order.

    The held-out side keeps its copies, which a pruner counts once when it gets them.

    Raises:
        DataError: if all samples are copies or near-copies of one.
    """
    padding, shared = Padding(nn.Identity()), shared_positions(samples)
    pieces = pieces_of(samples, padding, shared, seed)
    try:
        fit = hold_out(pieces, share, padding, Processes()).fit
    except DataError as error:
        raise DataError(
            "All samples are the same, or nearly so. Pruning needs hundreds that differ."
        ) from error
    fitted = {id(piece.source.batch) for piece in fit}
    return [s for s in samples if id(s) in fitted], [s for s in samples if id(s) not in fitted]


def _rank_group(group: list[bytes]) -> bytes:
    """Return a random key. The least digest itself would put the largest groups first."""
    return group[0] if len(group) == 1 else group[0][::-1]


def _one_of_each(pieces: list[Piece], digests: set[bytes], processes: Processes) -> list[Piece]:
    """Keep one piece for each of `digests`, in the first process that has one."""
    own = {piece.digest: piece for piece in pieces if piece.digest in digests}
    earlier = processes.gather(set(own))[: processes.rank]
    return [own[digest] for digest in sorted(set(own).difference(*earlier))]
