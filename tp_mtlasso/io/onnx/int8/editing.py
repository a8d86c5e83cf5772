"""Small helpers for reading constants from an ONNX graph and inserting nodes into it."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor


class Inserter:
    """Inserts new nodes into a graph, in order, just before one of its nodes."""

    def __init__(self, before: ir.Node) -> None:
        assert isinstance(before.graph, ir.Graph)
        self._graph, self._before = before.graph, before

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Insert a node, and return its output. An input may be a value, a tensor or a number."""
        return self.insert(operator, inputs, attributes)[0]

    def insert(
        self, operator: str, inputs: tuple[Any, ...], attributes: dict[str, Any], outputs: int = 1
    ) -> list[ir.Value]:
        """Insert a node with any number of outputs, and return them."""
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(operator, values, attributes, num_outputs=outputs)
        self._graph.insert_before(self._before, node)
        return list(node.outputs)

    def constant(self, data: Any) -> ir.Value:
        """Store a tensor, an array or a Python float (as float32) in the graph, and return it."""
        array = np.float32(data) if isinstance(data, float) else data
        array = array.contiguous().numpy() if isinstance(array, Tensor) else np.asarray(array)
        taken = self._graph.initializers
        name = next(x for i in itertools.count(len(taken)) if (x := f"int8.{i}") not in taken)
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, list(array.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value


def read_constant(value: ir.Value | None) -> Tensor | None:
    """Return the float32 weight that `value` holds, or None if it is anything else."""
    if value is None or not value.is_initializer() or value.const_value is None:
        return None
    array = value.const_value.numpy()
    return torch.from_numpy(array) if array.dtype == np.float32 else None


def find_only_reader(value: ir.Value, *operators: str) -> ir.Node | None:
    """Return the one node that reads `value`, or None unless it is one of `operators`."""
    readers = value.consumers()
    is_only = len(value.uses()) == 1 and not value.is_graph_output()
    return readers[0] if is_only and readers[0].op_type in operators else None


def store_tables_in_float16(graph: ir.Graph) -> None:
    """Halve the size of each embedding table whose values float16 holds well.

    Looking up a row takes no time, so int8 would add error there and gain no speed.
    """
    for table in list(graph.initializers.values()):
        lookups = [node for node, index in table.uses() if node.op_type == "Gather" and index == 0]
        if not lookups or len(lookups) < len(table.uses()):
            continue
        if (rows := read_constant(table)) is None or rows.dim() != 2:
            continue
        halved = rows.half()
        if not (halved - rows).norm(dim=1).le(1e-3 * rows.norm(dim=1)).all():
            continue
        stored = Inserter(lookups[0]).constant(halved)
        for node in lookups:
            add = Inserter(node)
            axis = node.attributes.get_int("axis", 0)
            looked_up = add("Gather", stored, node.inputs[1], axis=axis)
            node.outputs[0].replace_all_uses_with(add("Cast", looked_up, to=int(ir.DataType.FLOAT)))


def keep_norms_unfused(graph: ir.Graph) -> None:
    """Write each addition before a layer norm as a `Sum`, which ONNX Runtime does not fuse.

    Its fused kernel for the two can take five times as long on a CPU as they do apart, and then
    takes more time than the integer products of a deeply cut model.
    """
    for node in graph:
        source = node.inputs[0] if node.op_type == "LayerNormalization" else None
        if source is not None and (producer := source.producer()) and producer.op_type == "Add":
            is_bias = any(x is not None and x.is_initializer() for x in producer.inputs)
            producer.op_type = "Add" if is_bias else "Sum"


def tidy(model: ir.Model) -> None:
    """Remove the nodes and weights that editing has left unused or repeated."""
    common.RemoveUnusedNodesPass()(model)
    store_tables_in_float16(model.graph)
    common.RemoveUnusedNodesPass()(model)
    for value in model.graph.initializers.values():
        # A layer in float32 still has a transposed view, which onnx-ir 0.2 cannot hash.
        if value.const_value is not None and not value.const_value.numpy().flags.c_contiguous:
            value.const_value = ir.tensor(value.const_value.numpy().copy(), name=value.name)
    common.DeduplicateHashedInitializersPass()(model)
    common.NameFixPass()(model)
