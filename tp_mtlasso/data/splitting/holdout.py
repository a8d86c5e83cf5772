"""Choosing held-out samples that are independent of the fitted ones, and of each other."""

import math
from typing import Any, NamedTuple

from torch import nn

from tp_mtlasso.data.copies.groups import Copies
from tp_mtlasso.data.pieces import Piece, find_shared_positions, split_into_pieces
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.padding import Padding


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
    """Split `pieces` into fitted and held-out ones, holding out about `share` of the groups.

    A group is a sample with all its near-copies, and goes to one side. If that is the held-out
    side, only one member is kept, since the others would raise the count and narrow the confidence
    intervals without adding information.

    A large group is always fitted, since a tight cluster of independent samples looks exactly like
    noisy copies of one. If such groups leave too little to validate on, the split ignores groups.

    Raises:
        DataError: There are too few distinct samples to fill both sides.
    """
    copies = Copies.of(pieces, padding, processes)
    groups = sorted(copies.find_groups(), key=_group_sort_key)
    size_limit = max(TUNING.large_group_share * len(copies.digests), TUNING.large_group_size)
    eligible = [group for group in groups if len(group) <= size_limit]
    is_mostly_large_groups = 2 * sum(map(len, eligible)) < len(copies.digests)
    has_too_few_groups = is_mostly_large_groups and share * len(eligible) < TUNING.enough_held_out
    all_copies = has_too_few_groups and len(groups) > 1
    if all_copies:
        groups = eligible = [[digest] for digest in copies.digests]
    chosen = eligible[: min(math.ceil(share * len(eligible)), len(groups) - 1)]
    fitted = set(copies.digests).difference(*chosen)
    counted = {group[0] for group in chosen}
    if len(groups) < len(copies.digests):  # A stretch of a recording may border on fitted ones.
        independent = copies.find_independent(fitted)
        counted = {min(members) for group in chosen if (members := independent.intersection(group))}
    fit = [piece for piece in pieces if piece.digest in fitted]
    if not counted or not all(processes.gather(bool(fit))):
        separable = any(pieces[0].source.stacked)
        unit = "distinct sample" if separable else "batch (and the model's batches cannot be split)"
        raise DataError(
            f"`calibration` has too few samples to set any aside: {len(groups)} {unit}, with "
            "copies and near-copies counted once. Pass more, separate `validation` data, or "
            "validation=0."
        )
    return Split(fit, _keep_one_per_digest(pieces, counted, processes), all_copies)


def drop_copies(
    held_out: list[Piece], fit: list[Piece], padding: Padding, processes: Processes
) -> list[Piece]:
    """Return `held_out` without the copies and near-copies of fitted pieces or of each other."""
    fitted = set(processes.gather_lists([piece.digest for piece in fit]))
    counted = Copies.of(fit + held_out, padding, processes).find_independent(fitted)
    return _keep_one_per_digest(held_out, counted, processes)


def drop_related_pieces(pieces: list[Piece], judging: list[Piece], padding: Padding) -> list[Piece]:
    """Return `pieces` without the copies of `judging` ones. Copies of each other all stay."""
    copies = Copies.of(judging + pieces, padding, Processes())
    unrelated = copies.find_unrelated({piece.digest for piece in judging})
    return [piece for piece in pieces if piece.digest in unrelated]


def split_samples(samples: list[Any], share: float, seed: int) -> tuple[list[Any], list[Any]]:
    """Split one-sample batches into a fitted and a held-out list, keeping near-copies together.

    The samples must be unpadded, and keep their order. The split is that of `hold_out`, except that
    the held-out side keeps its copies, which a pruner counts once when it gets them.

    Raises:
        DataError: All samples are copies or near-copies of one.
    """
    padding, shared = Padding(nn.Identity()), find_shared_positions(samples)
    pieces = split_into_pieces(samples, padding, shared, seed)
    try:
        fit = hold_out(pieces, share, padding, Processes()).fit
    except DataError as error:
        raise DataError(
            "All samples are the same, or nearly so. Pruning needs hundreds that differ."
        ) from error
    fitted = {id(piece.source.batch) for piece in fit}
    return [s for s in samples if id(s) in fitted], [s for s in samples if id(s) not in fitted]


def _group_sort_key(group: list[bytes]) -> bytes:
    """Return a pseudo-random sort key for a sorted group of digests, whatever the group's size.

    The smallest digest itself would put the largest groups first, so it is reversed.
    """
    return group[0] if len(group) == 1 else group[0][::-1]


def _keep_one_per_digest(
    pieces: list[Piece], digests: set[bytes], processes: Processes
) -> list[Piece]:
    """Return one piece for each of `digests`, unless a process of lower rank also has one."""
    local = {piece.digest: piece for piece in pieces if piece.digest in digests}
    earlier = processes.gather(set(local))[: processes.rank]
    return [local[digest] for digest in sorted(set(local).difference(*earlier))]
