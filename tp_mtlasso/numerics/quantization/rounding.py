"""Rounding a layer's weights to integers, with each rounding error passed on to later weights.

A layer's refitted weights W minimise its regression's loss, so other weights Q raise that loss by
exactly ‖X(W − Q)‖², where X holds the layer's inputs. Rounding therefore needs only the inputs'
covariance. The method is Babai's nearest plane, which is known as GPTQ for neural networks.

Weights have the shape groups × features × outputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.quantization.tuning import TUNING
from tp_mtlasso.utils.linalg import cholesky

# Without VNNI, an x86 processor adds two products of an unsigned byte and a weight in 16 bits, and
# clips the sum. With weights up to 64 that sum is at most 2 × 255 × 64 = 32,640, which fits.
MAX_WEIGHT = 64
# The products are summed in 32 bits. A bias up to the first number, and as many inputs as the
# second, cannot overflow that sum.
MAX_BIAS = 2**29
MAX_FEATURES = 2**16
_MIN_STEP = 1e-20  # An output whose weights are all zero still needs a positive step.


@dataclass(frozen=True)
class RoundedWeights:
    """Weights as small integers, with one step for each output.

    Attributes:
        integers: The int8 values, between −`MAX_WEIGHT` and `MAX_WEIGHT`.
        steps: What one unit of the integers stands for, as groups × 1 × outputs.
    """

    integers: Tensor
    steps: Tensor

    def to_float(self) -> Tensor:
        """Return the weights that the integers stand for."""
        return self.integers * self.steps


def find_weight_steps(weights: Tensor) -> Tensor:
    """Return the smallest step of each output at which none of its weights is clipped."""
    return (weights.abs().amax(1, keepdim=True) / MAX_WEIGHT).clamp(min=_MIN_STEP)


def round_to_nearest(weights: Tensor, steps: Tensor) -> RoundedWeights:
    """Round each weight to the nearest multiple of its output's step, whatever the inputs are."""
    return RoundedWeights(_to_grid(weights / steps).to(torch.int8), steps)


def round_with_compensation(
    weights: Tensor, steps: Tensor, covariance: Tensor, rows: int
) -> RoundedWeights:
    """Round the weights of one input at a time, and let the remaining inputs make up for the error.

    Args:
        weights: The weights to round.
        steps: The step of each output, as groups × 1 × outputs.
        covariance: The covariance of the layer's inputs, as groups × features × features.
        rows: The number of rows from which the covariance was estimated.
    """
    # The inputs that vary most are rounded first, while many others can still make up for them.
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort()
    if (feedback := _find_feedback(covariance[:, order[:, None], order], rows)) is None:
        return round_to_nearest(weights, steps)
    exact = weights[:, order] / steps
    errors = torch.zeros_like(exact)
    for end in range(len(order), 0, -TUNING.block_size):
        start = max(end - TUNING.block_size, 0)
        wanted = exact[:, start:end].baddbmm(feedback[:, start:end, end:], errors[:, end:])
        for i in reversed(range(start, end)):
            row = wanted[:, i - start, None]
            row.baddbmm_(feedback[:, i, None, i + 1 : end], errors[:, i + 1 : end])
            torch.sub(exact[:, i, None], _to_grid(row), out=errors[:, i, None])
    integers = exact.sub_(errors).round_().to(torch.int8)
    return RoundedWeights(integers[:, order.argsort()], steps)


def _to_grid(values: Tensor) -> Tensor:
    """Round `values` in place to the nearest integers that a weight may have, and return them."""
    return values.round_().clamp_(-MAX_WEIGHT, MAX_WEIGHT)


def _find_feedback(covariance: Tensor, rows: int) -> Tensor | None:
    """Return how much of input j's rounding error input i takes over, at [i, j] for each j > i.

    With the covariance factorised as LLᵀ, that is L[j, i] / L[i, i]. The argument is overwritten,
    and the result is None if it cannot be factorised.
    """
    variances = covariance.diagonal(dim1=1, dim2=2)
    damping = TUNING.min_damping + TUNING.damping_per_feature * variances.shape[1] / rows
    typical = variances.median(1, keepdim=True).values
    variances.mul_(1 + damping).add_(TUNING.min_damping * typical + torch.finfo(typical.dtype).tiny)
    if (factor := cholesky(covariance)) is None:
        return None
    return factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone()).mT
