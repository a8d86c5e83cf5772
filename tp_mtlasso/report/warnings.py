"""Reasons why a slim model may not be as good as its output error says."""

from __future__ import annotations

from collections.abc import Iterator

from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.graph.structure import unseen_readers
from tp_mtlasso.model.outputs import side_outputs
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.candidates import Outcome
from tp_mtlasso.report.report import PruningReport

_FAR_APART = 1.5  # the validation error over the fitted one
_FAR_APART_IF_TURNED = 4.0  # turned neurons fit their own samples more closely, and do better still
_NOTICEABLE = 1e-3
_FEWEST_ROWS = 16  # to validate a layer on


def doubts(job: Job, outcome: Outcome, report: PruningReport, *, exact: bool) -> Iterator[str]:
    yield from job.unmet
    if not job.ranks_agree():
        yield (
            "The ranks' models came out different, as they can with unequal keywords or with "
            "kernels that round differently. Save one rank's, and load it in the others."
        )
    if not report.layers:
        reasons = "".join(f" {name!r}: {why}." for name, why in list(report.skipped.items())[:3])
        yield "Nothing in this model can be pruned." + (reasons or " It has no hidden layer.")
        return
    changed = [x for x in job.layers if x.homogeneous or x in outcome.swept.choices]
    yield from unseen_readers(job.structure.trace, changed)
    if report.params_after < report.params_before:
        yield from _about_the_data(job, outcome, report, exact)
        yield from _about_side_outputs(job, report)


def _about_the_data(
    job: Job, outcome: Outcome, report: PruningReport, exact: bool
) -> Iterator[str]:
    if not job.samples.validated:
        return  # the user has asked for no check on other samples
    error = report.output_error
    count = job.processes.sum(sum(map(count_of, job.samples.validation)))
    far_apart = _FAR_APART_IF_TURNED if outcome.swept.turned else _FAR_APART
    if exact and error > max(_NOTICEABLE, far_apart * report.fit_error):
        yield (
            f"exact=True holds on the fitted samples only: on the others the output error is "
            f"{error:.3g}. Use more calibration data, or `tolerance`."
        )
    elif error > max(_NOTICEABLE, far_apart * report.fit_error):
        yield (
            f"The output error is {error:.3g} on the validation samples but {report.fit_error:.3g} "
            "on the fitted ones. More calibration data would give a better model."
        )
    elif error > _NOTICEABLE and max(count, job.calibration.fewest_held_out_rows()) < _FEWEST_ROWS:
        yield (
            f"The output error of {error:.3g} rests on {count} validation sample(s), and may be "
            "well below that on new inputs. More calibration data would give a better model."
        )


def _about_side_outputs(job: Job, report: PruningReport) -> Iterator[str]:
    if job.side_outputs:
        error = job.referee.error(job.samples.measured, side_outputs)
        if not error <= max(2 * report.output_error, _NOTICEABLE):
            yield (
                f"The output error is that of the logits alone, and {', '.join(job.side_outputs)} "
                f"moved by {error:.3g}. To protect all outputs, pass a `forward_fn` that returns "
                "them as a tuple."
            )
