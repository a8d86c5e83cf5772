"""The dense and the slim pass of each batch: which a site reads, and which may wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.calibration.pieces import volume_of
from tp_mtlasso.calibration.schedule import Stop
from tp_mtlasso.calibration.setting import Calibration, Teacher
from tp_mtlasso.calibration.shapes import HELD_OUT_ROWS, Shape
from tp_mtlasso.calibration.streams import Sighting, Stream
from tp_mtlasso.graph.sites import Site

_SPARSEST_SAMPLING = 16  # once a site has seen this many times its quota, it reads no more batches
_WASTE = 1.2  # what the allocator takes for each byte that a waiting pass holds


@contextmanager
def open_passes(
    calibration: Calibration, sites: list[Site], teacher: Teacher | None
) -> Iterator[Passes]:
    with ExitStack() as stack:
        slim, dense = Stream(calibration.run, sites, edited=teacher is not None), None
        stack.enter_context(slim.open())
        if teacher is not None:
            dense = Stream(teacher.run, map(teacher.counterpart, sites), edited=False)
            stack.enter_context(dense.open())
        yield Passes(calibration, teacher, slim, dense)


@dataclass
class Passes:
    calibration: Calibration
    teacher: Teacher | None
    _slim: Stream
    _dense: Stream | None
    _waiting: dict[int, float] = field(default_factory=dict)  # bytes, by the batch's number
    _busy_bytes: float = 0.0  # what the site in hand takes

    def plan(self, site: Site, shape: Shape) -> dict[int, float]:
        """Turn to `site`. Returns the numbers of the batches to read, and the share of each."""
        calibration, samples = self.calibration, self.calibration.samples
        stop = calibration.schedule.stops[site.module]
        # Each process gives rows in proportion to its data.
        pairs = zip(samples.volumes, calibration.volumes, strict=True)
        fit, aside = (own / max(total, 1) for own, total in pairs)
        shares = _shares(stop, samples.fit, 0, fit * shape.rows)
        shares |= _shares(stop, samples.validation, len(samples.fit), aside * HELD_OUT_ROWS)
        self._busy_bytes = shape.working_bytes() + calibration.gathering_bytes(site, shape)
        self._waiting = self._with_room(stop, list(shares))
        for stream in self._streams:
            stream.keep_only(self._waiting)
        return shares

    def sightings(
        self, site: Site, number: int, *, taught_only: bool
    ) -> list[tuple[Sighting, Sighting]]:
        """Each call of the site on one batch, in the slim model and in the dense one."""
        self.calibration.allowance.make_room(self._busy_bytes)
        batch, keep, taught = self.calibration.samples[number], number in self._waiting, []
        if self._dense is not None and self.teacher is not None:
            with self.teacher.values.active():
                counterpart = self.teacher.counterpart(site)
                taught = self._dense.sightings(counterpart, number, batch, keep=keep)
        seen = self._slim.sightings(site, number, batch, keep=keep)
        if [_layout(site, s.x) for s in taught] == [_layout(site, s.x) for s in seen]:
            return list(zip(seen, taught, strict=True))
        if taught_only:
            return []
        # No teacher, or one that took another route: the site is to go on as it does.
        return [(s, s if s.y is not None else replace(s, y=site.module.forward(s.x))) for s in seen]

    @property
    def _streams(self) -> list[Stream]:
        return [self._slim] if self._dense is None else [self._slim, self._dense]

    def _with_room(self, stop: Stop, numbers: list[int]) -> dict[int, float]:
        """The batches whose passes can be kept once `numbers` are read, and what each will hold."""
        calibration, now = self.calibration, self._waiting
        if not calibration.schedule.resumable or stop.site.calls > 1:
            return {}
        each = _WASTE * stop.live_bytes * calibration.activations.growth * len(self._streams)
        sizes = {number: each * volume_of(calibration.samples[number]) for number in numbers}
        # The others stay where they are, since a later site may want more rows than this one.
        sizes |= {number: size for number, size in now.items() if number not in sizes}
        needed = accumulate(max(size, now.get(number, 0)) for number, size in sizes.items())
        room = calibration.memory - self._busy_bytes
        return {n: sizes[n] for n, total in zip(sizes, needed, strict=True) if total <= room}


def _shares(stop: Stop, batches: list[Any], first: int, rows: float) -> dict[int, float]:
    """The numbers of the batches to read for that many rows, and the share to take of each."""
    seen = list(accumulate(stop.rows * volume_of(batch) for batch in batches))
    count = min(sum(total < _SPARSEST_SAMPLING * rows for total in seen) + 1, len(seen))
    return {first + i: min(rows / seen[count - 1], 1.0) for i in range(count)}


def _layout(site: Site, tensor: Tensor) -> torch.Size:
    return site.adapter.positions(site.module, tensor)
