"""Judging a candidate in its task's terms during a search, on the validation samples."""

from dataclasses import dataclass, replace

from tp_mtlasso.calibration.progress import report_line
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Trial
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.model.metrics.criterion import Quality
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.tasks.registry import find_criterion


@dataclass(frozen=True)
class Judgement:
    """What one candidate's trial showed.

    Attributes:
        strain: The share of the grade's allowance that it uses, with a margin for having been
            picked among others by its luck.
        has_grade: Whether it has the grade as it was measured, without that margin.
    """

    trial: Trial
    strain: float
    has_grade: bool


@dataclass(frozen=True)
class Judge:
    """A measurer of candidates. It never sees the samples that the final verdict is on."""

    student: Student
    validation: Validation

    def try_out(self, candidate: Candidate, kind: str, quality: Quality) -> Judgement:
        """Return a record of a timed candidate, and the share of `quality`'s allowance it uses."""
        student, validation = self.student, self.validation
        with tentatively(student.model):
            candidate.commit()
            if candidate.file is not None:
                validation = validation.of_file(candidate.file.open())
            found = validation.assess(candidate.distance, validation.samples.measured)
        measure, macs = found.measures[0], student.sizes.macs
        trial = Trial(
            kind,
            macs(candidate.widths(student)) / max(macs.total, 1),
            candidate.speedup or 1.0,
            measure,
        )
        samples = sum(map(count_samples, validation.samples.measured))
        criterion = find_criterion(found.task_name, measure)
        exact = replace(found, measures=(replace(measure, low=measure.value, high=measure.value),))
        has_grade = exact.measure_strain(quality) <= 1
        has_grade &= quality != "close" or not criterion.is_undecided(measure)
        strain = found.measure_strain(quality)
        outcome = "passes" if strain <= 1 else "leaves no margin" if has_grade else "fails"
        report_line(
            f"Tried {trial.macs:.0%} of the MACs ({kind}): {trial.speedup:.2f} times as fast. It "
            f"{criterion.describe(measure, samples)}, which {outcome}."
        )
        return Judgement(trial, strain, has_grade)
