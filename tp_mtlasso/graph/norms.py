"""Norms that take their statistics over several channels: LayerNorm, RMSNorm and GroupNorm.

Zeroing such a channel's out-weights is not the same as cutting it. So it is masked inside the norm
too, which then sees only the channels that stay.
"""

import copy
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.graph.layer import Port, Supports, complement, removed_channels
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import assign, tentatively

_RIDGE = 1e-3  # of a channel's own variation


def masked_norms(supports: Supports) -> dict[nn.Module, Callable[..., Tensor]]:
    """For each norm that loses channels, a call that gives its result after the cut, and zeros."""
    found: dict[nn.Module, Callable[..., Tensor]] = {}
    for port, gone in removed_channels(supports).values():
        if port.joint_axis is not None:
            narrow = copy.deepcopy(port.module)
            port.dependency.handler(narrow, gone.tolist())
            found[port.module] = partial(
                _masked, narrow, complement(gone, port.size), port.joint_axis
            )
    return found


def _masked(narrow: nn.Module, kept: Tensor, axis: int, *args: Any, **kwargs: Any) -> Tensor:
    x = only_input(args, kwargs)
    kept = kept.to(x.device)
    y: Tensor = type(narrow).forward(narrow, x.index_select(axis, kept))
    return y.new_zeros(x.shape).index_copy_(axis, kept, y)


def refit_norms(
    run: Runner,
    supports: Supports,
    batches: Iterable[Any],
    frozen: Collection[Tensor],
    total: Callable[[Any], Any],
) -> None:
    """Give each channel the scale and shift that best make up for the new statistics.

    `total` adds up the sums of all processes.
    """
    masked, sums = masked_norms(supports), dict[nn.Module, Tensor]()
    shapes: dict[nn.Module, torch.Size] = {}
    ports = {
        port.module: port for layer in supports for port in layer.ports if port.module in masked
    }

    def note(norm: nn.Module, args: Any, kwargs: Any, dense: Tensor) -> None:
        pair = masked[norm](*args, **kwargs), dense
        x, y = (t.movedim(ports[norm].joint_axis or 0, -1).flatten(0, -2).double() for t in pair)
        parts = torch.stack([part.sum(0) for part in (torch.ones_like(x), x, y, x * x, x * y)])
        sums[norm], shapes[norm] = parts + sums.get(norm, 0), dense[:1].shape

    with tentatively(run.model):
        for norm in masked:
            norm.register_forward_hook(note, with_kwargs=True)
        for batch in batches if masked else ():
            run(batch)
    for norm, own in sums.items():
        if all(p not in frozen for p in norm.parameters()):
            _rescale(ports[norm], shapes[norm], *(total(own)[1:] / total(own)[0]))


def _rescale(port: Port, shape: torch.Size, x: Tensor, y: Tensor, xx: Tensor, xy: Tensor) -> None:
    """By the regression of the dense output y on the masked one x, given their mean products."""
    norm = port.module
    weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    if weight is None or weight.shape != x.shape:
        return
    if bias is not None:
        xx, xy = xx - x * x, xy - x * y
    ridge = _RIDGE * xx.mean() + 1e-30
    slope = (xy + ridge) / (xx + ridge)
    offset = float(_scales_by_one_plus_weight(norm, shape))
    assign(weight, (weight + offset) * slope - offset)
    if bias is not None:
        assign(bias, slope * (bias - x) + y)


def _scales_by_one_plus_weight(norm: Any, shape: torch.Size) -> bool:
    """As Gemma's do. With no weights, any other gives nothing."""
    x = torch.arange(shape.numel(), device=norm.weight.device).to(norm.weight).sin().view(shape)
    with tentatively(norm):
        for parameter in norm.parameters():
            assign(parameter, torch.zeros_like(parameter))
        return bool(type(norm).forward(norm, x).any())
