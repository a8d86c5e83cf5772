"""The memory that is spoken for, and whether each site fits in the rest."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.errors import MemoryLimitError
from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.memory.activations import Activations
from tp_mtlasso.memory.limit import HeapTrimmer
from tp_mtlasso.memory.shapes import HELD_OUT_ROWS, Shape
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.transaction import Transaction
from tp_mtlasso.regression.least_squares import MOST_COLUMNS
from tp_mtlasso.replacement.names import dense_name
from tp_mtlasso.utils.trees import tensors
from tp_mtlasso.utils.units import readable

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
        cls, edit: Transaction, activations: Activations, example: Any, samples: Samples
    ) -> Overhead:
        sizes = {name: parameter.nbytes for name, parameter in edit.model.named_parameters()}
        widened = sum(size for name, size in sizes.items() if dense_name(name) in edit.dtypes)
        widened -= edit.half.nbytes
        graph = 0 if edit.half else activations.graph * volume_of(example)
        data = sum(tensor.nbytes for tensor in tensors(samples.fit + samples.validation))
        data *= device_of(edit.model).type == "cpu"  # it waits there, whatever the device
        weights = _TRIAL_COPIES * sum(sizes.values())
        weights += _BALANCE_COPIES * _largest_weight(edit.model)
        return cls(
            widened + graph + data,
            weights + activations.backward * max(volume_of(example), volume_of(samples.probe)),
        )

    def check(self, limit: int, processes: Processes) -> None:
        """Refuse, before it is traced, a model that would not fit."""
        if (needed := max(processes.gather(self.held + self.passing))) > limit:
            raise MemoryLimitError(
                f"Tracing this model and trying cuts on it needs about {readable(1.01 * needed)}, "
                f"and `memory_limit` is {readable(limit)}. Solving its layers may need far more, "
                "which is known only after tracing. Raise the limit, or pass fewer samples in "
                "`example_inputs` and `calibration`."
            )


@dataclass(frozen=True)
class Load:
    """What a site takes, for each unit of a batch's volume."""

    site: Site
    rows: float
    live_bytes: float  # held by a pass that waits here


@dataclass(frozen=True)
class MemoryPlan:
    """How the limit is shared among the dense outputs, the waiting passes and the site in hand."""

    limit: int
    aim: int  # for the backward pass, where more memory would save no time
    heap: HeapTrimmer
    overhead: Overhead
    activations: Activations
    samples: Samples
    processes: Processes
    loads: Mapping[nn.Module, Load]
    layers: Sequence[HiddenLayer]

    @cached_property
    def for_outputs(self) -> int:
        each = 2 * self.activations.output  # other samples may give more than the probe
        return math.ceil(min(_OUTPUT_SHARE * self.limit, each * sum(self.samples.volumes)))

    @cached_property
    def for_sweeps(self) -> int:
        return int(self.limit - self.for_outputs - self._standing)

    def shape(self, site: Site, *, exact: bool = False, restoring: bool = False) -> Shape:
        """Of its regression. With `restoring`, the targets are its inputs and not its outputs."""
        weight = site.adapter.weight(site.module)
        groups, *taps, outputs = site.adapter.arranged(site.module, weight).shape
        features, density = math.prod(taps), self.loads[site.module].rows
        fit, aside = (math.ceil(density * volume) for volume in self.samples.total_volumes)
        outputs = features if restoring else outputs
        return Shape(groups, features, outputs, fit, min(aside, HELD_OUT_ROWS), exact)

    def gathering_bytes(self, site: Site, shape: Shape) -> float:
        """For one batch: a pass under way, its twin at the site, and the rows that they give."""
        volume, load = self.samples.largest_volume, self.loads[site.module]
        rows = min(load.rows * volume, shape.rows + shape.held_out)
        numbers = rows * shape.groups * (shape.features + 2 * shape.outputs)
        passes = (self.activations.forward + self.activations.growth * load.live_bytes) * volume
        return passes + (16 if shape.exact else 8) * numbers

    def can_factorise(self, site: Site) -> bool:
        shape = self.shape(site)
        needed = shape.working_bytes() + shape.factoring_bytes() + self.gathering_bytes(site, shape)
        return all(self.processes.gather(needed <= self.for_sweeps))

    def backward_parts(self, batch: Any, held: float = 0) -> Iterator[Any]:
        """`batch` in parts whose backward passes fit beside `held` bytes."""
        room = min(self.for_sweeps - held, self.aim)
        for part in self.samples.parts(batch, room / max(self.activations.backward, 1)):
            self.heap.make_room(self.activations.backward * volume_of(part))
            yield part

    def check(
        self, sites: Iterable[Site], restored: Collection[Site] = (), *, exact: bool = False
    ) -> None:
        """Refuse, before the work starts, to take on sites that would not fit."""
        choosing = {port.module for layer in self.layers for port in layer.consumers}
        shapes = {s: self.shape(s, exact=exact, restoring=s in restored) for s in sites}
        gathering = {s: self.gathering_bytes(s, shape) for s, shape in shapes.items()}
        working = {
            site: shape.working_bytes(choosing=site.module in choosing) + gathering[site]
            for site, shape in shapes.items()
        }
        if (site := max(working, key=working.__getitem__, default=None)) is None:
            return
        backward = self.activations.backward * self.samples.least_volume
        needed = (max(working[site], backward) + self._standing) / (1 - _OUTPUT_SHARE)
        parts = {
            self._standing: (
                "copies of the weights and the data",
                "use fewer samples in `calibration` and `example_inputs`",
            ),
            backward: ("a backward pass on one batch", "use smaller samples"),
            gathering[site]: ("the activations of one batch", "use fewer or smaller samples"),
            working[site] - gathering[site]: (
                f"refitting {site.name!r} ({shapes[site]})",
                f"use fewer or smaller samples, or {self._sparing(site)}",
            ),
        }
        needed, (cause, remedy) = max(self.processes.gather((needed, parts[max(parts)])))
        if needed > self.limit:
            raise MemoryLimitError(
                f"The work needs about {readable(1.01 * needed)}, and `memory_limit` is "
                f"{readable(self.limit)}. The largest part is for {cause}. Raise the limit, or "
                f"{remedy}."
            )

    def check_training(self, state: float) -> None:
        """`state` is the bytes that an optimizer holds."""
        passes = (self.activations.backward + self.activations.forward) * self.samples.least_volume
        needed = (self._standing + state + passes) / (1 - _OUTPUT_SHARE)
        if (needed := max(self.processes.gather(needed))) > self.limit:
            raise MemoryLimitError(
                f"Recovery needs about {readable(1.01 * needed)}, and `memory_limit` is "
                f"{readable(self.limit)}. Raise the limit, or leave `recover` out."
            )

    def _sparing(self, site: Site) -> str:
        """What to do so that `site` is not refitted."""
        feeding = [x.name for x in self.layers if any(p.module is site.module for p in x.consumers)]
        ignoring = f"put {', '.join(map(repr, feeding))} in `ignored_layers` and "
        return f"{ignoring if feeding else ''}pass repair=False"

    @cached_property
    def _standing(self) -> float:
        """What is held throughout: the overhead, weights, influence, and choices that wait."""
        loads = self.loads
        weights = sum(load.site.adapter.weight(module).nbytes for module, load in loads.items())
        positions = sum(load.rows for load in loads.values()) * sum(self.samples.volumes)
        total = self.overhead.held + _WEIGHT_COPIES * weights + 4 * positions
        # Rebalancing holds a square in double precision for each weight between two layers.
        leaving = {p.module: p.size for x in self.layers if x.homogeneous for p in x.consumers}
        entering = [port for layer in self.layers for port in layer.source_ports]
        total += 8 * sum(port.size * leaving.get(port.module, 0) for port in entering)
        for layer in self.layers:
            for port in layer.consumers if layer.chooses_early else ():
                shape = self.shape(loads[port.module].site)
                columns = min(port.columns.numel(), max(shape.rows, MOST_COLUMNS))
                total += 12 * shape.groups * columns * (columns + shape.outputs)
        return total


def _largest_weight(model: nn.Module) -> int:
    adapters = ((module, find_adapter(module)) for module in model.modules())
    return max((a.weight(module).nbytes for module, a in adapters if a is not None), default=0)
