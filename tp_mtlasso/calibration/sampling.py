"""Choose the positions that each layer's regression samples, and read the layer's outputs there.

A position is one pixel, token or sample of a layer's output, and gives one row of the regression.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.memory.shapes import RegressionShape
from tp_mtlasso.calibration.memory.tuning import TUNING as MEMORY_TUNING
from tp_mtlasso.calibration.sequential.streams import SiteCall
from tp_mtlasso.data.pieces import count_samples, volume_of
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.structure.graph.sites import Site

# A layer reads no more batches once it has seen this many positions for each row that it needs.
_MAX_POSITIONS_PER_ROW = 16
# It reads this much held-out data for each unit of fitted data, unless that gives too few rows.
_HELD_OUT_SHARE = 0.2


class _Quota(NamedTuple):
    """The least data for a rough regression: rows for each feature, rows in total, and samples."""

    rows_per_feature: int
    rows: int
    samples: int


_ROUGH_QUOTA = _Quota(rows_per_feature=3, rows=6144, samples=96)
# A model that scores each token needs less data, because tokens differ from each other more than an
# image's positions do, and all of them count in the output.
_ROUGH_TEXT_QUOTA = _Quota(rows_per_feature=2, rows=3072, samples=1)


@dataclass(frozen=True)
class SiteOutput:
    """The outputs of one call of a layer (site), at the positions that were sampled from it.

    Attributes:
        layout: The shape of the positions of the layer's input. It differs between the student and
            the teacher if they took different routes through the model.
        positions: The shape of the positions of the layer's output.
        rows: The flat indices of the sampled positions, on the CPU.
        weights: How many positions each sampled row stands for.
        outputs: The values at the sampled positions, as rows × channels.
        skip: The skip connection that the outputs are added to, as rows × channels, if there is
            one.
    """

    layout: torch.Size
    positions: torch.Size
    rows: Tensor
    weights: Tensor
    outputs: Tensor
    skip: Tensor | None

    @property
    def nbytes(self) -> int:
        """The total size of the tensors, in bytes."""
        parts = self.rows, self.weights, self.outputs, self.skip
        return sum(part.nbytes for part in parts if part is not None)


@dataclass(frozen=True, eq=False)
class Sampling:
    """The batches and positions of the calibration data that one layer's regression reads.

    Attributes:
        exact: Whether every position to fit is read, in double precision.
        restoring: Whether the targets are the layer's inputs and not its outputs.
        rough: Whether few rows are enough, because the regression only estimates a cut's loss.
        pointwise: Whether only the channels of the layer's input are read, without kernel taps.
    """

    calibration: Calibration
    site: Site
    exact: bool
    restoring: bool
    rough: bool = False
    pointwise: bool = False

    @cached_property
    def shape(self) -> RegressionShape:
        """The dimensions of the layer's regression."""
        shape = self.calibration.memory.regression_shape(
            self.site, exact=self.exact, restoring=self.restoring
        )
        channels = self.site.adapter.get_in_channels(self.site.module) // shape.groups
        return replace(shape, features=channels) if self.pointwise else shape

    @cached_property
    def shares(self) -> dict[int, float]:
        """The share of its positions that each batch contributes, by the number of the batch.

        Batches that are not listed are not read. A rough sampling reads no held-out batches.
        """
        samples = self.calibration.samples
        # Each process gives rows in proportion to its data.
        pairs = zip(samples.volumes, samples.total_volumes, strict=True)
        fit, held_out = (local / max(total, 1) for local, total in pairs)
        if self.rough:
            shape = self.shape
            quota = _ROUGH_TEXT_QUOTA if self.calibration.schema.scores_tokens else _ROUGH_QUOTA
            rows = min(max(quota.rows_per_feature * shape.features, quota.rows), shape.rows)
            enough = math.ceil(
                rows / max(shape.positions, 1) * sum(map(count_samples, samples.fit))
            )
            return self._shares_for_rows(
                take_first_batches(samples.fit, max(enough, quota.samples)), 0, fit * rows
            )
        shares = self._shares_for_rows(samples.fit, 0, fit * self.shape.rows)
        held_out_rows = held_out * MEMORY_TUNING.max_held_out_rows
        # A search by the verdict holds out far more samples than it takes to choose a damping.
        density = self.calibration.schedule.stops[self.site.module].rows
        volume = max(_HELD_OUT_SHARE * samples.volumes[0], held_out_rows / 2 / density)
        batches = take_first_batches(samples.validation, math.ceil(volume), volume_of)
        return shares | self._shares_for_rows(batches, len(samples.fit), held_out_rows)

    def sample_output(self, number: int, call: SiteCall, kept: Tensor | None = None) -> SiteOutput:
        """Sample positions from one call of the layer on batch `number`, and return its targets.

        The targets are the layer's outputs, or its inputs if this sampling is restoring or
        pointwise. `kept` has the indices of the output channels that the slim layer still has, or
        is None for all.
        """
        adapter, module = self.site.adapter, self.site.module
        y = call.x if self.restoring or self.pointwise else call.y
        assert y is not None
        positions = adapter.positions(module, y)
        rows, weights = self._draw_positions(number, positions)

        def at_rows(tensor: Tensor) -> Tensor:
            values = adapter.outputs(module, tensor, rows.to(tensor.device))
            return values if kept is None else values[:, kept]

        skip = at_rows(call.skip) if call.skip is not None and call.skip.shape == y.shape else None
        return SiteOutput(self.layout(call), positions, rows, weights, at_rows(y), skip)

    def layout(self, call: SiteCall) -> torch.Size:
        """Return the shape of the positions of the call's input, without its channels."""
        return self.site.adapter.positions(self.site.module, call.x)

    def _shares_for_rows(
        self, batches: list[Any], first_number: int, rows: float
    ) -> dict[int, float]:
        """Return the share of positions to sample, by batch number, to get `rows` rows in all.

        `first_number` is the number of `batches[0]`. Later batches are left out once the earlier
        ones have far more positions than are needed.
        """
        density = self.calibration.schedule.stops[self.site.module].rows
        cumulative = list(accumulate(density * volume_of(batch) for batch in batches))
        count = min(
            sum(total < _MAX_POSITIONS_PER_ROW * rows for total in cumulative) + 1, len(cumulative)
        )
        return {first_number + i: min(rows / cumulative[count - 1], 1.0) for i in range(count)}

    def _draw_positions(self, number: int, positions: torch.Size) -> tuple[Tensor, Tensor]:
        """Sample the positions of batch `number` that become rows, leaving out padding.

        The choice depends only on the seed, the batch and the shape `positions`, so it is
        repeatable.

        Returns:
            The flat indices of the sampled positions, and how many positions each one stands for.
        """
        calibration, count = self.calibration, positions.numel()
        real = calibration.schema.padding.at_module(
            calibration.samples[number], self.site.name, positions
        )
        rows = (
            torch.arange(count, device="cpu")
            if real is None
            else real.flatten().nonzero().flatten()
        )
        wanted = math.ceil(self.shares[number] * count)
        weights = torch.ones(len(rows), dtype=torch.float64, device="cpu")
        if wanted < len(rows):
            # Stratified sampling takes one position from each of `wanted` equal intervals. That is
            # more even than a random subset, and keeps the positions in order.
            generator = torch.Generator().manual_seed(calibration.seed + number)
            picks = (
                torch.arange(wanted, device="cpu")
                + torch.rand(wanted, generator=generator, device="cpu").double()
            )
            weights = weights[:wanted] * len(rows) / wanted
            rows = rows[(picks * weights).long()]
        return rows, weights
