"""From a model to an ONNX graph whose initializers are its parameters, name for name."""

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
from tp_mtlasso.export.onnx.axes import Axes
from tp_mtlasso.export.onnx.initializers import REMOVALS
from tp_mtlasso.export.onnx.runtime import named_outputs
from tp_mtlasso.libraries.transformers import exportable_experts
from tp_mtlasso.model.calling import call, switched
from tp_mtlasso.replacement.stand_ins import Removals
from tp_mtlasso.utils.process import Muted, quietly
from tp_mtlasso.utils.trees import tensors, with_tensors

if TYPE_CHECKING:
    import onnx_ir as ir


class _Flat(nn.Module):
    """The model with a list of tensors in and out, which the exporter takes for any signature."""

    def __init__(self, signature: Signature, example: Any) -> None:
        super().__init__()
        self.model = signature.model
        self.training = False
        self._signature, self._example = signature, example

    def forward(self, flat: list[Tensor]) -> list[Tensor]:
        output = call(self.model, with_tensors(self._example, flat), self._signature.forward_fn)
        # The copies give an output that is also an input, or another output, a name of its own.
        return [tensor.clone() for tensor in tensors(output)]


def trace(signature: Signature, example: Any, output: Any, axes: Axes) -> ir.Model:
    """The graph that takes `example` to `output`, the model's result for it."""
    # The exporter would take one tensor given twice for a single input.
    flat = [t.clone(memory_format=torch.contiguous_format) for t in tensors(example)]
    try:
        # The lock in `quietly` keeps two exports apart. One that fails prints its whole graph.
        experts = switched(exportable_experts(signature.model))
        with quietly(), redirect_stderr(cast(Any, Muted(sys.stderr))), experts:
            program = torch.onnx.export(
                _Flat(signature, example),
                (flat,),
                dynamic_shapes=(axes,),
                dynamo=True,
                optimize=False,  # folding and merging weights would change the cost
                verbose=False,
            )
    except Exception as error:
        raise ModelError(_explained(error.__cause__ or error, signature, example)) from error
    assert program is not None
    _resolve_casts(program.model)
    _drop_absent_biases(program.model.graph)
    _store_transposed(program.model.graph)
    _tidy(program.model)
    _rename(program.model.graph, list(signature.inputs(example)), list(named_outputs(output)))
    if (removals := Removals.of(signature.model)).modules or removals.gaps:
        program.model.graph.metadata_props[REMOVALS] = json.dumps(asdict(removals))
    return program.model


def _explained(cause: BaseException, signature: Signature, example: Any) -> str:
    names = list(signature.inputs(example))
    frozen: dict[str, dict[int, None]] = {}
    for index, axis in re.findall(r"static shape .*\[(\d+)\]\.shape\[(\d+)\]", str(cause)):
        frozen.setdefault(names[int(index)], {})[int(axis)] = None
    if frozen:
        where = " and ".join(f"axis {a} of {name}" for name, own in frozen.items() for a in own)
        return (
            f"Tracing fixed the size of {where}. Look in `forward` for a hard-coded size or a loop "
            "along it, and name every input that shares the axis in `dynamic_shapes`; or accept "
            f"a fixed size with `dynamic_shapes={frozen}`."
        )
    return (
        f"torch.onnx cannot export this {type(signature.model).__name__} ({first_line(cause)}). "
        "`forward` must use operators that ONNX has, on weights that are not quantized, and not "
        "branch on the values of tensors."
    )


def _resolve_casts(model: ir.Model) -> None:
    """Turn CastLike into Cast wherever the type is known.

    ONNX Runtime cannot fold a CastLike. The exporter builds a convolution's absent bias with one,
    which would keep the runtime from fusing that convolution with its BatchNorm and activation.
    """
    import onnx_ir as ir
    from onnx_ir.passes import common

    with quietly():
        common.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    for node in model.graph.all_nodes():
        like = node.inputs[1] if node.op_type == "CastLike" else None
        if like is not None and like.dtype is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", like.dtype)


def _drop_absent_biases(graph: ir.Graph) -> None:
    """The exporter makes up zeros for them, which for a Conv3d have the wrong shape."""
    for node in graph.all_nodes():
        bias = node.inputs[2] if node.op_type == "Conv" and len(node.inputs) > 2 else None
        if bias is not None and (maker := bias.producer()) and maker.op_type == "Expand":
            filled = maker.inputs[0]
            if (
                filled is not None
                and (cast := filled.producer())
                and cast.op_type.startswith("Cast")
            ):
                node.resize_inputs(2)


def _store_transposed(graph: ir.Graph) -> None:
    """ONNX Runtime quantises a product only if it reads its weight straight from an initializer."""
    import onnx_ir as ir

    for weight in graph.initializers.values():
        readers = weight.consumers()
        flips = (
            n.op_type == "Transpose" and list(n.attributes["perm"].as_ints()) == [1, 0]
            for n in readers
        )
        if readers and all(flips) and weight.const_value is not None:
            weight.const_value = ir.tensor(weight.const_value.numpy().T, name=weight.name)
            weight.shape = ir.Shape(weight.const_value.shape.numpy())
            for node in readers:
                node.outputs[0].replace_all_uses_with(weight)


def _tidy(model: ir.Model) -> None:
    """Drop what no output needs, and the stack traces, which hold the user's paths and source."""
    from onnx_ir.passes import common

    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)


def _rename(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Give every value a distinct name: the model's own tensors choose first, inner values last."""
    initializers = list(graph.initializers.values())
    graph.initializers.clear()
    wishes = {value: str(value.name).removeprefix("model.") for value in initializers}
    wishes |= zip(graph.inputs, inputs, strict=True)
    wishes |= zip(graph.outputs, outputs, strict=True)
    for node in graph.all_nodes():
        wishes |= {v: v.name for v in node.outputs if v.name and v not in wishes}
    taken = set()
    for value, name in wishes.items():
        while name in taken:
            name += "_"
        taken.add(name)
        value.name = name
    for value in initializers:
        graph.register_initializer(value)
