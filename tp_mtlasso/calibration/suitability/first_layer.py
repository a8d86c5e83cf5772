"""Measuring how the dense model's first hidden layer responds to the data.

Data in the wrong scale leaves about half of a rectified layer's neurons idle. Training on unscaled
data leaves as many idle, but those get no gradient, so their weights stay smaller than the others.
Idle neurons that have full-sized weights were therefore trained on other data.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.calibration.suitability.tuning import TUNING
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class FirstLayer:
    """Statistics of the first hidden layer on one batch.

    Attributes:
        signal: The root mean square of the pre-activations without their biases.
        bias: The root mean square of the biases.
        idle_share: The share of the neurons that almost never fire.
        idle_strength: The idle neurons' mean squared weight over that of the active ones, for the
            incoming weights, times the same ratio for the outgoing weights.
    """

    signal: float
    bias: float
    idle_share: float
    idle_strength: float

    @classmethod
    def of(cls, run: Runner, batch: Any, inputs: Tensor) -> FirstLayer | None:
        """Measure the first hidden layer on `batch`, whose main tensor is `inputs`.

        Returns:
            None unless the model begins with a biased layer that reads `inputs`, a rectifier and
            a second layer, and has enough idle and active neurons to compare.
        """
        calls = _record_first_calls(run, batch)
        if len(calls) < 2:
            return None
        first, second = calls
        width = len(first.layer.weight)
        is_chain = first.input_count == inputs.numel() and second.layer.weight.shape[1] == width
        if not is_chain or first.layer.bias is None or second.inputs.shape[1] != width:
            return None
        idle = (first.outputs > 0).double().mean(0) < TUNING.idle_rate
        if min(int(idle.sum()), int((~idle).sum())) < TUNING.min_compared_neurons:
            return None

        def idle_over_active(values: Tensor) -> float:
            return float(values[idle].mean() / values[~idle].mean())

        if not idle_over_active(second.inputs.abs().mean(0)) < TUNING.rectifier_leak:
            return None
        incoming = _mean_squares(first.layer.weight)
        outgoing = _mean_squares(second.layer.weight.transpose(0, 1))
        bias = first.layer.bias.detach().cpu().double()
        return cls(
            signal=float((first.outputs - bias).square().mean().sqrt()),
            bias=float(bias.square().mean().sqrt()),
            idle_share=float(idle.double().mean()),
            idle_strength=idle_over_active(incoming) * idle_over_active(outgoing),
        )


@dataclass(frozen=True)
class _LayerCall:
    """One call of a linear or convolutional layer. The tensors are rows × channels."""

    layer: Any
    input_count: int  # This is the number of values in the layer's whole input.
    inputs: Tensor
    outputs: Tensor


def _record_first_calls(run: Runner, batch: Any) -> list[_LayerCall]:
    """Run the model, and return the first two calls of its linear or convolutional layers."""
    calls: list[_LayerCall] = []

    def record(layer: nn.Module, args: Any, kwargs: Any, y: Any) -> None:
        if len(calls) < 2 and isinstance(x := only_input(args, kwargs), Tensor) and x.numel():
            axis = -1 if isinstance(layer, nn.Linear) else 1
            calls.append(_LayerCall(layer, x.numel(), _as_rows(x, axis), _as_rows(y, axis)))

    with tentatively(run.model):
        for module in run.model.modules():
            is_layer = isinstance(module, nn.Linear | compat.Convolution)
            if is_layer and not getattr(module, "transposed", False):
                module.register_forward_hook(record, with_kwargs=True)
        run(batch)
    return calls


def _as_rows(x: Tensor, channel_axis: int) -> Tensor:
    """Copy a few thousand evenly spaced positions of `x` to the CPU, as rows × channels."""
    rows = x.movedim(channel_axis, -1).reshape(-1, x.shape[channel_axis])
    stride = (
        len(rows) // TUNING.max_first_layer_rows + 1
    ) | 1  # An even stride could stay in one image column.
    return rows[::stride].to("cpu", copy=True).double()


def _mean_squares(weight: Tensor) -> Tensor:
    """Return the mean squared weight of each slice along the first axis, on the CPU."""
    return weight.detach().flatten(1).square().mean(1).cpu()
