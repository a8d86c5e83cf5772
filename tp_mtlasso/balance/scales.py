"""Theorem 1 for many layers at once: the rescaling of least weight-decay cost.

Multiplying neuron k's in-weights by √tₖ, and dividing its out-weights by the same, makes the cost

    Σₗ (aₗ·tₗ + bₗ·(1/tₗ))  +  Σₗₘ (1/tₗ)ᵀ Mₗₘ tₘ

where aₗ and bₗ are the squared in- and out-weights that layer l shares with no other, and Mₗₘ are
the squared weights that lead from layer l into layer m. That is convex in log t.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_TOLERANCE = 1e-7  # on log(‖v‖²/‖w‖²)
_MAX_SWEEPS = 2000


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
    # Along one layer's scales the cost is a symmetric bowl, so any step under twice the exact one
    # lowers it. This length is the best for a chain, where exact steps need depth² sweeps.
    depth = 1 + sum(bool(layer.before) for layer in layers)
    overshoot = min(2 / (1 + math.sin(math.pi / (depth + 1))), 1.8)
    for _ in range(_MAX_SWEEPS):
        if max((_relax(layer, scales, overshoot) for layer in layers), default=0) < _TOLERANCE:
            break
    return [(scales[layer][0].sqrt(), scales[layer][1].sqrt()) for layer in layers]


def _relax(layer: Energies, scales: Scales, overshoot: float) -> float:
    """Move one layer towards balance, and return how far from it the layer was."""
    inward, outward = squared_norms(layer, scales)
    idle = (outward == 0) | ((inward == 0) & layer.complete)
    imbalance = torch.where((inward > 0) & (outward > 0), outward.log() - inward.log(), 0)
    if any(other is layer for other, _ in layer.after):
        overshoot = 0.5  # a residual stream feeds itself, so its neurons are not independent
    elif not layer.before and not layer.after:
        overshoot = 1.0
    step = torch.exp(overshoot * imbalance / 2)
    up, down = scales[layer]
    scales[layer] = torch.where(idle, 0, up * step), torch.where(idle, 0, down / step)
    return math.inf if (idle & (up > 0)).any() else float(imbalance.abs().max())
