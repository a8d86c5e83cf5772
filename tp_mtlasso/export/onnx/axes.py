"""Which axes of a model's inputs are dynamic in its ONNX file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.trees import tensors, with_tensors

BATCH = "batch"

DynamicShapes = Mapping[str, Any] | Sequence[Any]
Axes = list[dict[int, str]]  # for each input tensor, the names of its dynamic axes


def dynamic_axes(signature: Signature, example: Any, asked: DynamicShapes | None) -> Axes:
    """The batch axis of every input that has one, and the axes that the user asked for."""
    inputs = signature.inputs(example)
    axes = dict(zip(inputs, _batch_axes(signature, example), strict=True))
    for name, wanted in _by_input(asked, list(inputs)):
        labels = _labels(name, inputs[name], wanted)
        merged = labels if BATCH in labels.values() else axes[name] | labels
        axes[name] = {axis: label for axis, label in merged.items() if label is not None}
    return list(axes.values())


def sizes_of(batch: Any, axes: Axes) -> dict[str, int]:
    pairs = zip(tensors(batch), axes, strict=True)
    return {label: tensor.shape[axis] for tensor, own in pairs for axis, label in own.items()}


def resized(batch: Any, axes: Axes, sizes: Mapping[str, int]) -> Any:
    """`batch` with the named axes cut to `sizes`, or filled up by repeating its end."""
    changed = []
    for tensor, own in zip(tensors(batch), axes, strict=True):
        for axis, label in own.items():
            if label in sizes:
                kept = torch.arange(-sizes[label], 0, device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, kept)
        changed.append(tensor)
    return with_tensors(batch, changed)


def _batch_axes(signature: Signature, example: Any) -> Axes:
    inputs = signature.inputs(example)
    leading = _axes_at(0, inputs)
    # torch's attention and recurrent layers put the sequence first unless told otherwise.
    if any(getattr(module, "batch_first", None) is False for module in signature.model.modules()):
        second = _axes_at(1, inputs)
        if not _separable(signature, example, leading) and any(second):
            return second
    return leading


def _axes_at(position: int, inputs: dict[str, Tensor]) -> Axes:
    """The batch axes, supposing that the first input has its own at `position`."""
    size = next((t.shape[position] for t in inputs.values() if t.dim() > position), None)
    axes: Axes = []
    for name, tensor in inputs.items():
        axis = 0 if name.endswith("key_padding_mask") else position
        shared = name in ("src_mask", "tgt_mask", "memory_mask", "attn_mask") and tensor.dim() == 2
        batched = tensor.dim() > axis and tensor.shape[axis] == size and not shared
        axes.append({axis: BATCH} if batched else {})
    return axes


def _separable(signature: Signature, example: Any, axes: Axes) -> bool:
    """Whether the last entry along `axes` gives the same output alone as among the others."""
    together = tensors(signature(example))[0]
    try:
        alone = tensors(signature(resized(example, axes, {BATCH: 1})))[0]
    except Exception:
        return False
    if len(alone) != 1 or len(together) != sizes_of(example, axes).get(BATCH):
        return False
    last = together[-1:]
    return alone.shape == last.shape and torch.allclose(alone, last, rtol=1e-2, atol=1e-4)


def _by_input(asked: DynamicShapes | None, names: list[str]) -> Iterator[tuple[str, Any]]:
    if asked is None:
        return
    if isinstance(asked, tuple | list) and len(asked) == len(names):
        asked = dict(zip(names, asked, strict=True))
    if not isinstance(asked, Mapping) or not set(asked) <= set(names):
        raise ArgumentError(
            f"`dynamic_shapes` must be a dict with keys among the inputs {names}, or have one "
            f"entry for each, as in {{{names[0]!r}: {{1: 'length'}}}}; got {asked!r}."
        )
    yield from ((name, wanted) for name, wanted in asked.items() if wanted is not None)


def _labels(name: str, tensor: Tensor, wanted: Any) -> dict[int, str | None]:
    if not isinstance(wanted, Mapping) or not all(
        axis in range(-tensor.dim(), tensor.dim()) for axis in wanted
    ):
        raise ArgumentError(
            f"`dynamic_shapes` must map axes of {name!r}, which has {tensor.dim()}, to names, as "
            f"in {{1: 'length'}}; got {wanted!r}."
        )
    by_axis = {axis % tensor.dim(): label for axis, label in wanted.items()}
    return {axis: _label(label, f"{name}_{axis}") for axis, label in by_axis.items()}


def _label(label: Any, default: str) -> str | None:
    if label is None or isinstance(label, str):
        return label
    if isinstance(label, Dim):
        return str(label.__name__)
    if label == Dim.STATIC:
        return None
    if label in (Dim.DYNAMIC, Dim.AUTO):
        return default
    raise ArgumentError(
        f"An axis in `dynamic_shapes` takes a name, a torch.export.Dim or None, not {label!r}."
    )
