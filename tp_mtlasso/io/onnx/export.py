"""Export a model to an ONNX file, and test the file in ONNX Runtime before keeping it."""

from __future__ import annotations

import glob
import secrets
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError, FileError, ModelError, MTLassoWarning, first_line
from tp_mtlasso.io.onnx.axes import (
    BATCH,
    Axes,
    DynamicShapes,
    axis_sizes,
    dynamic_axes,
    resize_axes,
)
from tp_mtlasso.io.onnx.difference import Difference
from tp_mtlasso.io.onnx.initializers import read_graph
from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.io.onnx.tracing import trace
from tp_mtlasso.model.calling import ForwardFn, device_of, inference_state
from tp_mtlasso.utils.files import PathLike, as_path, writing_atomically
from tp_mtlasso.utils.process import full_precision
from tp_mtlasso.utils.trees import map_tensors, tensors

if TYPE_CHECKING:
    import onnx_ir as ir

# The most bytes of weights that are stored in the ONNX file itself. A protocol buffer is limited to
# 2 GiB, and the graph needs some of that.
SINGLE_FILE_BYTES = 2_000_000_000


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    dynamic_shapes: DynamicShapes | None = None,
    forward_fn: ForwardFn | None = None,
) -> Path:
    """Export a model, in eval mode, to an ONNX file with a dynamic batch axis.

    Parameters keep their names and values, so that `verify_onnx` can read the weight-decay cost
    from the file. The file is tested in ONNX Runtime, at other sizes than the example's, before it
    replaces whatever was at `path`. Weights of more than 2 GB in total go to a side file in the
    same folder, which must be shipped with the ONNX file.

    Args:
        model: The model to export. It is not changed.
        example_inputs: One batch, as a tensor, a tuple of arguments or a dict of keyword arguments.
            Anything in it that is not a tensor becomes a constant in the file.
        path: Where to write the file.
        dynamic_shapes: Further dynamic axes, as a dict by input name or a list with one entry for
            each input tensor. For example, `{"input_ids": {1: "length"}}` allows any sequence
            length. The axis name `"batch"` moves an input's batch axis, and `{0: None}` fixes its
            size.
        forward_fn: `forward_fn(model, batch)` calls the model, if it must be called in another way
            than with the batch as its arguments.

    Returns:
        The path of the file.

    Raises:
        ArgumentError: `model` is not a module, or `dynamic_shapes` is invalid.
        DataError: `example_inputs` is empty, or the model fails on it.
        ModelError: The model cannot be exported, or the exported file does not run.
        FileError: The file cannot be written.

    Warns:
        MTLassoWarning: The file's outputs differ from the model's by more than rounding explains.
    """
    signature = Signature.of(model, forward_fn, "model")
    _check_model(signature.model)
    with writing_atomically(path) as draft, inference_state(signature.model):
        example = map_tensors(lambda t: t.detach().to(device_of(model)), example_inputs)
        output = _run_example(signature, example)
        axes = dynamic_axes(signature, example, dynamic_shapes)
        example = _grow_singleton_axes(signature, example, axes)
        graph = trace(signature, example, output, axes)
        save_graph(graph, draft)
        with full_precision(device_of(model)):
            _check_exported_file(draft, signature, example, axes)
        old_side_files = _find_side_files(as_path(path).resolve())
    for file in old_side_files:
        file.unlink(missing_ok=True)
    return as_path(path)


def _check_model(model: nn.Module) -> None:
    """Raise `ModelError` if the model is TorchScript, or has a weight that cannot be exported.

    A weight cannot be exported if it is bfloat16, has no values yet, or is not finite.
    """
    if isinstance(model, torch.jit.ScriptModule):
        raise ModelError("A TorchScript model cannot be exported. Pass the module it came from.")
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.bfloat16:
            raise ModelError(
                f"{name} is bfloat16, which ONNX Runtime cannot run on the CPU. Export "
                "`copy.deepcopy(model).float()`, which has the same weights and cost."
            )
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ModelError(f"{name} has no values yet. Load the model's weights first.")
        if not parameter.detach().isfinite().all():
            raise ModelError(f"{name} holds NaN or infinity. Export a model with finite weights.")


def _run_example(signature: Signature, example: Any) -> Any:
    """Return the model's output for `example`, and raise if either of them cannot be exported."""
    given = tensors(example)
    if not given or not all(tensor.numel() for tensor in given):
        raise DataError(
            "`example_inputs` must be one batch that is not empty: a tensor, a tuple of arguments "
            "or a dict of keyword arguments."
        )
    try:
        output = signature(example)
    except Exception as error:
        raise DataError(
            f"The model fails on `example_inputs` ({first_line(error)}). Pass what `forward` "
            "takes, without labels, or a `forward_fn`."
        ) from error
    if not tensors(output):
        raise ModelError("The model returns no tensor. Pass a `forward_fn` that returns some.")
    return output


def _grow_singleton_axes(signature: Signature, example: Any, axes: Axes) -> Any:
    """Return `example` with every dynamic axis of size 1 grown to size 2.

    Tracing would treat an axis of size 1 as fixed.

    Raises:
        ModelError: The model fails on the larger batch.
    """
    ones = [label for label, size in axis_sizes(example, axes).items() if size == 1]
    if not ones:
        return example
    example = resize_axes(example, axes, dict.fromkeys(ones, 2))
    try:
        signature(example)
    except Exception as error:
        inputs = zip(signature.inputs(example), axes, strict=True)
        fixed = {name: {a: None for a in labels if labels[a] in ones} for name, labels in inputs}
        raise ModelError(
            f"The model fails when {' and '.join(ones)} grows from 1 to 2 ({first_line(error)}). "
            f"Let `forward` take any size, or accept a fixed one with `dynamic_shapes={fixed}`."
        ) from error
    return example


def trace_with_axes(signature: Signature, example: Any, axes: Axes) -> ir.Model:
    """Return the graph that `export_onnx` would write, in memory and without testing it.

    The graph keeps the model's current weights, whatever the parameters are later pointed at.
    """
    import onnx_ir as ir

    example = map_tensors(lambda t: t.detach().to(device_of(signature.model)), example)
    example = _grow_singleton_axes(signature, example, axes)
    graph = trace(signature, example, _run_example(signature, example), axes)
    for value in graph.graph.initializers.values():
        if value.const_value is not None:  # The exporter refers to the parameter, not its memory.
            value.const_value = ir.tensor(value.const_value.numpy(), name=value.name)
    return graph


def write_graph(graph: ir.Model, path: PathLike) -> Path:
    """Replace the file at `path`, and any side file that it has, with `graph`. Return the path."""
    with writing_atomically(path) as draft:
        save_graph(graph, draft)
        old_side_files = _find_side_files(as_path(path).resolve())
    for file in old_side_files:
        file.unlink(missing_ok=True)
    return as_path(path)


def open_graph(graph: ir.Model, threads: int | None = None) -> Runtime:
    """Return a session of ONNX Runtime for a graph that is in memory."""
    with tempfile.TemporaryDirectory() as folder:
        save_graph(graph, path := Path(folder, "model.onnx"))
        return Runtime(path, threads)


def count_weight_bytes(graph: ir.Model) -> int:
    """Return the size of the weights that a graph stores."""
    weights = (value.const_value for value in graph.graph.initializers.values())
    return sum(tensor.nbytes for tensor in weights if tensor is not None)


def save_graph(graph: ir.Model, path: Path) -> None:
    """Write an ONNX model to `path`, with its weights in a side file if they exceed 2 GB."""
    import onnx_ir as ir

    large = count_weight_bytes(graph) > SINGLE_FILE_BYTES
    # The random name keeps the side file from overwriting the one that the previous export needs.
    side_file = f"{path.name}.{secrets.token_hex(4)}.data" if large else None
    ir.save(graph, path, format="protobuf", external_data=side_file)


def _find_side_files(path: Path) -> set[Path]:
    """Return the side files that hold the weights of the ONNX file that is now at `path`."""
    candidates = set(path.parent.glob(f"{glob.escape(path.name)}.????????.data"))
    if not candidates:
        return set()
    try:
        weights = [value.const_value for value in read_graph(path).initializers.values()]
    except FileError:
        return set()
    return candidates & {path.parent / getattr(tensor, "location", "") for tensor in weights}


def _check_exported_file(path: Path, signature: Signature, example: Any, axes: Axes) -> None:
    """Run the exported file at several input sizes, and warn if it differs from the model.

    Raises:
        ModelError: ONNX Runtime cannot load or run the file.
    """
    try:
        runtime = Runtime(path)
        for batch, expected in _trial_batches(signature, example, axes):
            actual = runtime.run(signature.inputs(batch), like=expected)
            difference = Difference(signature.run, batch)
            difference.add(actual, expected, batch)
            # The outputs for copies of one sample vary only by rounding, so the signal error, which
            # is relative to that variation, would mean nothing.
            varies = len(torch.atleast_1d(tensors(batch)[0]).unique(dim=0)) > 1
            if any(difference.faults(_rounding_tolerance(signature.model), signal=varies)):
                error = difference.distance.bounded_error
                warnings.warn(
                    f"{path.name} differs from the model by {error:.2g} at sizes "
                    f"{axis_sizes(batch, axes)}. Look in `forward` for randomness, overflow or a "
                    "branch on a size, and run `verify_onnx` on real data.",
                    MTLassoWarning,
                    stacklevel=3,
                )
                return
    except FileError as error:
        raise ModelError(f"The export does not run, so nothing was written. {error}") from error


def _trial_batches(signature: Signature, example: Any, axes: Axes) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of a batch, at sizes that tracing did not see, and the model's output for it.

    If no axis is dynamic, or the model accepts none of the other sizes, `example` itself is used.
    """
    traced = axis_sizes(example, axes)
    changes = [{BATCH: 1}, {BATCH: 2 if traced[BATCH] == 3 else 3}] if BATCH in traced else []
    if others := {label: size - 1 for label, size in traced.items() if label != BATCH}:
        changes.append({BATCH: 2} | others)
    tried = False
    for sizes in changes:
        batch = resize_axes(example, axes, sizes)
        try:
            expected = signature(batch)
        except Exception:
            continue  # The file need not accept a size that the model rejects.
        tried = True
        yield batch, expected
    if not tried:
        yield example, signature(example)


def _rounding_tolerance(model: nn.Module) -> float:
    """Return an output error that rounding alone is unlikely to reach at the model's precision."""
    return 5e-2 if any(p.dtype == torch.float16 for p in model.parameters()) else 1e-3
