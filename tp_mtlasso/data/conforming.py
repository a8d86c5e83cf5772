"""One item of the user's data, trimmed and cast to look like `example_inputs`."""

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
from tp_mtlasso.utils.half import widened
from tp_mtlasso.utils.trees import (
    map_tensors,
    named_tensors,
    tensors,
    with_tensors,
)


def as_inputs(item: Any, example: Any, model: nn.Module, masks: list[str], where: str) -> Any:
    """A checked copy on the CPU of what the model takes of `item`. `where` names it, for errors.

    The keys in `masks` are kept even if the example lacks them.
    """
    return _conformed(*_trimmed(item, example, model, masks, where), where)


def loses_mask(item: Any, batch: Any, model: nn.Module, masks: list[str]) -> bool:
    """As `(ids, mask, labels)` does, if the example is `ids` alone. Its place does not name it."""
    if not isinstance(item, tuple | list) or named_arguments(model, batch).keys() & masks:
        return False
    given = tensors(map_tensors(Tensor.detach, item))
    return any(could_mask(value, given[0]) for value in given[len(tensors(batch)) :])


def _trimmed(
    item: Any, example: Any, model: nn.Module, masks: list[str], where: str
) -> tuple[Any, Any]:
    """The part of `item` that the model takes, and the example of that."""
    names = list(inspect.signature(model.forward).parameters)
    if isinstance(example, dict):
        return _by_keyword(item, example, masks, where)
    wanted = example if isinstance(example, tuple) else (example,)
    if isinstance(item, tuple | list) and item and isinstance(wanted[0], Tensor):
        item = item[0] if isinstance(item[0], Mapping) else item  # (inputs by name, labels)
    if isinstance(item, Mapping):
        if missing := [name for name in names[: len(wanted)] if name not in item]:
            raise DataError(
                f"{where} is a dict without {missing[0]!r}. Make `example_inputs` a dict too, or "
                "pass a `batch_fn` that picks the model's inputs."
            )
        if any(name in item and name in names[len(wanted) :] for name in masks):
            return _by_keyword(item, dict(zip(names, wanted, strict=False)), masks, where)
        item = [item[name] for name in names[: len(wanted)]]
    if isinstance(item, list) and item and not tensors(map_tensors(Tensor.detach, item)):
        item = item if len(tensors(wanted)) > 1 else [item]  # plain numbers: all one input
    found = tuple(item) if isinstance(item, tuple | list) else (item,)
    if tensors(wanted[len(found) :]):
        raise DataError(
            f"{where} has {len(found)} item(s), but `example_inputs` has {len(wanted)}. Pass a "
            "`batch_fn` that returns the model's inputs."
        )
    found = found[: len(wanted)] + wanted[len(found) :]
    found = tuple(_as_tensor(value, like, where) for value, like in zip(found, wanted, strict=True))
    if hasattr(example, "_fields"):
        return type(example)(*found), example
    return (found if isinstance(example, tuple) else found[0]), example


def _by_keyword(
    item: Any, example: dict[str, Any], masks: list[str], where: str
) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
        item = item[0]
    if not isinstance(item, Mapping):
        item = dict(zip(example, item if isinstance(item, tuple | list) else [item], strict=False))
    if missing := [key for key, value in example.items() if key not in item and tensors(value)]:
        raise DataError(
            f"{where} has no {missing[0]!r}, which `example_inputs` has. Give both the same keys, "
            "or pass a `batch_fn`."
        )
    for name in masks:  # dropping one would let padding into the statistics
        if item.get(name) is not None and example.get(name) is None:
            mask = torch.as_tensor(
                _as_tensor(item[name], torch.empty(0, device="cpu"), where), device="cpu"
            )
            example = {**example, name: widened(mask.reshape(1, -1))}
    found = {key: _as_tensor(item.get(key, like), like, where) for key, like in example.items()}
    return found, example


def _as_tensor(value: Any, like: Any, where: str) -> Any:
    """Numbers and lists of them, as tokenizers give by default, where the example has a tensor."""
    plain = isinstance(value, list | int | float | np.generic) and not tensors(value)
    if not plain or not isinstance(like, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value))
    except (ValueError, TypeError) as error:
        raise DataError(
            f"{where} holds lists of uneven lengths, or of other things than numbers. Pad them (as "
            "a tokenizer does with padding=True), or pass a `batch_fn` that makes tensors."
        ) from error


def _conformed(batch: Any, example: Any, where: str) -> Any:
    """`batch` with a batch axis and the example's dtypes."""
    batch = map_tensors(Tensor.detach, batch)
    found, wanted = dict(named_tensors(batch)), dict(named_tensors(example))
    if found.keys() != wanted.keys():
        raise DataError(
            f"{where} holds {_listed(found)} where `example_inputs` holds {_listed(wanted)}. Pass "
            "a `batch_fn` that turns a batch into the model's inputs."
        )
    first = next(iter(wanted))
    single = found[first].dim() == wanted[first].dim() - 1
    conformed = []
    for name, tensor in found.items():
        like, place = wanted[name], f"{where} ({name})" if name else where
        tensor = tensor[None] if single and tensor.dim() < like.dim() else tensor
        _check(tensor, like, place)
        conformed.append(_cast(tensor.to_dense(), like, place))
    return with_tensors(batch, conformed)


def _listed(found: dict[str, Tensor]) -> str:
    return f"{len(found)} tensor(s)" + (f" at {list(found)}" if any(found) else "")


def _check(tensor: Tensor, like: Tensor, place: str) -> None:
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


def _cast(tensor: Tensor, like: Tensor, place: str) -> Tensor:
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
