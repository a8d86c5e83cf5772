"""Recovering a candidate: the training loop, applied to a slim model under the cap on its cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Recovery, measure_candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.recovery.augmentation import (
    Augment,
    augment_batch,
    default_augmentation,
)
from tp_mtlasso.compression.recovery.loss import Loss
from tp_mtlasso.compression.recovery.minibatches import Minibatches
from tp_mtlasso.compression.recovery.training import (
    Ending,
    TrainingOptions,
    TrainingResult,
    Weights,
    estimate_training_bytes,
    set_weights,
    train,
)
from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.errors import ArgumentError, first_line
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.arguments import check_functions, check_integer
from tp_mtlasso.utils.safeguard import SAFEGUARD
from tp_mtlasso.utils.trees import tensors

_WARNINGS = {
    Ending.INTERRUPTED: (
        "Recovery was interrupted after {taken:,} of {planned:,} steps. The best model so far was "
        "kept."
    ),
    Ending.NAN_GRADIENTS: "Recovery stopped after {taken} steps because of gradients that are NaN.",
    Ending.BACKWARD_FAILS: "The model's backward pass fails, so it was not recovered.",
    Ending.NOTHING_TO_TRAIN: "Recovery found no plain, unfrozen matrix layer to train.",
}


@dataclass(frozen=True)
class RecoveryOptions:
    """The user's choices for distillation after the cut.

    Attributes:
        recover: The number of training steps. True chooses the number, and False or 0 is off.
        augment: A function of a batch, None for the default augmentation, or False for none.
    """

    recover: bool | int = False
    augment: Augment = None

    def __post_init__(self) -> None:
        if not isinstance(self.recover, bool):
            check_integer("recover", self.recover, 0)
        if self.augment is not False:
            check_functions(augment=self.augment)
        if self.augment and not self.recover:
            raise ArgumentError(
                "`augment` cannot be honoured: only `recover` uses it. Turn `recover` on, or leave "
                "`augment` out."
            )


def check_recovery(student: Student, calibration: Calibration, options: RecoveryOptions) -> None:
    """Raise, before the search, if recovery would not fit in memory or `augment` is at fault."""
    if options.augment:
        batch = augment_batch(options.augment, calibration.samples.probe, 0)
        run_and_check(student.run, batch, finite=False)
    if options.recover:
        calibration.memory.check_training(estimate_training_bytes(student.model))


@dataclass(frozen=True)
class Recoverer:
    """A trainer of candidates by distillation. Each call leaves the student model unchanged."""

    student: Student
    teacher: Teacher
    calibration: Calibration
    validation: Validation
    options: RecoveryOptions
    cost_limit: float  # The cap on the weight-decay cost.

    def recover(self, start: Candidate, effort: float = 1.0) -> Candidate:
        """Return `start` after training: no worse on the held-out samples, and under the cap.

        Args:
            start: A candidate whose distance from the teacher has been measured.
            effort: The share of the requested training steps to take.
        """
        before = start.distance
        if not 0 < before.signal_error < math.inf:
            return replace(start, recovery=Recovery(0, before.error, before.signal_error))
        try:
            with tentatively(self.student.model):
                start.commit()
                result, planned = self._train(start, effort)
                best = self._blend_under_cap(start, result.weights)
        except Exception as error:
            if not SAFEGUARD.is_protecting:
                raise
            failure = f"Recovery failed ({first_line(error)}), so the model is kept without it."
            return replace(start, warnings=(*start.warnings, failure))
        warnings = start.warnings
        if result.ending in _WARNINGS:
            warnings += (_WARNINGS[result.ending].format(taken=result.steps, planned=planned),)
        recovery = Recovery(result.steps, before.error, before.signal_error)
        return replace(best, recovery=recovery, warnings=warnings)

    def _train(self, start: Candidate, effort: float) -> tuple[TrainingResult, int]:
        """Train the student, which holds `start`. Return the result and the planned steps."""
        student, calibration = self.student, self.calibration
        seed, processes = calibration.seed, calibration.processes
        probe = _take_probe(calibration.samples.fit)
        loss = Loss.of(student.run, self.teacher, calibration.schema, probe, processes)
        batches = Minibatches(calibration.samples, seed)
        augment = self.options.augment
        if augment is None:
            augment = default_augmentation(student.run, probe)
        options = TrainingOptions(
            steps=math.ceil(effort * self._count_steps(start, len(batches))),
            seed=seed,
            processes=processes,
            split_batch=partial(_split_batch, calibration, estimate_training_bytes(student.model)),
            show_progress=lambda steps: calibration.track_progress(steps, "Recovering"),
        )
        result = train(
            student.model,
            self.teacher,
            (augment_batch(augment, batch, seed + step) for step, batch in enumerate(batches)),
            partial(_compute_loss, loss, outputs_only=False),
            held_out=calibration.samples.validation,
            probe=probe,
            options=options,
            held_out_loss=partial(_compute_loss, loss, outputs_only=True),
            within=student.transaction,
        )
        return result, options.steps

    def _count_steps(self, start: Candidate, batches_per_epoch: int) -> int:
        """Return the training steps that the user asked for, or as many as a MAC budget allows."""
        if self.options.recover is not True:
            return int(self.options.recover)
        macs, processes = self.student.sizes.macs, self.calibration.processes
        # The student's forward and backward passes together take three times its MACs.
        sample_macs = macs.total + 3 * macs(start.widths(self.student))
        samples = self.calibration.samples
        fitted, spare = (
            processes.sum(sum(map(count_samples, x))) for x in (samples.fit, samples.spare)
        )
        epoch_macs = sample_macs * (fitted + spare)
        # Fresh samples teach more than repeated ones, so spare data replaces further epochs.
        least = max(TUNING.min_epochs * fitted / (fitted + spare), 1)
        budget = TUNING.cpu_macs
        if device_of(self.student.model).type != "cpu":
            budget *= TUNING.accelerator_factor
        epochs = min(max(budget / max(epoch_macs, 1), least), TUNING.max_epochs)
        return min(math.ceil(epochs * max(processes.gather(batches_per_epoch))), TUNING.max_steps)

    def _blend_under_cap(self, start: Candidate, trained: Weights) -> Candidate:
        """Return a rebalanced blend of `start` and `trained`, or `start` if no blend passes.

        It is the blend nearest to `trained` that is under the cap and has no larger errors.
        """
        student, limit = self.student, max(self.cost_limit, start.cost)
        start.commit()
        if all(value.data_ptr() == p.data_ptr() for p, value in trained.items()):
            return start
        layers = student.retrace() if start.ranks or start.blocks else start.layers
        for share in TUNING.kept_shares:
            start.commit()
            set_weights({p: p.data.lerp(value, share) for p, value in trained.items()})
            student.rebalance(layers)
            student.transaction.round_off()
            if (cost := student.cost()) <= limit:
                blend = replace(start, state=Snapshot(student.model), cost=cost)
                blend = measure_candidate(blend, student, self.validation)
                now, before = blend.distance, start.distance
                if now.error <= before.error and now.bounded_error <= before.bounded_error:
                    return blend
        return start


def _compute_loss(
    loss: Loss, student: nn.Module, teacher: Teacher, batch: Any, *, outputs_only: bool
) -> Tensor:
    """Return `loss` between these two models on `batch`, in the form that `train` calls."""
    run = replace(loss.run, model=student)
    return replace(loss, run=run, teacher=teacher)(batch, outputs_only=outputs_only)


def _split_batch(calibration: Calibration, reserved_bytes: int, batch: Any) -> Iterator[Any]:
    """Yield the parts of `batch` whose backward passes fit in memory beside `reserved_bytes`."""
    samples = calibration.samples
    # Parts larger than a calibration batch do not fit in the cache, and take twice the time.
    for part in samples.split_batch(batch, samples.largest_volume):
        yield from calibration.memory.backward_parts(part, reserved_bytes)


def _take_probe(batches: list[Any]) -> list[Any]:
    """Return the first few samples of `batches`, to calibrate the loss and the optimizer on.

    Fewer are taken if they are long texts.
    """
    first = tensors(batches[0])[0]
    length = 1 if first.is_floating_point() else first.shape[1:].numel()
    return take_first_batches(
        batches, min(TUNING.probe_samples, max(TUNING.probe_tokens // length, 2))
    )
