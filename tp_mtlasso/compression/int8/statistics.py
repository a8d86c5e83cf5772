"""Measuring the inputs of a model's layers, and how much their outputs matter, for quantisation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.influence import measure_influence, measure_output_variation
from tp_mtlasso.compression.int8.tuning import TUNING
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import spread_batches
from tp_mtlasso.model.calling import only_input
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.numerics.quantization.ranges import Ranges
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.utils.linalg import add_upper_gram, mirror_upper

Observer = Callable[[Tensor, Tensor], None]  # It is given a layer's input and output.


@dataclass(frozen=True)
class LayerInputs:
    """What one layer reads.

    Attributes:
        shape: The shape of its input for the example batch, at which it is timed.
        positions: The number of its output positions for that batch.
        rows: A sample of its features, as groups × rows × features.
        ranges: The extremes of its input channels in each batch.
    """

    shape: tuple[int, ...]
    positions: int
    rows: Tensor
    ranges: Ranges


@dataclass(frozen=True)
class InputMoments:
    """The mean (groups × 1 × features) and covariance of a layer's features, over `rows` rows."""

    mean: Tensor
    covariance: Tensor
    rows: int


def measure_inputs(
    calibration: Calibration, sites: Sequence[Site], example: Any, batches: Sequence[Any]
) -> dict[Site, LayerInputs]:
    """Run the model on `batches`, and describe the inputs of those `sites` that they reach."""
    shapes: dict[Site, tuple[tuple[int, ...], int]] = {}
    calls: dict[Site, list[tuple[Tensor, Tensor, Tensor]]] = {site: [] for site in sites}
    generator = torch.Generator().manual_seed(calibration.seed)

    def note_shape(site: Site, x: Tensor, y: Tensor) -> None:
        shapes[site] = tuple(x.shape), site.adapter.positions(site.module, y).numel()

    def note_values(site: Site, x: Tensor, y: Tensor) -> None:
        channels = x.movedim(site.adapter.channel_axis(site.module), -1)
        channels = channels.reshape(-1, channels.shape[-1])
        rows = _draw_rows(site, x, y, math.ceil(TUNING.sampled_rows / len(batches)), generator)
        calls[site].append((rows.cpu(), channels.amin(0).cpu(), channels.amax(0).cpu()))

    _observe(calibration, {site: partial(note_shape, site) for site in sites}, [example])
    _observe(calibration, {site: partial(note_values, site) for site in sites}, batches)
    measured = {}
    for site in sites:
        if site in shapes and calls[site]:
            rows, lows, highs = zip(*calls.pop(site), strict=True)
            ranges = Ranges(torch.stack(lows), torch.stack(highs))
            measured[site] = LayerInputs(*shapes[site], torch.cat(rows, 1), ranges)
    return measured


def measure_output_weights(
    calibration: Calibration, sites: Sequence[Site], batches: Sequence[Any]
) -> dict[Site, Tensor]:
    """Return what a unit of noise variance in each output channel adds to the squared signal error.

    The weights are zero if the model has no backward pass, so that no layer gets special care.
    """
    run, schema = calibration.run, calibration.schema
    influence = measure_influence(
        run,
        schema,
        sites,
        batches,
        calibration.seed,
        Processes(),
        calibration.memory.backward_parts,
        share=math.inf,
    )
    variation = measure_output_variation(run, schema, batches)
    weights = {}
    for site in sites:
        channels = influence[site.name].channels if influence and variation > 0 else None
        zeros = torch.zeros(site.adapter.get_out_channels(site.module), device="cpu")
        weights[site] = zeros if channels is None else (channels / variation).float().cpu()
    return weights


def iterate_input_moments(
    calibration: Calibration,
    inputs: Mapping[Site, LayerInputs],
    example: Any,
    batches: Sequence[Any],
    free_bytes: float,
) -> Iterator[tuple[Site, InputMoments]]:
    """Yield the moments of each layer in `inputs`, gathering as many at once as fit in memory."""
    rows = {site: _count_wanted_rows(layer) for site, layer in inputs.items()}
    volumes = sorted(volume_of(example) * rows[s] / max(x.positions, 1) for s, x in inputs.items())
    # A classifier's head has one row for each sample, and must not ask for all of the data.
    needed = max(volume for volume in volumes if volume <= 4 * volumes[len(volumes) // 2])
    batches = spread_batches(batches, needed, volume_of)
    generator = torch.Generator().manual_seed(calibration.seed)
    pending = list(inputs)
    while pending:
        sums: dict[Site, _MomentSums] = {}
        room = free_bytes
        while pending and (not sums or covariance_bytes(pending[0]) <= room):
            site = pending.pop(0)
            room -= covariance_bytes(site)
            sums[site] = _MomentSums(site, inputs[site], rows[site] / len(batches), generator)
        _observe(calibration, {site: each.add for site, each in sums.items()}, batches)
        for site in list(sums):
            yield site, sums.pop(site).finish()


def covariance_bytes(site: Site) -> int:
    """Return the size of the covariance matrix of a layer's features."""
    groups, *taps, _ = site.adapter.arranged(site.module, site.adapter.weight(site.module)).shape
    return 4 * groups * math.prod(taps) ** 2


def _count_wanted_rows(layer: LayerInputs) -> int:
    """Return the number of rows from which to estimate a layer's covariance."""
    return min(max(TUNING.rows_per_feature * layer.rows.shape[2], TUNING.min_rows), TUNING.max_rows)


class _MomentSums:
    """The running sums of one layer's features, about an origin that is near their mean."""

    def __init__(
        self, site: Site, inputs: LayerInputs, rows_per_call: float, generator: torch.Generator
    ) -> None:
        self._site, self._generator = site, generator
        self._rows_per_call = math.ceil(rows_per_call)
        self._origin = inputs.rows.mean(1, keepdim=True).to(site.adapter.weight(site.module).device)
        groups, _, features = self._origin.shape
        self._gram = self._origin.new_zeros(groups, features, features)
        self._total, self._rows = torch.zeros_like(self._origin), 0

    def add(self, x: Tensor, y: Tensor) -> None:
        """Add some rows of one call of the layer, whose input is `x` and whose output is `y`."""
        rows = _draw_rows(self._site, x, y, self._rows_per_call, self._generator) - self._origin
        add_upper_gram(self._gram, rows)
        self._total += rows.sum(1, keepdim=True)
        self._rows += rows.shape[1]

    def finish(self) -> InputMoments:
        """Return the moments of all the rows that were added, on the CPU."""
        rows = max(self._rows, 1)
        offset = self._total / rows
        covariance = mirror_upper(self._gram).baddbmm_(offset.mT, offset, beta=1 / rows, alpha=-1)
        return InputMoments((self._origin + offset).cpu(), covariance.cpu(), rows)


def _draw_rows(site: Site, x: Tensor, y: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return the features at up to `count` random positions, as groups × rows × features."""
    positions = site.adapter.positions(site.module, y)
    chosen = torch.randperm(positions.numel(), generator=generator, device="cpu")[:count]
    return site.adapter.features(site.module, x, positions, chosen.sort().values.to(x.device))


def _observe(
    calibration: Calibration, observers: Mapping[Site, Observer], batches: Sequence[Any]
) -> None:
    """Run the model on `batches`, and show each layer's non-empty calls to its observer."""

    def hook(observer: Observer, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
        if y.numel():
            observer(only_input(args, kwargs), y)

    with tentatively(calibration.run.model):
        for site, observer in observers.items():
            site.module.register_forward_hook(partial(hook, observer), with_kwargs=True)
        for batch in batches:
            calibration.run(batch)
