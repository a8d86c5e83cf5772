"""Telling a user why a search ended where it did, and what would have been close."""

import math
from dataclasses import replace

from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.model.comparison.distance import Distance
from tp_mtlasso.model.tasks.registry import measure_strain

_FIXED_TIME_SHARE = 0.15  # About this share of a model's time does not shrink with its MACs.
# Past the limit, the strain grows with about this power of the speed-up's logarithm. That is faster
# than before the limit, where the search works.
_STRAIN_EXPONENT = 3.0
_MILDER_SPEED = 0.9  # A trial with at most this share of the speed is clearly milder.


def add_advice_on_speed(
    verdict: Verdict, best: Candidate, student: Student, distance: Distance
) -> Verdict:
    """Return `verdict` with an estimate of the speed-up that would have been close, if it is not.

    The estimate follows from how far `best`, whose errors are `distance`, is past the limit.
    """
    if best.trials:
        return _add_runner_up(verdict, best)
    macs = student.sizes.macs
    share = macs(best.widths(student)) / max(macs.total, 1)
    strain = measure_strain(
        verdict.task, verdict.measures[0], distance.graded_signal_error, "close"
    )
    if verdict.grade == "close" or verdict.doubts or not (share < 1 < strain < math.inf):
        return verdict
    by_cuts = 1 / (_FIXED_TIME_SHARE + (1 - _FIXED_TIME_SHARE) * share)
    by_int8 = 1.0
    if best.speedup is not None:
        by_int8 = max(best.speedup / by_cuts, 1.0) if best.file is not None else 1.0
        by_cuts = max(best.speedup / by_int8, 1.0)
    speedup = by_int8 * by_cuts ** (strain ** (-1 / _STRAIN_EXPONENT))
    advice = (
        f"A speed-up of about {speedup:.1f} would probably have been close. Pass "
        "`quality='close'` in place of the target to find the fastest model that is."
    )
    return replace(verdict, remedies=f"{verdict.remedies} {advice}")


def explain_no_cut(best: Candidate) -> tuple[str, ...]:
    """Return a note on why a search by the verdict has ended with int8 alone, if it has."""
    if not (best.trials and best.is_dense and best.file is not None):
        return ()
    if any(trial.macs < 1 for trial in best.trials):
        cause = "no cut that was tried was both faster than int8 alone and safely good enough"
    else:
        cause = "int8 alone and the uncertainty of these samples use up the allowed loss"
    return (f"Nothing was cut, because {cause}. More calibration data may allow a cut.",)


def _add_runner_up(verdict: Verdict, best: Candidate) -> Verdict:
    """Return `verdict` with the speed-up of a clearly milder trial, if it is not close."""
    milder = [x.speedup for x in best.trials if x.speedup < _MILDER_SPEED * (best.speedup or 1)]
    if verdict.grade == "close" or not milder or best.is_dense:
        return verdict
    advice = f"The search also tried a milder model, which `speedup={max(milder):.1f}` would give."
    return replace(verdict, remedies=f"{verdict.remedies} {advice}")
