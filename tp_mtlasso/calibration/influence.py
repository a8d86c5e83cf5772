"""How much an error at each site (a linear or convolutional layer) matters to the model's output.

A random direction at the output is backpropagated through the dense model. The gradient's mean
square in each channel weighs the lasso's targets, and at each position it weighs the samples. That
accounts for the scale of the next norm, the gate of the next ReLU, and tokens that nothing reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.comparison.distance import SIGNAL_SLACK
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.outputs.tensors import (
    cache_sized,
    centre_rows,
    main_outputs,
    zero_masked_entries,
)
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.tasks.schema import OutputSchema
from tp_mtlasso.model.transaction import allow_recurrent_backward
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.utils import linalg
from tp_mtlasso.utils.trees import tensors

Key = TypeVar("Key")

# The influence is measured on this many samples, images or tokens.
_ENOUGH_SAMPLES = 2048
_ENOUGH_IMAGES = 64  # Each image has many positions, and those of other images are similar.
_ENOUGH_TOKENS = 1024  # This is for a model that scores each token, so that each has a gradient.
_ENOUGH_TEXT_TOKENS = 6144  # This is for a model that scores each text as a whole.
# This share of the mean is added at each position, since one direction gives a rough estimate.
_POSITION_FLOOR = 0.1
# The same is done for each channel, since one that is idle on these samples may not be on others.
_CHANNEL_FLOOR = 0.01
# The correlations between the channels' gradients are shrunk to this share. Errors in directions
# that the dense model ignores do matter once they are large.
_CORRELATION_SHARE = 0.9
_MAX_CORRELATED_CHANNELS = 1024  # In a wider layer, the correlations would take too much memory.


@dataclass(frozen=True)
class Influence:
    """The weights of one layer's output channels and positions. It is empty without a gradient.

    The weights of positions have three axes, with the samples along the middle one.

    Attributes:
        channels: The weight of each output channel, on a scale that all layers share.
        positions: The weights of each measured batch's positions, by the batch's index.
        typical: The mean weights of one sample over all processes, for each shape of sample.
        mixing: The Cholesky factor of the correlations between the channels' gradients, or None if
            they were not measured. A model with few outputs heeds only a few directions.
    """

    channels: Tensor | None = None
    positions: dict[int, Tensor] = field(default_factory=dict)
    typical: dict[torch.Size, Tensor] = field(default_factory=dict)
    mixing: Tensor | None = None

    @classmethod
    def average(cls, influences: Sequence[Influence]) -> Influence:
        """Average the position weights of layers that share an input, and drop the channels'."""
        positions = _average_by_key([influence.positions for influence in influences])
        return cls(None, positions, _average_by_key([each.typical for each in influences]))

    def of_batch(self, number: int, samples: int, count: int) -> Tensor | None:
        """Return the flat weights of one batch's positions, which are one on average.

        A batch that was not measured gets the mean of those that were, position by position. If
        none had its shape, the most similar is stretched, so a text's first token stays the first.

        Args:
            number: The batch's index.
            samples: The number of samples in the batch.
            count: The number of positions in the whole batch.
        """
        if number in self.positions:
            return self.positions[number].flatten()
        matching = next((w for w in self.typical.values() if w.numel() * samples == count), None)
        if matching is None:
            length, similar = count // samples, (w for w in self.typical.values() if len(w) == 1)
            nearest = min(similar, key=lambda w: abs(w.numel() - length), default=None)
            if nearest is None or length * samples != count:
                return None
            places = torch.linspace(0, nearest.numel() - 1, length, device="cpu").round().long()
            matching = nearest[..., places] * (nearest.mean() / nearest[..., places].mean())
        return matching.repeat(1, samples, 1).flatten()


def _average_by_key(mappings: list[dict[Key, Tensor]]) -> dict[Key, Tensor]:
    """Return the mean of each key's tensors, over the mappings that have that key."""
    keys = {key: None for mapping in mappings for key in mapping}
    return {key: torch.stack([m[key] for m in mappings if key in m]).mean(0) for key in keys}


def _average_samples(batches: Iterable[Tensor], processes: Processes) -> dict[torch.Size, Tensor]:
    """Return the mean weights of a sample of each shape, over the batches of all processes."""
    parts = processes.gather_lists([(w.sum(1, keepdim=True), w.shape[1]) for w in batches])
    sums: dict[torch.Size, tuple[Tensor | float, int]] = {}
    for weights, samples in parts:
        total, count = sums.get(weights.shape, (0.0, 0))
        sums[weights.shape] = total + weights, count + samples
    return {shape: torch.div(total, count) for shape, (total, count) in sums.items()}


def _join_samples(weights: list[Tensor]) -> Tensor:
    """Concatenate position weights along the samples, omitting any shaped unlike the first."""
    return torch.cat([w for w in weights if w.shape[::2] == weights[0].shape[::2]], 1)


def _channel_floor(channels: Tensor, energies: Tensor | float | None) -> Tensor:
    """Return the amount to add to the weights `channels`, so that none of them is zero.

    `energies` is each channel's sum of squared activations, for a model that mixes units. A channel
    in large units has a small weight on purpose, and a common floor would let its errors outweigh
    all the others.
    """
    floor = channels.mean()
    if isinstance(energies, Tensor):
        floor = floor.minimum((channels * energies).mean() / energies).nan_to_num(float(floor))
    return _CHANNEL_FLOOR * floor


def _factor_correlations(gram: Tensor | float, channels: Tensor) -> Tensor | None:
    """Return the Cholesky factor of the shrunk correlations in the gradients' Gram matrix.

    `channels` is its diagonal with a floor. The result is None if no matrix was gathered.
    """
    if not isinstance(gram, Tensor):
        return None
    scale = channels.rsqrt()
    correlations = (_CORRELATION_SHARE * gram * scale * scale[:, None]).fill_diagonal_(1)
    factor = linalg.cholesky(correlations)
    return None if factor is None else factor.to(gram)


class _GradientTally:
    """Accumulates the squared gradients at one layer's output, by channel and by position."""

    def __init__(self, site: Site, *, mixed_units: bool, correlated: bool) -> None:
        self.site, self._mixed_units = site, mixed_units
        is_narrow = site.adapter.get_out_channels(site.module) <= _MAX_CORRELATED_CHANNELS
        # In convolutional networks the correlations measured no better.
        is_product = site.adapter.weight(site.module).dim() == 2
        self._correlated = correlated and is_narrow and is_product
        self._gram: Tensor | float = 0.0  # of the gradients, if their correlations are wanted
        self._energies: Tensor | float = 0.0  # squared activations, if the units are mixed
        self.channels: Tensor | float = 0.0
        # Each part is a batch's index, a number of samples, and their squares by position.
        self.parts: list[tuple[int, int, Tensor]] = []

    def tap(
        self, number: int, samples: int, anchor: Tensor, _: nn.Module, __: Any, y: Tensor
    ) -> Tensor:
        """Act as a forward hook that makes the layer's output `y` report its gradient here.

        `number` is the batch's index, and `samples` the number in this pass. `anchor` is a zero
        that requires a gradient, and is added to `y` so that autograd reaches the layer.
        """
        if self._mixed_units:
            rows = y.detach().movedim(self.site.adapter.channel_axis(self.site.module), -1)
            self._energies = self._energies + rows.reshape(-1, rows.shape[-1]).square().sum(0)
        y = y + anchor  # In-place operations cannot displace this new node.
        y.register_hook(partial(self._add_gradient, number, samples))
        return y

    def influence(self, processes: Processes) -> Influence:
        """Turn the squared gradients of all processes into the layer's weights."""
        channels, positions = processes.sum(self.channels), self._pop_positions()
        energies = processes.sum(self._energies) if self._mixed_units else None
        gram, self._gram = processes.sum(self._gram), 0.0
        count = processes.sum(sum(squares.numel() for squares in positions.values()))
        if not isinstance(channels, Tensor) or not 0 < channels.sum() < torch.inf:
            return Influence()
        mean = float(channels.sum()) / max(count, 1)
        weights = {n: (squares / mean + _POSITION_FLOOR).sqrt() for n, squares in positions.items()}
        level = processes.sum(sum(float(w.sum()) for w in weights.values())) / max(count, 1)
        weights = {number: values / level for number, values in weights.items()}
        typical = _average_samples(weights.values(), processes)
        channels = channels + _channel_floor(channels, energies)
        return Influence(channels, weights, typical, _factor_correlations(gram, channels))

    def _add_gradient(self, number: int, samples: int, gradient: Tensor) -> None:
        """Add the squares of one gradient at the layer's output, for batch `number`."""
        axis = self.site.adapter.channel_axis(self.site.module) % gradient.dim()
        before, after = gradient.shape[:axis].numel(), gradient.shape[axis + 1 :].numel()
        squares = gradient.square().reshape(before, gradient.shape[axis], after)
        self.channels = self.channels + squares.sum((0, 2)).double()
        if self._correlated:
            rows = gradient.movedim(axis, -1).reshape(-1, gradient.shape[axis])
            self._gram = self._gram + linalg.gram(rows)
        if self.site.calls == 1 and not self.site.routed:
            shape = gradient.shape[:axis] + gradient.shape[axis + 1 :]
            self.parts.append((number, samples, squares.sum(1).cpu().view(shape)))

    def _pop_positions(self) -> dict[int, Tensor]:
        """Remove and return the squared gradients at each position, by the batch's index."""
        parts, self.parts = self.parts, []
        # A sequence may come first, as in (time, samples, channels).
        samples_second = all(squares.shape[1:2] == (samples,) for _, samples, squares in parts)
        samples_second &= not all(squares.shape[:1] == (samples,) for _, samples, squares in parts)
        batches: dict[int, list[Tensor]] = {}
        for number, samples, squares in parts:
            sizes = squares.shape[:2] if samples_second else (1, math.gcd(samples, squares.numel()))
            batches.setdefault(number, []).append(squares.view(*sizes, -1))
        return {number: _join_samples(batch) for number, batch in batches.items()}


def measure_influence(
    run: Runner,
    schema: OutputSchema,
    sites: Sequence[Site],
    batches: Iterable[Any],
    seed: int,
    processes: Processes,
    parts_of: Callable[[Any], Iterable[Any]] = lambda batch: [batch],
    *,
    first: Any = None,
    share: float = 1.0,
    correlated: bool = False,
) -> dict[str, Influence]:
    """Return how much each layer's channels and positions matter to the output, by layer name.

    The result is empty if autograd cannot go back through the model.

    Args:
        run: Runs the dense model.
        schema: The description of its outputs.
        sites: The linear and convolutional layers to measure.
        batches: The data, of which only as much is read as is needed.
        seed: Chooses the random direction at the output.
        processes: The processes whose measurements are combined.
        parts_of: Splits a batch into parts that are small enough for a backward pass.
        first: A batch that all processes have, on which the sizes of several outputs are compared.
        share: This process's share of all the data. It measures that share of the samples that
            are needed, so that all processes together measure what a single one would.
        correlated: Whether to measure how the channels' gradients are correlated too.
    """
    tallies = [
        _GradientTally(site, mixed_units=schema.mixes_units, correlated=correlated)
        for site in sites
    ]
    done = 0.0
    sizes: dict[str, Tensor] = {}
    for number, batch in enumerate(batches):
        if not sizes and len(schema.outputs) > 1:
            # The sizes come from a whole batch, so they do not depend on how it is split.
            sizes = _measure_output_sizes(run, schema, batch if first is None else first)
        parts = parts_of(batch)
        done += sum(_backpropagate(run, schema, tallies, number, p, seed, sizes) for p in parts)
        if not done < share:
            break
    if math.isnan(processes.sum(done)):
        return {}
    return {tally.site.name: tally.influence(processes) for tally in tallies}


def measure_output_variation(run: Runner, schema: OutputSchema, batches: Sequence[Any]) -> float:
    """Return the outputs' summed squared deviation from their mean, in the influence's units.

    An error that the influence on the same `batches` predicts, divided by this, is the square of a
    signal error.
    """
    sizes = _measure_output_sizes(run, schema, batches[0]) if len(schema.outputs) > 1 else {}
    # Outputs of different widths, such as scores for each position, cannot share a mean.
    sums: dict[tuple[str, int], Tensor] = {}
    for batch in batches:
        for name, y in _output_rows(run, schema, batch).items():
            info = schema.describe(name)
            y = (centre_rows(y) if info.centred else y) / sizes.get(name, 1)
            if (units := info.units_for(y)) is not None:
                y = y * (units.stds.square().mean().sqrt() / units.scales).to(y)
            parts = y.new_full(y.shape[1:], len(y)), y.sum(0), y.square().sum(0)
            key = name, y.shape[1]
            sums[key] = torch.stack(parts).double() + sums.get(key, 0)
    return sum(float((squares - total**2 / rows).sum()) for rows, total, squares in sums.values())


def _output_rows(run: Runner, schema: OutputSchema, batch: Any) -> dict[str, Tensor]:
    """Run the model, and return each main output as rows × columns, with masks zeroed."""
    outputs = main_outputs(run_and_check(run, batch))
    return {
        name: zero_masked_entries(schema.to_rows(name, y, batch).values)
        for name, y in outputs.items()
    }


def _measure_output_sizes(run: Runner, schema: OutputSchema, batch: Any) -> dict[str, Tensor]:
    """Return, for each output, the norm per sample that a tolerance on it is relative to."""
    with tentatively(run.model):
        outputs = _output_rows(run, schema, batch)
    sizes = {}
    for name, y in outputs.items():
        signal = SIGNAL_SLACK * (y - y.mean(0)).norm()
        size = y.norm().minimum(signal) if signal > 0 else y.norm()
        sizes[name] = size.clamp(min=1e-30) / count_samples(batch) ** 0.5
    return sizes


def _backpropagate(
    run: Runner,
    schema: OutputSchema,
    tallies: list[_GradientTally],
    number: int,
    batch: Any,
    seed: int,
    sizes: dict[str, Tensor],
) -> float:
    """Backpropagate a random direction for part of batch `number`, and fill the `tallies`.

    Returns:
        The part's share of all the data that is needed, or NaN if the backward pass fails.
    """
    anchor, samples = torch.zeros((), requires_grad=True, device="cpu"), count_samples(batch)
    with tentatively(run.model), torch.enable_grad():
        allow_recurrent_backward(run.model)
        for tally in tallies:
            tally.site.module.register_forward_hook(partial(tally.tap, number, samples, anchor))
        outputs = _output_rows(run, schema, batch)
        if scores := {name: tensor for name, tensor in outputs.items() if tensor.requires_grad}:
            sums = []
            for name, score in scores.items():
                direction = _random_direction(score.detach(), schema.describe(name), seed)
                if len(scores) > 1:  # Each output's error is relative to its own size.
                    direction /= sizes.get(name, 1)
                sums.append(_scalar_with_gradient(score, direction))
            try:
                torch.autograd.grad(sums, anchor, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # An activation was overwritten, or a derivative is missing.
                return math.nan
    if any(x.dim() > 3 for x in tensors(batch)[:1]):
        return samples / _ENOUGH_IMAGES
    scored = len(next(iter(outputs.values())))
    if scored > samples:
        return scored / _ENOUGH_TOKENS
    ids = [x for x in tensors(batch)[:1] if x.dim() == 2 and not x.is_floating_point()]
    return max([samples / _ENOUGH_SAMPLES, *(x.numel() / _ENOUGH_TEXT_TOKENS for x in ids)])


def _scalar_with_gradient(score: Tensor, direction: Tensor) -> Tensor:
    """Return a scalar whose gradient with respect to `score` is `direction`.

    Passing the direction to autograd as `grad_outputs` would import SymPy.
    """
    view = score.view_as(score)
    view.register_hook(lambda _: direction)
    return view.sum()


def _random_direction(score: Tensor, info: OutputInfo, seed: int) -> Tensor:
    """Return pseudo-random signs shaped like `score`, an output as rows × columns.

    They are a function of the values and the seed, so a sample gets the same signs in any batch.
    Columns in different units are weighted so that each group counts equally.
    """
    direction, units = score.new_empty(score.shape), info.units_for(score)
    centre = centre_rows if info.centred else Tensor.detach
    for values, signs in zip(cache_sized(score), cache_sized(direction), strict=True):
        values = centre(values)  # Logits with a large offset would all get one sign.
        if units is None:
            phase = values.abs().clamp_(min=1e-30).log_()
        else:  # So would quantities, if their logarithms were taken.
            phase = values / units.stds.to(values)
        phase.mul_(64).add_(seed % 1024)
        signs.copy_(centre(phase.sin_().mul_(4).clamp_(-1, 1).mul_(values.sign())))
    if units is not None:
        direction *= (units.stds.square().mean().sqrt() / units.scales).to(direction)
    return direction
