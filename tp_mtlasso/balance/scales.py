"""Theorem 1 for many layers at once: the rescaling of least weight-decay cost.

Multiplying neuron k's in-weights by √tₖ, and dividing its out-weights by the same, makes the cost

    Σₗ (aₗ·tₗ + bₗ·(1/tₗ))  +  Σₗₘ (1/tₗ)ᵀ Mₗₘ tₘ

where aₗ and bₗ are the squared in- and out-weights that layer l shares with no other, and Mₗₘ are
the squared weights that lead from layer l into layer m. That is convex in log t.

Balancing one layer at a time evens out its neurons quickly, but carries a surplus along the network
by only one layer in each sweep. So a Newton step in one scale for each layer follows every sweep.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_TOLERANCE = 1e-7  # on log(‖v‖²/‖w‖²)
_MAX_SWEEPS = 2000
_JITTER = 1e-12


@dataclass(eq=False)
class Energies:
    """One layer's squared weights."""

    inward: Tensor  # a
    outward: Tensor  # b
    complete: bool = True  # whether a neuron with no energy inward is silent
    before: list[tuple[Energies, Tensor]] = field(default_factory=list)
    after: list[tuple[Energies, Tensor]] = field(default_factory=list)

    def feed(self, later: Energies, squares: Tensor) -> None:
        self.after.append((later, squares))
        later.before.append((self, squares))


Scales = dict[Energies, tuple[Tensor, Tensor]]  # t and 1/t, or both zero for an idle neuron


def unit_scales(layers: list[Energies]) -> Scales:
    return {layer: (torch.ones_like(layer.inward),) * 2 for layer in layers}


def squared_norms(layer: Energies, scales: Scales) -> tuple[Tensor, Tensor]:
    """‖wₖ‖² and ‖vₖ‖² of each neuron, under `scales`."""
    inward = sum((scales[other][1] @ m for other, m in layer.before), layer.inward)
    outward = sum((m @ scales[other][0] for other, m in layer.after), layer.outward)
    return inward * scales[layer][0], outward * scales[layer][1]


def balancing_factors(layers: list[Energies]) -> list[tuple[Tensor, Tensor]]:
    """For each layer, what to multiply its in-weights and its out-weights by."""
    scales = unit_scales(layers)
    for _ in range(_MAX_SWEEPS):
        if max((_relax(layer, scales) for layer in layers), default=0) < _TOLERANCE:
            break
        _level([layer for layer in layers if layer.before or layer.after], scales)
    return [(scales[layer][0].sqrt(), scales[layer][1].sqrt()) for layer in layers]


def _relax(layer: Energies, scales: Scales) -> float:
    """Move one layer towards balance, and return how far from it the layer was."""
    inward, outward = squared_norms(layer, scales)
    idle = (outward == 0) | ((inward == 0) & layer.complete)
    imbalance = torch.where((inward > 0) & (outward > 0), outward.log() - inward.log(), 0)
    # A residual stream feeds itself, so its neurons are not independent.
    length = 0.5 if any(other is layer for other, _ in layer.after) else 1.0
    step = torch.exp(length * imbalance / 2)
    up, down = scales[layer]
    scales[layer] = torch.where(idle, 0, up * step), torch.where(idle, 0, down / step)
    return math.inf if (idle & (up > 0)).any() else float(imbalance.abs().max())


def _level(layers: list[Energies], scales: Scales) -> None:
    """Scale each layer as a whole, but for the neurons that have no balance."""
    if not layers:
        return
    place = {layer: i for i, layer in enumerate(layers)}
    slope, curvature, moving = np.zeros(len(place)), np.zeros((len(place), len(place))), {}
    for layer, i in place.items():
        inward, outward = squared_norms(layer, scales)
        moving[layer] = (inward > 0) & (outward > 0)
        slope[i] = float((inward - outward)[moving[layer]].sum())
        curvature[i, i] = float((inward + outward)[moving[layer]].sum()) or 1.0
    unit = curvature.diagonal() ** -0.5
    for layer, i in place.items():
        for later, squares in layer.after:
            down, up = scales[layer][1] * moving[layer], scales[later][0] * moving[later]
            curvature[i, place[later]] -= (shared := float(down @ squares @ up))
            curvature[place[later], i] -= shared
    curvature = curvature * unit * unit[:, None] + _JITTER * np.eye(len(place))
    steps = -unit * np.linalg.solve(curvature, unit * slope)
    # For a sum of exponentials, a step that is damped like this always descends.
    reach = 2 * np.abs(steps).max()
    for layer, step in zip(layers, steps * math.log1p(reach) / (reach or 1), strict=True):
        factors = torch.exp(moving[layer].double() * step)
        scales[layer] = scales[layer][0] * factors, scales[layer][1] / factors
