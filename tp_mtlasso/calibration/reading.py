"""Whatever the user has, read once into batches that look like `example_inputs`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from tp_mtlasso.errors import DataError
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import widened
from tp_mtlasso.model.trees import map_tensors, named_tensors, tensors, with_tensors

BatchFn = Callable[[Any], Any]


def read_example(example_inputs: Any) -> Any:
    """A private copy of `example_inputs`, in the precision in which the model is worked on."""
    with torch.inference_mode(False):
        example = map_tensors(lambda tensor: widened(tensor.detach().clone()), example_inputs)
    if not tensors(example):
        raise DataError(
            "`example_inputs` holds no tensor. Pass what the model is called with: a tensor, a "
            "tuple of arguments or a dict of keyword arguments."
        )
    return tuple(example) if isinstance(example, list) else example


def read_batches(
    data: Any, model: nn.Module, example: Any, batch_fn: BatchFn | None, what: str
) -> list[Any]:
    """The batches of `data`, checked and on the CPU. `what` names the argument, for errors."""
    batches = []
    # A shuffling loader draws on the global random state.
    with torch.inference_mode(False), torch.random.fork_rng([]):
        for number, item in enumerate(_items(data, example, batch_fn, what)):
            where = f"Batch {number} of `{what}`"
            if batch_fn is not None:
                item = batch_fn(item)
            batch = _conformed(*_trimmed(item, example, model, where), where)
            if tensors(batch)[0].numel():
                batches.append(batch)
    if not batches:
        raise DataError(
            f"`{what}` is empty. Pass some inputs like those that the model will see; a generator "
            "can be read only once."
        )
    return batches


def _items(data: Any, example: Any, batch_fn: BatchFn | None, what: str) -> Iterator[Any]:
    if isinstance(data, Tensor | np.ndarray | Mapping):
        yield data
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        yield from (data[index] for index in range(len(data)))  # type: ignore[arg-type]
    elif batch_fn is None and _is_one_batch(data, example):
        yield data
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        yield from data
    else:
        raise DataError(
            f"`{what}` must be a tensor, an array, a Dataset or an iterable of batches, not a "
            f"{type(data).__name__}."
        )


def _is_one_batch(data: Any, example: Any) -> bool:
    """Whether `data` is like `(images, labels)`, rather than like `images.split(64)`."""
    if not isinstance(data, tuple | list) or not data:
        return False
    if not all(isinstance(item, Tensor | np.ndarray) for item in data):
        return False
    if isinstance(example, tuple) and len(example) > 1:
        return True
    flat = len(data) == 2 and data[0].ndim == 2 and "float" in str(data[0].dtype)
    other_width = flat and data[0].shape[1:] != data[1].shape[1:] and tensors(example)[0].dim() == 2
    return other_width or data[0].ndim != data[-1].ndim


def _trimmed(item: Any, example: Any, model: nn.Module, where: str) -> tuple[Any, Any]:
    """The part of `item` that the model takes, and the example of that."""
    names = list(inspect.signature(model.forward).parameters)
    if isinstance(example, dict):
        return _by_keyword(item, example, names, where)
    wanted = example if isinstance(example, tuple) else (example,)
    if isinstance(item, Mapping):
        if missing := [name for name in names[: len(wanted)] if name not in item]:
            raise DataError(
                f"{where} is a dict without {missing[0]!r}. Make `example_inputs` a dict too, or "
                "pass a `batch_fn` that picks the model's inputs."
            )
        if "attention_mask" in item and "attention_mask" in names[len(wanted) :]:
            return _by_keyword(item, dict(zip(names, wanted, strict=False)), names, where)
        item = [item[name] for name in names[: len(wanted)]]
    if isinstance(item, list) and item and isinstance(item[0], int | float):
        item = torch.tensor(item)
    found = tuple(item) if isinstance(item, tuple | list) else (item,)
    if tensors(wanted[len(found) :]):
        raise DataError(
            f"{where} has {len(found)} item(s), but `example_inputs` has {len(wanted)}. Pass a "
            "`batch_fn` that returns the model's inputs."
        )
    found = found[: len(wanted)] + wanted[len(found) :]
    return (found if isinstance(example, tuple) else found[0]), example


def _by_keyword(
    item: Any, example: dict[str, Any], names: list[str], where: str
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
    if "attention_mask" in item and "attention_mask" in names and "attention_mask" not in example:
        # Dropping the mask would let padding into the statistics.
        example = {**example, "attention_mask": torch.ones(1, 1, dtype=torch.long)}
    found = {key: item.get(key, value) for key, value in example.items()}
    for key, value in found.items():
        if isinstance(value, list) and isinstance(example[key], Tensor) and not tensors(value):
            found[key] = torch.tensor(value)  # as tokenizers give them by default
    return found, example


def _conformed(batch: Any, example: Any, where: str) -> Any:
    """`batch` with a batch axis and the example's dtypes."""
    batch = map_tensors(Tensor.detach, batch)
    found, wanted = tensors(batch), list(named_tensors(example))
    if len(found) != len(wanted):
        raise DataError(
            f"{where} holds {len(found)} tensor(s) where `example_inputs` holds {len(wanted)}. "
            "Pass a `batch_fn` that turns a batch into the model's inputs."
        )
    single = found[0].dim() == wanted[0][1].dim() - 1
    conformed = []
    for tensor, (name, like) in zip(found, wanted, strict=True):
        place = f"{where} ({name})" if name else where
        tensor = tensor[None] if single and tensor.dim() < like.dim() else tensor
        _check(tensor, like, place)
        conformed.append(tensor.to("cpu", like.dtype, copy=True))
    return with_tensors(batch, conformed)


def _check(tensor: Tensor, like: Tensor, place: str) -> None:
    if tensor.is_meta:
        raise DataError(f"{place} is on the meta device and has no values. Pass real data.")
    if tensor.dim() != like.dim():
        raise DataError(
            f"{place} has shape {tuple(tensor.shape)}, but `example_inputs` has shape "
            f"{tuple(like.shape)}. Reshape it, or pass a `batch_fn` that does."
        )
    if tensor.is_floating_point() != like.is_floating_point():
        raise DataError(
            f"{place} has dtype {tensor.dtype}, but `example_inputs` has {like.dtype}. Prepare it "
            "as for the model, or pass a `batch_fn` that does."
        )
    # An additive mask holds −∞ by design, and then so does its example.
    if tensor.is_floating_point() and not is_finite(tensor) and is_finite(like):
        raise DataError(f"{place} holds NaN or infinity. Remove those samples.")
