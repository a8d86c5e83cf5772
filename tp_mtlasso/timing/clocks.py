"""Timing the student against the dense model."""

import math
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

import torch

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError, FileError, ModelError
from tp_mtlasso.export.onnx.axes import Axes
from tp_mtlasso.export.onnx.export import save_graph
from tp_mtlasso.export.onnx.latency import least_times
from tp_mtlasso.export.onnx.runtime import Runtime
from tp_mtlasso.export.onnx.tracing import trace
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.reconstruction.scoring import LatencyFn
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.replacement.unpacked import pack
from tp_mtlasso.size.size import Widths
from tp_mtlasso.utils.arguments import as_number
from tp_mtlasso.utils.trees import tensors

_ROUNDS = 15
_SECONDS = 1.5  # of taking turns at least, so that both models see a quiet moment


class Clock(ABC):
    """All ranks go by the first one's times."""

    probes: int  # the measurements that a search may spend on learning what each layer costs
    noise: float  # of a measurement, as a share of the dense model's time
    unevenness: float  # how far a layer's rate may be from the others', as a share of those
    multiple: int | None = None  # of channels that its kernels work in, if that is known

    def __init__(self, student: Student, processes: Processes) -> None:
        self._student, self._processes = student, processes
        self.shares: dict[tuple[int, ...], float] = {}

    def share(self, widths: Widths) -> float:
        """Of the dense model's time, that a model of these widths takes."""
        if (key := tuple(widths.tolist())) not in self.shares:
            with tentatively(self._student.model):
                self._student.take_shape(widths)
                self.shares[key] = self._processes.gather(self._share())[0]
        return self.shares[key]

    @abstractmethod
    def _share(self) -> float:
        """Of the student as it stands."""


class FunctionClock(Clock):
    """The user's `latency_fn`."""

    probes, noise, unevenness = 48, 0.003, 1.0

    def __init__(self, student: Student, processes: Processes, latency_fn: LatencyFn) -> None:
        super().__init__(student, processes)
        self._latency_fn = latency_fn
        self._dense = self._seconds()

    def _share(self) -> float:
        return self._seconds() / self._dense

    def _seconds(self) -> float:
        with self._student.edit.lent() as model:
            seconds = as_number("latency_fn", self._latency_fn(model))
        if not 0 < seconds < math.inf:
            raise ArgumentError(f"`latency_fn` must return a time above zero, not {seconds}.")
        return seconds


class OnnxClock(Clock):
    """ONNX Runtime on one thread, since the times of several swing with the machine's load."""

    probes, noise, unevenness = 6, 0.02, 0.25

    def __init__(self, student: Student, processes: Processes) -> None:
        super().__init__(student, processes)
        self.multiple = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
        self._signature = Signature(student.model, student.run.forward_fn)
        try:
            self._dense = self._exported()
        except (ModelError, FileError) as error:
            raise ModelError(
                f"The model cannot be timed in ONNX Runtime; pass a `latency_fn`. {error}"
            ) from error

    def _share(self) -> float:
        inputs = self._signature.inputs(self._student.example)
        dense, slim = least_times([self._dense, self._exported()], inputs, _ROUNDS, _SECONDS)
        return slim / dense

    def _exported(self) -> Runtime:
        example = self._student.example
        fixed: Axes = [{} for _ in tensors(example)]  # which halves the time of an export
        with tempfile.TemporaryDirectory() as folder, tentatively(self._student.model):
            pack(self._student.model)
            graph = trace(self._signature, example, self._signature(example), fixed)
            save_graph(graph, path := Path(folder, "model.onnx"))
            return Runtime(path, threads=1)


def make_clock(student: Student, processes: Processes, latency_fn: LatencyFn | None) -> Clock:
    """Return a clock that times the student with `latency_fn`, or else in ONNX Runtime."""
    if latency_fn is None:
        return OnnxClock(student, processes)
    return FunctionClock(student, processes, latency_fn)
