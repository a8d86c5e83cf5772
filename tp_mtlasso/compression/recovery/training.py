"""The training loop: it moves a student towards a teacher, and keeps the best weights it saw.

The loop knows nothing of pruning. `distillation.py` applies it to the search's candidates.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.compression.recovery.optimizer import WhitenedAdam
from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.compression.recovery.whitening import measure_whitenings
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import Values, tentatively
from tp_mtlasso.model.transaction import Transaction, allow_recurrent_backward, transaction
from tp_mtlasso.utils.safeguard import SAFEGUARD

TeacherT = TypeVar("TeacherT")
Weights = dict[Tensor, Tensor]  # A value for each trained parameter.

# Training keeps this many copies of each weight: the gradient, Adam's two moments, the average,
# the best weights, a whitening matrix, and the copy that a step makes.
_WEIGHT_COPIES = 7


class Ending(Enum):
    """The reason why training ended."""

    COMPLETED = auto()  # All the steps were taken.
    OUT_OF_BATCHES = auto()
    INTERRUPTED = auto()  # A signal such as Ctrl-C arrived, and `SAFEGUARD` deferred it.
    STALLED = auto()  # The held-out loss kept rising, even at lower learning rates.
    NAN_GRADIENTS = auto()
    BACKWARD_FAILS = auto()
    NOTHING_TO_TRAIN = auto()  # The student has no unfrozen linear or convolutional layer.


@dataclass(frozen=True)
class TrainingOptions:
    """How long the loop trains, and how it runs.

    Attributes:
        steps: The most optimizer steps to take. The learning rate decays to zero over them.
        seed: The seed of the random step from which the first learning rate is estimated.
        processes: The ranks that train together, each on batches of its own.
        split_batch: Returns the parts of a batch that each fit in one backward pass.
        show_progress: Wraps the range of step numbers, as `tqdm` does.
    """

    steps: int
    seed: int = 0
    processes: Processes = field(default_factory=Processes)
    split_batch: Callable[[Any], Iterable[Any]] = lambda batch: [batch]
    show_progress: Callable[[range], Iterable[int]] = iter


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
    held_out_loss: Callable[[nn.Module, TeacherT, Any], Tensor] | None = None,
    within: Transaction | None = None,
) -> TrainingResult:
    """Train `student` in place, and leave it with the weights that did best on `held_out`.

    Only the unfrozen linear and convolutional layers are trained, in eval mode. If no weights beat
    the initial ones, or an exception is raised, the student stays as it was.

    Args:
        student: The model to train.
        teacher: What the student is to imitate. Only the losses call it.
        batches: The training batches. One is drawn for each step, so they can be a stream.
        loss: Returns the mean loss over a batch, as `loss(student, teacher, batch)`.
        held_out: Batches that choose the best weights and are never trained on.
        probe: A few training batches, to set the optimizer's scales and first learning rate.
        options: The number of steps, and how to run them.
        held_out_loss: The loss by which weights are compared. By default it is `loss`.
        within: The transaction that is already open on `student`. By default one is opened.
    """
    loop = _Loop(
        student,
        partial(loss, student, teacher),
        partial(held_out_loss or loss, student, teacher),
        held_out,
        probe,
        options,
    )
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
    first_loss: float  # The held-out loss of the initial weights.
    best_loss: float
    best: Weights
    average: Weights  # A running average, which is less noisy than the latest weights.
    steps: int = 0
    steps_since_restart: int = 0  # A setback restarts the warm-up and the average.
    setbacks: int = 0


class _Loop:
    """One call of `train`. Its two losses are functions of a batch alone."""

    def __init__(
        self,
        student: nn.Module,
        loss: Callable[[Any], Tensor],
        held_out_loss: Callable[[Any], Tensor],
        held_out: Sequence[Any],
        probe: Sequence[Any],
        options: TrainingOptions,
    ) -> None:
        self._student = student
        self._loss = loss
        self._held_out_loss = held_out_loss
        self._held_out = held_out
        self._probe = list(probe)
        self._options = options
        self._processes = options.processes
        self._check_period = math.ceil(options.steps / TUNING.checks)
        self._backward_fails = False

    def make_optimizer(self, unfrozen: list[Tensor]) -> WhitenedAdam:
        """Return an optimizer for the matrix layers among `unfrozen`, whitened on the probe."""

        def backpropagate_probe() -> None:
            for batch in self._probe:
                self._backpropagate(batch, count_samples(batch))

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
        learning_rate = self._estimate_learning_rate(optimizer)
        loss = self._measure_loss(self._held_out)
        state = _State(learning_rate, loss, loss, best=initial, average=_copy_weights(initial))
        ending = self._take_steps(state, optimizer, batches)
        # These endings come between two checks, so the latest steps have not been judged yet.
        ended_between_checks = ending in (Ending.INTERRUPTED, Ending.OUT_OF_BATCHES)
        if (
            ended_between_checks
            and state.steps_since_restart
            and self._measure_loss_at(state.average, self._held_out) < state.best_loss
        ):
            state.best = state.average
        return TrainingResult(state.best, state.steps, ending)

    def _take_steps(self, state: _State, optimizer: WhitenedAdam, batches: Iterable[Any]) -> Ending:
        """Alternate training steps with checks of the held-out loss, and return why that ended."""
        stream = iter(batches)
        for _ in self._options.show_progress(range(self._options.steps)):
            if SAFEGUARD.stop_requested:
                return Ending.INTERRUPTED
            batch = next(stream, None)
            if any(self._processes.gather(batch is None)):  # All ranks must stop together.
                return Ending.OUT_OF_BATCHES
            has_stepped = self._take_step(state, optimizer, batch)
            if self._backward_fails:
                return Ending.BACKWARD_FAILS
            if has_stepped and (not self._is_check_due(state) or self._check_progress(state)):
                continue
            state.setbacks += 1
            if state.setbacks > TUNING.max_setbacks:
                return Ending.STALLED if has_stepped else Ending.NAN_GRADIENTS
            self._restart_from_best(state, optimizer)
        return Ending.COMPLETED

    def _take_step(self, state: _State, optimizer: WhitenedAdam, batch: Any) -> bool:
        """Train on one batch and update the average. Return whether the gradients were usable."""
        decay = 1 - state.steps / self._options.steps
        state.steps += 1
        state.steps_since_restart += 1
        warm_up = state.steps_since_restart / TUNING.warm_up_steps
        optimizer.param_groups[0]["lr"] = state.learning_rate * min(warm_up, decay)
        is_usable = self._compute_gradients(optimizer, batch)
        if is_usable:
            optimizer.step()
        share = max(TUNING.horizons_per_check / self._check_period, 1 / state.steps_since_restart)
        for parameter, value in state.average.items():
            value.lerp_(parameter.data, min(share, 1))
        return is_usable

    def _is_check_due(self, state: _State) -> bool:
        """Return whether the held-out loss is to be measured after the step just taken."""
        return (
            state.steps % self._check_period == 0
            or state.steps == self._options.steps
            or state.steps_since_restart == TUNING.early_check_step
        )

    def _check_progress(self, state: _State) -> bool:
        """Keep the averaged weights if they are the best so far. Return False for a setback."""
        loss = self._measure_loss_at(state.average, self._held_out)
        is_early_check = state.steps == TUNING.early_check_step
        if is_early_check and loss < TUNING.fast_start_loss * state.first_loss:
            state.learning_rate *= TUNING.fast_start_factor
        if loss < state.best_loss:
            state.best_loss = loss
            state.best = _copy_weights(state.average)
            return True
        return loss < TUNING.setback_loss * state.best_loss

    @staticmethod
    def _restart_from_best(state: _State, optimizer: WhitenedAdam) -> None:
        """Go back to the best weights, with a fresh optimizer state and a lower learning rate."""
        state.learning_rate /= TUNING.setback_divisor
        state.steps_since_restart = 0
        optimizer.state.clear()
        set_weights(state.best)

    def _estimate_learning_rate(self, optimizer: WhitenedAdam) -> float:
        """Estimate the initial learning rate from the loss after a random perturbation."""
        noise = optimizer.random_step(torch.Generator().manual_seed(self._options.seed))
        sizes = [step.norm() / p.detach().norm().clamp(min=1e-30) for p, step in noise.items()]
        rate = TUNING.first_trial_size / float(torch.stack(sizes).median())
        count = math.ceil(TUNING.trial_probe_share * sum(map(count_samples, self._probe)))
        batches = take_first_batches(self._probe, count)
        initial_loss = self._measure_loss(batches)
        if not initial_loss:
            return 0.0
        lowest, highest = TUNING.trusted_rises
        for _ in range(TUNING.max_trials):
            # Stepping both ways cancels the loss's linear term, and leaves the quadratic one.
            perturbed = (
                {p: p.data + sign * rate * step for p, step in noise.items()} for sign in (1, -1)
            )
            total = sum(self._measure_loss_at(weights, batches) for weights in perturbed)
            rise = total / (2 * initial_loss) - 1
            if lowest < rise < highest:
                return rate * math.sqrt(TUNING.noise_loss_share / rise)
            if math.isfinite(rise):
                rate *= min(math.sqrt(TUNING.trial_rise / max(rise, 1e-3)), 10)
            else:
                rate *= 0.1
        return rate * math.sqrt(TUNING.noise_loss_share / TUNING.trial_rise)

    def _compute_gradients(self, optimizer: WhitenedAdam, batch: Any) -> bool:
        """Set the gradients for `batch`, summed over the ranks. Return whether they are usable."""
        parameters = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        self._backpropagate(batch, 1)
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

    def _backpropagate(self, batch: Any, weight: float) -> None:
        """Accumulate the gradients of `weight` times the batch's loss, and note any failure."""
        for part in self._options.split_batch(batch):
            loss = self._loss(part) * (weight * count_samples(part) / count_samples(batch))
            try:
                loss.backward()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # An activation was overwritten, or an operator has no derivative.
                self._backward_fails = True

    def _measure_loss_at(self, weights: Weights, batches: Sequence[Any]) -> float:
        """Return the loss on `batches` that the student would have with `weights`."""
        with Values(self._student).active():
            set_weights(weights)
            return self._measure_loss(batches)

    def _measure_loss(self, batches: Sequence[Any]) -> float:
        """Return the held-out loss function's sum over the samples of `batches` on all ranks."""
        with torch.no_grad():
            total = sum(
                count_samples(batch) * float(self._held_out_loss(batch)) for batch in batches
            )
            return float(self._processes.sum(total))


def _copy_weights(weights: Weights) -> Weights:
    """Return a copy of `weights` that shares no memory with it."""
    return {parameter: value.clone() for parameter, value in weights.items()}
