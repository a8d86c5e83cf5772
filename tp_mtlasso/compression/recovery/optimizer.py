"""Adam in coordinates where each layer's inputs are whitened and its outputs matter equally.

A refit leaves the weights at a sharp optimum: a step size that is harmless in most directions ruins
a few. Whitening shrinks the steps in those few, and lets one learning rate suit all layers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.compression.recovery.tuning import TUNING


@dataclass(frozen=True)
class Whitening:
    """One parameter's preconditioner: the inverse root of the second moment along each axis.

    Attributes:
        arrange: Views a tensor of the parameter's shape as groups × any taps × inputs × outputs.
        outputs: The scale of each output, as groups × 1 × 1 × outputs. This diagonal does as well
            as a full matrix.
        channels: The whitening matrices of the inputs, as groups × inputs × inputs. None for a
            bias.
        taps: The whitening matrix of a kernel's positions, as taps × taps. None if there is only
            one.
        nonzero: For a sparse weight, an arranged mask that is false at its zeros. Otherwise None.
    """

    arrange: Callable[[Tensor], Tensor]
    outputs: Tensor
    channels: Tensor | None = None
    taps: Tensor | None = None
    nonzero: Tensor | None = None

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """Return `gradient` in whitened coordinates, as groups × taps × inputs × outputs."""
        view = self.arrange(gradient)
        return self._whiten_input_axes(view.reshape(len(view), -1, *view.shape[-2:]) * self.outputs)

    def to_parameter_step(self, step: Tensor, parameter: Tensor) -> Tensor:
        """Convert a `step` in whitened coordinates to a change in the arranged `parameter`.

        The change is zero wherever a sparse weight is zero.
        """
        change = self._whiten_input_axes(step * self.outputs)
        change = change.reshape(self.arrange(parameter).shape)
        return change if self.nonzero is None else change * self.nonzero

    def _whiten_input_axes(self, values: Tensor) -> Tensor:
        """Multiply `values` by the whitening matrices along its input and tap axes."""
        if self.channels is not None:
            values = self.channels[:, None] @ values
        if self.taps is not None:
            values = (self.taps @ values.flatten(2)).view_as(values)
        return values


def inverse_root(moments: Tensor) -> Tensor:
    """Return the damped inverse square root of each symmetric matrix in `moments`."""
    values, vectors = torch.linalg.eigh(moments.double())
    damping = TUNING.whitening_damping * values.mean(-1, keepdim=True).clamp(min=1e-30)
    values = values.clamp(min=0) + damping
    root: Tensor = (vectors * values.rsqrt()[..., None, :]) @ vectors.mT
    return root.to(moments)


class WhitenedAdam(torch.optim.Optimizer):
    """Adam, run in each parameter's whitened coordinates.

    It trains the keys of `whitenings`. The learning rate is zero until the caller sets it.
    """

    def __init__(self, whitenings: Mapping[Tensor, Whitening]) -> None:
        super().__init__([{"params": list(whitenings)}], {"lr": 0.0})
        self._whitenings = whitenings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter that has a gradient, in place. `closure` is ignored."""
        for parameter, whitening in self._whitenings.items():
            if parameter.grad is not None:
                direction = self._update_adam_direction(
                    self.state[parameter], whitening.whiten_gradient(parameter.grad)
                )
                step = whitening.to_parameter_step(direction, parameter)
                whitening.arrange(parameter).sub_(step, alpha=self.param_groups[0]["lr"])

    @torch.no_grad()
    def random_step(self, generator: torch.Generator) -> dict[Tensor, Tensor]:
        """Return the change in each parameter that a step of random signs would make.

        The step is taken in whitened coordinates at a learning rate of 1, and is not applied.
        """
        steps = {}
        for parameter, whitening in self._whitenings.items():
            shape = whitening.whiten_gradient(step := torch.zeros_like(parameter)).shape
            signs = torch.randn(shape, generator=generator, device="cpu").sign_().to(step)
            whitening.arrange(step).copy_(whitening.to_parameter_step(signs, parameter))
            steps[parameter] = step
        return steps

    @staticmethod
    def _update_adam_direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
        """Add `gradient` to Adam's moments in `state`, and return the bias-corrected direction."""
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
