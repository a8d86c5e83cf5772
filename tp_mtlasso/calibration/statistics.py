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
from tp_mtlasso.calibration.pieces import count_of, volume_of
from tp_mtlasso.calibration.processes import Processes
from tp_mtlasso.calibration.rows import Sampling, rows_of
from tp_mtlasso.calibration.samples import Samples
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

    def fewest_held_out_rows(self) -> int:
        """At any site: the number of validation samples, unless every layer sees positions."""
        rows = min(stop.rows for stop in self.schedule.stops.values())
        return int(self.processes.sum(round(rows * sum(map(volume_of, self.samples.validation)))))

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
        calibration = self.calibration
        shape = calibration.shape(calibration.schedule.stops[site.module])
        keeping = self.teacher is not None and shape.features < shape.rows <= shape.most_kept_rows
        accumulator, held_out, rectified = Accumulator(), [], []
        for fitted, part in self._parts(site, less_bias=less_bias, taught_only=False):
            if not fitted:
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
        importance = self.importance(site).double().view(len(prior), 1, -1)
        joined = Rows.joined(held_out) if held_out else None
        return Regression(moments, prior, has_intercept, importance, joined, rectified)

    def all_rows(self, site: Site) -> tuple[list[Rows], list[Rows]]:
        """The rows to fit and those held out, themselves, for a fit that moments cannot serve."""
        parts = list(self._parts(site, less_bias=False, taught_only=True))
        parts = self.calibration.processes.chain(parts)
        return [p for fitted, p in parts if fitted], [p for fitted, p in parts if not fitted]

    def importance(self, site: Site) -> Tensor:
        channels = self.calibration.influence.get(site.name, Influence()).channels
        return site.gain().square() + 1e-12 if channels is None else channels

    def _parts(
        self, site: Site, *, less_bias: bool, taught_only: bool
    ) -> Iterator[tuple[bool, Rows]]:
        """The site's rows, a batch at a time, and whether they are to be fitted."""
        calibration, samples = self.calibration, self.calibration.samples
        stop = replace(calibration.schedule.stops[site.module], site=site)
        rows = calibration.shape(stop, exact=self.exact).rows / calibration.processes.count
        fit = self._reading(stop, samples.fit, 0, rows)
        aside = self._reading(stop, samples.validation, len(samples.fit), _HELD_OUT_ROWS)
        waiting = self._waiting(stop, [*fit, *aside])
        for number, share in {**fit, **aside}.items():
            for slim, dense in self._sightings(site, number, number in waiting, taught_only):
                part = self._rows(stop, number, share, slim, dense, less_bias)
                if len(part.weights):
                    yield number in fit, part.double() if self.exact else part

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
        needed = accumulate(each * volume_of(self._batch(number)) for number in numbers)
        resumable = calibration.schedule.resumable and stop.site.calls == 1
        waiting = {
            n for n, total in zip(numbers, needed, strict=True) if resumable and total <= room
        }
        for stream in filter(None, (self.slim, self.dense)):
            stream.keep_only(waiting)
        return waiting

    def _sightings(
        self, site: Site, number: int, keep: bool, taught_only: bool
    ) -> list[tuple[Sighting, Sighting]]:
        """Each call of the site on one batch, in the slim model and in the dense one."""
        batch, taught = self._batch(number), []
        if self.dense is not None and self.teacher is not None:
            with self.teacher.values.active():
                counterpart = self.teacher.counterpart(site)
                taught = self.dense.sightings(counterpart, number, batch, keep=keep)
        seen = self.slim.sightings(site, number, batch, keep=keep)
        if [_layout(site, s.x) for s in taught] == [_layout(site, s.x) for s in seen]:
            return list(zip(seen, taught, strict=True))
        if taught_only:
            return []
        # No teacher, or one that took another route: the site is to go on as it does.
        return [(s, s if s.y is not None else replace(s, y=site.module.forward(s.x))) for s in seen]

    def _rows(
        self,
        stop: Stop,
        number: int,
        share: float,
        slim: Sighting,
        dense: Sighting,
        less_bias: bool,
    ) -> Rows:
        assert dense.y is not None
        site, batch, calibration = stop.site, self._batch(number), self.calibration
        positions = _layout(site, dense.y)
        real = Padding.of(calibration.run.model, batch).real(positions, decoded=stop.decoded)
        influence = calibration.influence.get(site.name, Influence())
        weights = influence.of_batch(number, count_of(batch), positions.numel())
        kept = None
        if self.teacher is not None and dense.site is not site:
            kept = self.teacher.kept_outputs.get(site.name)
        sampling = Sampling(share, calibration.seed + number, real, weights)
        return rows_of(slim, dense, sampling, kept, less_bias=less_bias)

    def _batch(self, number: int) -> Any:
        fit, validation = self.calibration.samples.fit, self.calibration.samples.validation
        return fit[number] if number < len(fit) else validation[number - len(fit)]


def _layout(site: Site, tensor: Tensor) -> torch.Size:
    return site.adapter.positions(site.module, tensor)
