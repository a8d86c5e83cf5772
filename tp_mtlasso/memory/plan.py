"""A job's memory: what is spoken for, and whether each site fits in the rest."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.errors import MemoryLimitError
from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.memory.activations import Activations
from tp_mtlasso.memory.limit import readable
from tp_mtlasso.model.state import Workbench
from tp_mtlasso.regression.least_squares import MOST_COLUMNS
from tp_mtlasso.utils.trees import tensors

_OUTPUT_SHARE = 1 / 8  # of the limit at most, for remembering the dense outputs
_WEIGHT_COPIES = 3  # rebalanced, refitted, and the best so far or the one being cut
_TRIAL_COPIES = 2  # of all parameters: masked, and cut
_BALANCE_COPIES = 4  # of the largest weight, whose squares are held in double precision


@dataclass(frozen=True)
class Overhead:
    """The memory that the model takes before any layer is solved."""

    held: float  # throughout: widened weights, the trace of the example, and the batches
    passing: float  # by the trials and by rebalancing

    @classmethod
    def of(
        cls, bench: Workbench, activations: Activations, example: Any, samples: Samples
    ) -> Overhead:
        sizes = {name: parameter.nbytes for name, parameter in bench.model.named_parameters()}
        widened = sum(size for name, size in sizes.items() if name in bench.dtypes)
        data = sum(tensor.nbytes for tensor in tensors(samples.fit + samples.validation))
        weights = _TRIAL_COPIES * sum(sizes.values())
        weights += _BALANCE_COPIES * _largest_weight(bench.model)
        return cls(
            widened + activations.graph * volume_of(example) + data,
            weights + activations.backward * max(volume_of(example), volume_of(samples.probe)),
        )

    @property
    def peak(self) -> float:
        return self.held + self.passing


@dataclass(frozen=True)
class Footprint:
    limit: int
    overhead: Overhead
    calibration: Calibration
    layers: Sequence[HiddenLayer]
    probed_bytes: int  # of the model's output for the probe

    @property
    def for_outputs(self) -> int:
        samples = self.calibration.samples
        each = 2 * self.probed_bytes / volume_of(samples.probe)  # other samples may give more
        return math.ceil(min(_OUTPUT_SHARE * self.limit, each * sum(samples.volumes)))

    @property
    def for_sweeps(self) -> int:
        return int(self.limit - self.for_outputs - self._standing)

    def check(
        self, sites: Iterable[Site], restored: Collection[Site] = (), *, exact: bool = False
    ) -> None:
        """Refuse, before the work starts, to take on sites that would not fit."""
        calibration = self.calibration
        choosing = {port.module for layer in self.layers for port in layer.consumers}
        shapes = {s: calibration.shape(s, exact=exact, restoring=s in restored) for s in sites}
        gathering = {s: calibration.gathering_bytes(s, shape) for s, shape in shapes.items()}
        working = {
            site: shape.working_bytes(choosing=site.module in choosing) + gathering[site]
            for site, shape in shapes.items()
        }
        if (site := max(working, key=working.__getitem__, default=None)) is None:
            return
        most = max(working[site], calibration.weighing_bytes)
        needed = (most + self._standing) / (1 - _OUTPUT_SHARE)
        parts = {
            self._standing: (
                "copies of the weights and the data",
                "use fewer samples in `calibration` and `example_inputs`",
            ),
            calibration.weighing_bytes: ("a backward pass on one batch", "use smaller samples"),
            gathering[site]: ("the activations of one batch", "use fewer or smaller samples"),
            working[site] - gathering[site]: (
                f"refitting {site.name!r} ({shapes[site]})",
                f"use fewer or smaller samples, or {self._sparing(site)}",
            ),
        }
        needed, (cause, remedy) = max(calibration.processes.gather((needed, parts[max(parts)])))
        if needed > self.limit:
            raise MemoryLimitError(
                f"The work needs about {readable(1.01 * needed)}, and `memory_limit` is "
                f"{readable(self.limit)}. The largest part is for {cause}. Raise the limit, or "
                f"{remedy}."
            )

    def _sparing(self, site: Site) -> str:
        """What to do so that `site` is not refitted."""
        feeding = [x.name for x in self.layers if any(p.module is site.module for p in x.consumers)]
        ignoring = f"put {', '.join(map(repr, feeding))} in `ignored_layers` and "
        return f"{ignoring if feeding else ''}pass repair=False"

    @cached_property
    def _standing(self) -> float:
        """What is held throughout: the overhead, weights, influence, and the survey's terms."""
        calibration, stops = self.calibration, self.calibration.schedule.stops
        weights = sum(stop.site.adapter.weight(module).nbytes for module, stop in stops.items())
        positions = sum(stop.rows for stop in stops.values()) * sum(calibration.samples.volumes)
        total = self.overhead.held + _WEIGHT_COPIES * weights + 4 * positions
        # Rebalancing holds a square in double precision for each weight between two layers.
        leaving = {p.module: p.size for x in self.layers if x.homogeneous for p in x.consumers}
        entering = [port for layer in self.layers for port in layer.source_ports]
        total += 8 * sum(port.size * leaving.get(port.module, 0) for port in entering)
        for layer in self.layers:
            for port in layer.consumers if len(layer.consumers) > 1 else ():
                shape = calibration.shape(stops[port.module].site)
                columns = min(port.columns.numel(), max(shape.rows, MOST_COLUMNS))
                total += 12 * shape.groups * columns * (columns + shape.outputs)
        return total


def check_overhead(needed: float, limit: int) -> None:
    if needed > limit:
        raise MemoryLimitError(
            f"Tracing this model and trying cuts on it needs about {readable(1.01 * needed)}, "
            f"and `memory_limit` is {readable(limit)}. Solving its layers may need far more, which "
            "is known only after tracing. Raise the limit, or pass fewer samples in "
            "`example_inputs` and `calibration`."
        )


def _largest_weight(model: nn.Module) -> int:
    adapters = ((module, find_adapter(module)) for module in model.modules())
    return max((a.weight(module).nbytes for module, a in adapters if a is not None), default=0)
