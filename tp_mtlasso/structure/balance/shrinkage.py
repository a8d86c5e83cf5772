"""The variation norm Σₖ ‖wₖ‖‖vₖ‖ as a training penalty.

Its gradient and its proximal step both point along each neuron's own weights. So each is described
by two factors for each neuron: one for its in-weights wₖ and one for its out-weights vₖ.
"""

import torch
from torch import Tensor


def gradient_factors(inward: Tensor, outward: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors that turn each neuron's weights w and v into the gradient of ‖w‖‖v‖.

    `inward` and `outward` hold ‖w‖ and ‖v‖. The factors are ‖v‖/‖w‖ for the in-weights and ‖w‖/‖v‖
    for the out-weights. Where either norm is zero, the subgradient zero is used.
    """
    alive = (inward > 0) & (outward > 0)
    return torch.where(alive, outward / inward, 0), torch.where(alive, inward / outward, 0)


def proximal_factors(
    inward: Tensor, outward: Tensor, threshold: float, *, all_decayed: bool, balance_step: float
) -> tuple[Tensor, Tensor]:
    """Return the factors for each neuron's in-weights and out-weights that make a proximal step.

    The step scales w to unit norm, shortens v by `threshold` or to zero, and rebalances the two.

    Args:
        inward: The norm ‖w‖ of each neuron's in-weights.
        outward: The norm ‖v‖ of each neuron's out-weights.
        threshold: The amount to subtract from each ‖w‖‖v‖.
        all_decayed: Whether w includes every in-parameter, so that ‖w‖ = 0 means a zero output. If
            the bias is not part of w, such a neuron is a constant that costs nothing, and is kept.
        balance_step: The fraction of the way to ‖w‖ = ‖v‖ to go.
    """
    remaining_share = 1 - threshold / (inward * outward)
    in_factor = (remaining_share * outward / inward) ** (balance_step / 2)
    alive = remaining_share > 0
    constant = 0 if all_decayed else inward == 0
    return torch.where(alive, in_factor, 0) + constant, torch.where(
        alive, remaining_share / in_factor, 0
    ) + constant
