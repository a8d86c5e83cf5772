"""Finding the widths for a ratio or a budget."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.candidates import Outcome, attempt
from tp_mtlasso.reconstruction.sweep import Plan, refitted_sites
from tp_mtlasso.search.allocation import Path, Size, Widths, cheapest_path, even_path
from tp_mtlasso.search.sensitivity import Survey, survey
from tp_mtlasso.search.widths import Pool, Room

Route = Callable[[list[Widths], Size], Path]


class Search:
    """Surveys the model as far as the open widths make that necessary, and tries some of them."""

    def __init__(self, job: Job, room: Room) -> None:
        self.job, self._room = job, room
        pairs = zip(job.layers, room.ladders, strict=True)
        narrowable = [layer for layer, ladder in pairs if ladder[-1] < layer.width]
        consumers = {port.module for layer in narrowable for port in layer.consumers}
        sites = refitted_sites(job, consumers)
        capped = job.settings.max_cost_ratio is not None
        job.footprint.check(sites, job.restorable(sites, consumers, penalised=capped))
        undecided = any(len(ladder) > 1 for ladder in room.ladders)
        self.survey: Survey = survey(job, narrowable, curves=undecided)
        curves = self.survey.curves
        self._losses = [
            curves[layer].losses.numpy() if layer in curves else np.zeros(layer.width + 1)
            for layer in job.layers
        ]

    def for_ratios(self) -> Outcome:
        """Each pool shares its total by sensitivity, unless even widths turn out better."""
        return self._better(self._pooled(self.cheapest), self._pooled(self.even))

    def for_budget(self, size: Size, allowed: float) -> Outcome:
        """The budget is shared by sensitivity, unless even widths turn out better."""
        ladders = self.settled()
        check_budget(self.job, ladders, size, allowed)

        def fits(widths: Widths) -> bool:
            return size(widths) <= allowed

        even = self.even(ladders, size)
        return self._better(self.cheapest(ladders, size).filling(fits), even[even.first(fits)])

    def attempt(self, widths: Widths) -> Outcome:
        plan = Plan(dict(zip(self.job.layers, widths.tolist(), strict=True)))
        return attempt(self.job, plan, self.survey)

    def predicted(self, widths: Widths) -> float:
        """The output error, if the layers' errors were independent and went unrepaired."""
        return math.sqrt(sum(loss[width] for loss, width in zip(self._losses, widths, strict=True)))

    def cheapest(self, ladders: list[Widths], size: Size) -> Path:
        return cheapest_path(ladders, self._losses, size)

    def even(self, ladders: list[Widths], _: Size) -> Path:
        return even_path(ladders, self._room.original)

    def settled(self) -> list[Widths]:
        """The ladders, with one width left for each layer in a pool."""
        pooled = {i for pool in self._room.pools for i in pool.members}
        widths, ladders = self._pooled(self.cheapest), self._room.ladders
        return [widths[[i]] if i in pooled else ladder for i, ladder in enumerate(ladders)]

    def _better(self, first: Widths, second: Widths) -> Outcome:
        outcomes = map(self.attempt, [first] if np.array_equal(first, second) else [first, second])
        return min(outcomes, key=lambda outcome: np.nan_to_num(outcome.error, nan=np.inf))

    def _pooled(self, route: Route) -> Widths:
        """The widths with each pool brought to its total, and all other layers at their widest."""
        widths = np.array([ladder[0] for ladder in self._room.ladders], dtype=int)
        for pool in self._room.pools:
            widths = self._shared_out(pool, widths, route)
        return widths

    def _shared_out(self, pool: Pool, widths: Widths, route: Route) -> Widths:
        ladders = [widths[[i]] for i in range(len(widths))]
        for i in pool.members:
            ladders[i] = self._room.ladders[i]
        units = np.array([layer.unit for layer in self.job.layers])

        def total(widths: Widths) -> int:
            return int((widths * units)[pool.members].sum())

        path = route(ladders, Size.of_neurons(self.job.macs.full, units))
        if total(narrowest := path[len(path) - 1]) > pool.total:
            raise InfeasibleError(
                f"The ratio leaves {pool.total} neurons for {len(pool.members)} layers, which need "
                f"{total(narrowest)}. Lower it, or relax `max_pruning_ratio` or `round_to`."
            )
        return path.filling(lambda widths: total(widths) <= pool.total)


def check_budget(job: Job, ladders: list[Widths], size: Size, allowed: float) -> None:
    least = size(np.array([ladder[-1] for ladder in ladders], dtype=int))
    if least > allowed:
        keyword = "target_macs" if size is job.macs else "target_params"
        skipped = "".join(
            f" {name!r} is skipped: {why}." for name, why in [*job.skipped.items()][:3]
        )
        raise InfeasibleError(
            f"`{keyword}` allows {allowed:,.0f}, but the narrowest model has {least:,.0f}. Raise "
            f"the target, or relax `ignored_layers`, `max_pruning_ratio` or `round_to`.{skipped}"
        )
