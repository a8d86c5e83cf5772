"""Giving a candidate its int8 file, so that it is judged and timed as that file."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.exporting import Exporter
from tp_mtlasso.compression.int8.conversion import Conversion
from tp_mtlasso.compression.int8.statistics import covariance_bytes
from tp_mtlasso.compression.int8.tuning import TUNING
from tp_mtlasso.compression.int8.units import Precision
from tp_mtlasso.compression.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.errors import FileError, ModelError
from tp_mtlasso.io.onnx.axes import Axes
from tp_mtlasso.io.onnx.int8.file import Int8File
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.numerics.quantization.trade_off import Preference
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.sites import Site

# Converting holds the dense graph, the slim one in both precisions, and a session of each.
_WEIGHT_COPIES = 4
_COVARIANCE_COPIES = 3  # A layer's covariance is scaled, and then reordered and factorised.


@dataclass(frozen=True)
class Quantizer:
    """A maker of int8 files. Each call leaves the student model unchanged."""

    student: Student
    calibration: Calibration
    validation: Validation
    exporter: Exporter

    def check(self) -> None:
        """Raise, before the search, if the model cannot be exported or int8 would not fit."""
        if any(p.dtype == torch.float64 for p in self.student.model.parameters()):
            raise ModelError(
                "Int8 needs a model in float32 or half precision, and this one is in float64. "
                "Call `model.float()`, and convert its inputs likewise."
            )
        self.calibration.memory.check_quantization(self._reserved_bytes)
        try:
            _ = self.exporter.dense_graph
        except ModelError as error:
            raise ModelError(f"Int8 needs a model that ONNX can express. {error}") from error

    def quantize(
        self,
        candidate: Candidate,
        *,
        max_error: float = math.inf,
        harmless_error: float = 0.0,
        like: Int8File | None = None,
    ) -> Candidate:
        """Return `candidate` with an int8 file, and with that file's distance from the teacher.

        Args:
            candidate: The slim model, whose weights are final.
            max_error: The most signal error that int8 may be predicted to add.
            harmless_error: A signal error of int8 that is worth no time to lower.
            like: A file whose layers' precisions to use, in place of choosing them anew.
        """
        exporter, student = self.exporter, self.student
        preference = self._find_preference(candidate, max_error, harmless_error)
        state = student.original if candidate.is_dense else candidate.state
        with tentatively(student.model):
            state.restore()
            exact = exporter.dense_graph if candidate.is_dense else exporter.trace()
            graph, precisions = self._convert(exact, preference, like.precisions if like else None)

        def remake(axes: Axes) -> ir.Model:
            # The user's model may since have been rebalanced, which would change the rounding.
            with tentatively(student.model):
                state.restore()
                return self._convert(exporter.trace(axes), preference, precisions)[0]

        file = Int8File(
            graph, exact, exporter.axes, precisions, exporter.signature, student.example, remake
        )
        quantized = replace(candidate, file=file, speedup=None, score=None)
        try:
            return measure_candidate(quantized, student, self.validation)
        except FileError as error:
            raise ModelError(f"The int8 file does not run, so leave `int8` out. {error}") from error

    def draft(self, like: Int8File) -> ir.Model:
        """Return an int8 graph of the student as it now is, which is good for timing only.

        Its layers have the precisions of the same or similar layers in the file `like`.
        """
        graph, example = self.exporter.trace(), self.student.example
        with self.exporter.exportable_form():
            conversion = Conversion(graph, self.calibration, example, [example])
            conversion.finish(_look_up_in(like.precisions), free_bytes=None)
        return graph

    def _find_preference(
        self, candidate: Candidate, max_error: float, harmless_error: float
    ) -> Preference:
        """Return how much time a lower error of int8 is worth, in this task and this candidate."""
        schema, cut_error = self.calibration.schema, candidate.distance.signal_error
        task = schema.describe(next(iter(schema.outputs), "")).task_name
        return Preference(
            TUNING.prices.get(task, TUNING.default_price),
            max(TUNING.negligible_error, harmless_error),
            max_error,
            cut_error if math.isfinite(cut_error) else 0.0,
        )

    def _convert(
        self, exact: ir.Model, preference: Preference, given: Mapping[str, str] | None
    ) -> tuple[ir.Model, dict[str, str]]:
        """Return an int8 copy of the student's float32 graph, and the precision of each layer."""
        calibration, graph = self.calibration, exact.clone()
        # Every rank converts its own copy, so they must all use the same samples and times.
        batches = _from_first_rank(calibration, calibration.samples.fit)
        with self.exporter.exportable_form():
            conversion = Conversion(graph, calibration, self.student.example, batches)
            chosen = _from_first_rank(calibration, conversion.choose_precisions(preference))
            precision_of = chosen.__getitem__ if given is None else _look_up_in(given)
            conversion.finish(precision_of, calibration.memory.for_sweeps - self._reserved_bytes)
        return graph, {name: precision_of(name).value for name in chosen}

    @cached_property
    def _reserved_bytes(self) -> int:
        """The memory that a conversion needs if it gathers one covariance at a time."""
        with tentatively(self.student.model):
            self.student.original.restore()
            modules = self.student.model.named_modules()
            sites = [Site(name, module) for name, module in modules if find_adapter(module)]
            weights = sum(4 * parameter.numel() for parameter in self.student.model.parameters())
            largest = max(map(covariance_bytes, sites), default=0)
        return _WEIGHT_COPIES * weights + _COVARIANCE_COPIES * largest


def _from_first_rank(calibration: Calibration, value: Any) -> Any:
    """Return the first process's `value` in every process."""
    processes = calibration.processes
    return processes.gather(None if processes.rank else value)[0]


def _look_up_in(precisions: Mapping[str, str]) -> Callable[[str], Precision]:
    """Return a function that gives a layer the precision that it, or layers like it, had before.

    A low-rank factor counts as the layer that it came from. Removing blocks renumbers the others,
    so a name that is new gets the commonest precision of the names that differ only in numbers.
    """

    def kind_of(name: str) -> str:
        return re.sub(r"\d+", "", dense_name(name))

    def look_up(name: str) -> Precision:
        similar = Counter(x for other, x in precisions.items() if kind_of(other) == kind_of(name))
        usual = max(similar, key=similar.__getitem__, default=Precision.INT8.value)
        return Precision(precisions.get(name, precisions.get(dense_name(name), usual)))

    return look_up
