"""Theorem 1 for many layers at once: the rescaling of least weight-decay cost.

Multiplying neuron k's in-weights by √tₖ, and dividing its out-weights by the same, makes the cost

    Σₗ (aₗ·tₗ + bₗ·(1/tₗ))  +  Σₗₘ (1/tₗ)ᵀ Mₗₘ tₘ

where aₗ and bₗ are the squared in- and out-weights that layer l shares with no other, and Mₗₘ are
the squared weights that lead from layer l into layer m. That is convex in log t.

Balancing one layer at a time evens out its neurons quickly, but moves an imbalance along the
network by only one layer in each pass. So every pass is followed by a Newton step that has one
common scale for each layer as its unknowns.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tp_mtlasso.structure.balance.tuning import TUNING

_TOLERANCE = 1e-7  # A neuron is balanced once |log(‖v‖²/‖w‖²)| is below this.
_JITTER = 1e-12  # This keeps the Newton system invertible.


@dataclass(eq=False)
class SquaredWeights:
    """The sums of squared weights into and out of each neuron of one hidden layer.

    Attributes:
        inward: Each neuron's squared in-weights that no other layer shares (a in the formula).
        outward: Each neuron's squared out-weights that no other layer shares (b in the formula).
        all_decayed: Whether every in-parameter is counted, so that a neuron with a zero in-norm
            outputs zero.
        before: Each layer that feeds this one, with the squared weights between them (M).
        after: Each layer that this one feeds, with the squared weights between them (M).
    """

    inward: Tensor
    outward: Tensor
    all_decayed: bool = True
    before: list[tuple[SquaredWeights, Tensor]] = field(default_factory=list)
    after: list[tuple[SquaredWeights, Tensor]] = field(default_factory=list)

    def link_to(self, later: SquaredWeights, squares: Tensor) -> None:
        """Record in both layers that this one feeds `later`.

        `squares` holds the squared weights between them, as this layer's neurons × `later`'s.
        """
        self.after.append((later, squares))
        later.before.append((self, squares))


# Each layer's t and 1/t, with an entry for each neuron. Both are zero for a dead neuron.
Scales = dict[SquaredWeights, tuple[Tensor, Tensor]]


def unit_scales(layers: list[SquaredWeights]) -> Scales:
    """Return scales of 1 for every neuron of every layer, which leave the weights as they are."""
    return {layer: (torch.ones_like(layer.inward),) * 2 for layer in layers}


def squared_norms(layer: SquaredWeights, scales: Scales) -> tuple[Tensor, Tensor]:
    """Return each neuron's squared in-norm ‖wₖ‖² and out-norm ‖vₖ‖² after applying `scales`."""
    inward = sum((scales[other][1] @ m for other, m in layer.before), layer.inward)
    outward = sum((m @ scales[other][0] for other, m in layer.after), layer.outward)
    return inward * scales[layer][0], outward * scales[layer][1]


def balancing_factors(layers: list[SquaredWeights]) -> list[tuple[Tensor, Tensor]]:
    """Find the rescaling of all neurons that minimises the total weight-decay cost.

    Returns:
        For each layer, the factor for each neuron's in-weights and the factor for its out-weights.
        They are reciprocals, except that both are zero for a neuron that contributes nothing.
    """
    scales = unit_scales(layers)
    for _ in range(TUNING.max_passes):
        if max((_balance_neurons(layer, scales) for layer in layers), default=0) < _TOLERANCE:
            break
        _balance_across_layers([layer for layer in layers if layer.before or layer.after], scales)
    return [(scales[layer][0].sqrt(), scales[layer][1].sqrt()) for layer in layers]


def _balance_neurons(layer: SquaredWeights, scales: Scales) -> float:
    """Update one layer's entry in `scales`, to bring each neuron's in-norm and out-norm together.

    Returns:
        The largest |log(‖v‖²/‖w‖²)| before the update, or infinity if a neuron was newly found to
        be dead, in which case its scales become zero.
    """
    inward, outward = squared_norms(layer, scales)
    dead = (outward == 0) | ((inward == 0) & layer.all_decayed)
    imbalance = torch.where((inward > 0) & (outward > 0), outward.log() - inward.log(), 0)
    # A residual stream feeds itself, so its neurons are not independent.
    step_size = TUNING.self_feeding_step if any(other is layer for other, _ in layer.after) else 1.0
    step = torch.exp(step_size * imbalance / 2)
    up, down = scales[layer]
    scales[layer] = torch.where(dead, 0, up * step), torch.where(dead, 0, down / step)
    return math.inf if (dead & (up > 0)).any() else float(imbalance.abs().max())


def _balance_across_layers(layers: list[SquaredWeights], scales: Scales) -> None:
    """Update `scales` by one damped Newton step on the cost, with one common factor for each layer.

    Neurons with a zero in-norm or out-norm cannot be balanced, and are left as they are.
    """
    if not layers:
        return
    position = {layer: i for i, layer in enumerate(layers)}
    slope = np.zeros(len(position))
    curvature = np.zeros((len(position), len(position)))
    balanceable = {}
    for layer, i in position.items():
        inward, outward = squared_norms(layer, scales)
        balanceable[layer] = (inward > 0) & (outward > 0)
        slope[i] = float((inward - outward)[balanceable[layer]].sum())
        curvature[i, i] = float((inward + outward)[balanceable[layer]].sum()) or 1.0
    unit = curvature.diagonal() ** -0.5
    for layer, i in position.items():
        for later, squares in layer.after:
            down, up = scales[layer][1] * balanceable[layer], scales[later][0] * balanceable[later]
            shared = float(down @ squares @ up)
            curvature[i, position[later]] -= shared
            curvature[position[later], i] -= shared
    curvature = curvature * unit * unit[:, None] + _JITTER * np.eye(len(position))
    steps = -unit * np.linalg.solve(curvature, unit * slope)
    # For a sum of exponentials, a step that is damped like this always lowers the cost.
    reach = 2 * np.abs(steps).max()
    for layer, step in zip(layers, steps * math.log1p(reach) / (reach or 1), strict=True):
        factors = torch.exp(balanceable[layer].double() * step)
        scales[layer] = scales[layer][0] * factors, scales[layer][1] / factors
