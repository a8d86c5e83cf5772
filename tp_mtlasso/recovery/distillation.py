"""Training a candidate towards the teacher, and keeping the best state that was seen."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.config import Settings
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.samples import leading
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import Snapshot, Values, tentatively
from tp_mtlasso.reconstruction.candidates import Candidate, Reconstructor, Recovery
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.recovery.augmentation import default_augmentation
from tp_mtlasso.recovery.loss import Loss
from tp_mtlasso.recovery.metrics import measure_metrics
from tp_mtlasso.recovery.minibatches import Minibatches
from tp_mtlasso.recovery.optimizer import WhitenedAdam
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.process import seeded_python

_RATE = 0.04  # by which one step moves a layer's outputs, for each unit of signal error
_AVERAGING = 2
_LOG: Any = print
_WARM_UP = 10
_CHECKS = 10
_MOST_SETBACKS = 3
_SETBACK = 1.15  # of the least loss so far
_MEASURED_SAMPLES = 128
_WEIGHT_COPIES = 7  # gradient, two moments, average, best state, a whitener, and a step's copy
_EPOCHS = (3, 40)
_MACS = 2e13  # of all the steps together, which is minutes of one core
_MOST_STEPS = 2000


def check_room(student: Student, calibration: Calibration, settings: Settings) -> None:
    """Refuse, before the search, a recovery that would not fit."""
    if settings.recover:
        calibration.memory.check_training(_state_bytes(student))


def _state_bytes(student: Student) -> int:
    embedded = {m.weight for m in student.model.modules() if isinstance(m, nn.Embedding)}
    return _WEIGHT_COPIES * sum(p.nbytes for p in student.model.parameters() if p not in embedded)


def recovered(start: Candidate, reconstructor: Reconstructor, settings: Settings) -> Candidate:
    """A candidate that is no worse on the samples set aside, and no dearer than the cap."""
    student, before = reconstructor.student, start.distance
    if not 0 < before.signal_error < math.inf:
        return replace(start, recovery=Recovery(0, before.error, before.signal_error))
    with tentatively(student.model):
        start.commit()
        distillation = _Distillation(reconstructor, settings, start)
        distillation.train()
        found = _under_the_cap(start, distillation.best, reconstructor)
    recovery = Recovery(distillation.taken, before.error, before.signal_error)
    return replace(found, recovery=recovery, warnings=(*start.warnings, *distillation.warnings))


Weights = dict[Tensor, Tensor]


class _Distillation:
    def __init__(self, reconstructor: Reconstructor, settings: Settings, start: Candidate) -> None:
        self._student, self._validation = reconstructor.student, reconstructor.validation
        self._calibration = calibration = reconstructor.sweep.calibration
        self._processes, self._start, self._seed = calibration.processes, start, settings.seed
        self._few = leading(calibration.samples.fit, _MEASURED_SAMPLES)
        run, task = self._student.run, calibration.task
        self._loss = Loss.of(run, reconstructor.teacher, task, self._few, self._processes)
        self._batches = Minibatches(calibration.samples, settings.seed)
        self._augment = settings.augment
        if self._augment is None:
            self._augment = default_augmentation(run, task.padding, self._few[0])
        self._steps = self._default_steps() if settings.recover is True else int(settings.recover)
        self.best: Weights = {}
        self.taken = 0
        self.warnings: list[str] = []

    def train(self) -> None:
        """A running average of the weights is judged, since it has less of their noise."""
        rate = _RATE * min(self._start.distance.signal_error, 1)
        least, setbacks, batches = self._held_out_loss(), 0, iter(self._batches)
        first = least
        period = math.ceil(self._steps / _CHECKS)
        with self._student.edit.training(self._optimizer) as optimizer:
            self.best = {p: p.data for p in optimizer.param_groups[0]["params"]}
            average, since = {p: value.clone() for p, value in self.best.items()}, 0
            for step in self._calibration.progress(range(self._steps), "Recovering"):
                since, self.taken = since + 1, step + 1
                optimizer.param_groups[0]["lr"] = rate * min(
                    since / _WARM_UP, 1 - step / self._steps
                )
                sound = self._step(optimizer, next(batches), step)
                for parameter, value in average.items():
                    value.lerp_(
                        parameter.data,
                        max(_AVERAGING / period, 1 / since) if period > _AVERAGING else 1,
                    )
                if sound and self.taken % period and self.taken < self._steps:
                    continue
                loss = self._judged(average) if sound else math.nan
                _LOG(f"{loss / first:.3f}", end=" ", flush=True)
                if loss < least:
                    least, self.best = loss, {p: value.clone() for p, value in average.items()}
                elif not loss < _SETBACK * least:
                    if (setbacks := setbacks + 1) > _MOST_SETBACKS or self.warnings:
                        return
                    rate, since = rate / 3, 0
                    optimizer.state.clear()
                    _point(self.best)

    def _default_steps(self) -> int:
        sizes, samples = self._student.sizes, self._calibration.samples
        each = sizes.macs.total + 3 * sizes.macs(self._start.widths(self._student))
        epoch = each * self._processes.sum(sum(map(count_of, samples.fit)))
        affordable = (
            _MACS * (1 if device_of(self._student.model).type == "cpu" else 100) / max(epoch, 1)
        )
        epochs = min(max(affordable, _EPOCHS[0]), _EPOCHS[1])
        return min(math.ceil(epochs * max(self._processes.gather(len(self._batches)))), _MOST_STEPS)

    def _optimizer(self, free: list[Tensor]) -> WhitenedAdam:
        return WhitenedAdam(measure_metrics(self._student.run, self._few, free, self._processes))

    def _step(self, optimizer: Optimizer, batch: Any, number: int) -> bool:
        """Whether it was taken: not if a gradient is NaN, or there is none."""
        if self._augment:
            with (
                Noise(self._seed + number).supplied(),
                seeded_python((self._seed + number) % 2**32),
            ):
                batch = self._augment(batch)
        optimizer.zero_grad()
        failed = False
        for part in self._calibration.memory.backward_parts(batch, _state_bytes(self._student)):
            loss = self._loss(part) * count_of(part) / count_of(batch)
            try:
                loss.backward()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # an activation was overwritten, or an operation has no derivative
                failed = True
        if any(self._processes.gather(failed)):
            self.warnings.append("The model's backward pass fails, so it could not be recovered.")
            return False
        parameters = optimizer.param_groups[0]["params"]
        for parameter in parameters if self._processes.count > 1 else ():
            parameter.grad = (
                torch.zeros_like(parameter)
                if parameter.grad is None
                else parameter.grad.contiguous()
            )
            self._processes.add_up(parameter.grad)
        if sound := all(p.grad is None or is_finite(p.grad) for p in parameters):
            optimizer.step()
        return sound

    def _judged(self, weights: Weights) -> float:
        with Values(self._student.model).active():
            _point(weights)
            return self._held_out_loss()

    def _held_out_loss(self) -> float:
        with torch.no_grad():
            batches = self._calibration.samples.validation
            losses = (count_of(b) * float(self._loss(b, outputs_only=True)) for b in batches)
            return float(self._processes.sum(sum(losses)))


def _point(weights: Weights) -> None:
    for parameter, value in weights.items():
        parameter.data = value


def _under_the_cap(start: Candidate, trained: Weights, reconstructor: Reconstructor) -> Candidate:
    """Rebalanced, and moved back towards `start` as far as the cost or the errors call for."""
    student, limit = reconstructor.student, max(reconstructor.cost_limit, start.cost)
    start.commit()
    if all(value.data_ptr() == p.data_ptr() for p, value in trained.items()):
        return start
    layers = student.retrace() if start.ranks else start.layers
    for share in (1, 0.75, 0.5, 0.25, 0.1):
        start.commit()
        _point({p: p.data.lerp(value, share) for p, value in trained.items()})
        student.rebalance(layers)
        student.edit.round_off()
        if (cost := student.cost()) <= limit:
            found = reconstructor.measured(replace(start, state=Snapshot(student.model), cost=cost))
            now, before = found.distance, start.distance
            if now.error <= before.error and now.held <= before.held:
                return found
    return start
