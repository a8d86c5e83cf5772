"""Adam in coordinates in which each layer's inputs are white, and its outputs matter alike.

A refit leaves the weights at a sharp optimum: a step that most directions would not notice ruins
a few. Whitening tames those few, and makes one rate fit all layers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.recovery.tuning import TUNING


@dataclass(frozen=True)
class Whitening:
    """Of one parameter: the inverse root of the second moment along each of its axes."""

    arranged: Callable[[Tensor], Tensor]  # a view as groups × any taps × inputs × outputs
    outputs: Tensor  # groups × 1 × 1 × outputs: the diagonal does as well as the whole matrix
    channels: Tensor | None = None  # groups × inputs × inputs
    taps: Tensor | None = None

    kept: Tensor | None = None  # false at the zeros of a sparse weight, as it is arranged

    def inward(self, gradient: Tensor) -> Tensor:
        view = self.arranged(gradient)
        return self._of_inputs(view.reshape(len(view), -1, *view.shape[-2:]) * self.outputs)

    def outward(self, step: Tensor, parameter: Tensor) -> Tensor:
        """A step in white coordinates as one of the `arranged` parameter."""
        plain = self._of_inputs(step * self.outputs)
        plain = plain.reshape(self.arranged(parameter).shape)
        return plain if self.kept is None else plain * self.kept

    def _of_inputs(self, values: Tensor) -> Tensor:
        if self.channels is not None:
            values = self.channels[:, None] @ values
        if self.taps is not None:
            values = (self.taps @ values.flatten(2)).view_as(values)
        return values


def inverse_root(moments: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moments.double())
    values = values.clamp(min=0) + TUNING.whitening_damping * values.mean(-1, keepdim=True).clamp(
        min=1e-30
    )
    root: Tensor = (vectors * values.rsqrt()[..., None, :]) @ vectors.mT
    return root.to(moments)


class WhitenedAdam(torch.optim.Optimizer):
    def __init__(self, whitenings: Mapping[Tensor, Whitening]) -> None:
        super().__init__([{"params": list(whitenings)}], {"lr": 0.0})
        self._whitenings = whitenings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for parameter, whitening in self._whitenings.items():
            if parameter.grad is not None:
                direction = self._direction(self.state[parameter], whitening.inward(parameter.grad))
                step = whitening.outward(direction, parameter)
                whitening.arranged(parameter).sub_(step, alpha=self.param_groups[0]["lr"])

    @torch.no_grad()
    def random_step(self, generator: torch.Generator) -> dict[Tensor, Tensor]:
        """The change in each parameter that pure noise would make at a rate of one."""
        steps = {}
        for parameter, whitening in self._whitenings.items():
            shape = whitening.inward(step := torch.zeros_like(parameter)).shape
            signs = torch.randn(shape, generator=generator, device="cpu").sign_().to(step)
            whitening.arranged(step).copy_(whitening.outward(signs, parameter))
            steps[parameter] = step
        return steps

    @staticmethod
    def _direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
        if not state:
            state.update(
                count=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient)
            )
        betas = TUNING.adam_betas
        state["count"] += 1
        state["mean"].lerp_(gradient, 1 - betas[0])
        state["square"].mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
        first, second = (1 - beta ** state["count"] for beta in betas)
        root: Tensor = state["square"].sqrt()
        root.add_(TUNING.gradient_floor * root.mean() + 1e-30).mul_(first / math.sqrt(second))
        return root.reciprocal_().mul_(state["mean"])
