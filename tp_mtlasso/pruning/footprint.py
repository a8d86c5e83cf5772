"""A job's memory: what is spoken for, and whether each site fits in the rest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tp_mtlasso.calibration.memory import readable
from tp_mtlasso.calibration.pieces import volume_of
from tp_mtlasso.calibration.statistics import Calibration
from tp_mtlasso.errors import MemoryLimitError
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.lasso.regression import MOST_COLUMNS
from tp_mtlasso.model.trees import tensors

_OUTPUT_SHARE = 1 / 8  # of the limit, for remembering the dense outputs
_WEIGHT_COPIES = 3  # rebalanced, refitted, and the best so far or the one being cut


@dataclass(frozen=True)
class Footprint:
    limit: int
    calibration: Calibration
    layers: Sequence[HiddenLayer]

    @property
    def for_outputs(self) -> int:
        return int(_OUTPUT_SHARE * self.limit)

    @property
    def for_sweeps(self) -> int:
        return self.limit - self.for_outputs - self._standing()

    def check(self, sites: Iterable[Site], *, exact: bool = False) -> None:
        """Refuse, before the work starts, to take on sites that would not fit."""
        calibration, schedule = self.calibration, self.calibration.schedule
        choosing = {port.module for layer in self.layers for port in layer.consumers}
        shapes = {s: calibration.shape(schedule.stops[s.module], exact=exact) for s in sites}
        working = {
            site: shape.working_bytes(choosing=site.module in choosing, exact=exact)
            for site, shape in shapes.items()
        }
        if (site := max(working, key=working.__getitem__, default=None)) is None:
            return
        one_pass = 2 * schedule.total_bytes * max(map(volume_of, calibration.samples.fit))
        needed = (max(working[site], one_pass) + self._standing()) / (1 - _OUTPUT_SHARE)
        if (needed := max(calibration.processes.gather(needed))) > self.limit:
            shape = shapes[site]
            raise MemoryLimitError(
                f"With {site.name!r} ({shape.features:,} inputs, {shape.outputs:,} outputs, "
                f"{shape.rows:,} rows of data) the work needs about {readable(1.01 * needed)}, and "
                f"`memory_limit` is {readable(self.limit)}. Raise the limit, use fewer or smaller "
                "samples, or put the layer that feeds it in `ignored_layers` and pass repair=False."
            )

    def _standing(self) -> int:
        """What is held throughout: weights, batches, their influence, and the survey's terms."""
        samples, stops = self.calibration.samples, self.calibration.schedule.stops
        batches = samples.fit + samples.validation
        weights = sum(stop.site.adapter.weight(module).nbytes for module, stop in stops.items())
        positions = sum(stop.rows for stop in stops.values()) * sum(map(volume_of, batches))
        total = _WEIGHT_COPIES * weights + sum(t.nbytes for t in tensors(batches)) + 4 * positions
        for layer in self.layers:
            for port in layer.consumers if len(layer.consumers) > 1 else ():
                shape = self.calibration.shape(stops[port.module])
                columns = min(port.columns.numel(), max(shape.rows, MOST_COLUMNS))
                total += 8 * shape.groups * columns * (columns + shape.outputs)
        return int(total)
