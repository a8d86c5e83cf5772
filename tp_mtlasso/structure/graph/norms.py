"""Norms that take their statistics over several channels: LayerNorm, RMSNorm and GroupNorm.

Zeroing the out-weights of such a channel is not the same as cutting it, because the channel still
affects the statistics. So it is masked inside the norm too, which then sees only the kept channels.
"""

import copy
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.structure.graph.layer import Port, Supports, complement, removed_channels

# This ridge penalty pulls each refitted slope towards 1. It is relative to the channels' mean
# variance, or to their mean square if the norm has no bias.
_RIDGE = 1e-3


def masked_norms(supports: Supports) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a replacement forward function for each norm over channels that a cut would narrow.

    `supports` has the neurons to keep. Each function takes the full-width input, normalises the
    kept channels as the cut norm would, and gives zeros in the others. The model is not changed.
    """
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for port, removed in removed_channels(supports).values():
        if port.joint_axis is not None:
            narrow = copy.deepcopy(port.module)
            port.dependency.handler(narrow, removed.tolist())
            forwards[port.module] = partial(
                _masked_forward, narrow, complement(removed, port.size), port.joint_axis
            )
    return forwards


def _masked_forward(
    narrow: nn.Module, kept: Tensor, axis: int, *args: Any, **kwargs: Any
) -> Tensor:
    """Apply the cut norm `narrow` to the `kept` input channels on `axis`, and zero the rest."""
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
    """Refit the scale and shift of each norm that loses channels, to make up for new statistics.

    Each channel is fitted by least squares to the norm's output with all channels present.

    Args:
        run: The runner that calls the model, which is not yet cut.
        supports: The neurons to keep in each hidden layer.
        batches: The inputs to fit on.
        frozen: The parameters that must not change. A norm that has one is left alone.
        total: A function that sums a tensor over all processes.
    """
    masked, sums = masked_norms(supports), dict[nn.Module, Tensor]()
    shapes: dict[nn.Module, torch.Size] = {}
    ports = {
        port.module: port for layer in supports for port in layer.ports if port.module in masked
    }

    def accumulate(norm: nn.Module, args: Any, kwargs: Any, dense: Tensor) -> None:
        """Add one call's count and sums of x, y, x² and xy, for masked output x and dense y."""
        pair = masked[norm](*args, **kwargs), dense
        x, y = (t.movedim(ports[norm].joint_axis or 0, -1).flatten(0, -2).double() for t in pair)
        parts = torch.stack([part.sum(0) for part in (torch.ones_like(x), x, y, x * x, x * y)])
        sums[norm], shapes[norm] = parts + sums.get(norm, 0), dense[:1].shape

    with tentatively(run.model):
        for norm in masked:
            norm.register_forward_hook(accumulate, with_kwargs=True)
        for batch in batches if masked else ():
            run(batch)
    for norm, local_sums in sums.items():
        if all(p not in frozen for p in norm.parameters()):
            _fit_scale_and_shift(
                ports[norm], shapes[norm], *(total(local_sums)[1:] / total(local_sums)[0])
            )


def _fit_scale_and_shift(
    port: Port, shape: torch.Size, x: Tensor, y: Tensor, xx: Tensor, xy: Tensor
) -> None:
    """Fold into a norm's weight and bias the regression of its dense output on its masked output.

    Args:
        port: The port that names the norm. Nothing happens unless it has a weight per channel.
        shape: The shape of one sample's input to the norm, with a batch axis of 1.
        x: The mean of the masked output in each channel.
        y: The mean of the dense output.
        xx: The mean square of the masked output.
        xy: The mean product of the two.
    """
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
    """Return whether `norm` multiplies by 1 + weight, as Gemma's norms do, and not by weight.

    The test zeroes the parameters and runs an input of `shape`. Any other norm then gives zeros.
    """
    x = torch.arange(shape.numel(), device=norm.weight.device).to(norm.weight).sin().view(shape)
    with tentatively(norm):
        for parameter in norm.parameters():
            assign(parameter, torch.zeros_like(parameter))
        return bool(type(norm).forward(norm, x).any())
