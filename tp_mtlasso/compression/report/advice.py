"""Telling a user whose target was too ambitious what would have been close."""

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


def add_advice_on_speed(
    verdict: Verdict, best: Candidate, student: Student, distance: Distance
) -> Verdict:
    """Return `verdict` with an estimate of the speed-up that would have been close, if it is not.

    The estimate follows from how far `best`, whose errors are `distance`, is past the limit.
    """
    macs = student.sizes.macs
    share = macs(best.widths(student)) / max(macs.total, 1)
    strain = measure_strain(
        verdict.task, verdict.measures[0], distance.graded_signal_error, "close"
    )
    if (
        verdict.grade == "close"
        or verdict.doubts
        or best.trials
        or not (share < 1 < strain < math.inf)
    ):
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
