"""Tracing the student into the ONNX graph that would ship, with the dynamic axes of its data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ModelError
from tp_mtlasso.io.onnx.axes import Axes, dynamic_axes, propose_dynamic_shapes
from tp_mtlasso.io.onnx.export import trace_with_axes
from tp_mtlasso.model.libraries.transformers import plain_attention_overrides
from tp_mtlasso.model.packing import finalise_modules, unpack
from tp_mtlasso.model.replacement.attention import Attention
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.attributes import overriding_attributes

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Exporter:
    """A tracer of the student in whatever shape it has. Each call leaves the student unchanged.

    Attributes:
        int8: Whether the graphs are to be quantised, and then run on the samples.
    """

    student: Student
    samples: Samples
    int8: bool

    @property
    def signature(self) -> Signature:
        """The student model, and how it is called."""
        return Signature(self.student.model, self.student.run.forward_fn)

    @property
    def axes(self) -> Axes:
        """The dynamic axes of the graphs' inputs."""
        return self._dense[1]

    @property
    def dense_graph(self) -> ir.Model:
        """The float32 graph of the dense model. It is traced once, and must not be edited."""
        return self._dense[0]

    @contextmanager
    def exportable_form(self) -> Iterator[None]:
        """Give the model, inside the block, the modules and the precision in which it is traced."""
        model = self.student.model
        with tentatively(model), transaction(model):
            finalise_modules(model)
            if self.int8:  # A layer can only be quantised if it is a module of its own.
                unpack(self.student.run, self.student.example, [Attention], ())
            with overriding_attributes(plain_attention_overrides(model) if self.int8 else ()):
                yield

    def trace(self, axes: Axes | None = None) -> ir.Model:
        """Return the float32 graph of the student as it now is, by default with `self.axes`."""
        axes = axes or self.axes
        with self.exportable_form():
            return trace_with_axes(self.signature, self.student.example, axes)

    @cached_property
    def _dense(self) -> tuple[ir.Model, Axes]:
        """The dense model's graph, with the most general axes that can be traced, and those axes.

        Raises:
            ModelError: The model cannot be exported.
        """
        signature, example = self.signature, self.student.example
        with tentatively(signature.model):
            self.student.original.restore()
            batches = self.samples.everything
            choices = [
                dynamic_axes(signature, example, shapes)
                for shapes in propose_dynamic_shapes(signature, example, batches)
            ]
            if not self.int8:  # A graph that is only timed need take no other size.
                choices.append([{} for _ in choices[0]])
            for axes in choices[:-1]:
                try:
                    return self.trace(axes), axes
                except ModelError:
                    continue
            return self.trace(choices[-1]), choices[-1]
