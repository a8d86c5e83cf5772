"""Estimating the initial learning rate, from what one random step does to the loss."""

import math
import statistics
from collections.abc import Callable

from torch import Tensor

from tp_mtlasso.compression.recovery.tuning import TUNING

Weights = dict[Tensor, Tensor]  # A value for each trained parameter.


def estimate_learning_rate(
    noise: Weights, measure_loss: Callable[[Weights], float], error: float
) -> float:
    """Return the initial learning rate, from the loss after a random step and from its size.

    A random step hardly moves a model with few outputs, whereas one along the gradient does.
    That changes a neuron's output by about its relative size times the root of its inputs.

    Args:
        noise: The change that a step of random signs would make at a learning rate of 1.
        measure_loss: Returns the loss on a few samples, with some weights replaced.
        error: The student's relative error, in proportion to which the steps are bounded.
    """
    sizes = {
        p: float(step.norm() / p.detach().norm().clamp(min=1e-30)) for p, step in noise.items()
    }
    effect = statistics.median(
        size * p[0].numel() ** 0.5 for p, size in sizes.items() if p.dim() > 1
    )
    first_trial = TUNING.first_trial_size / statistics.median_low(sizes.values())
    by_loss = _find_harmless_rate(noise, measure_loss, first_trial)
    return min(by_loss, TUNING.max_step_effect * error / effect)


def _find_harmless_rate(
    noise: Weights, measure_loss: Callable[[Weights], float], rate: float
) -> float:
    """Return the rate at which the step `noise` adds little to the loss. Try `rate` first."""
    if not (initial_loss := measure_loss({})):
        return 0.0
    lowest, highest = TUNING.trusted_rises
    for _ in range(TUNING.max_trials):
        # Stepping both ways cancels the loss's linear term, and leaves the quadratic one.
        perturbed = (
            {p: p.data + sign * rate * step for p, step in noise.items()} for sign in (1, -1)
        )
        rise = sum(map(measure_loss, perturbed)) / (2 * initial_loss) - 1
        if lowest < rise < highest:
            return rate * math.sqrt(TUNING.noise_loss_share / rise)
        if math.isfinite(rise):
            rate *= min(math.sqrt(TUNING.trial_rise / max(rise, 1e-3)), 10)
        else:
            rate *= 0.1
    return rate * math.sqrt(TUNING.noise_loss_share / TUNING.trial_rise)
