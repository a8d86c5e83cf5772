"""Reasons why a slim model may not be as good as its output error says."""

import warnings
from collections.abc import Iterator

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.errors import MTLassoWarning
from tp_mtlasso.model.comparison.distance import Distance
from tp_mtlasso.structure.graph.structure import unseen_readers

NOTHING_TO_PRUNE = "Nothing in this model can be pruned."

# A validation error of more than this many times the fitted error suggests overfitting.
_OVERFIT_RATIO = 1.5
# Refitted input weights fit their own samples more closely, yet still do better on others.
_OVERFIT_RATIO_WITH_IN_WEIGHTS = 4.0
_NOTICEABLE_ERROR = 1e-3  # A smaller error is not worth a warning.
_COSTLY_ERROR = 0.02  # A smaller error is not worth collecting more data for.
_MIN_HELD_OUT_ROWS = 16  # A layer needs this many held-out rows for a reliable error.


def issue_warnings(report: PruningReport, stacklevel: int) -> None:
    """Issue each of the report's warnings as an `MTLassoWarning`.

    `stacklevel` counts from the caller, as if that had called `warnings.warn` itself.
    """
    for message in report.warnings:
        warnings.warn(message, MTLassoWarning, stacklevel=stacklevel + 1)


def find_warnings(
    report: PruningReport,
    best: Candidate,
    student: Student,
    calibration: Calibration,
    unmeasured: list[str],
    side_distance: Distance,
) -> Iterator[str]:
    """Yield the text of every warning that the user should see about the slim model `best`.

    `unmeasured` names the model's outputs other than the logits, which the output error leaves out,
    and `side_distance` is their error.
    """
    if report.verdict is not None and report.verdict.grade == "damaged":
        yield report.verdict.warning()
    yield from report.verdict.doubts if report.verdict is not None else ()
    yield from best.warnings
    yield from calibration.warnings
    if not calibration.processes.are_consistent(student.model, calibration.seed):
        yield (
            "The ranks' models came out different, as they can with unequal keywords or with "
            "kernels that round differently. Save one rank's, and load it in the others."
        )
    if not student.choosable:
        reasons = "".join(f" {name!r}: {why}." for name, why in list(report.skipped.items())[:3])
        yield NOTHING_TO_PRUNE + (reasons or " It has no hidden layer.")
        return
    changed = [x for x in student.layers if x.homogeneous or x in best.sweep.choices]
    yield from unseen_readers(student.trace, changed)
    if report.params_after < report.params_before:
        yield from _find_data_warnings(report, best, calibration)
        if unmeasured and not side_distance.bounded_error <= max(
            2 * report.output_error, _NOTICEABLE_ERROR
        ):
            yield (
                f"The output error is that of the logits alone, and {', '.join(unmeasured)} "
                f"moved by {side_distance.bounded_error:.3g}. To protect all outputs, pass a "
                "`forward_fn` that returns them as a tuple."
            )


def _find_data_warnings(
    report: PruningReport, best: Candidate, calibration: Calibration
) -> Iterator[str]:
    """Yield a warning if the refit overfitted, or the error rests on too few held-out samples."""
    if not calibration.samples.validated:
        return  # The user has turned validation off.
    error = report.output_error
    count = calibration.processes.sum(sum(map(count_samples, calibration.samples.validation)))
    overfit_ratio = (
        _OVERFIT_RATIO_WITH_IN_WEIGHTS if best.sweep.refitted_in_weights else _OVERFIT_RATIO
    )
    # Recovery uses further data, and the search for a grade cuts only what the data can bear.
    overfitting_matters = not (best.recovery or best.trials)
    if best.exact and error > max(_NOTICEABLE_ERROR, overfit_ratio * report.fit_error):
        yield (
            f"`exact=True` holds on the fitted samples only: on the others the output error is "
            f"{error:.3g}. Use more calibration data, or `tolerance`."
        )
    elif overfitting_matters and error > max(_COSTLY_ERROR, overfit_ratio * report.fit_error):
        yield (
            f"The output error is {error:.3g} on the validation samples but {report.fit_error:.3g} "
            "on the fitted ones. More calibration data would give a better model."
        )
    elif (
        error > _NOTICEABLE_ERROR
        and max(count, calibration.fewest_held_out_rows()) < _MIN_HELD_OUT_ROWS
    ):
        yield (
            f"The output error of {error:.3g} rests on {count} validation sample(s), and may be "
            "well below that on new inputs. More calibration data would give a better model."
        )
