"""One step of pruning, for any target."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.candidates import Outcome, attempt
from tp_mtlasso.reconstruction.paper import compress
from tp_mtlasso.reconstruction.sweep import Plan
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.search.search import Search, check_budget
from tp_mtlasso.search.sensitivity import Survey
from tp_mtlasso.search.tolerance import narrowest_within
from tp_mtlasso.search.widths import Limits, Room, Stage, Target, room_for


def pursue(job: Job, target: Target, limits: Limits, stage: Stage) -> tuple[Outcome, Survey]:
    """The slim model that meets `target`. The model itself is left as it is."""
    room = room_for(job.layers, target, limits, stage)
    job.unmet += room.unmet
    if target.kind in ("exact", "lam_ratio"):
        return _to_the_letter(job, target, room)
    if target.kind in ("target_macs", "target_params"):
        size = job.macs if target.kind == "target_macs" else job.parameters
        allowed = stage.sizes[target.kind] * (1 - stage.share_of(1 - target.value)) * (1 + 1e-12)
        check_budget(job, room.ladders, size, allowed)  # before the survey, which takes long
        search = Search(job, room)
        return search.for_budget(size, allowed), search.survey
    search = Search(job, room)
    if target.kind == "tolerance":
        return narrowest_within(search, target.value), search.survey
    return search.for_ratios(), search.survey


def follow(job: Job, kept: Mapping[str, Tensor]) -> tuple[Outcome, Survey]:
    """The slim model with the neurons that the user has kept, by the names of their layers."""
    narrowed = [layer for layer in job.layers if len(kept[layer.name]) < layer.width]
    choices = {layer: Choice(kept[layer.name]) for layer in narrowed}
    plan, survey = Plan({layer: len(c.kept) for layer, c in choices.items()}, choices), Survey()
    return attempt(job, plan, survey), survey


def _to_the_letter(job: Job, target: Target, room: Room) -> tuple[Outcome, Survey]:
    """Layers with ratios of their own are pruned as usual, and the paper does the others."""
    pooled = {i for pool in room.pools for i in pool.members}
    free = {
        i: ladder for i, ladder in enumerate(room.ladders) if len(ladder) > 1 and i not in pooled
    }
    ladders = [ladder[:1] if i in free else ladder for i, ladder in enumerate(room.ladders)]
    search = Search(job, Room(ladders, room.original, room.pools))
    return compress(job, search.for_ratios(), free, target, search.survey.ranks), search.survey
