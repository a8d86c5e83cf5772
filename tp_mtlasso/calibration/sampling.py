"""Which positions each regression samples, and what a site gives there."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.data.pieces import count_of, volume_of
from tp_mtlasso.data.samples import leading
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.memory.shapes import HELD_OUT_ROWS, Shape
from tp_mtlasso.sequential.streams import SiteCall

_SPARSEST_SAMPLING = 16  # once a site has seen this many times its quota, it reads no more batches


class _Quota(NamedTuple):
    rows_per_feature: int
    rows: int
    samples: int


# The least for an estimate. Tokens differ more than an image's positions do, and all of them count.
_ROUGH, _ROUGH_TEXT = _Quota(8, 6144, 96), _Quota(2, 3072, 1)


@dataclass(frozen=True)
class SiteOutput:
    """One call of a site, at the positions that are drawn from it."""

    layout: torch.Size  # the positions of its input, which another route would change
    positions: torch.Size  # of its output
    rows: Tensor  # flat indices into those, on the CPU
    weights: Tensor  # how many positions each row stands for
    outputs: Tensor  # rows × channels
    skip: Tensor | None  # the same of what they are added to

    @property
    def nbytes(self) -> int:
        parts = self.rows, self.weights, self.outputs, self.skip
        return sum(part.nbytes for part in parts if part is not None)


@dataclass(frozen=True, eq=False)
class Sampling:
    """What one site's regression reads of the calibration data."""

    calibration: Calibration
    site: Site
    exact: bool
    restoring: bool  # whether the targets are the site's inputs and not its outputs
    rough: bool = False  # whether it only has to tell what a cut would lose
    pointwise: bool = False  # whether it reads the channels of the site's input, and nothing else

    @cached_property
    def shape(self) -> Shape:
        shape = self.calibration.memory.shape(self.site, exact=self.exact, restoring=self.restoring)
        channels = self.site.adapter.get_in_channels(self.site.module) // shape.groups
        return replace(shape, features=channels) if self.pointwise else shape

    @cached_property
    def shares(self) -> dict[int, float]:
        """The numbers of the batches, and the share of its positions that each gives."""
        samples = self.calibration.samples
        # Each process gives rows in proportion to its data.
        pairs = zip(samples.volumes, samples.total_volumes, strict=True)
        fit, aside = (own / max(total, 1) for own, total in pairs)
        if self.rough:
            shape = self.shape
            least = _ROUGH_TEXT if self.calibration.task.scores_tokens else _ROUGH
            rows = min(max(least.rows_per_feature * shape.features, least.rows), shape.rows)
            enough = math.ceil(rows / max(shape.positions, 1) * sum(map(count_of, samples.fit)))
            return self._shares(leading(samples.fit, max(enough, least.samples)), 0, fit * rows)
        shares = self._shares(samples.fit, 0, fit * self.shape.rows)
        return shares | self._shares(samples.validation, len(samples.fit), aside * HELD_OUT_ROWS)

    def output(self, number: int, seen: SiteCall, kept: Tensor | None = None) -> SiteOutput:
        """`kept` are the outputs that the slim site still has, if not all."""
        adapter, module = self.site.adapter, self.site.module
        y = seen.x if self.restoring or self.pointwise else seen.y
        assert y is not None
        positions = adapter.positions(module, y)
        rows, weights = self._drawn(number, positions)

        def at_rows(tensor: Tensor) -> Tensor:
            values = adapter.outputs(module, tensor, rows.to(tensor.device))
            return values if kept is None else values[:, kept]

        skip = at_rows(seen.skip) if seen.skip is not None and seen.skip.shape == y.shape else None
        return SiteOutput(self.layout(seen), positions, rows, weights, at_rows(y), skip)

    def layout(self, seen: SiteCall) -> torch.Size:
        return self.site.adapter.positions(self.site.module, seen.x)

    def _shares(self, batches: list[Any], first: int, rows: float) -> dict[int, float]:
        density = self.calibration.schedule.stops[self.site.module].rows
        seen = list(accumulate(density * volume_of(batch) for batch in batches))
        count = min(sum(total < _SPARSEST_SAMPLING * rows for total in seen) + 1, len(seen))
        return {first + i: min(rows / seen[count - 1], 1.0) for i in range(count)}

    def _drawn(self, number: int, positions: torch.Size) -> tuple[Tensor, Tensor]:
        """A batch's share of the positions that are not padding, and their weights."""
        calibration, count = self.calibration, positions.numel()
        real = calibration.task.padding.at_module(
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
            # One from each stretch: more even than a random subset, and in order.
            generator = torch.Generator().manual_seed(calibration.seed + number)
            picks = (
                torch.arange(wanted, device="cpu")
                + torch.rand(wanted, generator=generator, device="cpu").double()
            )
            weights = weights[:wanted] * len(rows) / wanted
            rows = rows[(picks * weights).long()]
        return rows, weights
