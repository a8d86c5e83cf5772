"""Clocks that time the student relative to the dense model."""

from __future__ import annotations

import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from tp_mtlasso.compression.exporting import Exporter
from tp_mtlasso.compression.reconstruction.scoring import LatencyFn, ScoringOptions
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.errors import ArgumentError, FileError, ModelError
from tp_mtlasso.io.onnx.export import open_graph
from tp_mtlasso.io.onnx.latency import measure_shortest_times
from tp_mtlasso.io.onnx.module import OnnxModule
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.size import Widths
from tp_mtlasso.utils.arguments import as_number
from tp_mtlasso.utils.interruption.journal import time_once

if TYPE_CHECKING:
    import onnx_ir as ir

# The integer kernels compute this many output channels at once, on x86 and on Arm.
INT8_WIDTH_STEP = 16
_TIMING_ROUNDS = 15
# The models take turns for at least this long, so that all of them see a quiet moment.
_MIN_TIMING_SECONDS = 1.5


class Clock(ABC):
    """A way to time the student at any widths, as a share of the dense model's time.

    In a distributed run, every process uses the first process's times.

    Attributes:
        probes: The number of measurements that a search may spend on learning each layer's cost.
        noise: The noise of one measurement, as a share of the dense model's time.
        unevenness: How far one layer's time per unit of work may be from the others', as a share.
        multiple: The number of channels that the kernels process at once, or None if unknown.
        shares: The result of every measurement so far, by widths.
        make_graph: Returns the ONNX graph that is timed, of the student as it then is.
    """

    probes, noise, unevenness = 6, 0.02, 0.25
    multiple: int | None = None

    def __init__(self, exporter: Exporter, processes: Processes) -> None:
        self._exporter, self._student, self._processes = exporter, exporter.student, processes
        self.shares: dict[tuple[int, ...], float] = {}
        self.make_graph: Callable[[], ir.Model] = exporter.trace

    def time_share(self, widths: Widths) -> float:
        """Return the share of the dense model's time that a model of `widths` takes.

        Each widths array is timed once, and the student is left unchanged.
        """
        if (key := tuple(widths.tolist())) not in self.shares:
            name = f"widths {key}, int8: {self.make_graph != self._exporter.trace}"
            seconds = time_once(name, partial(self._time_widths, widths))
            dense, slim = self._processes.gather(seconds)[0]
            self.shares[key] = slim / dense
        return self.shares[key]

    def time_graphs(self, graphs: Sequence[ir.Model]) -> list[float]:
        """Return the seconds of the dense model's float32 graph, and then of each of `graphs`."""
        seconds = time_once(str(list(map(_outline, graphs))), partial(self._time_graphs, graphs))
        return self._processes.gather(seconds)[0]

    def _time_widths(self, widths: Widths) -> list[float]:
        """Return the seconds of the dense model, and of the student if it had these `widths`."""
        with tentatively(self._student.model):
            self._student.take_shape(widths)
            return self._time_student()

    def _time_student(self) -> list[float]:
        """Return the seconds of the dense model, and of the student in its current shape."""
        return self._time_graphs([self.make_graph()])

    @abstractmethod
    def _time_graphs(self, graphs: Sequence[ir.Model]) -> list[float]:
        """Do the work of `time_graphs` in this process."""


class FunctionClock(Clock):
    """A clock that times with the user's `latency_fn`.

    That function is given the torch model or, for int8, a module that runs the ONNX graph.
    """

    def __init__(self, exporter: Exporter, processes: Processes, latency_fn: LatencyFn) -> None:
        """Time the dense model as the baseline."""
        super().__init__(exporter, processes)
        self._latency_fn = latency_fn
        if exporter.int8:
            self.multiple, self._dense = INT8_WIDTH_STEP, self._time_graph(exporter.dense_graph)
            return
        self.probes, self.noise, self.unevenness = 48, 0.003, 1.0  # Nothing has to be exported.
        with tentatively(self._student.model):
            self._student.original.restore()
            self._dense = self._time_torch_model()

    def _time_student(self) -> list[float]:
        """Return the seconds of the dense model, and of the student in its current shape."""
        if self._exporter.int8:
            return super()._time_student()
        return [self._dense, self._time_torch_model()]

    def _time_graphs(self, graphs: Sequence[ir.Model]) -> list[float]:
        """Return the dense model's time, and then `latency_fn` of each graph."""
        return [self._dense, *map(self._time_graph, graphs)]

    def _time_graph(self, graph: ir.Model) -> float:
        """Return `latency_fn` of a module that runs `graph`."""
        return self._call(
            OnnxModule(open_graph(graph), self._exporter.signature, self._student.example)
        )

    def _time_torch_model(self) -> float:
        """Return `latency_fn` of the student, in the form in which the user would get it."""
        with self._student.transaction.lending_model() as model:
            return self._call(model)

    def _call(self, model: nn.Module) -> float:
        """Return `latency_fn(model)`. Raise `ArgumentError` unless it is positive and finite."""
        seconds = as_number("latency_fn", self._latency_fn(model))
        if not 0 < seconds < math.inf:
            raise ArgumentError(f"`latency_fn` must return a time above zero, not {seconds}.")
        return seconds


class OnnxClock(Clock):
    """A clock that times the graphs that would ship, in ONNX Runtime on the CPU."""

    def __init__(self, exporter: Exporter, processes: Processes, threads: int) -> None:
        """Export the dense model as the baseline, or raise `ModelError`."""
        super().__init__(exporter, processes)
        has_wide_vectors = torch.backends.cpu.get_cpu_capability() == "AVX512"
        self.multiple = INT8_WIDTH_STEP if exporter.int8 else 16 if has_wide_vectors else 8
        self._threads = threads
        try:
            self._dense = open_graph(exporter.dense_graph, threads)
        except (ModelError, FileError) as error:
            raise ModelError(
                f"The model cannot be timed in ONNX Runtime; pass a `latency_fn`. {error}"
            ) from error

    def _time_graphs(self, graphs: Sequence[ir.Model]) -> list[float]:
        """Run the dense graph and `graphs` in turns, and return the shortest time of each."""
        runtimes = [self._dense, *(open_graph(graph, self._threads) for graph in graphs)]
        inputs = self._exporter.signature.inputs(self._student.example)
        # One thread does all its work in ours, whose own time leaves out that of other programs.
        is_exact = self._threads == 1 and sys.platform != "win32"  # Windows counts it coarsely.
        timer = time.thread_time if is_exact else time.perf_counter
        return measure_shortest_times(runtimes, inputs, _TIMING_ROUNDS, _MIN_TIMING_SECONDS, timer)


def make_clock(exporter: Exporter, processes: Processes, options: ScoringOptions) -> Clock:
    """Return a clock that times with the user's `latency_fn`, or else in ONNX Runtime."""
    if options.latency_fn is None:
        return OnnxClock(exporter, processes, options.threads)
    return FunctionClock(exporter, processes, options.latency_fn)


def _outline(model: ir.Model) -> tuple[list[str], list[str]]:
    """Return what decides the time that a graph takes: its operators and its weights' shapes."""
    weights = model.graph.initializers.values()
    return [node.op_type for node in model.graph], [str(weight.shape) for weight in weights]
