"""Candidates from mild to severe, out of one measurement of the layers' sensitivities."""

from collections.abc import Iterator
from dataclasses import replace

from tp_mtlasso.errors import ModelError
from tp_mtlasso.reconstruction.candidates import Candidate
from tp_mtlasso.search.allocation import Path
from tp_mtlasso.search.context import Context
from tp_mtlasso.search.search import Search
from tp_mtlasso.search.speed import SpeedSearch
from tp_mtlasso.search.targets import Budget, Speedup, Target
from tp_mtlasso.search.tuning import TUNING
from tp_mtlasso.search.widths import Limits, allowed_widths
from tp_mtlasso.size.size import Size, Widths

# The share of the requested recovery steps that each candidate gets.
RECOVERY_EFFORT = TUNING.frontier_recovery_effort / len(TUNING.frontier_cuts)


def search_frontier(context: Context, limits: Limits, target: Target) -> Iterator[Candidate]:
    """Each is the best for its size, by the count that `target` is about, or else by MACs."""
    student, unmet = context.student, []
    try:
        speed = SpeedSearch(context, limits)
    except ModelError as error:
        if isinstance(target, Speedup):
            raise
        speed, unmet = None, [f"No speed-up was measured. {error}"]
    if speed is not None and isinstance(target, Speedup):
        search, size = speed.start(), speed.latency()
    else:
        allowed = speed.allowed if speed else allowed_widths(student, limits)
        search = Search.start(context, allowed)
        size = target.size(student.sizes) if isinstance(target, Budget) else student.sizes.macs
    for widths in _along(search.cheapest(search.settled(), size), size):
        candidate = speed.timed(search, widths) if speed else search.candidate(widths)
        yield replace(candidate, warnings=(*candidate.warnings, *unmet))


def _along(path: Path, size: Size) -> Iterator[Widths]:
    """Distinct widths, unless the path is too short to have so many."""
    span, position = size.total - size(path[len(path) - 1]), 0
    for left, cut in zip(
        range(len(TUNING.frontier_cuts), 0, -1), TUNING.frontier_cuts, strict=True
    ):
        wanted = path.first(lambda widths: size(widths) <= size.total - cut * span)  # noqa: B023
        if (position := max(min(wanted, len(path) - left), position + 1)) < len(path):
            yield path[position]
