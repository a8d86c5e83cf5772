"""Adam in coordinates in which each layer's inputs are white.

A refit leaves the weights at a sharp optimum: a step that the faint directions of the input would
not notice ruins the strong ones. With the inputs whitened all directions count alike, and the step
size is the share of its own spread by which a layer's output moves, whatever the model.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_BETAS = (0.9, 0.99)
_FLOOR = 0.1  # of the mean gradient, so that idle weights do not wander
_DAMPING = 1e-2  # of a second moment's mean eigenvalue


@dataclass(frozen=True)
class Metric:
    """How to step one parameter."""

    scale: Tensor  # of each entry's step, broadcast to the parameter as it is `arranged`
    arranged: Callable[[Tensor], Tensor] = lambda tensor: tensor
    channels: Tensor | None = None  # the inverse root of the inputs' second moment
    taps: Tensor | None = None  # the same among a kernel's taps

    def whitened(self, values: Tensor) -> Tensor:
        """`values` are groups × taps × inputs × outputs."""
        if self.channels is not None:
            values = self.channels[:, None] @ values
        if self.taps is not None:
            values = (self.taps @ values.flatten(2)).view_as(values)
        return values


def inverse_root(moments: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moments.double())
    values = values.clamp(min=0) + _DAMPING * values.mean(-1, keepdim=True).clamp(min=1e-30)
    root: Tensor = (vectors * values.rsqrt()[..., None, :]) @ vectors.mT
    return root.to(moments)


class WhitenedAdam(torch.optim.Optimizer):
    def __init__(self, metrics: Mapping[Tensor, Metric]) -> None:
        super().__init__(list(metrics), {"lr": 0.0})
        self._metrics = metrics

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for parameter, metric in self._metrics.items():
            if parameter.grad is None:
                continue
            view = metric.arranged(parameter.grad)
            gradient = metric.whitened(
                view.reshape(len(view), -1, *view.shape[-2:]) if view.dim() > 2 else view
            )
            state = self.state[parameter]
            if not state:
                state.update(
                    count=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient)
                )
            state["count"] += 1
            state["mean"].lerp_(gradient, 1 - _BETAS[0])
            state["square"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            first, second = (1 - beta ** state["count"] for beta in _BETAS)
            root = state["square"].sqrt()
            step = metric.whitened(state["mean"] / root.add_(_FLOOR * root.mean() + 1e-30))
            rate = self.param_groups[0]["lr"] * math.sqrt(second) / first
            metric.arranged(parameter).sub_((step * metric.scale).reshape(view.shape), alpha=rate)
