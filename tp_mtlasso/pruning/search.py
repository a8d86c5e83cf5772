"""Finding the widths that meet a target."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.lasso.allocation import Path, Size, Widths, cheapest_path, even_path
from tp_mtlasso.pruning.attempt import Outcome, attempt
from tp_mtlasso.pruning.job import Job
from tp_mtlasso.pruning.survey import Survey, survey
from tp_mtlasso.pruning.sweep import Plan, refitted_sites
from tp_mtlasso.pruning.targets import Room

_MOST_ATTEMPTS = 7
_NEAR_ENOUGH = 0.96  # of the tolerance
_RESOLUTION = 0.01  # of the size


class Search:
    def __init__(self, job: Job, room: Room) -> None:
        self._job, self._room = job, room
        pairs = list(zip(job.layers, room.ladders, strict=True))
        open_layers = [layer for layer, ladder in pairs if ladder[-1] < layer.width]
        consumers = {port.module for layer in open_layers for port in layer.consumers}
        job.check_memory(refitted_sites(job, consumers))
        self.survey: Survey = survey(
            job, open_layers, curves=any(len(ladder) > 1 for _, ladder in pairs)
        )
        self._losses = [
            self.survey.curves[layer].losses.numpy()
            if layer in self.survey.curves
            else np.zeros(layer.width + 1)
            for layer in job.layers
        ]
        self._tried: dict[bytes, Outcome] = {}

    def for_ratios(self) -> Outcome:
        """Each pool shares its total by sensitivity, unless even widths turn out better."""
        return self._better(self._pooled(self._cheapest), self._pooled(self._even))

    def for_budget(self, size: Size, allowed: float, keyword: str) -> Outcome:
        ladders = self._settled()
        candidates = []
        for path in (self._cheapest(ladders, size), self._even(ladders, size)):
            if (position := path.first(lambda widths: size(widths) <= allowed)) == len(path):
                raise InfeasibleError(
                    f"`{keyword}` allows {allowed:,.0f}, but the narrowest model has "
                    f"{size(path[position - 1]):,.0f}. Raise the target, or relax `ignored_layers`, "
                    f"`max_pruning_ratio` or `round_to`.{self._skipped()}"
                )
            candidates.append(path[position])
        return self._better(*candidates)

    def for_tolerance(self, tolerance: float) -> Outcome:
        """The narrowest on the cheapest path, unless even widths turn out to be smaller still."""
        ladders, size = self._settled(), self._job.parameters
        path = self._cheapest(ladders, size)
        guess = path.first(lambda widths: self._predicted(widths) > tolerance) - 1
        widths = self._narrowest(path, tolerance, 0, max(guess, 0))
        if (error := self._attempt(widths).error) > tolerance and self._is_cut(widths):
            raise InfeasibleError(
                f"The layers that have ratios of their own cause an output error of {error:.3g}, "
                f"above the tolerance of {tolerance:g}. Raise `tolerance`, or pass pruning_ratio=0 "
                "to prune those layers alone."
            )
        even = self._even(ladders, size)
        smaller = even.first(lambda others: size(others) < size(widths))
        if smaller < len(even) and self._attempt(even[smaller]).error <= tolerance:
            widths = self._narrowest(even, tolerance, smaller, smaller)
        if self._attempt(widths).error > tolerance:  # nothing is cut, and rebalancing rounds
            job = self._job
            return replace(
                self._attempt(widths), state=job.original, cost=job.cost_before, error=0.0
            )
        return self._attempt(widths)

    def _narrowest(self, path: Path, tolerance: float, passing: int, guess: int) -> Widths:
        """Close in on the last position within `tolerance`. Position `passing` is taken to be."""
        failing, size = len(path), self._job.parameters
        seen: list[tuple[float, float]] = []
        for _ in range(_MOST_ATTEMPTS):
            error = self._attempt(path[guess]).error
            passing, failing = (guess, failing) if error <= tolerance else (passing, guess)
            close = failing < len(path) and size(path[failing]) > (1 - _RESOLUTION) * size(
                path[passing]
            )
            if failing - passing <= 1 or close or _NEAR_ENOUGH * tolerance <= error <= tolerance:
                break
            seen.append((self._predicted(path[guess]), error))
            aim = _prediction_for((1 + _NEAR_ENOUGH) / 2 * tolerance, seen)
            guess = path.first(lambda widths, aim=aim: self._predicted(widths) > aim) - 1  # type: ignore[misc]
            if guess in (passing, failing):
                guess += 1 if guess == passing else -1
            elif not passing < guess < failing:
                guess = (passing + failing) // 2
        return path[passing]

    def _attempt(self, widths: Widths) -> Outcome:
        if (key := widths.tobytes()) not in self._tried:
            plan = Plan(dict(zip(self._job.layers, widths.tolist(), strict=True)))
            self._tried[key] = attempt(self._job, plan, self.survey)
        return self._tried[key]

    def _better(self, *candidates: Widths) -> Outcome:
        outcomes = map(self._attempt, candidates)
        return min(outcomes, key=lambda outcome: np.nan_to_num(outcome.error, nan=np.inf))

    def _predicted(self, widths: Widths) -> float:
        return math.sqrt(sum(loss[width] for loss, width in zip(self._losses, widths, strict=True)))

    def _cheapest(self, ladders: list[Widths], size: Size) -> Path:
        return cheapest_path(ladders, self._losses, size)

    def _even(self, ladders: list[Widths], _: Size) -> Path:
        return even_path(ladders, self._room.original)

    def _pooled(self, route: Callable[[list[Widths], Size], Path]) -> Widths:
        """The widths with each pool brought to its total, and all other layers at their widest."""
        widths = np.array([ladder[0] for ladder in self._room.ladders], dtype=int)
        for pool in self._room.pools:
            ladders = [
                self._room.ladders[i] if i in pool.members else w[None]
                for i, w in enumerate(widths)
            ]
            path = route(ladders, Size.of_neurons(self._job.macs.full))
            position = path.first(lambda w, pool=pool: w[pool.members].sum() <= pool.total)  # type: ignore[misc]
            if position == len(path):
                raise InfeasibleError(
                    f"The ratio leaves {pool.total} neurons for {len(pool.members)} layers, which "
                    f"need {path[position - 1][pool.members].sum()}. Lower it, or relax "
                    "`max_pruning_ratio` or `round_to`."
                )
            widths = path[position]
        return widths

    def _settled(self) -> list[Widths]:
        """The ladders, with one width left for each layer in a pool."""
        pooled = {i for pool in self._room.pools for i in pool.members}
        widths = self._pooled(self._cheapest)
        return [
            widths[[i]] if i in pooled else ladder for i, ladder in enumerate(self._room.ladders)
        ]

    def _is_cut(self, widths: Widths) -> bool:
        return bool((widths < self._job.macs.full).any())

    def _skipped(self) -> str:
        examples = [f" {name!r}: {why}." for name, why in list(self._job.skipped.items())[:3]]
        return (
            f" {len(self._job.skipped)} group(s) are skipped.{''.join(examples)}"
            if examples
            else ""
        )


def _prediction_for(error: float, seen: list[tuple[float, float]]) -> float:
    """The predicted error that should go with a measured one, by the last (predicted, measured)."""
    logs = np.log(np.clip(np.nan_to_num(seen[-2:], nan=np.inf), 1e-30, 1e30))
    run, rise = logs[-1] - logs[0]
    slope = np.clip(rise / run, 0.3, 3) if run else 1.0
    return float(np.exp(logs[-1, 0] + (math.log(error) - logs[-1, 1]) / slope))
