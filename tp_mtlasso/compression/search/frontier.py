"""Candidates from mildly to severely pruned, from one measurement of the layers' sensitivity."""

from collections.abc import Iterator
from dataclasses import replace

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.search.allocation import Path
from tp_mtlasso.compression.search.search import Search
from tp_mtlasso.compression.search.speed import SpeedSearch
from tp_mtlasso.compression.search.targets import Budget, Speedup, Target
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.compression.search.widths import Limits, find_allowed_widths
from tp_mtlasso.errors import ModelError
from tp_mtlasso.structure.size import Size, Widths

# The share of the requested recovery steps that each candidate gets.
RECOVERY_EFFORT = TUNING.frontier_recovery_effort / len(TUNING.frontier_cuts)


def search_frontier(context: Context, limits: Limits, target: Target) -> Iterator[Candidate]:
    """Yield slim models of decreasing size, each with the least predicted error for its size.

    Size is the count that `target` limits (parameters or latency, say), and otherwise MACs. Each
    candidate's speed-up is measured if the model can be timed.
    """
    student, unmet = context.student, []
    try:
        speed = SpeedSearch(context, limits)
    except ModelError as error:
        if isinstance(target, Speedup):
            raise
        speed, unmet = None, [f"No speed-up was measured. {error}"]
    if speed is not None and isinstance(target, Speedup):
        search, size = speed.start(), speed.fit_latency_model()
    else:
        allowed = speed.allowed if speed else find_allowed_widths(student, limits)
        search = Search.start(context, allowed)
        size = target.size(student.sizes) if isinstance(target, Budget) else student.sizes.macs
    for widths in _pick_frontier_widths(
        search.cheapest_path(search.options_after_global_ratios(), size), size
    ):
        candidate = search.build_candidate(widths)
        if speed is not None and context.shipper.quantizer is None:  # A file is timed once made.
            candidate = context.shipper.time(candidate)
        yield replace(candidate, warnings=(*candidate.warnings, *unmet))


def _pick_frontier_widths(path: Path, size: Size) -> Iterator[Widths]:
    """Yield the widths on `path` that remove each of `TUNING.frontier_cuts` of the removable size.

    The widths are all distinct, so a very short path yields fewer.
    """
    span, position = size.total - size(path[len(path) - 1]), 0
    for remaining, cut in zip(
        range(len(TUNING.frontier_cuts), 0, -1), TUNING.frontier_cuts, strict=True
    ):
        wanted = path.first_position(lambda widths: size(widths) <= size.total - cut * span)  # noqa: B023
        if (position := max(min(wanted, len(path) - remaining), position + 1)) < len(path):
            yield path[position]
