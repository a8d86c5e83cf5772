"""A finished int8 graph, which can be run and written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.io.onnx.axes import Axes, DynamicShapes, dynamic_axes
from tp_mtlasso.io.onnx.export import open_graph, write_graph
from tp_mtlasso.io.onnx.module import OnnxModule
from tp_mtlasso.model.calling import inference_state
from tp_mtlasso.utils.files import PathLike

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Int8File:
    """The int8 graph of a slim model.

    Attributes:
        graph: The ONNX model.
        float32_graph: The ONNX model that it was made from.
        axes: The dynamic axes of its inputs.
        precisions: How each linear and convolutional layer is computed, by the layer's name.
        signature: The torch model, and how it is called.
        example: The batch that the model was traced on.
        remake: Makes the same graph with other dynamic axes.
    """

    graph: ir.Model
    float32_graph: ir.Model
    axes: Axes
    precisions: Mapping[str, str]
    signature: Signature
    example: Any
    remake: Callable[[Axes], ir.Model]

    def open(self) -> OnnxModule:
        """Return a module that runs the graph."""
        return OnnxModule(open_graph(self.graph), self.signature, self.example)

    def write(self, path: PathLike, dynamic_shapes: DynamicShapes | None) -> Path:
        """Write the graph to `path`, and return that.

        With `dynamic_shapes`, the file has just those dynamic axes beside the batch's.
        """
        if dynamic_shapes is None:
            return write_graph(self.graph, path)
        with inference_state(self.signature.model):
            axes = dynamic_axes(self.signature, self.example, dynamic_shapes)
        return write_graph(self.graph if axes == self.axes else self.remake(axes), path)
