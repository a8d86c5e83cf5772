"""Turning a candidate into what would ship, which may be an int8 file, and timing that."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tp_mtlasso.compression.exporting import Exporter
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Reconstructor
from tp_mtlasso.compression.reconstruction.scoring import ScoringOptions
from tp_mtlasso.compression.timing.clocks import Clock, make_clock
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.io.onnx.export import count_weight_bytes
from tp_mtlasso.io.onnx.int8.file import Int8File
from tp_mtlasso.model.libraries.transformers import is_text_generator

if TYPE_CHECKING:
    from tp_mtlasso.compression.int8.quantizer import Quantizer

MIN_GAIN = 1.05  # A smaller gain in speed is within the noise of timing.


@dataclass(frozen=True)
class FileMeasurement:
    """The speed and the size of one ONNX file.

    Attributes:
        model: Which file it is: "dense", "slim" or "slim int8".
        milliseconds: The shortest time that the example batch took.
        speedup: How many times as fast the file is as the dense float32 one.
        megabytes: The size of its weights.
    """

    model: str
    milliseconds: float
    speedup: float
    megabytes: float


@dataclass
class Shipper:
    """What a search uses to quantise and to time candidates. Nothing is exported until it must be.

    Attributes:
        quantizer: Makes int8 files. It is None if what ships is the float32 model.
        max_int8_error: The most signal error that int8 may be predicted to add to any candidate.
    """

    exporter: Exporter
    quantizer: Quantizer | None
    reconstructor: Reconstructor
    processes: Processes
    options: ScoringOptions
    max_int8_error: float = math.inf

    @cached_property
    def clock(self) -> Clock:
        """The clock that times any widths, with int8 if that is what ships."""
        clock = make_clock(self.exporter, self.processes, self.options)
        if (quantizer := self.quantizer) is not None:
            clock.make_graph = lambda: quantizer.draft(like=self.dense_file)
        return clock

    @cached_property
    def uncut(self) -> Candidate:
        """The dense model as it would ship, with its measured speed-up."""
        return self.time(self.quantize(self.reconstructor.dense_candidate()))

    @property
    def dense_file(self) -> Int8File:
        """The dense model's int8 file, whose precisions stand in when other widths are timed."""
        assert self.uncut.file is not None
        return self.uncut.file

    def quantize(
        self, candidate: Candidate, *, max_error: float = math.inf, like: Int8File | None = None
    ) -> Candidate:
        """Return `candidate` with its int8 file, if one is wanted and it has none yet.

        The keywords are those of `Quantizer.quantize`.
        """
        if self.quantizer is None or candidate.file is not None:
            return candidate
        max_error = min(max_error, self.max_int8_error)
        return self.quantizer.quantize(candidate, max_error=max_error, like=like)

    def give_up_int8(self) -> None:
        """Ship the float32 model from now on, because int8 does not pay."""
        self.quantizer, self.clock.make_graph = None, self.exporter.trace

    def time(self, candidate: Candidate) -> Candidate:
        """Return `candidate` with the measured speed-up of its int8 file, or else of its widths."""
        if candidate.speedup is not None:
            return candidate
        if candidate.file is not None:
            dense, slim = self.clock.time_graphs([candidate.file.graph])
            return replace(candidate, speedup=dense / slim)
        if candidate.is_dense:
            return replace(candidate, speedup=1.0)
        widths = candidate.widths(self.exporter.student)
        return replace(candidate, speedup=1 / self.clock.time_share(widths))

    def describe_timing(self) -> str:
        """Return how the times are measured, as a phrase such as "by `latency_fn`"."""
        if self.options.latency_fn is not None:
            return "by `latency_fn`"
        import onnxruntime

        timing = (
            f"in ONNX Runtime {onnxruntime.__version__}, on {self.options.threads} CPU thread(s), "
            f"at a batch size of {count_samples(self.exporter.student.example)}"
        )
        if is_text_generator(self.exporter.student.model):
            return f"{timing}. That is for reading a prompt, and not for generating tokens"
        return timing

    def compare_files(self, candidate: Candidate) -> tuple[FileMeasurement, ...]:
        """Measure the dense file and the candidate's two files, if it has an int8 one."""
        if candidate.file is None:
            return ()
        assert candidate.speedup is not None
        dense, exact = self.exporter.dense_graph, candidate.file.float32_graph
        seconds = self.clock.time_graphs([] if exact is dense else [exact])
        speedups = 1.0, seconds[0] / seconds[-1], candidate.speedup
        graphs = {"dense": dense, "slim": exact, "slim int8": candidate.file.graph}
        return tuple(
            FileMeasurement(name, 1e3 * seconds[0] / x, x, count_weight_bytes(graph) / 1e6)
            for (name, graph), x in zip(graphs.items(), speedups, strict=True)
        )
