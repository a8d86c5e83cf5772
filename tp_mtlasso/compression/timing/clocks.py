"""Clocks that time the student relative to the dense model."""

import math
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

import torch

from tp_mtlasso.compression.reconstruction.scoring import LatencyFn
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError, FileError, ModelError
from tp_mtlasso.io.onnx.axes import Axes
from tp_mtlasso.io.onnx.export import save_graph
from tp_mtlasso.io.onnx.latency import measure_shortest_times
from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.io.onnx.tracing import trace
from tp_mtlasso.model.replacement.unpacked import repack
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.size import Widths
from tp_mtlasso.utils.arguments import as_number
from tp_mtlasso.utils.trees import tensors

_TIMING_ROUNDS = 15
# The two models take turns for at least this long, so that both see a quiet moment.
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
    """

    probes: int
    noise: float
    unevenness: float
    multiple: int | None = None

    def __init__(self, student: Student, processes: Processes) -> None:
        self._student, self._processes = student, processes
        self.shares: dict[tuple[int, ...], float] = {}

    def time_share(self, widths: Widths) -> float:
        """Return the share of the dense model's time that a model of `widths` takes.

        Each widths array is timed once, and the student is left unchanged.
        """
        if (key := tuple(widths.tolist())) not in self.shares:
            with tentatively(self._student.model):
                self._student.take_shape(widths)
                self.shares[key] = self._processes.gather(self._measure_share())[0]
        return self.shares[key]

    @abstractmethod
    def _measure_share(self) -> float:
        """Time the student in its current shape, and return its share of the dense time."""


class FunctionClock(Clock):
    """A clock that times models with the user's `latency_fn`."""

    probes, noise, unevenness = 48, 0.003, 1.0

    def __init__(self, student: Student, processes: Processes, latency_fn: LatencyFn) -> None:
        """Time the student, which must still be dense, as the baseline."""
        super().__init__(student, processes)
        self._latency_fn = latency_fn
        self._dense = self._measure_seconds()

    def _measure_share(self) -> float:
        """Return `latency_fn` of the current student divided by that of the dense model."""
        return self._measure_seconds() / self._dense

    def _measure_seconds(self) -> float:
        """Return `latency_fn` of the current student. Raise unless it is positive and finite."""
        with self._student.transaction.lending_model() as model:
            seconds = as_number("latency_fn", self._latency_fn(model))
        if not 0 < seconds < math.inf:
            raise ArgumentError(f"`latency_fn` must return a time above zero, not {seconds}.")
        return seconds


class OnnxClock(Clock):
    """A clock that times exported models in ONNX Runtime.

    It uses one thread, since times on several threads vary with the machine's load.
    """

    probes, noise, unevenness = 6, 0.02, 0.25

    def __init__(self, student: Student, processes: Processes) -> None:
        """Export the still dense student as the baseline, or raise `ModelError`."""
        super().__init__(student, processes)
        self.multiple = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
        self._signature = Signature(student.model, student.run.forward_fn)
        try:
            self._dense = self._export_student()
        except (ModelError, FileError) as error:
            raise ModelError(
                f"The model cannot be timed in ONNX Runtime; pass a `latency_fn`. {error}"
            ) from error

    def _measure_share(self) -> float:
        """Export the current student, and return its shortest time over the dense model's."""
        inputs = self._signature.inputs(self._student.example)
        dense, slim = measure_shortest_times(
            [self._dense, self._export_student()], inputs, _TIMING_ROUNDS, _MIN_TIMING_SECONDS
        )
        return slim / dense

    def _export_student(self) -> Runtime:
        """Export the current student to ONNX, and return a single-threaded session for it."""
        example = self._student.example
        fixed: Axes = [{} for _ in tensors(example)]  # Fixed axes halve the export time.
        with tempfile.TemporaryDirectory() as folder, tentatively(self._student.model):
            repack(self._student.model)
            graph = trace(self._signature, example, self._signature(example), fixed)
            save_graph(graph, path := Path(folder, "model.onnx"))
            return Runtime(path, threads=1)


def make_clock(student: Student, processes: Processes, latency_fn: LatencyFn | None) -> Clock:
    """Return a clock that times the student with `latency_fn`, or else in ONNX Runtime."""
    if latency_fn is None:
        return OnnxClock(student, processes)
    return FunctionClock(student, processes, latency_fn)
