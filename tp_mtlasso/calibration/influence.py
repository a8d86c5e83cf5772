"""How much an error at each site matters to the model's output, from one backward pass.

A random direction at the output is sent back through the dense model. Its mean square in each
channel weighs the tasks of the lasso, and at each position it weighs the samples. That covers the
scale of the next norm, the gate of the next ReLU, and tokens that nothing reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.processes import Processes
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.knobs import knob
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.outputs import compared_outputs
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively


@dataclass
class Influence:
    """Mean squared gradients at one site's output."""

    channels: Tensor | None = None
    positions: dict[int, Tensor] = field(default_factory=dict)  # by batch, with a mean of one
    covariance: Tensor | None = None


def measure_influence(
    run: Runner, sites: Iterable[Site], batches: Iterable[Any], seed: int, processes: Processes
) -> dict[str, Influence]:
    """The influence of each site, by name. It is empty where no gradient arrives."""
    sums: dict[str, Any] = defaultdict(float)
    covs: dict[str, Any] = defaultdict(float)
    found: dict[str, Influence] = defaultdict(Influence)
    generator = torch.Generator().manual_seed(seed)
    anchor = torch.zeros((), requires_grad=True)

    def note(site: Site, number: int, gradient: Tensor) -> None:
        g = gradient.movedim(site.adapter.channel_axis(site.module), -1).flatten(0, -2)
        squares = g.square()
        sums[site.name] += squares.sum(0).double()
        if knob("COV", 0.0) and g.shape[1] <= 1024:
            covs[site.name] += (g.T @ g).double()
        if site.calls == 1:
            found[site.name].positions[number] = found[site.name].positions.get(
                number, 0
            ) + squares.sum(1)

    def tap(site: Site, number: int, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        y = y + anchor  # a node of its own, which in-place operations cannot displace
        y.register_hook(partial(note, site, number))
        return y

    sites = list(sites)
    for number, batch in enumerate(batches):
        with tentatively(run.model), torch.enable_grad():
            for site in sites:
                site.module.register_forward_hook(partial(tap, site, number))
            output = checked_run(run, batch)
            outputs = [
                y
                for y in compared_outputs(output, Padding.of(run.model, batch)).values()
                if y.requires_grad
            ]
            for _ in range(knob("PROBES", 1)):
                directions = [_direction(y.detach(), generator) for y in outputs]
                torch.autograd.grad(
                    outputs, anchor, directions, retain_graph=True, allow_unused=True
                )
    for site in sites:
        influence = found[site.name]
        count = processes.sum(sum(len(rows) for rows in influence.positions.values()))
        total = processes.sum(sums[site.name])
        if isinstance(total, Tensor) and 0 < total.sum() < torch.inf:
            influence.channels = total
            influence.covariance = covs.get(site.name)
            for rows in influence.positions.values():
                rows *= count / float(total.sum())
        else:
            influence.positions.clear()
    return found


def _direction(output: Tensor, generator: torch.Generator) -> Tensor:
    signs = (
        torch.randint(2, output.shape, generator=generator, dtype=output.dtype).to(output.device)
        * 2
        - 1
    )
    if t := knob("FISHER", 0.0):
        p = (output / t).softmax(-1)
        u = p.sqrt() * signs
        return u - p * u.sum(-1, keepdim=True)
    return signs
