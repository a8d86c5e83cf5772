"""Turn the user's data into batches that contain only what an ONNX file takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.onnx.runtime import InputSpec
from tp_mtlasso.utils.trees import map_tensors, tensors, with_tensors

_BATCH_SIZE = 32  # An indexed data set is read in batches of this many samples.


def read_check_batches(
    inputs: Any, specs: list[InputSpec], signature: Signature, batch_fn: BatchFn | None
) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of a batch that an ONNX file can take and the item of `inputs` that it came from.

    Args:
        inputs: The user's data: one batch, an iterable of batches, or an indexed data set.
        specs: The inputs that the file declares.
        signature: The reference model, and how to call it.
        batch_fn: The user's function that picks the model's arguments from an item, if any.

    Raises:
        DataError: A batch contains NaN, or lacks an input of the file.
    """
    ranks = {spec.name: len(spec.shape) for spec in specs}
    latest = None

    def example_for(item: Any) -> Any:
        """Return the part of `item` that the file takes, to serve as the parser's example.

        There are no `example_inputs` here, so the file's declared inputs decide.
        """
        nonlocal latest
        latest = item = map_tensors(Tensor.detach, item)
        example = item if batch_fn is not None else _select_file_inputs(item, specs, signature)
        if len(given := signature.inputs(example)) < len(specs):
            return _placeholder_example(item, specs)
        if [tensor.dim() + 1 for tensor in given.values()] == list(ranks.values()):
            example = map_tensors(lambda sample: sample[None], example)
        example = _cast_to_model_dtype(example, specs, signature)
        return tuple(example) if isinstance(example, list) else example

    parser = Parser(signature, ranks, batch_fn, "inputs", for_file=True)
    for batch in parser.batches(
        DataLoader(inputs, _BATCH_SIZE) if is_indexed(inputs) else inputs, example_for
    ):
        for name, tensor in signature.inputs(batch).items():
            if tensor.isnan().any():
                raise DataError(f"`inputs` holds NaN in {name}. Remove those samples.")
        yield batch, latest


def _placeholder_example(item: Any, specs: list[InputSpec]) -> Any:
    """Return placeholder tensors for the file's inputs, for an item that has lists, not tensors.

    The placeholders show the parser the structure, dtypes and number of axes to convert to.

    Raises:
        DataError: `item` does not contain the file's inputs.
    """
    example = {
        spec.name: torch.zeros([1] * len(spec.shape), dtype=spec.dtype, device="cpu")
        for spec in specs
    }
    if isinstance(item, dict) and example.keys() <= item.keys():
        return example
    if isinstance(item, tuple | list) and not tensors(item):
        return tuple(example.values()) if len(specs) > 1 else example[specs[0].name]
    raise DataError(
        f"The file takes {list(example)}, which a batch of `inputs` does not hold. Check that it "
        "is the right file, or pass a `batch_fn` that picks the model's arguments."
    )


def _select_file_inputs(batch: Any, specs: list[InputSpec], signature: Signature) -> Any:
    """Return `batch` without labels and anything else that the ONNX file does not take.

    Plain options such as flags are kept, because the torch model may need them.
    """
    keys = {spec.name for spec in specs} | {spec.name.split(".")[0] for spec in specs}
    if isinstance(batch, tuple | list) and batch and _has_all_inputs(batch[0], specs):
        batch = batch[0]
    if isinstance(batch, dict):
        names = signature.argument_names
        return {
            key: value
            for key, value in batch.items()
            if key in keys or (_is_option(value) and (key in names or signature.forward_fn))
        }
    items = _take_leading_items(batch if isinstance(batch, tuple | list) else [batch], len(specs))
    names = [spec.name for spec in specs]
    if len(items) == len(names) and set(names) <= set(signature.argument_names):
        matches_by_position = set(names) == set(signature.inputs(items))
        if not matches_by_position and all(isinstance(item, Tensor) for item in items):
            return dict(zip(names, items, strict=True))  # The file was exported with keywords.
    is_single_tensor = len(items) == 1 and isinstance(items[0], Tensor) and names != ["input_0"]
    return items[0] if is_single_tensor else items


def _has_all_inputs(item: Any, specs: list[InputSpec]) -> bool:
    """Return whether `item` is a dict with a key for every input of the ONNX file."""
    return isinstance(item, dict) and all(spec.name in item for spec in specs)


def _take_leading_items(items: Iterable[Any], count: int) -> tuple[Any, ...]:
    """Return the first items that together contain `count` tensors, and any options right after."""
    kept: list[Any] = []
    for item in items:
        if len(tensors(kept)) >= count and not _is_option(item):
            break
        kept.append(item)
    return tuple(kept)


def _is_option(value: Any) -> bool:
    """Return whether `value` is a plain option: None, a bool, a number or a string."""
    return value is None or isinstance(value, bool | int | float | str)


def _cast_to_model_dtype(batch: Any, specs: list[InputSpec], signature: Signature) -> Any:
    """Return `batch` with its floating-point tensors cast to a dtype that the model's weights have.

    This is mostly for NumPy data, whose float64 is seldom the model's precision.
    """
    model_dtypes = [p.dtype for p in signature.model.parameters() if p.is_floating_point()]
    declared = {spec.name: spec.dtype for spec in specs if spec.dtype in model_dtypes}

    def dtype_for(name: str, tensor: Tensor) -> torch.dtype:
        if not model_dtypes or not tensor.is_floating_point() or tensor.dtype in model_dtypes:
            return tensor.dtype
        return declared.get(name, model_dtypes[0])

    return with_tensors(batch, [t.to(dtype_for(n, t)) for n, t in signature.inputs(batch).items()])
