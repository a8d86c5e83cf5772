"""Exporting a model to an ONNX file that is known to run."""

from __future__ import annotations

import glob
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError, FileError, ModelError, MTLassoWarning, first_line
from tp_mtlasso.export.onnx.axes import BATCH, Axes, DynamicShapes, dynamic_axes, resized, sizes_of
from tp_mtlasso.export.onnx.difference import Difference
from tp_mtlasso.export.onnx.initializers import read_graph
from tp_mtlasso.export.onnx.runtime import Runtime
from tp_mtlasso.export.onnx.tracing import trace
from tp_mtlasso.model.calling import ForwardFn, device_of, evaluating
from tp_mtlasso.utils.files import PathLike, as_path, writing
from tp_mtlasso.utils.process import full_precision
from tp_mtlasso.utils.trees import map_tensors, tensors

if TYPE_CHECKING:
    import onnx_ir as ir

# Protocol buffers end at 2 GiB, and the graph needs some of that.
SINGLE_FILE_BYTES = 2_000_000_000


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    dynamic_shapes: DynamicShapes | None = None,
    forward_fn: ForwardFn | None = None,
) -> Path:
    """Write `model`, in eval mode, to one ONNX file with a dynamic batch, and return its path.

    Parameters keep their names and values, so that `verify_onnx` can read the cost from the file.
    The file is tried in ONNX Runtime at other sizes before it replaces whatever was at `path`.
    Weights over 2 GB go to a side file in the same folder.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Whatever
            in it is not a tensor becomes a constant of the file.
        dynamic_shapes: More dynamic axes, by input: `{"input_ids": {1: "length"}}`. The name
            `"batch"` moves an input's batch axis, and `{0: None}` fixes it.
        forward_fn: `forward_fn(model, batch)`, to call the model in another way.
    """
    signature = Signature.of(model, forward_fn, "model")
    _check_model(signature.model)
    with writing(path) as draft, evaluating(signature.model):
        example = map_tensors(lambda t: t.detach().to(device_of(model)), example_inputs)
        output = _first_run(signature, example)
        axes = dynamic_axes(signature, example, dynamic_shapes)
        example = _without_ones(signature, example, axes)
        graph = trace(signature, example, output, axes)
        save_graph(graph, draft)
        with full_precision(device_of(model)):
            _try_out(draft, signature, example, axes)
        replaced = _side_files(as_path(path).resolve())
    for file in replaced:
        file.unlink(missing_ok=True)
    return as_path(path)


def _check_model(model: nn.Module) -> None:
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
            raise ModelError(f"{name} holds NaN or infinity. Export a sound checkpoint.")


def _first_run(signature: Signature, example: Any) -> Any:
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


def _without_ones(signature: Signature, example: Any, axes: Axes) -> Any:
    """The example with two entries where a dynamic axis has one, which tracing would freeze."""
    ones = [label for label, size in sizes_of(example, axes).items() if size == 1]
    if not ones:
        return example
    example = resized(example, axes, dict.fromkeys(ones, 2))
    try:
        signature(example)
    except Exception as error:
        inputs = zip(signature.inputs(example), axes, strict=True)
        fixed = {name: {a: None for a in own if own[a] in ones} for name, own in inputs}
        raise ModelError(
            f"The model fails when {' and '.join(ones)} grows from 1 to 2 ({first_line(error)}). "
            f"Let `forward` take any size, or accept a fixed one with `dynamic_shapes={fixed}`."
        ) from error
    return example


def save_graph(graph: ir.Model, path: Path) -> None:
    import onnx_ir as ir

    weights = (value.const_value for value in graph.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in weights if tensor is not None) > SINGLE_FILE_BYTES
    # Under a new name, the side file cannot overwrite the one that the previous export needs.
    side_file = f"{path.name}.{secrets.token_hex(4)}.data" if large else None
    ir.save(graph, path, format="protobuf", external_data=side_file)


def _side_files(path: Path) -> set[Path]:
    """The side files of an earlier export to `path`."""
    candidates = set(path.parent.glob(f"{glob.escape(path.name)}.????????.data"))
    if not candidates:
        return set()
    try:
        weights = [value.const_value for value in read_graph(path).initializers.values()]
    except FileError:
        return set()
    return candidates & {path.parent / getattr(tensor, "location", "") for tensor in weights}


def _try_out(path: Path, signature: Signature, example: Any, axes: Axes) -> None:
    """Raise if the file does not run, and warn if it computes something else than the model."""
    try:
        runtime = Runtime(path)
        for batch, expected in _trials(signature, example, axes):
            found = runtime.run(signature.inputs(batch), like=expected)
            difference = Difference(signature.run, batch)
            difference.add(found, expected, batch)
            # Copies of one sample differ by rounding alone, which is no signal to be held to.
            varies = len(torch.atleast_1d(tensors(batch)[0]).unique(dim=0)) > 1
            if any(difference.faults(_rounding(signature.model), signal=varies)):
                error = difference.distance.held
                warnings.warn(
                    f"{path.name} differs from the model by {error:.2g} at sizes "
                    f"{sizes_of(batch, axes)}. Look in `forward` for randomness, overflow or a "
                    "branch on a size, and run `verify_onnx` on real data.",
                    MTLassoWarning,
                    stacklevel=3,
                )
                return
    except FileError as error:
        raise ModelError(f"The export does not run, so nothing was written. {error}") from error


def _trials(signature: Signature, example: Any, axes: Axes) -> Iterator[tuple[Any, Any]]:
    """Batches of sizes that tracing did not see, each with the model's output."""
    traced = sizes_of(example, axes)
    changes = [{BATCH: 1}, {BATCH: 2 if traced[BATCH] == 3 else 3}] if BATCH in traced else []
    if others := {label: size - 1 for label, size in traced.items() if label != BATCH}:
        changes.append({BATCH: 2} | others)
    tried = False
    for sizes in changes:
        batch = resized(example, axes, sizes)
        try:
            expected = signature(batch)
        except Exception:
            continue  # the file need not take a size that the model refuses
        tried = True
        yield batch, expected
    if not tried:
        yield example, signature(example)


def _rounding(model: nn.Module) -> float:
    """An output error that rounding alone is unlikely to reach."""
    return 5e-2 if any(p.dtype == torch.float16 for p in model.parameters()) else 1e-3
