"""How much an error at each site matters to the model's output, from one backward pass.

A random direction at the output is sent back through the dense model. Its mean square in each
channel weighs the tasks of the lasso, and at each position it weighs the samples. That covers the
scale of the next norm, the gate of the next ReLU, and tokens that nothing reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.distance import SIGNAL_SLACK
from tp_mtlasso.model.error_sums import centred
from tp_mtlasso.model.outputs import cache_sized, main_outputs, unmasked
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.task import Head, Task
from tp_mtlasso.model.transaction import allow_recurrent_backward
from tp_mtlasso.utils.trees import tensors

Key = TypeVar("Key")

_ENOUGH_SAMPLES = 2048
_ENOUGH_IMAGES = 64  # each has many positions, and those of the others are much alike
_ENOUGH_TOKENS = 1024  # for a model that scores each, since then all of them send a signal back
_FLOOR = 0.1  # of the mean, since one direction gives only a rough estimate at each position
_CHANNEL_FLOOR = 0.01  # a channel that is idle here may not be elsewhere


@dataclass(frozen=True)
class Influence:
    """The weights of one site's outputs. Where no gradient arrives there are none.

    Those of a batch's positions have three axes, with its samples along the middle one.
    """

    channels: Tensor | None = None  # comparable between sites
    positions: dict[int, Tensor] = field(default_factory=dict)  # by the number of their batch
    # The mean weights of one sample in all processes together, for each shape that samples have.
    typical: dict[torch.Size, Tensor] = field(default_factory=dict)

    @classmethod
    def shared(cls, influences: Sequence[Influence]) -> Influence:
        """The mean weight of each position, among sites that read the same ones."""
        positions = _average_by_key([influence.positions for influence in influences])
        return cls(None, positions, _average_by_key([each.typical for each in influences]))

    def of_batch(self, number: int, samples: int, count: int) -> Tensor | None:
        """The weights of a batch's `count` positions, which are one on average.

        A batch that was not measured gets the mean of those that were, position by position.
        """
        if number in self.positions:
            return self.positions[number].flatten()
        alike = next((w for w in self.typical.values() if w.numel() * samples == count), None)
        return None if alike is None else alike.repeat(1, samples, 1).flatten()


def _average_by_key(mappings: list[dict[Key, Tensor]]) -> dict[Key, Tensor]:
    keys = {key: None for mapping in mappings for key in mapping}
    return {key: torch.stack([m[key] for m in mappings if key in m]).mean(0) for key in keys}


def _average_samples(batches: Iterable[Tensor], processes: Processes) -> dict[torch.Size, Tensor]:
    """Return the mean weights of a sample of each shape, over the batches of all processes."""
    parts = processes.chain([(w.sum(1, keepdim=True), w.shape[1]) for w in batches])
    sums: dict[torch.Size, tuple[Tensor | float, int]] = {}
    for weights, samples in parts:
        total, count = sums.get(weights.shape, (0.0, 0))
        sums[weights.shape] = total + weights, count + samples
    return {shape: torch.div(total, count) for shape, (total, count) in sums.items()}


def _joined(weights: list[Tensor]) -> Tensor:
    """Along the samples, leaving out any that have other positions than the first."""
    return torch.cat([w for w in weights if w.shape[::2] == weights[0].shape[::2]], 1)


def _floor(channels: Tensor, energies: Tensor | float | None) -> Tensor:
    """Return the least weight of each channel, given their sums of squares if those are needed.

    A channel in large units has a small weight on purpose, and a common floor would let its
    errors outweigh all the others.
    """
    floor = channels.mean()
    if isinstance(energies, Tensor):
        floor = floor.minimum((channels * energies).mean() / energies).nan_to_num(float(floor))
    return _CHANNEL_FLOOR * floor


class _Tally:
    """The squared gradients at one site, summed by channel and by position."""

    def __init__(self, site: Site, *, mixed_units: bool = False) -> None:
        self.site, self._mixed_units = site, mixed_units
        self._energies: Tensor | float = 0.0  # of each channel, where the units are mixed
        self.channels: Tensor | float = 0.0
        self.parts: list[tuple[int, int, Tensor]] = []  # the batch's number, samples and squares

    def tap(
        self, number: int, samples: int, anchor: Tensor, _: nn.Module, __: Any, y: Tensor
    ) -> Tensor:
        if self._mixed_units:
            rows = y.detach().movedim(self.site.adapter.channel_axis(self.site.module), -1)
            self._energies = self._energies + rows.reshape(-1, rows.shape[-1]).square().sum(0)
        y = y + anchor  # a node of its own, which in-place operations cannot displace
        y.register_hook(partial(self._note, number, samples))
        return y

    def influence(self, processes: Processes) -> Influence:
        channels, positions = processes.sum(self.channels), self._positions()
        energies = processes.sum(self._energies) if self._mixed_units else None
        count = processes.sum(sum(squares.numel() for squares in positions.values()))
        if not isinstance(channels, Tensor) or not 0 < channels.sum() < torch.inf:
            return Influence()
        mean = float(channels.sum()) / max(count, 1)
        weights = {n: (squares / mean + _FLOOR).sqrt() for n, squares in positions.items()}
        level = processes.sum(sum(float(w.sum()) for w in weights.values())) / max(count, 1)
        weights = {number: values / level for number, values in weights.items()}
        typical = _average_samples(weights.values(), processes)
        return Influence(channels + _floor(channels, energies), weights, typical)

    def _note(self, number: int, samples: int, gradient: Tensor) -> None:
        axis = self.site.adapter.channel_axis(self.site.module) % gradient.dim()
        before, after = gradient.shape[:axis].numel(), gradient.shape[axis + 1 :].numel()
        squares = gradient.square().reshape(before, gradient.shape[axis], after)
        self.channels = self.channels + squares.sum((0, 2)).double()
        if self.site.calls == 1 and not self.site.routed:
            shape = gradient.shape[:axis] + gradient.shape[axis + 1 :]
            self.parts.append((number, samples, squares.sum(1).cpu().view(shape)))

    def _positions(self) -> dict[int, Tensor]:
        """By batch. This uses the parts up."""
        parts, self.parts = self.parts, []
        # A sequence may come first, as in (time, samples, channels).
        second = all(squares.shape[1:2] == (samples,) for _, samples, squares in parts)
        second &= not all(squares.shape[:1] == (samples,) for _, samples, squares in parts)
        batches: dict[int, list[Tensor]] = {}
        for number, samples, squares in parts:
            sizes = squares.shape[:2] if second else (1, math.gcd(samples, squares.numel()))
            batches.setdefault(number, []).append(squares.view(*sizes, -1))
        return {number: _joined(batch) for number, batch in batches.items()}


def measure_influence(
    run: Runner,
    task: Task,
    sites: Sequence[Site],
    batches: Iterable[Any],
    seed: int,
    processes: Processes,
    parts_of: Callable[[Any], Iterable[Any]] = lambda batch: [batch],
    *,
    first: Any = None,
    share: float = 1.0,
) -> dict[str, Influence]:
    """The influence of each site, by name. Empty if autograd cannot go back through the model.

    `first` is a batch that all processes have, on which the sizes of several outputs are compared.
    `share` is the part of all processes' data that this one has. It measures that part of the
    samples that are enough, so that together they measure what a single process would.
    """
    tallies, done = [_Tally(site, mixed_units=task.mixes_units) for site in sites], 0.0
    sizes: dict[str, Tensor] = {}
    for number, batch in enumerate(batches):
        if not sizes and len(task.heads) > 1:
            # These are of a whole batch, however it is parted.
            sizes = _output_sizes(run, task, batch if first is None else first)
        done += sum(_send_back(run, task, tallies, number, p, seed, sizes) for p in parts_of(batch))
        if not done < share:
            break
    if math.isnan(processes.sum(done)):
        return {}
    return {tally.site.name: tally.influence(processes) for tally in tallies}


def _compared(run: Runner, task: Task, batch: Any) -> dict[str, Tensor]:
    outputs = main_outputs(checked_run(run, batch))
    return {name: unmasked(task.rows(name, y, batch).values) for name, y in outputs.items()}


def _output_sizes(run: Runner, task: Task, batch: Any) -> dict[str, Tensor]:
    """What a tolerance on each output is relative to, for one sample."""
    with tentatively(run.model):
        compared = _compared(run, task, batch)
    sizes = {}
    for name, y in compared.items():
        signal = SIGNAL_SLACK * (y - y.mean(0)).norm()
        size = y.norm().minimum(signal) if signal > 0 else y.norm()
        sizes[name] = size.clamp(min=1e-30) / count_of(batch) ** 0.5
    return sizes


def _send_back(
    run: Runner,
    task: Task,
    tallies: list[_Tally],
    number: int,
    batch: Any,
    seed: int,
    sizes: dict[str, Tensor],
) -> float:
    """One part's backward pass. Returns what share of enough it is, or NaN if it fails."""
    anchor, samples = torch.zeros((), requires_grad=True, device="cpu"), count_of(batch)
    with tentatively(run.model), torch.enable_grad():
        allow_recurrent_backward(run.model)
        for tally in tallies:
            tally.site.module.register_forward_hook(partial(tally.tap, number, samples, anchor))
        compared = _compared(run, task, batch)
        if scores := {name: tensor for name, tensor in compared.items() if tensor.requires_grad}:
            sums = []
            for name, score in scores.items():
                direction = _direction(score.detach(), task.head(name), seed)
                if len(scores) > 1:  # each output's error is relative to its own size
                    direction /= sizes.get(name, 1)
                sums.append(_along(score, direction))
            try:
                torch.autograd.grad(sums, anchor, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # an activation was overwritten, or an operation has no derivative
                return math.nan
    if any(x.dim() > 3 for x in tensors(batch)[:1]):
        return samples / _ENOUGH_IMAGES
    scored = len(next(iter(compared.values())))
    return scored / (_ENOUGH_TOKENS if scored > samples else _ENOUGH_SAMPLES)


def _along(score: Tensor, direction: Tensor) -> Tensor:
    """A number whose gradient is `direction`. Passing that to autograd would import SymPy."""
    view = score.view_as(score)
    view.register_hook(lambda _: direction)
    return view.sum()


def _direction(score: Tensor, head: Head, seed: int) -> Tensor:
    """Signs that look random but follow from `score`, and so not from the batch that it is in."""
    direction, units = score.new_empty(score.shape), head.units_for(score)
    level = centred if head.centred else Tensor.detach
    for values, signs in zip(cache_sized(score), cache_sized(direction), strict=True):
        values = level(values)  # logits with a large offset would all get one sign
        if units is None:
            phase = values.abs().clamp_(min=1e-30).log_()
        else:  # and so would quantities
            phase = values / units.spreads.to(values)
        phase.mul_(64).add_(seed % 1024)
        signs.copy_(level(phase.sin_().mul_(4).clamp_(-1, 1).mul_(values.sign())))
    if units is not None:
        direction *= (units.spreads.square().mean().sqrt() / units.scales).to(direction)
    return direction
