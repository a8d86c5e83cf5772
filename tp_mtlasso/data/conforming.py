"""Trimming and casting one item of the user's data so that it looks like `example_inputs`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_mtlasso.errors import DataError
from tp_mtlasso.model.calling import named_arguments
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.padding import could_mask
from tp_mtlasso.utils.half import to_float32
from tp_mtlasso.utils.trees import (
    map_tensors,
    named_tensors,
    tensors,
    with_tensors,
)


def to_model_inputs(item: Any, example: Any, model: nn.Module, masks: list[str], where: str) -> Any:
    """Return the model's inputs from `item`, as a checked CPU copy that is shaped like `example`.

    Labels and other extras are dropped, and a single sample gets a batch axis.

    Args:
        masks: The names of padding-mask arguments, which are kept even if the example lacks them.
        where: Names the item in errors, such as "Batch 3 of `calibration`".

    Raises:
        DataError: The item lacks an input, or has the wrong dimensions, dtype or values.
    """
    return _conform_to_example(*_select_inputs(item, example, model, masks, where), where)


def loses_mask(item: Any, batch: Any, model: nn.Module, masks: list[str]) -> bool:
    """Return whether the tuple `item` seems to hold a padding mask that was left out of `batch`.

    This happens to `(ids, mask, labels)` if the example is `ids` alone, since a position in a tuple
    does not say which argument the tensor is for. `masks` names the model's mask arguments.
    """
    if not isinstance(item, tuple | list) or named_arguments(model, batch).keys() & masks:
        return False
    given = tensors(map_tensors(Tensor.detach, item))
    return any(could_mask(value, given[0]) for value in given[len(tensors(batch)) :])


def _select_inputs(
    item: Any, example: Any, model: nn.Module, masks: list[str], where: str
) -> tuple[Any, Any]:
    """Return the part of `item` that the model takes, and an example with the same structure.

    The returned example is `example` itself, unless a padding mask named in `masks` was added.
    """
    names = list(inspect.signature(model.forward).parameters)
    if isinstance(example, dict):
        return _select_by_keyword(item, example, masks, where)
    expected = example if isinstance(example, tuple) else (example,)
    if isinstance(item, tuple | list) and item and isinstance(expected[0], Tensor):
        item = item[0] if isinstance(item[0], Mapping) else item  # The labels follow a dict.
    if isinstance(item, Mapping):
        if missing := [name for name in names[: len(expected)] if name not in item]:
            raise DataError(
                f"{where} is a dict without {missing[0]!r}. Make `example_inputs` a dict too, or "
                "pass a `batch_fn` that picks the model's inputs."
            )
        if any(name in item and name in names[len(expected) :] for name in masks):
            return _select_by_keyword(item, dict(zip(names, expected, strict=False)), masks, where)
        item = [item[name] for name in names[: len(expected)]]
    if isinstance(item, list) and item and not tensors(map_tensors(Tensor.detach, item)):
        # A list of plain numbers is a single input, unless the model takes several.
        item = item if len(tensors(expected)) > 1 else [item]
    values = tuple(item) if isinstance(item, tuple | list) else (item,)
    if tensors(expected[len(values) :]):
        raise DataError(
            f"{where} has {len(values)} item(s), but `example_inputs` has {len(expected)}. Pass a "
            "`batch_fn` that returns the model's inputs."
        )
    values = values[: len(expected)] + expected[len(values) :]
    values = tuple(
        _numbers_to_tensor(value, like, where) for value, like in zip(values, expected, strict=True)
    )
    if hasattr(example, "_fields"):
        return type(example)(*values), example
    return (values if isinstance(example, tuple) else values[0]), example


def _select_by_keyword(
    item: Any, example: dict[str, Any], masks: list[str], where: str
) -> tuple[Any, Any]:
    """Return a dict of the values in `item` for the keys of `example`, and the matching example.

    Any padding mask in `item` that `masks` names is added to both dicts.
    """
    if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
        item = item[0]
    if not isinstance(item, Mapping):
        item = dict(zip(example, item if isinstance(item, tuple | list) else [item], strict=False))
    if missing := [key for key, value in example.items() if key not in item and tensors(value)]:
        raise DataError(
            f"{where} has no {missing[0]!r}, which `example_inputs` has. Give both the same keys, "
            "or pass a `batch_fn`."
        )
    for name in masks:  # Dropping a mask would let padding into the statistics.
        if item.get(name) is not None and example.get(name) is None:
            mask = torch.as_tensor(
                _numbers_to_tensor(item[name], torch.empty(0, device="cpu"), where), device="cpu"
            )
            example = {**example, name: to_float32(mask.reshape(1, -1))}
    inputs = {
        key: _numbers_to_tensor(item.get(key, like), like, where) for key, like in example.items()
    }
    return inputs, example


def _numbers_to_tensor(value: Any, like: Any, where: str) -> Any:
    """Convert a number or nested list to a tensor if `like` is one, and return others unchanged.

    Tokenizers return such lists by default.
    """
    is_numbers = isinstance(value, list | int | float | np.generic) and not tensors(value)
    if not is_numbers or not isinstance(like, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value))
    except (ValueError, TypeError) as error:
        raise DataError(
            f"{where} holds lists of uneven lengths, or values that are not numbers. Pad them (as "
            "a tokenizer does with padding=True), or pass a `batch_fn` that makes tensors."
        ) from error


def _conform_to_example(batch: Any, example: Any, where: str) -> Any:
    """Return a checked CPU copy of `batch`, with a batch axis and the dtypes of `example`."""
    batch = map_tensors(Tensor.detach, batch)
    given, expected = dict(named_tensors(batch)), dict(named_tensors(example))
    if given.keys() != expected.keys():
        raise DataError(
            f"{where} holds {_describe_tensors(given)} where `example_inputs` holds "
            f"{_describe_tensors(expected)}. Pass a `batch_fn` that turns a batch into the model's "
            "inputs."
        )
    first = next(iter(expected))
    is_single_sample = given[first].dim() == expected[first].dim() - 1
    conformed = []
    for name, tensor in given.items():
        like, place = expected[name], f"{where} ({name})" if name else where
        tensor = tensor[None] if is_single_sample and tensor.dim() < like.dim() else tensor
        _check_like_example(tensor, like, place)
        conformed.append(_cast_like_example(tensor.to_dense(), like, place))
    return with_tensors(batch, conformed)


def _describe_tensors(named: dict[str, Tensor]) -> str:
    """Return a phrase for errors that gives the number of tensors and their names, if any."""
    return f"{len(named)} tensor(s)" + (f" at {list(named)}" if any(named) else "")


def _check_like_example(tensor: Tensor, like: Tensor, place: str) -> None:
    """Raise `DataError` unless `tensor` has values, and the rank and kind of dtype of `like`."""
    if tensor.is_meta:
        raise DataError(f"{place} is on the meta device and has no values. Pass real data.")
    if tensor.dim() != like.dim():
        raise DataError(
            f"{place} has shape {tuple(tensor.shape)}, but `example_inputs` has shape "
            f"{tuple(like.shape)}. Reshape it, or pass a `batch_fn` that does."
        )
    if any(test(tensor) != test(like) for test in (torch.is_floating_point, torch.is_complex)):
        raise DataError(
            f"{place} has dtype {tensor.dtype}, but `example_inputs` has {like.dtype}. Prepare it "
            "as for the model, or pass a `batch_fn` that does."
        )


def _cast_like_example(tensor: Tensor, like: Tensor, place: str) -> Tensor:
    """Return a contiguous CPU copy of `tensor` in the dtype of `like`.

    Raises:
        DataError: The copy is not finite although `like` is, or integers do not fit the dtype.
    """
    cast = tensor.to("cpu", like.dtype, copy=True, memory_format=torch.contiguous_format)
    if cast.is_floating_point():
        # An additive mask holds −∞ by design, and then so does its example.
        if not is_finite(cast) and is_finite(like):
            raise DataError(f"{place} holds NaN or infinity as {cast.dtype}. Remove those samples.")
    elif cast.dtype != tensor.dtype and not cast.to(tensor).equal(tensor):
        raise DataError(
            f"{place} holds values that {like.dtype}, the dtype of `example_inputs`, cannot hold. "
            "Give both the dtype that the model takes."
        )
    return cast
