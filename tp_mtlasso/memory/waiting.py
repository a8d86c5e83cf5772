"""Sharing the memory that a site leaves among the batches, so that few must be run again."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import accumulate


class Use(IntEnum):
    """What a batch may hold from one site to the next, with the most work saved per byte first."""

    OUTPUTS = 0  # the teacher's at the next few sites, which spare its pass most of its replays
    SLIM = 1  # its waiting pass
    DENSE = 2  # its waiting pass, which takes the place of those outputs


# Of a waiting pass's size.
_SHARES = {Use.OUTPUTS: 0.25, Use.SLIM: 1.0, Use.DENSE: 0.75}

Claims = dict[tuple[Use, int], float]  # bytes, by use and by the number of the batch


def granted(uses: Iterable[Use], sizes: Mapping[int, float], held: Claims, room: float) -> Claims:
    """The claims that fit in `room`, given the size of a pass for each batch that is about to move.

    The other batches keep what they hold, since a later site may want more rows than this one.
    """
    claims = {(use, n): _SHARES[use] * size for use in uses for n, size in sizes.items()}
    claims |= {claim: size for claim, size in held.items() if claim not in claims}
    order = sorted(claims, key=lambda claim: claim[0])
    needed = accumulate(max(claims[claim], held.get(claim, 0)) for claim in order)
    return {c: claims[c] for c, total in zip(order, needed, strict=True) if total <= room}
