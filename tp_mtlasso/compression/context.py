"""The parts that the stages of one pruning step share."""

from dataclasses import dataclass

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.judging import Judge
from tp_mtlasso.compression.reconstruction.candidates import Reconstructor
from tp_mtlasso.compression.reconstruction.scoring import Scorer
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Sweep
from tp_mtlasso.compression.recovery.distillation import Recoverer
from tp_mtlasso.compression.shipping import Shipper
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.teacher import Teacher


@dataclass(frozen=True)
class Context:
    """The shared parts of one pruning step, which `pipeline.prepare` assembles once.

    Only the entry point of a stage, such as a target's search or the report, takes the whole
    context. Any function below it takes the parts that it uses, and never gets one from another.

    Attributes:
        student: The model that is being pruned, and what can be cut in it.
        teacher: The dense model.
        calibration: The samples, the order of the layers and the memory plan.
        validation: Measures the student's output error against the teacher.
        sweep: Chooses neurons and refits the layers, from the input to the output.
        reconstructor: Makes a candidate (a finished slim model) from a plan of widths.
        recoverer: Improves a candidate by distillation. None if recovery is off.
        scorer: Scores a candidate with the user's `evaluate`.
        judge: Measures a candidate in its task's terms, on the validation samples.
        shipper: Quantises a candidate if int8 is wanted, and times it.
        stated_task: The task that the user named, or None if it was inferred.
    """

    student: Student
    teacher: Teacher
    calibration: Calibration
    validation: Validation
    sweep: Sweep
    reconstructor: Reconstructor
    recoverer: Recoverer | None
    scorer: Scorer
    judge: Judge
    shipper: Shipper
    stated_task: TaskName | None
