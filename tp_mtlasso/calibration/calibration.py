"""What every sweep over the calibration data shares: samples, schedule, weights and memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tp_mtlasso.calibration.influence import Influence
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.memory.activations import Activations
from tp_mtlasso.memory.limit import Allowance
from tp_mtlasso.memory.shapes import HELD_OUT_ROWS, Shape
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import Values
from tp_mtlasso.sequential.schedule import Schedule


@dataclass(frozen=True)
class Teacher:
    """The dense model: one of its own, or the slim one with its earlier values."""

    run: Runner
    values: Values
    kept_outputs: Mapping[str, Tensor] = field(default_factory=dict)  # where the slim has fewer
    sites: Mapping[Site, Site] = field(default_factory=dict)  # in a model of its own

    def counterpart(self, site: Site) -> Site:
        return self.sites.get(site, site)


@dataclass(frozen=True)
class Calibration:
    """All that is needed to pose a site's regression."""

    run: Runner
    samples: Samples
    schedule: Schedule
    activations: Activations
    processes: Processes
    allowance: Allowance
    seed: int
    volumes: tuple[int, int]  # of the samples to fit and of those set aside, in all processes
    memory: int = 0  # for waiting passes and for the site in hand
    influence: Mapping[str, Influence] = field(default_factory=dict)

    def shape(self, site: Site, *, exact: bool = False, restoring: bool = False) -> Shape:
        """With `restoring`, the targets are the site's inputs and not its outputs."""
        groups, *taps, outputs = site.adapter.arranged(
            site.module, site.adapter.weight(site.module)
        ).shape
        features, density = math.prod(taps), self.schedule.stops[site.module].rows
        fit, aside = (math.ceil(density * volume) for volume in self.volumes)
        outputs = features if restoring else outputs
        return Shape(groups, features, outputs, fit, min(aside, HELD_OUT_ROWS), exact)

    def gathering_bytes(self, site: Site, shape: Shape) -> float:
        """For one batch: a pass under way, its twin at the site, and the rows that they give."""
        volume, stop = self.samples.largest_volume, self.schedule.stops[site.module]
        rows = min(stop.rows * volume, shape.rows + shape.held_out)
        numbers = rows * shape.groups * (shape.features + 2 * shape.outputs)
        passes = (self.activations.forward + self.activations.growth * stop.live_bytes) * volume
        return passes + (16 if shape.exact else 8) * numbers

    @property
    def weighing_bytes(self) -> float:
        """The least that a backward pass can take."""
        return self.activations.backward * self.samples.least_volume

    def for_weighing(self, batch: Any) -> Iterator[Any]:
        """`batch` in parts whose backward passes fit."""
        for part in self.samples.parts(batch, self.memory / max(self.activations.backward, 1)):
            self.allowance.make_room(self.activations.backward * volume_of(part))
            yield part

    def fewest_held_out_rows(self) -> int:
        """At any site: the number of validation samples, unless every layer sees positions."""
        rows = min(stop.rows for stop in self.schedule.stops.values())
        return round(rows * self.volumes[1])
