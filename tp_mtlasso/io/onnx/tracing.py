"""Trace a model into an ONNX graph whose initializers keep the names of the parameters."""

from __future__ import annotations

import json
import re
import sys
from contextlib import redirect_stderr
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ModelError, first_line
from tp_mtlasso.io.onnx.axes import Axes
from tp_mtlasso.io.onnx.initializers import REMOVALS
from tp_mtlasso.io.onnx.runtime import named_outputs
from tp_mtlasso.model.calling import call
from tp_mtlasso.model.libraries.transformers import exportable_experts
from tp_mtlasso.model.replacement.stand_ins import Removals
from tp_mtlasso.model.shape_caches import empty_shape_caches
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.attributes import overriding_attributes
from tp_mtlasso.utils.process import Muted, suppressing_warnings
from tp_mtlasso.utils.trees import tensors, with_tensors

if TYPE_CHECKING:
    import onnx_ir as ir


class _FlatModel(nn.Module):
    """A wrapper that gives any model a flat list of tensors as its input and as its output.

    The exporter accepts that form whatever the model's own signature is.
    """

    def __init__(self, signature: Signature, example: Any) -> None:
        super().__init__()
        self.model = signature.model
        self.training = False
        self._signature, self._example = signature, example

    def forward(self, flat: list[Tensor]) -> list[Tensor]:
        """Call the model on `flat`, nested like the example, and return its output's tensors."""
        output = call(self.model, with_tensors(self._example, flat), self._signature.forward_fn)
        # An output may be the same tensor as an input or another output. A copy can have its own
        # name in the graph.
        return [tensor.clone() for tensor in tensors(output)]


def trace(signature: Signature, example: Any, output: Any, axes: Axes) -> ir.Model:
    """Export the model with `torch.onnx` and return the cleaned-up ONNX model, in memory.

    Args:
        signature: The model, and how to call it.
        example: The batch to trace the model on.
        output: The model's output for a batch, from which the graph's outputs take their names.
        axes: The dynamic axes of each input tensor.

    Raises:
        ModelError: The exporter fails on the model.
    """
    # Without copies, the exporter would treat a tensor that is passed twice as a single input.
    flat = [t.clone(memory_format=torch.contiguous_format) for t in tensors(example)]
    try:
        # The lock in `suppressing_warnings` stops two exports from running at once. Standard error
        # is muted because a failed export prints its whole graph there.
        experts = overriding_attributes(exportable_experts(signature.model))
        muted = redirect_stderr(cast(Any, Muted(sys.stderr)))
        with suppressing_warnings(), muted, experts, tentatively(signature.model):
            empty_shape_caches(signature.model, lambda: signature(example))
            program = torch.onnx.export(
                _FlatModel(signature, example),
                (flat,),
                dynamic_shapes=(axes,),
                dynamo=True,
                optimize=False,  # Folding and merging weights would change the weight-decay cost.
                verbose=False,
            )
    except Exception as error:
        raise ModelError(_explain_failure(error.__cause__ or error, signature, example)) from error
    assert program is not None
    _resolve_casts(program.model)
    _drop_absent_biases(program.model.graph)
    _store_transposed(program.model.graph)
    _remove_unused_and_metadata(program.model)
    _name_values(program.model.graph, list(signature.inputs(example)), list(named_outputs(output)))
    if (removals := Removals.of(signature.model)).modules or removals.gaps:
        program.model.graph.metadata_props[REMOVALS] = json.dumps(asdict(removals))
    return program.model


def _explain_failure(cause: BaseException, signature: Signature, example: Any) -> str:
    """Return an error message that explains the exporter's exception and suggests a remedy."""
    names = list(signature.inputs(example))
    fixed_axes: dict[str, dict[int, None]] = {}
    for index, axis in re.findall(r"static shape .*\[(\d+)\]\.shape\[(\d+)\]", str(cause)):
        fixed_axes.setdefault(names[int(index)], {})[int(axis)] = None
    if fixed_axes:
        where = " and ".join(
            f"axis {a} of {name}" for name, axes in fixed_axes.items() for a in axes
        )
        return (
            f"Tracing fixed the size of {where}. Look in `forward` for a hard-coded size or a loop "
            "along it, and name every input that shares the axis in `dynamic_shapes`; or accept "
            f"a fixed size with `dynamic_shapes={fixed_axes}`."
        )
    return (
        f"torch.onnx cannot export this {type(signature.model).__name__} ({first_line(cause)}). "
        "`forward` must use operators that ONNX has, on weights that are not quantized, and not "
        "branch on the values of tensors."
    )


def _resolve_casts(model: ir.Model) -> None:
    """Replace each CastLike node by a Cast node, in place, wherever the target type is known.

    ONNX Runtime cannot constant-fold a CastLike. The exporter uses one to build a zero bias for a
    convolution that has none, which would keep the runtime from fusing that convolution with its
    BatchNorm and activation.
    """
    import onnx_ir as ir
    from onnx_ir.passes import common

    with suppressing_warnings():
        common.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    for node in model.graph.all_nodes():
        like = node.inputs[1] if node.op_type == "CastLike" else None
        if like is not None and like.dtype is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", like.dtype)


def _drop_absent_biases(graph: ir.Graph) -> None:
    """Remove the zero biases that the exporter adds to convolutions that have no bias.

    For a Conv3d, these zeros have the wrong shape.
    """
    for node in graph.all_nodes():
        bias = node.inputs[2] if node.op_type == "Conv" and len(node.inputs) > 2 else None
        if bias is not None and (producer := bias.producer()) and producer.op_type == "Expand":
            fill_value = producer.inputs[0]
            if (
                fill_value is not None
                and (cast_node := fill_value.producer())
                and cast_node.op_type.startswith("Cast")
            ):
                node.resize_inputs(2)


def _store_transposed(graph: ir.Graph) -> None:
    """Transpose the stored value of each weight that only Transpose nodes read, and bypass them.

    ONNX Runtime quantises a matrix product only if it reads its weight directly from an
    initializer.
    """
    import onnx_ir as ir

    for weight in graph.initializers.values():
        readers = weight.consumers()
        transposes = (
            n.op_type == "Transpose" and list(n.attributes["perm"].as_ints()) == [1, 0]
            for n in readers
        )
        if readers and all(transposes) and weight.const_value is not None:
            weight.const_value = ir.tensor(weight.const_value.numpy().T, name=weight.name)
            weight.shape = ir.Shape(weight.const_value.shape.numpy())
            for node in readers:
                node.outputs[0].replace_all_uses_with(weight)


def _remove_unused_and_metadata(model: ir.Model) -> None:
    """Remove the nodes that no output needs, and all metadata, from `model` in place.

    The metadata includes stack traces, which would reveal the user's paths and source code.
    """
    from onnx_ir.passes import common

    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)


def _name_values(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Give every value in the graph a unique name, in place.

    Initializers get the names of the model's tensors, and the graph's inputs and outputs get those
    in `inputs` and `outputs`. A name that is already taken gets a trailing underscore. Initializers
    have priority, and intermediate values come last.
    """
    initializers = list(graph.initializers.values())
    graph.initializers.clear()
    preferred = {value: str(value.name).removeprefix("model.") for value in initializers}
    preferred |= zip(graph.inputs, inputs, strict=True)
    preferred |= zip(graph.outputs, outputs, strict=True)
    for node in graph.all_nodes():
        preferred |= {v: v.name for v in node.outputs if v.name and v not in preferred}
    taken = set()
    for value, name in preferred.items():
        while name in taken:
            name += "_"
        taken.add(name)
        value.name = name
    for value in initializers:
        graph.register_initializer(value)
