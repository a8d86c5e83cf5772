"""Estimate the memory that a pruning step needs, and check that each part of it fits the limit.

A site is a linear or convolutional layer that is refitted by a regression. A sweep refits the sites
in order. A batch's volume is its number of input elements, as `volume_of` counts them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from tp_mtlasso.calibration.memory.activations import Activations
from tp_mtlasso.calibration.memory.limit import HeapTrimmer
from tp_mtlasso.calibration.memory.shapes import RegressionShape
from tp_mtlasso.calibration.memory.tuning import TUNING
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.errors import MemoryLimitError
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.model.transaction import Transaction
from tp_mtlasso.numerics.regression.tuning import TUNING as REGRESSION_TUNING
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.utils.trees import tensors
from tp_mtlasso.utils.units import format_bytes

# A sweep keeps three copies of each weight: the rebalanced one, the refitted one, and either the
# best so far or the one that is being cut.
_WEIGHT_COPIES = 3
# A trial cut keeps a masked copy and a cut copy of all parameters.
_TRIAL_COPIES = 2
# Rebalancing needs this multiple of the largest weight, whose squares it holds in double precision.
_BALANCE_COPIES = 4


@dataclass(frozen=True)
class Overhead:
    """The memory, in bytes, that working on a model takes before any layer is refitted.

    Attributes:
        persistent: What is needed throughout: weights that were converted from half precision, the
            autograd graph of the example, and the batches.
        transient: What is needed only during the trial cuts and rebalancing.
    """

    persistent: float
    transient: float

    @classmethod
    def of(
        cls, transaction: Transaction, activations: Activations, example: Any, samples: Samples
    ) -> Overhead:
        """Estimate the overhead from the sizes of the model's weights, activations and data."""
        sizes = {name: parameter.nbytes for name, parameter in transaction.model.named_parameters()}
        widened = sum(
            size for name, size in sizes.items() if dense_name(name) in transaction.dtypes
        )
        widened -= transaction.half.nbytes
        graph = 0 if transaction.half else activations.graph * volume_of(example)
        data = sum(tensor.nbytes for tensor in tensors(samples.everything))
        if device_of(transaction.model).type != "cpu":
            data = 0  # The batches are stored on the CPU, so they take none of the device's memory.
        weights = _TRIAL_COPIES * sum(sizes.values())
        weights += _BALANCE_COPIES * _largest_weight_bytes(transaction.model)
        return cls(
            widened + graph + data,
            weights + activations.backward * max(volume_of(example), volume_of(samples.probe)),
        )

    def check(self, limit: int, processes: Processes) -> None:
        """Raise `MemoryLimitError` if tracing and trial cuts would exceed `limit` bytes."""
        if (needed := max(processes.gather(self.persistent + self.transient))) > limit:
            raise MemoryLimitError(
                f"Tracing this model and trying cuts on it needs about "
                f"{format_bytes(1.01 * needed)}, and `memory_limit` is {format_bytes(limit)}. "
                "Solving its layers may need far more, "
                "which is known only after tracing. Raise the limit, or pass fewer samples in "
                "`example_inputs` and `calibration`."
            )


@dataclass(frozen=True)
class Load:
    """The work and memory at one layer (site), for each input element of a batch.

    Attributes:
        rows: The output positions of the layer, each of which can be a row of its regression.
        live_bytes: The bytes that a forward pass keeps alive while it is paused at the layer.
    """

    site: Site
    rows: float
    live_bytes: float


@dataclass(frozen=True)
class MemoryPlan:
    """The division of the memory limit among cached outputs, paused passes and the current refit.

    Attributes:
        limit: The memory limit, in bytes.
        backward_budget: The most bytes that a backward pass should use, since more would save no
            time. It is at most `limit`.
        loads: The load at each site, by its module.
        layers: The hidden layers that may be cut.
    """

    limit: int
    backward_budget: int
    heap: HeapTrimmer
    overhead: Overhead
    activations: Activations
    samples: Samples
    processes: Processes
    loads: Mapping[nn.Module, Load]
    layers: Sequence[HiddenLayer]

    @cached_property
    def for_outputs(self) -> int:
        """The bytes that are reserved for caching the dense model's outputs."""
        each = 2 * self.activations.output  # Other samples may give larger outputs than the probe.
        most = TUNING.max_output_cache_share * self.limit
        return math.ceil(min(most, each * sum(self.samples.volumes)))

    @cached_property
    def for_sweeps(self) -> int:
        """The bytes that are available for paused forward passes and for refitting one layer."""
        return int(self.limit - self.for_outputs - self._persistent_bytes)

    def regression_shape(
        self, site: Site, *, exact: bool = False, restoring: bool = False
    ) -> RegressionShape:
        """Return the dimensions of the regression that refits the layer `site`.

        With `exact`, every position is a row. With `restoring`, the regression predicts the input
        that the layer has in the dense model from its input in the slim one, and not its output.
        """
        weight = site.adapter.weight(site.module)
        groups, *taps, outputs = site.adapter.arranged(site.module, weight).shape
        features = math.prod(taps)
        density = self.loads[site.module].rows
        fit, held_out = (math.ceil(density * volume) for volume in self.samples.total_volumes)
        outputs = features if restoring else outputs
        return RegressionShape(
            groups, features, outputs, fit, min(held_out, TUNING.max_held_out_rows), exact
        )

    def gathering_bytes(self, site: Site, shape: RegressionShape) -> float:
        """Return the bytes needed to collect one batch's regression rows at the layer `site`.

        That covers one running forward pass, the other model's pass paused at the layer, and the
        rows.
        """
        volume, load = self.samples.largest_volume, self.loads[site.module]
        rows = min(load.rows * volume, shape.rows + shape.held_out_rows)
        numbers = rows * shape.groups * (shape.features + 2 * shape.outputs)
        passes = (self.activations.forward + self.activations.growth * load.live_bytes) * volume
        return passes + (16 if shape.exact else 8) * numbers

    def can_factorise(self, site: Site) -> bool:
        """Return whether every process has enough memory to factorise the layer `site`."""
        shape = self.regression_shape(site)
        needed = shape.working_bytes() + shape.factoring_bytes() + self.gathering_bytes(site, shape)
        return all(self.processes.gather(needed <= self.for_sweeps))

    def backward_parts(self, batch: Any, reserved: float = 0) -> Iterator[Any]:
        """Yield `batch` in parts that are small enough for a backward pass to fit in memory.

        `reserved` is the number of bytes that the caller needs for other things at the same time.
        """
        room = min(self.for_sweeps - reserved, self.backward_budget)
        for part in self.samples.split_batch(batch, room / max(self.activations.backward, 1)):
            self.heap.make_room(self.activations.backward * volume_of(part))
            yield part

    def check(
        self, sites: Iterable[Site], restored: Collection[Site] = (), *, exact: bool = False
    ) -> None:
        """Raise `MemoryLimitError` if refitting any layer in `sites` would exceed the limit.

        The message names the largest use of memory, and how to reduce it.

        Args:
            restored: The sites whose regression targets are their inputs and not their outputs.
            exact: Whether the regressions use every position, in double precision.
        """
        choosing = {port.module for layer in self.layers for port in layer.consumers}
        shapes = {s: self.regression_shape(s, exact=exact, restoring=s in restored) for s in sites}
        gathering = {s: self.gathering_bytes(s, shape) for s, shape in shapes.items()}
        working = {
            site: shape.working_bytes(choosing=site.module in choosing) + gathering[site]
            for site, shape in shapes.items()
        }
        if (site := max(working, key=working.__getitem__, default=None)) is None:
            return
        backward = self.activations.backward * self.samples.least_volume
        usable_share = 1 - TUNING.max_output_cache_share
        needed = (max(working[site], backward) + self._persistent_bytes) / usable_share
        # This maps the size of each use of memory to its description and a way to reduce it.
        parts = {
            self._persistent_bytes: (
                "copies of the weights and the data",
                "use fewer samples in `calibration` and `example_inputs`",
            ),
            backward: ("a backward pass on one batch", "use smaller samples"),
            gathering[site]: ("the activations of one batch", "use fewer or smaller samples"),
            working[site] - gathering[site]: (
                f"refitting {site.name!r} ({shapes[site]})",
                f"use fewer or smaller samples, or {self._advice_to_skip(site)}",
            ),
        }
        needed, (cause, remedy) = max(self.processes.gather((needed, parts[max(parts)])))
        if needed > self.limit:
            raise MemoryLimitError(
                f"The work needs about {format_bytes(1.01 * needed)}, and `memory_limit` is "
                f"{format_bytes(self.limit)}. The largest part is for {cause}. Raise the limit, or "
                f"{remedy}."
            )

    def check_training(self, optimizer_bytes: float) -> None:
        """Raise `MemoryLimitError` if training would not fit, given the optimizer's bytes."""
        self._check_stage("Recovery", "recover", optimizer_bytes)

    def check_quantization(self, conversion_bytes: float) -> None:
        """Raise `MemoryLimitError` if making an int8 file would not fit, given its own bytes."""
        self._check_stage("Making the int8 file", "int8", conversion_bytes)

    def _check_stage(self, stage: str, keyword: str, own_bytes: float) -> None:
        """Raise `MemoryLimitError` if a stage's `own_bytes` do not fit beside a backward pass."""
        passes = (self.activations.backward + self.activations.forward) * self.samples.least_volume
        needed = (self._persistent_bytes + own_bytes + passes) / (1 - TUNING.max_output_cache_share)
        if (needed := max(self.processes.gather(needed))) > self.limit:
            raise MemoryLimitError(
                f"{stage} needs about {format_bytes(1.01 * needed)}, and `memory_limit` is "
                f"{format_bytes(self.limit)}. Raise the limit, or leave `{keyword}` out."
            )

    def _advice_to_skip(self, site: Site) -> str:
        """Return advice, for an error message, on the arguments that stop `site` being refitted."""
        feeding = [x.name for x in self.layers if any(p.module is site.module for p in x.consumers)]
        ignoring = f"put {', '.join(map(repr, feeding))} in `ignored_layers` and "
        return f"{ignoring if feeding else ''}pass repair=False"

    @cached_property
    def _persistent_bytes(self) -> float:
        """The bytes that stay in use throughout a sweep over the layers.

        That covers the overhead, copies of the weights, the influence of each position, the tables
        for rebalancing, and the regressions of hidden layers whose choice of neurons is pending.
        """
        loads = self.loads
        weights = sum(load.site.adapter.weight(module).nbytes for module, load in loads.items())
        positions = sum(load.rows for load in loads.values()) * sum(self.samples.volumes)
        total = self.overhead.persistent + _WEIGHT_COPIES * weights + 4 * positions
        # Rebalancing holds a square in double precision for each weight between two layers.
        leaving = {p.module: p.size for x in self.layers if x.homogeneous for p in x.consumers}
        entering = [port for layer in self.layers for port in layer.source_ports]
        total += 8 * sum(port.size * leaving.get(port.module, 0) for port in entering)
        for layer in self.layers:
            for port in layer.consumers if layer.chooses_early else ():
                shape = self.regression_shape(loads[port.module].site)
                columns = min(
                    port.columns.numel(), max(shape.rows, REGRESSION_TUNING.max_selection_features)
                )
                total += 12 * shape.groups * columns * (columns + shape.outputs)
        return total


def _largest_weight_bytes(model: nn.Module) -> int:
    """Return the size in bytes of the largest weight of any linear or convolutional layer."""
    adapters = ((module, find_adapter(module)) for module in model.modules())
    return max((a.weight(module).nbytes for module, a in adapters if a is not None), default=0)
