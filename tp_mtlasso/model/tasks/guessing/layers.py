"""The layers that a model calls last, which show where an output's columns come from."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat

_NORM = re.compile("(Layer|RMS|Batch|Group)Norm")


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer that has a weight matrix or a kernel.

    Attributes:
        axis: The axis of the channels in the layer's output.
        shape: The shape of that output.
        corner: Its first few entries along each axis, since all of it may be large.
    """

    name: str
    axis: int
    shape: torch.Size
    corner: Tensor


def record_layer_calls(run: Runner, batch: Any) -> tuple[Any, list[LayerCall], nn.Module | None]:
    """Run the model on `batch`, and record the calls of its weighted layers.

    Returns:
        The model's output, the calls from last to first, and the last norm that ran after all of
        them, if there is one.
    """
    calls: list[LayerCall] = []
    norms: list[nn.Module] = []
    names = {module: name for name, module in run.model.named_modules()}

    def record(module: nn.Module, _: Any, y: Any) -> None:
        if isinstance(y, Tensor) and y.dim() > 1:
            axis = 1 if isinstance(module, compat.Convolution) else -1
            calls.append(LayerCall(names[module], axis, y.shape, _copy_corner(y)))
            norms.clear()

    with tentatively(run.model):
        for module in names:
            if any(p.dim() > 1 for p in module.parameters(recurse=False)):
                module.register_forward_hook(record)
            elif _NORM.search(type(module).__name__):
                module.register_forward_hook(lambda norm, _, __: norms.append(norm))
        output = run_and_check(run, batch, finite=False)
    return output, calls[::-1], norms[-1] if norms else None


def locate_columns(y: Tensor, calls: list[LayerCall]) -> tuple[int | None, LayerCall | None]:
    """Return the axis of an output's columns, and the layer call whose unchanged result it is.

    `calls` go from last to first. Either result is None if it does not show.
    """
    if y.dim() < 2:
        return None, None
    for call in calls:
        for axis in (call.axis, -call.axis):  # The channels may have been moved to the other end.
            moved = y.movedim(axis, call.axis)
            if moved.shape == call.shape and _copy_corner(moved).equal(call.corner):
                return axis, call
    for call in calls[:4]:  # The result may have been masked, scaled, pooled or interpolated.
        for axis in (call.axis, -call.axis):
            if y.shape[axis] == call.shape[call.axis]:
                return axis, None
    return {2: -1, 3: None}.get(y.dim(), 1), None


def _copy_corner(y: Tensor) -> Tensor:
    """Return a copy of the first three entries along each axis, as a fingerprint of `y`."""
    return y[(slice(3),) * y.dim()].clone()
