"""The variation norm Σₖ ‖wₖ‖‖vₖ‖ as a training penalty.

Its gradient and its proximal step both point along each neuron's own weights, so each is two
factors for a neuron: one for its in-weights wₖ and one for its out-weights vₖ.
"""

import torch
from torch import Tensor


def gradient_factors(inward: Tensor, outward: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is (‖v‖/‖w‖)·w and (‖w‖/‖v‖)·v, given the norms. At a kink, zero is taken."""
    alive = (inward > 0) & (outward > 0)
    return torch.where(alive, outward / inward, 0), torch.where(alive, inward / outward, 0)


def proximal_factors(
    inward: Tensor, outward: Tensor, threshold: float, *, complete: bool, stride: float
) -> tuple[Tensor, Tensor]:
    """Scale w to unit norm, shorten v by `threshold` or to zero, and rebalance.

    `complete` says that a neuron with ‖w‖ = 0 is silent. If its bias is not part of w, it is a
    constant that costs nothing, and stays. `stride` is the share of the way to balance to go.
    """
    kept = 1 - threshold / (inward * outward)
    up = (kept * outward / inward) ** (stride / 2)
    alive, idle = kept > 0, 0 if complete else inward == 0
    return torch.where(alive, up, 0) + idle, torch.where(alive, kept / up, 0) + idle
