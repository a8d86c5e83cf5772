"""How much an error at each site matters to the model's output, from one backward pass.

A random direction at the output is sent back through the dense model. Its mean square in each
channel weighs the tasks of the lasso, and at each position it weighs the samples. That covers the
scale of the next norm, the gate of the next ReLU, and tokens that nothing reads.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.processes import Processes
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.outputs import compared_outputs
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively

_FLOOR = 0.1  # of the mean, since one direction gives only a rough estimate at each position
_CHANNEL_FLOOR = 0.01  # a channel that is idle here may not be elsewhere


@dataclass(frozen=True)
class Influence:
    """The weights of one site's outputs. Where no gradient arrives there are none."""

    channels: Tensor | None = None  # comparable between sites
    positions: dict[int, Tensor] = field(default_factory=dict)  # by the number of their batch


class _Tally:
    """The squared gradients at one site, summed by channel and by position."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.channels: Tensor | float = 0.0
        self.positions: dict[int, Tensor] = {}

    def tap(self, number: int, anchor: Tensor, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        y = y + anchor  # a node of its own, which in-place operations cannot displace
        y.register_hook(partial(self._note, number))
        return y

    def influence(self, processes: Processes) -> Influence:
        channels = processes.sum(self.channels)
        count = processes.sum(sum(len(squares) for squares in self.positions.values()))
        if not isinstance(channels, Tensor) or not 0 < channels.sum() < torch.inf:
            return Influence()
        mean = float(channels.sum()) / max(count, 1)
        weights = {n: (squares / mean + _FLOOR).sqrt() for n, squares in self.positions.items()}
        return Influence(channels + _CHANNEL_FLOOR * channels.mean(), weights)

    def _note(self, number: int, gradient: Tensor) -> None:
        axis = self.site.adapter.channel_axis(self.site.module) % gradient.dim()
        squares = gradient.square().reshape(gradient.shape[:axis].numel(), gradient.shape[axis], -1)
        self.channels = self.channels + squares.sum((0, 2)).double()
        if self.site.calls == 1:
            self.positions[number] = squares.sum(1).flatten().cpu()


def measure_influence(
    run: Runner, sites: Sequence[Site], batches: Iterable[Any], seed: int, processes: Processes
) -> dict[str, Influence]:
    """The influence of each site, by name."""
    tallies = [_Tally(site) for site in sites]
    anchor = torch.zeros((), requires_grad=True)
    for number, batch in enumerate(batches):
        with tentatively(run.model), torch.enable_grad():
            for tally in tallies:
                tally.site.module.register_forward_hook(partial(tally.tap, number, anchor))
            compared = compared_outputs(checked_run(run, batch), Padding.of(run.model, batch))
            if outputs := [output for output in compared.values() if output.requires_grad]:
                directions = [_direction(output.detach(), seed) for output in outputs]
                torch.autograd.grad(outputs, anchor, directions, allow_unused=True)
    return {tally.site.name: tally.influence(processes) for tally in tallies}


def _direction(output: Tensor, seed: int) -> Tensor:
    """Signs that look random but follow from the output, and so not from the batch it is in."""
    phase = output.abs().clamp_(min=1e-30).log_().mul_(64).add_(seed % 1024)
    return phase.sin_().mul_(4).clamp_(-1, 1).mul_(output.sign())
