"""Decide which axes of a model's inputs are dynamic in its ONNX file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.trees import tensors, with_tensors

BATCH = "batch"

DynamicShapes = Mapping[str, Any] | Sequence[Any]
# For each input tensor, this maps the position of each dynamic axis to its name.
Axes = list[dict[int, str]]


def dynamic_axes(signature: Signature, example: Any, requested: DynamicShapes | None) -> Axes:
    """Return the dynamic axes of each input tensor: its batch axis, and those that the user named.

    `requested` is the user's `dynamic_shapes`. It can also move an input's batch axis or fix its
    size.
    """
    inputs = signature.inputs(example)
    axes = dict(zip(inputs, _find_batch_axes(signature, example), strict=True))
    for name, wanted in _entries_by_input(requested, list(inputs)):
        labels = _parse_axis_labels(name, inputs[name], wanted)
        merged = labels if BATCH in labels.values() else axes[name] | labels
        axes[name] = {axis: label for axis, label in merged.items() if label is not None}
    return list(axes.values())


def propose_dynamic_shapes(
    signature: Signature, example: Any, batches: Iterable[Any]
) -> list[dict[str, dict[int, str]]]:
    """Return one or two values of `dynamic_shapes` that suit `batches`, the more general first.

    An axis must be dynamic if its size varies among the batches. The length of a sequence of token
    ids should be even if it does not, but not every model allows that.
    """
    inputs, batch_axes = signature.inputs(example), _find_batch_axes(signature, example)
    everything = [inputs, *map(signature.inputs, batches)]
    # Axes that have the same size in every batch are taken to be one axis, and share a name.
    labels: dict[object, str] = {}
    needed: dict[str, dict[int, str]] = {}
    wanted: dict[str, dict[int, str]] = {}
    for (name, tensor), own_batch_axes in zip(inputs.items(), batch_axes, strict=True):
        shapes = [x[name].shape for x in everything if name in x and x[name].dim() == tensor.dim()]
        prefix = "decoder_" * name.startswith("decoder_")
        is_sequence = tensor.dim() == 2 and not tensor.is_floating_point()
        for axis in sorted(set(range(tensor.dim())) - set(own_batch_axes)):
            sizes = tuple(shape[axis] for shape in shapes)
            if len(set(sizes)) == 1 and not is_sequence:
                continue
            is_taken = f"{prefix}length" in labels.values()
            new = f"{name}_{axis}" if is_taken or tensor.dim() > 3 else f"{prefix}length"
            wanted.setdefault(name, {})[axis] = label = labels.setdefault((prefix, sizes), new)
            if len(set(sizes)) > 1:
                needed.setdefault(name, {})[axis] = label
    return [wanted] if wanted == needed else [wanted, needed]


def axis_sizes(batch: Any, axes: Axes) -> dict[str, int]:
    """Return the size that each dynamic axis has in `batch`, by the name of the axis."""
    pairs = zip(tensors(batch), axes, strict=True)
    return {label: tensor.shape[axis] for tensor, labels in pairs for axis, label in labels.items()}


def resize_axes(batch: Any, axes: Axes, sizes: Mapping[str, int]) -> Any:
    """Return `batch` with each dynamic axis that is named in `sizes` changed to that size.

    An axis shrinks by keeping its last entries, and grows by repeating its entries cyclically.
    """
    changed = []
    for tensor, labels in zip(tensors(batch), axes, strict=True):
        for axis, label in labels.items():
            if label in sizes:
                kept = torch.arange(-sizes[label], 0, device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, kept)
        changed.append(tensor)
    return with_tensors(batch, changed)


def _find_batch_axes(signature: Signature, example: Any) -> Axes:
    """Return the batch axis of each input tensor: axis 0, or axis 1 in a sequence-first model."""
    inputs = signature.inputs(example)
    leading = _batch_axes_at(0, inputs)
    # torch's attention and recurrent layers put the sequence first unless told otherwise.
    if any(getattr(module, "batch_first", None) is False for module in signature.model.modules()):
        second = _batch_axes_at(1, inputs)
        if not _are_batch_axes(signature, example, leading) and any(second):
            return second
    return leading


def _batch_axes_at(position: int, inputs: dict[str, Tensor]) -> Axes:
    """Return the batch axis of each input tensor, assuming that the batch axis is at `position`.

    An input has none if its size there differs from the first input's, or if it is an attention
    mask that all samples share. A key padding mask always has its batch axis first.
    """
    size = next((t.shape[position] for t in inputs.values() if t.dim() > position), None)
    axes: Axes = []
    for name, tensor in inputs.items():
        axis = 0 if name.endswith("key_padding_mask") else position
        shared = name in ("src_mask", "tgt_mask", "memory_mask", "attn_mask") and tensor.dim() == 2
        batched = tensor.dim() > axis and tensor.shape[axis] == size and not shared
        axes.append({axis: BATCH} if batched else {})
    return axes


def _are_batch_axes(signature: Signature, example: Any, axes: Axes) -> bool:
    """Return whether `axes` are true batch axes, along which samples do not affect each other.

    The test is whether the last sample gives the same output alone as it does in the full batch.
    """
    together = tensors(signature(example))[0]
    try:
        alone = tensors(signature(resize_axes(example, axes, {BATCH: 1})))[0]
    except Exception:
        return False
    if len(alone) != 1 or len(together) != axis_sizes(example, axes).get(BATCH):
        return False
    last = together[-1:]
    return alone.shape == last.shape and torch.allclose(alone, last, rtol=1e-2, atol=1e-4)


def _entries_by_input(
    requested: DynamicShapes | None, names: list[str]
) -> Iterator[tuple[str, Any]]:
    """Yield pairs of an input's name and its entry in the user's `dynamic_shapes`, if it has one.

    Raises:
        ArgumentError: `requested` is neither a dict by input name nor a list with one entry for
            each input.
    """
    if requested is None:
        return
    if isinstance(requested, tuple | list) and len(requested) == len(names):
        requested = dict(zip(names, requested, strict=True))
    if not isinstance(requested, Mapping) or not set(requested) <= set(names):
        raise ArgumentError(
            f"`dynamic_shapes` must be a dict with keys among the inputs {names}, or have one "
            f"entry for each, as in {{{names[0]!r}: {{1: 'length'}}}}; got {requested!r}."
        )
    yield from ((name, wanted) for name, wanted in requested.items() if wanted is not None)


def _parse_axis_labels(name: str, tensor: Tensor, wanted: Any) -> dict[int, str | None]:
    """Parse one input's entry of `dynamic_shapes` into a name for each axis, or None if fixed.

    Negative axes are made non-negative. An invalid entry raises `ArgumentError`.
    """
    if not isinstance(wanted, Mapping) or not all(
        axis in range(-tensor.dim(), tensor.dim()) for axis in wanted
    ):
        raise ArgumentError(
            f"`dynamic_shapes` must map axes of {name!r}, which has {tensor.dim()}, to names, as "
            f"in {{1: 'length'}}; got {wanted!r}."
        )
    by_axis = {axis % tensor.dim(): label for axis, label in wanted.items()}
    return {axis: _parse_axis_label(label, f"{name}_{axis}") for axis, label in by_axis.items()}


def _parse_axis_label(label: Any, default: str) -> str | None:
    """Return the name that a string or `Dim` gives a dynamic axis, or None if the axis is fixed.

    `Dim.DYNAMIC` and `Dim.AUTO` have no name, so they get `default`.
    """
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
