"""Recovering a candidate: the training loop, applied to a slim model under the cap on its cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.progress import report_line
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Recovery, measure_candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.recovery.augmentation import (
    Augment,
    augment_batch,
    default_augmentation,
)
from tp_mtlasso.compression.recovery.budget import Workload
from tp_mtlasso.compression.recovery.learning_rate import Weights
from tp_mtlasso.compression.recovery.loss import Loss
from tp_mtlasso.compression.recovery.minibatches import Minibatches
from tp_mtlasso.compression.recovery.stopping import Ending
from tp_mtlasso.compression.recovery.targets import TargetStore
from tp_mtlasso.compression.recovery.training import (
    Milestone,
    TrainingOptions,
    TrainingResult,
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
from tp_mtlasso.model.metrics.criterion import Quality
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.arguments import check_functions, check_integer, check_number
from tp_mtlasso.utils.fingerprint import fingerprint
from tp_mtlasso.utils.interruption.journal import read_entry, write_entry
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD
from tp_mtlasso.utils.trees import tensors

_WARNINGS = {
    Ending.INTERRUPTED: "Recovery was interrupted after {taken:,} steps, and its best was kept.",
    Ending.NAN_GRADIENTS: "Recovery stopped after {taken} steps because of gradients that are NaN.",
    Ending.BACKWARD_FAILS: "The model's backward pass fails, so it was not recovered.",
    Ending.NOTHING_TO_TRAIN: "Recovery found no plain, unfrozen matrix layer to train.",
}


@dataclass(frozen=True)
class RecoveryOptions:
    """The user's choices for distillation after the cut.

    Attributes:
        recover: The number of training steps. True chooses the number, and False or 0 is off.
        minutes: The time for which to train if `recover` is True, or None to go by the data.
        augment: A function of a batch, None for the default augmentation, or False for none.
    """

    recover: bool | int = False
    minutes: float | None = None
    augment: Augment = None

    def __post_init__(self) -> None:
        if not isinstance(self.recover, bool):
            check_integer("recover", self.recover, 0)
        if self.minutes is not None:
            check_number("minutes", self.minutes, "(0, inf)")
            if self.recover is not True:
                raise ArgumentError(
                    "`minutes` is the time for recovery, in place of a number of steps. Pass "
                    "`recover=True` with it."
                )
        if self.augment is not False:
            check_functions(augment=self.augment)
        if self.augment and not self.recover:
            raise ArgumentError(
                "`augment` cannot be honoured: only `recover` uses it. Turn `recover` on, or leave "
                "`augment` out."
            )

    @property
    def has_set_length(self) -> bool:
        """Whether the user has chosen the minutes or the steps."""
        return self.minutes is not None or not isinstance(self.recover, bool)


@dataclass(frozen=True)
class Goal:
    """A grade that a model must reach, and the share of its allowance that int8 leaves for cuts."""

    quality: Quality
    allowance: float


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
    _targets: TargetStore = field(default_factory=TargetStore)

    def recover(self, start: Candidate, effort: float = 1.0, goal: Goal | None = None) -> Candidate:
        """Return `start` after training: no worse on the held-out samples, and under the cap.

        Args:
            start: A candidate whose distance from the teacher has been measured.
            effort: The share of the requested steps or time to take.
            goal: The grade without which the result is of no use, or None if any gain counts.
        """
        before = start.distance
        if not 0 < before.signal_error < math.inf:
            return replace(start, recovery=Recovery(0, before.error, before.signal_error))
        try:
            with tentatively(self.student.model):
                start.commit()
                result = self._train(start, effort, goal)
                best = self._blend_under_cap(start, result.weights)
        except Exception as error:
            if not SAFEGUARD.is_protecting:
                raise
            failure = f"Recovery failed ({first_line(error)}), so the model is kept without it."
            return replace(start, warnings=(*start.warnings, failure))
        warnings = start.warnings
        if result.ending in _WARNINGS:
            warnings += (_WARNINGS[result.ending].format(taken=result.steps),)
        recovery = Recovery(result.steps, before.error, before.signal_error)
        return replace(best, recovery=recovery, warnings=warnings)

    def _train(self, start: Candidate, effort: float, goal: Goal | None) -> TrainingResult:
        """Train the student, which holds `start`, from where a killed run left off if one did."""
        student, calibration = self.student, self.calibration
        samples, seed, processes = calibration.samples, calibration.seed, calibration.processes
        probe = _take_probe(samples.fit)
        loss = Loss.of(
            student.run, self.teacher, calibration.schema, probe, processes, self._targets
        )
        minibatches = Minibatches(samples, seed, processes)
        augment, repeats = self._choose_augmentation(start, minibatches, probe)
        workload = self._measure_workload(start, minibatches, repeats)
        steps = math.ceil(effort * self._count_steps(workload))
        options = self._make_training_options(start, steps)
        if (minutes := self.options.minutes) is not None:
            options = replace(options, steps=workload.max_steps, seconds=60 * minutes * effort)
        elif self.options.recover is True:
            options = self._allow_early_stop(options, start, goal, workload)
        plain_epochs = workload.count_plain_epochs(steps)
        entry = _name_journal_entry(start, student)
        if (earlier := processes.gather(read_entry(entry))[0]) is not None:
            report_line(f"Resuming recovery after the {earlier['steps']:,} steps of an earlier run")
            options = replace(options, start=Milestone(**earlier))
        options = replace(options, keep=lambda milestone: write_entry(entry, vars(milestone)))

        is_augmenting = False

        def iterate_batches() -> Iterator[Any]:
            nonlocal is_augmenting
            numbered = enumerate(minibatches.iterate(plain_epochs))
            first_step = options.start.steps if options.start else 0
            for step, (epoch, batch) in islice(numbered, first_step, None):
                is_augmenting = epoch >= plain_epochs
                yield augment_batch(augment, batch, seed + step) if is_augmenting else batch

        def compute_loss(_: nn.Module, __: Teacher, batch: Any) -> Tensor:
            is_seen_once = is_augmenting and torch.is_grad_enabled()
            return (replace(loss, store=None) if is_seen_once else loss)(batch)

        return train(
            student.model,
            self.teacher,
            iterate_batches(),
            compute_loss,
            held_out=take_first_batches(samples.validation, TUNING.checked_samples),
            probe=probe,
            options=options,
            within=student.transaction,
        )

    def _choose_augmentation(
        self, start: Candidate, minibatches: Minibatches, probe: list[Any]
    ) -> tuple[Augment, float]:
        """Return the augmentation, and how often the data can be repeated without it."""
        if self.options.augment is not None:
            return self.options.augment, 0 if self.options.augment else math.inf
        # A model cannot learn more samples by heart than it has parameters. Augmenting them
        # would only spend its few parameters on inputs that it will never get.
        student, samples = self.student, self.calibration.processes.sum(minibatches.samples)
        can_overfit = samples < student.sizes.parameters(start.widths(student))
        if not (augment := can_overfit and default_augmentation(student.run, probe)):
            return False, math.inf
        is_text = not tensors(probe[0])[0].is_floating_point()
        return augment, TUNING.plain_text_epochs if is_text else TUNING.plain_image_epochs

    def _count_steps(self, workload: Workload) -> int:
        """Return the steps that the user asked for, or those that fit in the budget of MACs."""
        if self.options.recover is not True:
            return self.options.recover
        minutes = self.options.minutes
        macs = TUNING.cpu_macs if minutes is None else minutes * TUNING.macs_per_minute
        macs *= 1 if device_of(self.student.model).type == "cpu" else TUNING.accelerator_factor
        return min(workload.count_steps(macs * self.calibration.processes.count), TUNING.max_steps)

    def _make_training_options(self, start: Candidate, steps: int) -> TrainingOptions:
        """Return the options for training `start` for exactly `steps` steps."""
        calibration, reserved_bytes = self.calibration, estimate_training_bytes(self.student.model)
        return TrainingOptions(
            steps=steps,
            # A model that was never refitted is far from any minimum, and gains from large steps.
            error=start.distance.signal_error if start.sweep.errors else math.inf,
            seed=calibration.seed,
            processes=calibration.processes,
            split_batch=partial(_split_batch, calibration, reserved_bytes),
            show_progress=lambda percents: calibration.track_progress(percents, "Recovering"),
        )

    def _allow_early_stop(
        self, options: TrainingOptions, start: Candidate, goal: Goal | None, workload: Workload
    ) -> TrainingOptions:
        """Return `options` that end training once it is good enough, or cannot reach `goal`."""
        found = self.validation.assess(start.distance, self.calibration.samples.measured)
        # A grade's strain grows with the square of the error, as the loss does.
        enough = TUNING.settled_strain / max(found.measure_strain("close"), 1e-9)
        needed = math.inf
        if goal is not None:
            enough *= goal.allowance
            needed = goal.allowance / max(found.measure_strain(goal.quality), 1e-9)
        return replace(
            options,
            trial_steps=workload.trial_steps,
            has_new_data=workload.samples > 2 * workload.fitted,
            good_enough=enough,
            needed=needed,
        )

    def _measure_workload(
        self, start: Candidate, minibatches: Minibatches, plain_epochs: float
    ) -> Workload:
        """Return the sizes of the data and of both models, from which training is planned."""
        macs, processes = self.student.sizes.macs, self.calibration.processes
        return Workload(
            samples=processes.sum(minibatches.samples),
            fitted=processes.sum(sum(map(count_samples, self.calibration.samples.fit))),
            steps_per_epoch=max(processes.gather(minibatches.per_epoch)),
            teacher_macs=macs.total,
            # A forward and a backward pass together take three times the MACs of the former.
            student_macs=3 * macs(start.widths(self.student)),
            plain_epochs=plain_epochs,
        )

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


def _name_journal_entry(start: Candidate, student: Student) -> str:
    """Return a name for the training of `start`, which tells its shape and the neurons it kept."""
    kept = fingerprint((layer.name, neurons) for layer, neurons in start.sweep.supports.items())
    return f"recovery {start.widths(student).tolist()} {kept}"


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
