"""The narrowest model whose output error is within a tolerance."""

import math
from dataclasses import replace

import numpy as np

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.data.rarity import is_table, rare_share
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.reconstruction.candidates import Candidate, Reconstructor
from tp_mtlasso.search.allocation import Path
from tp_mtlasso.search.search import Search
from tp_mtlasso.size.size import Widths

_MOST_CANDIDATES = 7  # after these, the first that passes ends the search
_NEAR_ENOUGH = 0.96  # of the tolerance
_RESOLUTION = 0.01  # of the size
_LEEWAY = 1.2  # of the tolerance, that the error on new samples is to stay within
_FEWEST_CARRIERS = 12


def narrowest_within(search: Search, tolerance: float) -> Candidate:
    """The narrowest on the cheapest path, unless even widths turn out to be smaller still."""
    search.reconstructor.validation.needs_spread = True
    found = _narrowest(search, tolerance)
    if not (doubt := _doubt(found, search.reconstructor.sweep.calibration, tolerance)):
        return found
    warning = (
        f"The data cannot vouch for the tolerance of {tolerance:g}: {doubt}. The error may be far "
        "larger on rare inputs. More calibration data would help."
    )
    return replace(found, warnings=(*found.warnings, warning))


def _doubt(found: Candidate, calibration: Calibration, tolerance: float) -> str | None:
    if not calibration.samples.validated or not found.sweep.errors:
        return None
    rare = rare_share(calibration.samples.fit, calibration.processes)
    if math.sqrt(rare) > 2 * tolerance:
        return f"{rare:.1%} of the inputs' variance is in columns that few samples use"
    # Beside large values, the output error says nothing of the small ones.
    error = found.distance.held if calibration.task.mixes_units else found.distance.error
    if found.distance.carriers < _FEWEST_CARRIERS and error > tolerance / 4:
        return f"the error rests on about {found.distance.carriers:.0f} held-out sample(s)"
    return None


def _with_margin(candidate: Candidate, reconstructor: Reconstructor) -> float:
    """The search keeps whatever happens to measure well, so the estimate's spread must fit too."""
    errors = [candidate.error, candidate.distance.ceiling / _LEEWAY]
    calibration = reconstructor.sweep.calibration
    if calibration.samples.validated and (
        calibration.task.mixes_units or is_table(calibration.samples.fit, calibration.processes)
    ):
        # Rare detections, and rare combinations of columns, show only in the many fitted samples.
        errors.append(
            reconstructor.measured(candidate, calibration.samples.fit).distance.ceiling / _LEEWAY
        )
    return max(errors)


def _narrowest(search: Search, tolerance: float) -> Candidate:
    size, options = search.reconstructor.student.sizes.parameters, search.settled()
    path, even = search.cheapest(options, size), search.even(options, size)
    guess = _last_predicted_within(search, path, tolerance)
    found = _close_in(search, path, tolerance, guess, None) or _widest(search, path[0], tolerance)
    found_size = size(found.widths(search.reconstructor.student))
    if (smaller := even.first(lambda widths: size(widths) < found_size)) < len(even):
        return _close_in(search, even, tolerance, smaller, smaller - 1) or found
    return found


def _close_in(
    search: Search, path: Path, tolerance: float, guess: int, floor: int | None
) -> Candidate | None:
    """The last model found on `path` that is within `tolerance`, beyond the position `floor`."""
    size, found = search.reconstructor.student.sizes.parameters, None
    passing, failing, near = floor or 0, len(path), False
    seen: list[tuple[float, float]] = []
    while passing < guess < failing:
        candidate = search.candidate(path[guess])
        error = _with_margin(candidate, search.reconstructor)
        seen.append((search.predicted(path[guess]), error))
        if error <= tolerance:
            passing, found, near = guess, candidate, error >= _NEAR_ENOUGH * tolerance
        else:
            failing = guess
        del candidate  # which holds a copy of the weights
        if found is not None:
            narrower = size(path[failing]) if failing < len(path) else 0
            close = narrower > (1 - _RESOLUTION) * size(path[passing])
            if close or near or len(seen) >= _MOST_CANDIDATES:
                break
        # Errors are noisy, so aim the lower the longer nothing has passed.
        margin = _NEAR_ENOUGH ** (0.5 if found is not None else len(seen) ** 2 / 2)
        guess = _last_predicted_within(search, path, _prediction_for(margin * tolerance, seen))
        if guess in (passing, failing):
            guess += 1 if guess == passing else -1
        elif not passing < guess < failing:
            guess = (passing + failing) // 2
    return found


def _widest(search: Search, widths: Widths, tolerance: float) -> Candidate:
    reconstructor, candidate = search.reconstructor, search.candidate(widths)
    if candidate.error <= tolerance:
        return candidate
    if not candidate.sweep.errors:  # nothing is cut, and even rebalancing rounds too much
        dense = reconstructor.unchanged()
        if dense.distance.held > tolerance:
            raise InfeasibleError(
                f"`error_fn` gives {dense.error:.3g} for the dense model against itself, above the "
                f"tolerance of {tolerance:g}. Make it zero for equal outputs."
            )
        return dense
    raise InfeasibleError(
        f"The layers that have ratios of their own cause an output error of {candidate.error:.3g}, "
        f"above the tolerance of {tolerance:g}. Raise `tolerance`, or pass pruning_ratio=0 to "
        "prune those layers alone."
    )


def _last_predicted_within(search: Search, path: Path, error: float) -> int:
    return max(path.first(lambda widths: search.predicted(widths) > error) - 1, 1)


def _prediction_for(error: float, seen: list[tuple[float, float]]) -> float:
    """The predicted error that should go with a measured one, by the last (predicted, measured)."""
    logs = np.log(np.clip(np.nan_to_num(seen[-2:], nan=np.inf), 1e-30, 1e30))
    run, rise = logs[-1] - logs[0]
    slope = np.clip(rise / run, 0.3, 3) if run else 1.0
    return float(np.exp(logs[-1, 0] + (math.log(error) - logs[-1, 1]) / slope))
