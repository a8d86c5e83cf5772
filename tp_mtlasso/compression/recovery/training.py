"""The training loop: it moves a student towards a teacher, and keeps the best weights it saw.

The loop knows nothing of pruning. `distillation.py` applies it to the search's candidates.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.compression.recovery.learning_rate import Weights, estimate_learning_rate
from tp_mtlasso.compression.recovery.optimizer import WhitenedAdam
from tp_mtlasso.compression.recovery.stopping import (
    Ending,
    Losses,
    has_gained,
    is_behind,
    is_still_gaining,
)
from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.compression.recovery.whitening import measure_whitenings
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import Values, tentatively
from tp_mtlasso.model.transaction import Transaction, allow_recurrent_backward, transaction
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD

TeacherT = TypeVar("TeacherT")


# Training keeps this many copies of each weight: the gradient, Adam's two moments, the average,
# the best weights, a whitening matrix, and the copy that a step makes.
_WEIGHT_COPIES = 7


@dataclass(frozen=True)
class Milestone:
    """A point in training, from which another call of `train` can go on.

    Attributes:
        weights: The best value so far of each trained parameter, by its name.
        steps: The number of steps that have been taken.
        progress: The share of the steps or of the time that has been used. It is 1 at the end.
        learning_rate: The peak rate, before the warm-up and the decay.
    """

    weights: dict[str, Tensor]
    steps: int
    progress: float
    learning_rate: float


@dataclass(frozen=True)
class TrainingOptions:
    """How long the loop trains, and how it runs.

    Attributes:
        steps: The most optimizer steps to take.
        seconds: The most time to take. The learning rate decays to zero at the nearer limit.
        trial_steps: Training stops if it has gained nothing after this many steps, and later once
            it has stopped gaining. With None it goes on regardless.
        has_new_data: Whether most samples are new to the student. A gain in the sum of the loss's
            terms then passes the trial, since the first term alone is noisy.
        good_enough: After the trial, training stops below this share of the first held-out loss.
        needed: Training is of no use unless it reaches this share of the first held-out loss. It
            stops once it has fallen behind on the way there, unless `trial_steps` is None.
        error: The student's relative error, in proportion to which the first steps are bounded.
        seed: The seed of the random step from which the first learning rate is estimated.
        processes: The ranks that train together, each on batches of its own.
        split_batch: Returns the parts of a batch that each fit in one backward pass.
        show_progress: Wraps a range of percentages, as `tqdm` does.
        start: Where an earlier call left off, or None.
        keep: Is called with a milestone after each check of the held-out loss, and at the end.
    """

    steps: int
    seconds: float = math.inf
    trial_steps: int | None = None
    has_new_data: bool = False
    good_enough: float = 0.0
    needed: float = math.inf
    error: float = 1.0
    seed: int = 0
    processes: Processes = field(default_factory=Processes)
    split_batch: Callable[[Any], Iterable[Any]] = lambda batch: [batch]
    show_progress: Callable[[range], Iterable[int]] = iter
    start: Milestone | None = None
    keep: Callable[[Milestone], None] = lambda _: None


@dataclass(frozen=True)
class TrainingResult:
    """What training did.

    Attributes:
        weights: The best value of each trained parameter. Where training gained nothing, these
            share their memory with the initial weights.
        steps: The number of steps that were taken.
        ending: Why training ended.
    """

    weights: Weights
    steps: int
    ending: Ending


def train(
    student: nn.Module,
    teacher: TeacherT,
    batches: Iterable[Any],
    loss: Callable[[nn.Module, TeacherT, Any], Tensor],
    *,
    held_out: Sequence[Any],
    probe: Sequence[Any],
    options: TrainingOptions,
    within: Transaction | None = None,
) -> TrainingResult:
    """Train `student` in place, and leave it with the weights that did best on `held_out`.

    Only the unfrozen linear and convolutional layers are trained, in eval mode. If no weights beat
    the initial ones, or an exception is raised, the student stays as it was.

    Args:
        student: The model to train.
        teacher: What the student is to imitate. Only the loss calls it.
        batches: The training batches. One is drawn for each step, so they can be a stream.
        loss: Returns the mean loss over a batch, as `loss(student, teacher, batch)`. It may be a
            vector of terms. Their sum is then minimised, and the first one chooses the weights.
        held_out: Batches that choose the best weights and are never trained on.
        probe: A few training batches, to set the optimizer's scales and first learning rate.
        options: The number of steps, and how to run them.
        within: The transaction that is already open on `student`. By default one is opened.
    """
    loop = _Loop(student, partial(loss, student, teacher), held_out, probe, options)
    with transaction(student) if within is None else nullcontext(within) as active_transaction:
        with tentatively(student):
            allow_recurrent_backward(student)
            with active_transaction.training(loop.make_optimizer) as optimizer:
                result = loop.run(optimizer, batches)
        set_weights(result.weights)
    return result


def estimate_training_bytes(model: nn.Module) -> int:
    """Return the memory that `train` needs for its copies of the weights, without activations."""
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    return _WEIGHT_COPIES * sum(p.nbytes for p in model.parameters() if p not in embeddings)


def set_weights(weights: Weights) -> None:
    """Point each parameter at its value in `weights`, without copying or overwriting memory."""
    for parameter, value in weights.items():
        parameter.data = value


@dataclass
class _State:
    """All that changes during training, apart from the student and the optimizer."""

    learning_rate: float  # The peak rate, before the warm-up and the decay.
    history: list[Losses]  # The held-out losses of the initial weights, and at each later check.
    best_loss: float
    best: Weights
    average: Weights  # A running average, which is less noisy than the latest weights.
    steps: int
    progress: float  # The share of the steps or of the time that has been used.
    checked_progress: float  # The progress at the last regular check.
    steps_since_restart: int = 0  # A setback restarts the warm-up and the average.
    setbacks: int = 0


class _Loop:
    """One call of `train`. Its loss is a function of a batch alone."""

    def __init__(
        self,
        student: nn.Module,
        loss: Callable[[Any], Tensor],
        held_out: Sequence[Any],
        probe: Sequence[Any],
        options: TrainingOptions,
    ) -> None:
        self._student = student
        self._loss = loss
        self._held_out = held_out
        self._probe = list(probe)
        self._options = options
        self._processes = options.processes
        self._backward_fails = False
        self._began = time.monotonic()

    def make_optimizer(self, unfrozen: list[Tensor]) -> WhitenedAdam:
        """Return an optimizer for the matrix layers among `unfrozen`, whitened on the probe."""

        def backpropagate_probe() -> None:
            for batch in self._probe:
                self._backpropagate(batch)

        return WhitenedAdam(
            measure_whitenings(self._student, unfrozen, backpropagate_probe, self._processes)
        )

    def run(self, optimizer: WhitenedAdam, batches: Iterable[Any]) -> TrainingResult:
        """Train until there is a reason to stop, and return the best weights."""
        initial = {p: p.data for p in optimizer.param_groups[0]["params"]}
        if any(self._processes.gather(self._backward_fails)):
            return TrainingResult(initial, 0, Ending.BACKWARD_FAILS)
        if not initial:
            return TrainingResult(initial, 0, Ending.NOTHING_TO_TRAIN)
        state = self._start(optimizer)
        ending = self._take_steps(state, optimizer, iter(batches))
        # These endings come between two checks, so the latest steps have not been judged yet.
        ended_between_checks = ending in (Ending.INTERRUPTED, Ending.OUT_OF_BATCHES)
        if ended_between_checks and state.steps_since_restart:
            self._check_progress(state)
        self._keep(state, state.progress if ending is Ending.INTERRUPTED else 1.0)
        return TrainingResult(state.best, state.steps, ending)

    def _start(self, optimizer: WhitenedAdam) -> _State:
        """Return the state before the first step, which may be that of an earlier milestone."""
        start = self._options.start or Milestone(
            {}, 0, 0.0, self._estimate_learning_rate(optimizer)
        )
        named = dict(self._student.named_parameters())
        set_weights({named[name]: value.to(named[name]) for name, value in start.weights.items()})
        weights = {p: p.data for p in optimizer.param_groups[0]["params"]}
        losses = self._measure_losses(self._held_out)
        return _State(
            start.learning_rate,
            history=[losses],
            best_loss=losses.deciding,
            best=weights,
            average=_copy_weights(weights),
            steps=start.steps,
            progress=start.progress,
            checked_progress=start.progress,
        )

    def _take_steps(self, state: _State, optimizer: WhitenedAdam, stream: Iterator[Any]) -> Ending:
        """Train until the steps or the time are used up, or something ends it sooner."""
        for percent in self._options.show_progress(range(int(100 * state.progress), 100)):
            while 100 * state.progress < percent + 1:
                if (ending := self._advance(state, optimizer, stream)) is not None:
                    return ending
        return Ending.COMPLETED

    def _advance(
        self, state: _State, optimizer: WhitenedAdam, stream: Iterator[Any]
    ) -> Ending | None:
        """Take one step, and check the held-out loss if that is due. Return any reason to stop."""
        if any(self._processes.gather(SAFEGUARD.stop_requested)):  # All ranks must stop together.
            return Ending.INTERRUPTED
        batch = next(stream, None)
        if any(self._processes.gather(batch is None)):
            return Ending.OUT_OF_BATCHES
        has_stepped = self._take_step(state, optimizer, batch)
        if self._backward_fails:
            return Ending.BACKWARD_FAILS
        is_due = state.progress >= min(state.checked_progress + self._check_interval(state), 1)
        is_trial = state.steps == self._options.trial_steps
        is_early = state.steps_since_restart == TUNING.early_check_step
        if has_stepped and not (is_due or is_trial or is_early):
            return None
        if is_due:
            state.checked_progress = state.progress
        if not (has_stepped and self._check_progress(state)):
            state.setbacks += 1
            if state.setbacks > TUNING.max_setbacks:
                return Ending.STALLED if has_stepped else Ending.NAN_GRADIENTS
            self._restart_from_best(state, optimizer)
        self._keep(state, state.progress)
        return self._find_reason_to_stop(state)

    def _take_step(self, state: _State, optimizer: WhitenedAdam, batch: Any) -> bool:
        """Train on one batch and update the average. Return whether the gradients were usable."""
        options = self._options
        state.steps += 1
        state.steps_since_restart += 1
        warm_up = state.steps_since_restart / TUNING.warm_up_steps
        optimizer.param_groups[0]["lr"] = state.learning_rate * min(warm_up, 1 - state.progress)
        is_usable = self._compute_gradients(optimizer, batch)
        if is_usable:
            optimizer.step()
        time_share = (time.monotonic() - self._began) / options.seconds
        time_share += options.start.progress if options.start and time_share else 0
        state.progress = max(self._processes.gather(max(state.steps / options.steps, time_share)))
        steps_per_check = self._check_interval(state) * state.steps / state.progress
        share = max(TUNING.horizons_per_check / steps_per_check, 1 / state.steps_since_restart)
        for parameter, value in state.average.items():
            value.lerp_(parameter.data, min(share, 1))
        return is_usable

    @staticmethod
    def _check_interval(state: _State) -> float:
        """Return the share of the training that lies between two regular checks."""
        return min(1 / TUNING.checks, TUNING.max_steps_per_check * state.progress / state.steps)

    def _check_progress(self, state: _State) -> bool:
        """Keep the averaged weights if they are the best so far. Return False for a setback."""
        state.history.append(losses := self._measure_losses_at(state.average, self._held_out))
        loss, first = losses.deciding, state.history[0].deciding
        if state.steps == TUNING.early_check_step and loss < TUNING.fast_start_loss * first:
            state.learning_rate *= TUNING.fast_start_factor
        if loss < state.best_loss:
            state.best_loss = loss
            state.best = _copy_weights(state.average)
            return True
        # The deciding term is noisy, so a rise counts only if the others do not make up for it.
        least_total = min(earlier.total for earlier in state.history)
        return loss < TUNING.setback_loss * state.best_loss or losses.total <= least_total

    def _find_reason_to_stop(self, state: _State) -> Ending | None:
        """Return why more training would not pay, after a check of the held-out loss, or None."""
        options, history = self._options, state.history
        if options.trial_steps is None or state.steps < options.trial_steps:
            return None
        if state.best_loss < options.good_enough * history[0].deciding:
            return Ending.GOOD_ENOUGH
        if options.start is None and is_behind(history, state.progress, options.needed):
            return Ending.NO_GAIN
        # A run that was resumed after its trial has passed that already.
        is_resumed = options.start is not None and options.start.steps > options.trial_steps
        has_passed_trial = is_resumed or has_gained(history, has_new_data=options.has_new_data)
        return None if has_passed_trial and is_still_gaining(history) else Ending.NO_GAIN

    def _keep(self, state: _State, progress: float) -> None:
        """Hand the best weights so far to the caller, as a milestone at this `progress`."""
        named = self._student.named_parameters()
        weights = {name: state.best[p] for name, p in named if p in state.best}
        self._options.keep(Milestone(weights, state.steps, progress, state.learning_rate))

    @staticmethod
    def _restart_from_best(state: _State, optimizer: WhitenedAdam) -> None:
        """Go back to the best weights, with a fresh optimizer state and a lower learning rate."""
        state.learning_rate /= TUNING.setback_divisor
        state.steps_since_restart = 0
        optimizer.state.clear()
        set_weights(state.best)

    def _estimate_learning_rate(self, optimizer: WhitenedAdam) -> float:
        """Return the initial learning rate, as a random step shows it on a part of the probe."""
        count = math.ceil(TUNING.trial_probe_share * sum(map(count_samples, self._probe)))
        batches = take_first_batches(self._probe, count)
        return estimate_learning_rate(
            optimizer.random_step(torch.Generator().manual_seed(self._options.seed)),
            lambda weights: self._measure_losses_at(weights, batches).deciding,
            self._options.error,
        )

    def _compute_gradients(self, optimizer: WhitenedAdam, batch: Any) -> bool:
        """Set the gradients for `batch`, summed over the ranks. Return whether they are usable."""
        parameters = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        self._backpropagate(batch)
        self._backward_fails = any(self._processes.gather(self._backward_fails))
        if self._processes.count > 1:
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                total = parameter.grad.contiguous()
                self._processes.sum_in_place(total)
                parameter.grad.copy_(total)
        if self._backward_fails:
            return False
        return all(p.grad is None or is_finite(p.grad) for p in parameters)

    def _backpropagate(self, batch: Any) -> None:
        """Accumulate the gradients of the loss, summed over the samples, and note any failure."""
        for part in self._options.split_batch(batch):
            loss = self._loss(part).sum() * count_samples(part)
            try:
                loss.backward()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # An activation was overwritten, or an operator has no derivative.
                self._backward_fails = True

    def _measure_losses_at(self, weights: Weights, batches: Sequence[Any]) -> Losses:
        """Return the losses on `batches` that the student would have with `weights`."""
        with Values(self._student).active():
            set_weights(weights)
            return self._measure_losses(batches)

    def _measure_losses(self, batches: Sequence[Any]) -> Losses:
        """Return the losses summed over the samples of `batches` on all ranks."""
        with torch.no_grad():
            terms = [count_samples(batch) * self._loss(batch).flatten() for batch in batches]
        sums = sum(float(x[0]) for x in terms), sum(float(x.sum()) for x in terms)
        return Losses(*map(self._processes.sum, sums))


def _copy_weights(weights: Weights) -> Weights:
    """Return a copy of `weights` that shares no memory with it."""
    return {parameter: value.clone() for parameter, value in weights.items()}
