"""Reasons why the data cannot show that the slim model is close, however small its error is."""

from collections.abc import Iterator
from typing import Any

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.suitability.mismatch import find_mismatch
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.teacher import Teacher

# With fewer samples than this, not even full agreement rules out a 10% loss of accuracy.
_MIN_INDEPENDENT_SAMPLES = 30
# Other tasks are partly inferred from the outputs' values, which the wrong data distorts.
_SURELY_DETECTED = ("classes", "ranking", "answers", "transcripts")


def find_doubts(
    teacher: Teacher,
    calibration: Calibration,
    example: Any,
    stated_task: TaskName | None,
    count: int,
) -> list[str]:
    """Return a message for each reason why the samples cannot show that the slim model is close.

    The samples may not suit the model, or the held-out ones may be copies of others. `count` is the
    number of samples that were measured.
    """
    first = next(iter(calibration.schema.outputs.values()), None)
    detected = None if first is None else first.task_name
    task = stated_task or (detected if detected in _SURELY_DETECTED else None)
    with teacher.active() as run:
        mismatch = find_mismatch(run, calibration.samples, example, task)
    mismatches = [
        message for message in calibration.processes.gather(mismatch) if message is not None
    ]
    return [*mismatches[:1], *_find_doubts_about_copies(calibration.samples, count)]


def _find_doubts_about_copies(samples: Samples, count: int) -> Iterator[str]:
    """Yield a message if copies leave too few independent samples among the `count` measured."""
    if samples.all_copies:
        yield (
            "The held-out samples are copies or near-copies of fitted ones, or all lie in a few "
            "tight clusters, so the error on new inputs is unknown. Pass more varied data."
        )
    elif count < _MIN_INDEPENDENT_SAMPLES and samples.dropped_copies >= count:
        yield (
            f"Only {count} held-out sample(s) are independent, since {samples.dropped_copies:,} "
            "more are copies or near-copies of those or of fitted ones. Pass more varied data."
        )
