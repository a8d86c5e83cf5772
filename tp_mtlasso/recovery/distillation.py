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
from tp_mtlasso.errors import first_line
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.checks import checked_run, is_finite
from tp_mtlasso.model.state import Snapshot, Values, tentatively
from tp_mtlasso.model.transaction import allow_recurrent_backward
from tp_mtlasso.reconstruction.candidates import Candidate, Reconstructor, Recovery
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.recovery.augmentation import augmented, default_augmentation
from tp_mtlasso.recovery.loss import Loss
from tp_mtlasso.recovery.minibatches import Minibatches
from tp_mtlasso.recovery.optimizer import WhitenedAdam
from tp_mtlasso.recovery.whitening import measure_whitenings
from tp_mtlasso.utils.safeguard import SAFEGUARD
from tp_mtlasso.utils.trees import tensors

Weights = dict[Tensor, Tensor]

_NOISE = 2e-4  # of the loss, that a step of pure noise would add
_FAST_START = 0.93  # of the loss after the warm-up, below which there is much to gain
_BOLDER = 5
_TRIAL_SHARE = 1 / 8  # of the samples that are measured
_MOST_TRIALS = 5
_AVERAGING = 2  # horizons of the running average between two checks
_WARM_UP = 10
_CHECKS = 8
_MOST_SETBACKS = 4
_SETBACK = 1.05  # of the least loss so far
_MEASURED_SAMPLES = 128
_MEASURED_TOKENS = 2048
_WEIGHT_COPIES = 7  # gradient, two moments, average, best state, a whitener, and a step's copy
_EPOCHS = (3, 40)
_MACS = 1e13  # of all the steps together, which is minutes of one core
_MOST_STEPS = 2000


def check_recovery(student: Student, calibration: Calibration, settings: Settings) -> None:
    """Refuse, before the search, a recovery that would not fit or whose `augment` is at fault."""
    if settings.augment:
        checked_run(
            student.run, augmented(settings.augment, calibration.samples.probe, 0), finite=False
        )
    if settings.recover:
        calibration.memory.check_training(_state_bytes(student))


def _state_bytes(student: Student) -> int:
    embedded = {m.weight for m in student.model.modules() if isinstance(m, nn.Embedding)}
    return _WEIGHT_COPIES * sum(p.nbytes for p in student.model.parameters() if p not in embedded)


def recovered(start: Candidate, reconstructor: Reconstructor, effort: float = 1.0) -> Candidate:
    """A candidate that is no worse on the samples set aside, and no dearer than the cap.

    It takes the share `effort` of the steps that the settings ask for.
    """
    student, before = reconstructor.student, start.distance
    if not 0 < before.signal_error < math.inf:
        return replace(start, recovery=Recovery(0, before.error, before.signal_error))
    try:
        with tentatively(student.model):
            start.commit()
            distillation = _Distillation(reconstructor, start, effort)
            distillation.train()
            found = _under_the_cap(start, distillation.best, reconstructor)
    except Exception as error:
        if not SAFEGUARD.is_protecting:
            raise
        failure = f"Recovery failed ({first_line(error)}), so the model is kept without it."
        return replace(start, warnings=(*start.warnings, failure))
    recovery = Recovery(distillation.taken, before.error, before.signal_error)
    return replace(found, recovery=recovery, warnings=(*start.warnings, *distillation.warnings))


class _Distillation:
    def __init__(self, reconstructor: Reconstructor, start: Candidate, effort: float) -> None:
        self._student, settings = reconstructor.student, reconstructor.settings
        self._calibration = calibration = reconstructor.sweep.calibration
        self._processes, self._start, self._seed = calibration.processes, start, settings.seed
        self._few = _some(calibration.samples.fit)
        run, task = self._student.run, calibration.task
        self._loss = Loss.of(run, reconstructor.teacher, task, self._few, self._processes)
        self._batches = Minibatches(calibration.samples, settings.seed)
        self._augment = settings.augment
        if self._augment is None:
            self._augment = default_augmentation(run, self._few)
        steps = self._default_steps() if settings.recover is True else int(settings.recover)
        self._steps = math.ceil(effort * steps)
        self.best: Weights = {}
        self.taken, self._state_bytes = 0, _state_bytes(self._student)
        self.warnings: list[str] = []

    def train(self) -> None:
        """A running average of the weights is judged, since it has less of their noise."""
        allow_recurrent_backward(self._student.model)
        with self._student.edit.training(self._optimizer) as optimizer:
            self.best = {p: p.data for p in optimizer.param_groups[0]["params"]}
            self.warnings[:] = self._processes.chain(self.warnings)[:1]
            if not self.best and not self.warnings:
                self.warnings.append("Recovery found no plain, unfrozen matrix layer to train.")
            if not self.warnings:
                self._descend(optimizer)

    def _descend(self, optimizer: WhitenedAdam) -> None:
        rate, period = self._first_rate(optimizer), math.ceil(self._steps / _CHECKS)
        first = least = self._held_out_loss()
        setbacks, batches = 0, iter(self._batches)
        average, since = {p: value.clone() for p, value in self.best.items()}, 0
        for step in self._calibration.progress(range(self._steps), "Recovering"):
            if SAFEGUARD.stop_requested:
                if since and self._judged(average) < least:
                    self.best = average
                self.warnings.append(
                    f"Recovery was interrupted after {step:,} of {self._steps:,} steps. The best "
                    "model so far was kept."
                )
                return
            since, self.taken = since + 1, step + 1
            batch = augmented(self._augment, next(batches), self._seed + step)
            optimizer.param_groups[0]["lr"] = rate * min(since / _WARM_UP, 1 - step / self._steps)
            if sound := self._with_gradients(optimizer, batch):
                optimizer.step()
            for parameter, value in average.items():
                value.lerp_(parameter.data, min(max(_AVERAGING / period, 1 / since), 1))
            # An early look too, so that a rate that is far too high wastes few steps.
            if sound and self.taken % period and self.taken < self._steps and since != _WARM_UP + 2:
                continue
            loss = self._judged(average) if sound else math.nan
            if self.taken == _WARM_UP + 2 and loss < _FAST_START * first:
                rate *= _BOLDER  # as for a model that nobody has refitted
            if loss < least:
                least, self.best = loss, {p: value.clone() for p, value in average.items()}
            elif not loss < _SETBACK * least:
                if (setbacks := setbacks + 1) > _MOST_SETBACKS or self.warnings:
                    if not sound and not self.warnings:
                        self.warnings.append(
                            f"Recovery stopped after {self.taken} steps, at gradients that are NaN."
                        )
                    return
                rate, since = rate / 3, 0
                optimizer.state.clear()
                _point(self.best)

    def _first_rate(self, optimizer: WhitenedAdam) -> float:
        """That at which a step of pure noise would add a set share to the loss, by trying one."""
        steps = optimizer.random_step(torch.Generator().manual_seed(self._seed))
        sizes = (step.norm() / p.detach().norm().clamp(min=1e-30) for p, step in steps.items())
        rate = 0.01 / float(torch.stack(list(sizes)).median())
        few = leading(self._few, math.ceil(_TRIAL_SHARE * sum(map(count_of, self._few))))
        if not (start := self._loss_on(few)):
            return 0.0
        for _ in range(_MOST_TRIALS):
            moved = (
                {p: p.data + sign * rate * step for p, step in steps.items()} for sign in (1, -1)
            )
            rise = sum(self._judged(weights, few) for weights in moved) / (2 * start) - 1
            if 0.02 < rise < 0.5:  # neither lost in kinks and rounding, nor past the quadratic
                return rate * math.sqrt(_NOISE / rise)
            rate *= min(math.sqrt(0.1 / max(rise, 1e-3)), 10) if math.isfinite(rise) else 0.1
        return rate * math.sqrt(_NOISE / 0.1)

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
        def backward() -> None:
            for batch in self._few:
                self._backward(batch, count_of(batch))

        return WhitenedAdam(
            measure_whitenings(self._student.model, free, backward, self._processes)
        )

    def _backward(self, batch: Any, weight: float) -> None:
        memory, samples = self._calibration.memory, self._calibration.samples
        cached = samples.parts(batch, samples.largest_volume)  # larger ones take twice the time
        for part in (p for own in cached for p in memory.backward_parts(own, self._state_bytes)):
            loss = self._loss(part) * (weight * count_of(part) / count_of(batch))
            try:
                loss.backward()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # an activation was overwritten, or an operation has no derivative
                self.warnings[:] = ["The model's backward pass fails, so it was not recovered."]

    def _with_gradients(self, optimizer: Optimizer, batch: Any) -> bool:
        """Whether they are there, and finite."""
        optimizer.zero_grad()
        self._backward(batch, 1)
        self.warnings[:] = self._processes.chain(self.warnings)[:1]
        for p in self.best if self._processes.count > 1 else ():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            self._processes.add_up(total := p.grad.contiguous())
            p.grad.copy_(total)
        return not self.warnings and all(p.grad is None or is_finite(p.grad) for p in self.best)

    def _judged(self, weights: Weights, batches: list[Any] | None = None) -> float:
        with Values(self._student.model).active():
            _point(weights)
            return self._held_out_loss() if batches is None else self._loss_on(batches)

    def _held_out_loss(self) -> float:
        return self._loss_on(self._calibration.samples.validation)

    def _loss_on(self, batches: list[Any]) -> float:
        with torch.no_grad():
            losses = (count_of(b) * float(self._loss(b, outputs_only=True)) for b in batches)
            return float(self._processes.sum(sum(losses)))


def _some(batches: list[Any]) -> list[Any]:
    """Enough to measure moments on: fewer samples where each is a long sequence of tokens."""
    first = tensors(batches[0])[0]
    length = 1 if first.is_floating_point() else first.shape[1:].numel()
    return leading(batches, min(_MEASURED_SAMPLES, max(_MEASURED_TOKENS // length, 2)))


def _point(weights: Weights) -> None:
    for parameter, value in weights.items():
        parameter.data = value


def _under_the_cap(start: Candidate, trained: Weights, reconstructor: Reconstructor) -> Candidate:
    """Rebalanced, and moved back towards `start` as far as the cost or the errors call for."""
    student, limit = reconstructor.student, max(reconstructor.cost_limit, start.cost)
    start.commit()
    if all(value.data_ptr() == p.data_ptr() for p, value in trained.items()):
        return start
    layers = student.retrace() if start.ranks or start.blocks else start.layers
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
