"""Keeping `train()` close to `eval()`, so that fine-tuning starts where pruning ended.

In train mode a BatchNorm normalises by the batch, and so undoes any change in the mean or spread
of its input. Moving that change from the running statistics into γ and β prevents this, and
leaves the outputs of eval mode exactly as they are.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.utils import compat

_MOST_STRETCH = 4.0
_FAINT = 1e-4  # a variance, in units of the running one, too small to say anything


@dataclass(frozen=True)
class Spread:
    """A norm's input, channel by channel, once its running statistics have standardised it."""

    mean: Tensor
    variance: Tensor

    def of(self, channels: Tensor | None) -> Spread:
        return self if channels is None else Spread(self.mean[channels], self.variance[channels])


def measure_spreads(run: Runner, batches: Iterable[Any], processes: Processes) -> dict[str, Spread]:
    norms = {
        name: module
        for name, module in run.model.named_modules()
        if isinstance(module, compat.BatchNorm)
        and module.affine
        and module.running_mean is not None
    }
    sums: dict[str, Tensor] = {}

    def note(name: str, norm: Any, args: Any, kwargs: Any) -> None:
        x = only_input(args, kwargs)
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        scale = (norm.running_var + norm.eps).double()
        mean, variance = (mean - norm.running_mean) / scale.sqrt(), variance / scale
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        sums[name] = sums.get(name, 0) + moments * (x.numel() / len(mean))

    with tentatively(run.model):
        for name, norm in norms.items():
            norm.register_forward_pre_hook(partial(note, name), with_kwargs=True)
        for batch in batches if norms else ():
            run(batch)
    spreads, parts = {}, processes.gather(sums)
    for name in (name for name in norms if any(name in part for part in parts)):
        count, first, second = torch.stack([part[name] for part in parts if name in part]).sum(0)
        spreads[name] = Spread(first / count, (second / count - (first / count) ** 2).clamp(min=0))
    return spreads


def restandardise(
    norm: nn.Module, found: Spread, wanted: Spread, frozen: Collection[Tensor]
) -> None:
    """Change the norm's terms, not its function, so that its standardised input is as `wanted`."""
    assert isinstance(norm, compat.BatchNorm)
    assert norm.running_mean is not None and norm.running_var is not None
    if norm.weight in frozen or norm.bias is None or norm.bias in frozen:
        return
    if torch.equal(found.mean, wanted.mean) and torch.equal(found.variance, wanted.variance):
        return
    stretch = ((wanted.variance + _FAINT) / (found.variance + _FAINT)).sqrt()
    stretch = stretch.clamp(1 / _MOST_STRETCH, _MOST_STRETCH)
    variance = ((norm.running_var + norm.eps) / stretch**2 - norm.eps).clamp(min=0)
    deviation = (variance + norm.eps).sqrt()
    stretch = (norm.running_var + norm.eps).sqrt() / deviation
    shift = wanted.mean - stretch * found.mean
    assign(norm.running_mean, norm.running_mean - shift * deviation)
    assign(norm.running_var, variance)
    assign(norm.weight, norm.weight / stretch)
    assign(norm.bias, norm.bias - norm.weight * shift)
