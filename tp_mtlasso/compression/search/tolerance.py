"""The search for the narrowest model whose output error is within a tolerance."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.compression.search.allocation import Path
from tp_mtlasso.compression.search.search import Search
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.data.rarity import RareCombinations, combine_rare_columns, is_table, rare_share
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.model.calling import result_or_error
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.structure.size import Widths
from tp_mtlasso.utils.trees import tensors


def find_narrowest_within(context: Context, search: Search, tolerance: float) -> Candidate:
    """Return the candidate with the fewest parameters found whose error is within `tolerance`.

    The candidate carries a warning if the data is too thin to confirm its error.
    """
    best = _ToleranceSearch(context, search, tolerance).find_narrowest()
    if not (doubt := _find_doubt(best, context.calibration, tolerance)):
        return best
    warning = (
        f"The data cannot vouch for the tolerance of {tolerance:g}: {doubt}. The error may be far "
        "larger on rare inputs. More calibration data would help."
    )
    return replace(best, warnings=(*best.warnings, warning))


def _find_doubt(candidate: Candidate, calibration: Calibration, tolerance: float) -> str | None:
    """Return why the data cannot confirm that `candidate` is within `tolerance`, or None."""
    if not calibration.samples.validated or not candidate.sweep.errors:
        return None
    rare = rare_share(calibration.samples.fit, calibration.processes)
    if math.sqrt(rare) > 2 * tolerance:
        return f"{rare:.1%} of the inputs' variance is in columns that few samples use"
    # If outputs mix units, large values hide the error of small ones in the output error.
    error = (
        candidate.distance.bounded_error
        if calibration.schema.mixes_units
        else candidate.distance.error
    )
    if (
        candidate.distance.effective_samples < TUNING.min_effective_samples
        and error > tolerance / 4
    ):
        count = candidate.distance.effective_samples
        return f"the error rests on about {count:.0f} held-out sample(s)"
    return None


def _weigh_rare_combinations(teacher: Teacher, calibration: Calibration) -> RareCombinations | None:
    """Return a table's rare combinations, with their share of the outputs' squared norm, if any."""
    samples, processes = calibration.samples, calibration.processes
    if not samples.validated or (rare := combine_rare_columns(samples.fit, processes)) is None:
        return None

    def mean_square(batch: Any) -> float:
        return float(tensors(teacher(batch))[0].double().square().mean())

    results = processes.gather(
        result_or_error(lambda: mean_square(rare.batch) / mean_square(samples.fit[0]))
    )
    ratios = [result for result in results if not isinstance(result, Exception)]
    if len(ratios) < len(results):
        return None  # The model rejects such rows, so it will not get them.
    return RareCombinations(rare.batch, rare.share * max(ratios))


class _ToleranceSearch:
    """A search for the model with the fewest parameters whose error is within a tolerance."""

    def __init__(self, context: Context, search: Search, tolerance: float) -> None:
        self._student = context.student
        self._calibration = context.calibration
        self._validation = context.validation
        self._reconstructor = context.reconstructor
        self._shipper = context.shipper
        self._search = search
        self._tolerance = tolerance
        self._size = self._student.sizes.parameters
        self._rare = _weigh_rare_combinations(context.teacher, context.calibration)

    def find_narrowest(self) -> Candidate:
        """Return the smallest passing candidate on the cheapest path, or with even widths."""
        self._validation.needs_variance = True
        search, size = self._search, self._size
        options = search.options_after_global_ratios()
        path, even = search.cheapest_path(options, size), search.even_path(options, size)
        guess = _last_predicted_within(search, path, self._tolerance)
        best = self._close_in(path, guess, 0) or self._fall_back_to_widest(path[0])
        best_size = size(best.widths(self._student))
        smaller = even.first_position(lambda widths: size(widths) < best_size)
        if smaller < len(even):
            return self._close_in(even, smaller, smaller - 1) or best
        return best

    def _close_in(self, path: Path, guess: int, floor: int) -> Candidate | None:
        """Return the narrowest passing candidate found on `path` beyond the position `floor`.

        The first position to be tried is `guess`. The result is None if nothing passes.
        """
        search, size, tolerance = self._search, self._size, self._tolerance
        near_enough = TUNING.tolerance_near_enough
        best, is_near = None, False
        passing, failing = floor, len(path)
        seen: list[tuple[float, float]] = []
        while passing < guess < failing:
            candidate = self._ship(search.build_candidate(path[guess]))
            error = self._bound_error(candidate)
            seen.append((search.predict_error(path[guess]), error))
            if error <= tolerance:
                passing, best = guess, candidate
                is_near = error >= near_enough * tolerance
            else:
                failing = guess
            del candidate  # It holds a copy of the weights.
            if best is not None:
                narrower = size(path[failing]) if failing < len(path) else 0
                is_resolved = narrower > (1 - TUNING.tolerance_resolution) * size(path[passing])
                if is_resolved or is_near or len(seen) >= TUNING.tolerance_candidates:
                    break
            # Errors are noisy, so the longer nothing has passed, the lower the next one aims.
            margin = near_enough ** (0.5 if best is not None else len(seen) ** 2 / 2)
            guess = _last_predicted_within(search, path, _prediction_for(margin * tolerance, seen))
            if guess in (passing, failing):
                guess += 1 if guess == passing else -1
            elif not passing < guess < failing:
                guess = (passing + failing) // 2
        if best is not None and failing == passing + 1:
            return self._skip_failing_step(
                best, path, failing, TUNING.tolerance_candidates - len(seen)
            )
        return best

    def _skip_failing_step(
        self, best: Candidate, path: Path, failing: int, tries: int
    ) -> Candidate:
        """Use room that is left by taking the path's later steps, in the layers that can bear it.

        In a narrow layer, the one neuron that goes at the position `failing` may be too much.
        """
        widths, is_stuck = path[failing - 1], path[failing] != path[failing - 1]
        for position in range(failing + 1, len(path)):
            if tries <= 0 or best.error >= TUNING.tolerance_unused * self._tolerance:
                break
            narrower = np.where(is_stuck, widths, path[position])
            if (narrower == widths).all():
                continue
            candidate, tries = self._ship(self._search.build_candidate(narrower)), tries - 1
            if self._bound_error(candidate) > self._tolerance:
                break
            best, widths = candidate, narrower
        return best

    def _ship(self, candidate: Candidate) -> Candidate:
        """Return `candidate` with any int8 file, unless it misses the tolerance even without."""
        if candidate.error > self._tolerance:
            return candidate
        max_error = TUNING.int8_tolerance_share * self._tolerance
        return self._shipper.quantize(candidate, max_error=max_error)

    def _bound_error(self, candidate: Candidate) -> float:
        """Return the candidate's error, raised where its upper confidence bound is far above it.

        The search keeps whatever happens to measure well, so the uncertainty must fit too.
        """
        calibration, samples = self._calibration, self._calibration.samples
        errors = [candidate.error, candidate.distance.upper_bound / TUNING.tolerance_leeway]
        if samples.validated and (
            calibration.schema.mixes_units or is_table(samples.fit, calibration.processes)
        ):
            # Rare detections, and rare combinations of columns, show only in the fitted samples,
            # which are many more.
            fitted = measure_candidate(candidate, self._student, self._validation, samples.fit)
            errors.append(fitted.distance.upper_bound / TUNING.tolerance_leeway)
        if (rare := self._rare) is not None:
            # The refit has learnt the few combinations that the data has, but not the others.
            made_up = measure_candidate(candidate, self._student, self._validation, [rare.batch])
            errors.append(math.hypot(candidate.error, math.sqrt(rare.share) * made_up.error))
        return max(errors)

    def _fall_back_to_widest(self, widths: Widths) -> Candidate:
        """Return the candidate at the widest `widths`, or the dense model. Raise if both fail."""
        candidate, tolerance = self._search.build_candidate(widths), self._tolerance
        if (shipped := self._ship(candidate)).error <= tolerance:
            return shipped
        if shipped.file is not None:
            raise InfeasibleError(
                f"Even with nothing more cut, the int8 file has an output error of "
                f"{shipped.error:.3g}, above the tolerance of {tolerance:g}. Raise `tolerance`, or "
                "leave `int8` out."
            )
        if not candidate.sweep.errors:  # Nothing is cut, and even rebalancing rounds too much.
            dense = self._reconstructor.dense_candidate()
            if dense.distance.bounded_error > tolerance:
                raise InfeasibleError(
                    f"`error_fn` gives {dense.error:.3g} for the dense model against itself, above "
                    f"the tolerance of {tolerance:g}. Make it zero for equal outputs."
                )
            return dense
        raise InfeasibleError(
            "The layers that have ratios of their own cause an output error of "
            f"{candidate.error:.3g}, above the tolerance of {tolerance:g}. Raise `tolerance`, or "
            "pass pruning_ratio=0 to prune those layers alone."
        )


def _last_predicted_within(search: Search, path: Path, error: float) -> int:
    """Return the last position on `path` with a predicted error of at most `error`, or else 1.

    Position 0 cuts nothing, so it is never returned.
    """
    return max(path.first_position(lambda widths: search.predict_error(widths) > error) - 1, 1)


def _prediction_for(error: float, seen: list[tuple[float, float]]) -> float:
    """Return the predicted error at which the measured error is expected to equal `error`.

    `seen` has a (predicted, measured) pair for each candidate so far. A power law is fitted through
    the last two.
    """
    logs = np.log(np.clip(np.nan_to_num(seen[-2:], nan=np.inf), 1e-30, 1e30))
    run, rise = logs[-1] - logs[0]
    slope = np.clip(rise / run, 0.3, 3) if run else 1.0
    return float(np.exp(logs[-1, 0] + (math.log(error) - logs[-1, 1]) / slope))
