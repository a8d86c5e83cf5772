"""Keep a BatchNorm's train mode close to its eval mode, so fine-tuning starts where pruning ended.

In train mode a BatchNorm normalises by the batch, and so undoes any change in the mean or variance
of its input. Moving that change from the running statistics into γ and β prevents this, and leaves
the outputs in eval mode exactly as they are.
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

# A channel's standardised input is scaled up or down by at most this factor.
_MAX_STRETCH = 4.0
# A variance below this, in units of the running variance, is too small to give a reliable ratio.
_NEGLIGIBLE_VARIANCE = 1e-4


@dataclass(frozen=True)
class NormInputStatistics:
    """The per-channel mean and variance of a BatchNorm's input, after it is standardised."""

    mean: Tensor
    variance: Tensor

    def select(self, channels: Tensor | None) -> NormInputStatistics:
        """Return the statistics of the given channels only, or of all if `channels` is None."""
        return (
            self
            if channels is None
            else NormInputStatistics(self.mean[channels], self.variance[channels])
        )


def measure_norm_inputs(
    run: Runner, batches: Iterable[Any], processes: Processes
) -> dict[str, NormInputStatistics]:
    """Run the model on `batches`, and return the statistics of each BatchNorm's input, by name.

    Only affine BatchNorms with running statistics are measured. The statistics cover the batches of
    all processes.
    """
    norms = {
        name: module
        for name, module in run.model.named_modules()
        if isinstance(module, compat.BatchNorm)
        and module.affine
        and module.running_mean is not None
    }
    sums: dict[str, Tensor] = {}

    def accumulate(name: str, norm: Any, args: Any, kwargs: Any) -> None:
        x = only_input(args, kwargs)
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        scale = (norm.running_var + norm.eps).double()
        mean, variance = (mean - norm.running_mean) / scale.sqrt(), variance / scale
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        sums[name] = sums.get(name, 0) + moments * (x.numel() / len(mean))

    with tentatively(run.model):
        for name, norm in norms.items():
            norm.register_forward_pre_hook(partial(accumulate, name), with_kwargs=True)
        for batch in batches if norms else ():
            run(batch)
    parts = processes.gather(sums)
    statistics = {}
    for name in (name for name in norms if any(name in part for part in parts)):
        count, first, second = torch.stack([part[name] for part in parts if name in part]).sum(0)
        statistics[name] = NormInputStatistics(
            first / count, (second / count - (first / count) ** 2).clamp(min=0)
        )
    return statistics


def restandardise(
    norm: nn.Module,
    current: NormInputStatistics,
    wanted: NormInputStatistics,
    frozen: Collection[Tensor],
) -> None:
    """Reparametrise a BatchNorm so that its standardised input has the `wanted` mean and variance.

    The running statistics, weight and bias change together, so the output in eval mode stays the
    same. `current` is what the standardised input has now. Nothing is done if the weight or the
    bias is in `frozen`.
    """
    assert isinstance(norm, compat.BatchNorm)
    assert norm.running_mean is not None and norm.running_var is not None
    if norm.weight in frozen or norm.bias is None or norm.bias in frozen:
        return
    if torch.equal(current.mean, wanted.mean) and torch.equal(current.variance, wanted.variance):
        return
    stretch = (
        (wanted.variance + _NEGLIGIBLE_VARIANCE) / (current.variance + _NEGLIGIBLE_VARIANCE)
    ).sqrt()
    stretch = stretch.clamp(1 / _MAX_STRETCH, _MAX_STRETCH)
    variance = ((norm.running_var + norm.eps) / stretch**2 - norm.eps).clamp(min=0)
    deviation = (variance + norm.eps).sqrt()
    stretch = (norm.running_var + norm.eps).sqrt() / deviation
    shift = wanted.mean - stretch * current.mean
    assign(norm.running_mean, norm.running_mean - shift * deviation)
    assign(norm.running_var, variance)
    assign(norm.weight, norm.weight / stretch)
    assign(norm.bias, norm.bias - norm.weight * shift)
