"""Share the spare memory among the batches, so that few forward passes must be run again."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import accumulate

from tp_mtlasso.calibration.memory.tuning import TUNING


class MemoryUse(IntEnum):
    """What a batch may keep in memory from one layer's refit to the next.

    The members are in order of priority, with the most work saved for each byte first.

    Attributes:
        OUTPUTS: The teacher's outputs at the next few layers, which avoid most reruns of its pass.
        SLIM: The student's paused pass.
        DENSE: The teacher's paused pass, which takes the place of its cached outputs.
    """

    OUTPUTS = 0
    SLIM = 1
    DENSE = 2


# Each use claims this share of the size of a paused pass. The teacher's pass also gets the memory
# that was granted for its outputs, so it claims only the rest.
_SHARES = {
    MemoryUse.OUTPUTS: TUNING.teacher_cache_share,
    MemoryUse.SLIM: 1.0,
    MemoryUse.DENSE: 1 - TUNING.teacher_cache_share,
}

# Claims are in bytes, by use and by the number of the batch.
Claims = dict[tuple[MemoryUse, int], float]


def grant_claims(
    uses: Iterable[MemoryUse], sizes: Mapping[int, float], current: Claims, room: float
) -> Claims:
    """Decide what each batch may keep in memory, and return the bytes granted by use and batch.

    Claims are granted in the order of `MemoryUse` until `room` is full.

    Args:
        uses: What each batch in `sizes` asks to keep.
        sizes: The bytes of a paused pass, by number, for each batch that is about to advance.
        current: The claims that were granted before. Batches that do not advance renew theirs,
            since a later layer may need more rows than this one.
        room: The bytes that are available.
    """
    claims = {(use, n): _SHARES[use] * size for use in uses for n, size in sizes.items()}
    claims |= {claim: size for claim, size in current.items() if claim not in claims}
    order = sorted(claims, key=lambda claim: claim[0])
    needed = accumulate(max(claims[claim], current.get(claim, 0)) for claim in order)
    return {c: claims[c] for c, total in zip(order, needed, strict=True) if total <= room}
