"""Each site's regression: the dense model's outputs there, on the slim model's inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.calibration.influence import Influence
from tp_mtlasso.calibration.memory import Shape
from tp_mtlasso.calibration.processes import Processes
from tp_mtlasso.calibration.rows import Sampling, rows_of
from tp_mtlasso.calibration.samples import Samples, volume_of
from tp_mtlasso.calibration.schedule import Schedule, Stop
from tp_mtlasso.calibration.streams import Sighting, Stream
from tp_mtlasso.errors import DataError, ModelError
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.lasso.moments import Accumulator, Rows
from tp_mtlasso.lasso.regression import Regression
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import Values

# Positions are sampled beyond this: the fit's excess error is about features over rows.
_ROWS_PER_FEATURE, _LEAST_ROWS = 48, 24576
_SPARSEST_SAMPLING = 16  # once a site has seen this many times its quota, it reads no more batches
_HELD_OUT_ROWS = 4096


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
    processes: Processes
    seed: int
    memory: int = 0  # for waiting passes and for the site in hand
    influence: Mapping[str, Influence] = field(default_factory=dict)

    def shape(self, stop: Stop, *, exact: bool = False) -> Shape:
        groups, features, outputs = stop.site.adapter.matrix(stop.site.module).shape
        rows = math.ceil(stop.rows * sum(map(volume_of, self.samples.fit)) * self.processes.count)
        quota = max(_ROWS_PER_FEATURE * features, _LEAST_ROWS)
        return Shape(groups, features, outputs, rows if exact else min(rows, quota))

    @contextmanager
    def collector(
        self, sites: list[Site], teacher: Teacher | None, *, exact: bool = False
    ) -> Iterator[Collector]:
        """Without a `teacher`, each site's targets are its own outputs.

        `exact` takes every position, unweighted and in double precision.
        """
        with ExitStack() as stack:
            slim = Stream(self.run, sites, edited=teacher is not None)
            dense = None
            if teacher is not None:
                dense = Stream(teacher.run, map(teacher.counterpart, sites), edited=False)
            for stream in filter(None, (slim, dense)):
                stack.enter_context(stream.open())
            yield Collector(self, slim, dense, teacher, exact)


@dataclass
class Collector:
    """Poses the regressions of one sweep, which must be asked for in the schedule's order."""

    calibration: Calibration
    slim: Stream
    dense: Stream | None
    teacher: Teacher | None
    exact: bool
    _last_live_bytes: float = 0.0

    def regression(self, site: Site, *, has_intercept: bool, less_bias: bool) -> Regression:
        """With `less_bias`, the site's bias stays as it is and is taken off the targets."""
        calibration, samples = self.calibration, self.calibration.samples
        stop = calibration.schedule.stops[site.module]
        rows = calibration.shape(stop, exact=self.exact).rows / calibration.processes.count
        fit = self._reading(stop, samples.fit, 0, rows)
        aside = self._reading(stop, samples.validation, len(samples.fit), _HELD_OUT_ROWS)
        waiting = self._waiting(stop, [*fit, *aside])

        shape = calibration.shape(stop)
        keeping = self.teacher is not None and shape.features < shape.rows <= shape.most_kept_rows
        accumulator, held_out, rectified = Accumulator(), [], []
        for number, share in {**fit, **aside}.items():
            for part in self._rows(stop, number, share, number in waiting, less_bias):
                if number in aside:
                    held_out.append(part)
                    continue
                accumulator.add(part)
                if keeping and part.slack is not None:
                    rectified.append(part)
        held_out, rectified = map(calibration.processes.chain, (held_out, rectified))
        moments = accumulator.moments(calibration.processes.gather)
        if moments is None:
            raise DataError(
                f"No calibration sample reaches {site.name!r}. Pass data that does, or put the "
                "layer before it in `ignored_layers`."
            )
        if not is_finite(moments.centred.variances()) or not is_finite(moments.target_mean):
            raise ModelError(
                f"The activations at {site.name!r} hold NaN or infinity, or are too large to "
                "square. Check that the data is prepared as it was in training."
            )
        prior = site.adapter.matrix(site.module).to(moments.feature_mean)
        importance = self._importance(site).double().view(len(prior), 1, -1)
        joined = Rows.joined(held_out) if held_out else None
        return Regression(moments, prior, has_intercept, importance, joined, rectified)

    def _reading(self, stop: Stop, batches: list[Any], first: int, rows: float) -> dict[int, float]:
        """The numbers of the batches to read for that many rows, and the share to take of each."""
        seen = list(accumulate(stop.rows * volume_of(batch) for batch in batches))
        count = min(sum(total < _SPARSEST_SAMPLING * rows for total in seen) + 1, len(seen))
        return {first + i: min(rows / seen[count - 1], 1.0) for i in range(count)}

    def _waiting(self, stop: Stop, numbers: list[int]) -> set[int]:
        """The batches whose passes there is room to keep."""
        calibration = self.calibration
        shape = calibration.shape(stop, exact=self.exact)
        room = calibration.memory - shape.working_bytes(exact=self.exact)
        # Half as much again, for tensors that no module sees and for the allocator's waste.
        each = 1.5 * max(stop.live_bytes, self._last_live_bytes) * (1 if self.dense is None else 2)
        self._last_live_bytes = stop.live_bytes
        batches = calibration.samples.fit + calibration.samples.validation
        needed = accumulate(each * volume_of(batches[number]) for number in numbers)
        resumable = calibration.schedule.resumable and stop.site.calls == 1
        waiting = {
            n for n, total in zip(numbers, needed, strict=True) if resumable and total <= room
        }
        for stream in filter(None, (self.slim, self.dense)):
            stream.keep_only(waiting)
        return waiting

    def _rows(
        self, stop: Stop, number: int, share: float, keep: bool, less_bias: bool
    ) -> Iterator[Rows]:
        site, samples = stop.site, self.calibration.samples
        batch = (samples.fit + samples.validation)[number]
        taught: list[Sighting] = []
        if self.dense is not None and self.teacher is not None:
            with self.teacher.values.active():
                taught = self.dense.sightings(
                    self.teacher.counterpart(site), number, batch, keep=keep
                )
        seen = self.slim.sightings(site, number, batch, keep=keep)
        axis = site.adapter.channel_axis(site.module)
        if [_layout(s.x, axis) for s in taught] != [_layout(s.x, axis) for s in seen]:
            # No teacher, or one that took another route: the site is to go on as it does.
            taught = [
                s if s.y is not None else replace(s, y=site.module.forward(s.x)) for s in seen
            ]
        padding = Padding.of(self.calibration.run.model, batch)
        influence = self.calibration.influence.get(site.name, Influence()).positions.get(number)
        for slim, dense in zip(seen, taught, strict=True):
            assert dense.y is not None
            real = padding.real(_layout(dense.y, axis), decoded=stop.decoded)
            sampling = Sampling(share, self.calibration.seed + number, real, influence)
            kept = None if dense.site is site else self._kept_outputs.get(site.name)
            rows = rows_of(slim, dense, sampling, kept, less_bias=less_bias)
            if len(rows.weights):
                yield rows.double() if self.exact else rows

    @property
    def _kept_outputs(self) -> Mapping[str, Tensor]:
        return {} if self.teacher is None else self.teacher.kept_outputs

    def _importance(self, site: Site) -> Tensor:
        channels = self.calibration.influence.get(site.name, Influence()).channels
        return site.gain().square() + 1e-12 if channels is None else channels


def _layout(x: Tensor, channel_axis: int) -> torch.Size:
    return x.movedim(channel_axis, -1).shape[:-1]
