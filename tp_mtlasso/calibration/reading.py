"""Whatever the user has, read once into batches that look like `example_inputs`."""

from __future__ import annotations

import inspect
import random
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import widened
from tp_mtlasso.model.trees import (
    are_views_of_one,
    map_tensors,
    named_tensors,
    tensors,
    with_tensors,
)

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
    if any(tensor.is_meta for tensor in tensors(example)):
        raise DataError("`example_inputs` is on the meta device and has no values. Pass real data.")
    return tuple(example) if isinstance(example, list) else example


def read_batches(
    data: Any, model: nn.Module, example: Any, batch_fn: BatchFn | None, what: str, seed: int
) -> list[Any]:
    """The batches of `data`, checked and on the CPU. `what` names the argument, for errors."""
    batches = []
    with torch.inference_mode(False), own_randomness(f"{what} {seed}"):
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


@contextmanager
def own_randomness(name: str) -> Iterator[None]:
    """Random states that depend on `name` alone, for loaders that shuffle, sample or augment.

    Each name and each process has its own, or random data would be the same in all of them.
    """
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    seed = zlib.crc32(f"{name} {rank}".encode())
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _items(data: Any, example: Any, batch_fn: BatchFn | None, what: str) -> Iterator[Any]:
    if isinstance(data, Tensor | np.ndarray | Mapping):
        yield data
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        yield from (data[index] for index in range(len(data)))  # type: ignore[arg-type]
    elif hasattr(data, "__array__"):
        yield np.asarray(data)
    elif batch_fn is None and _is_one_batch(data, example, what):
        yield data
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        yield from data
    else:
        raise DataError(
            f"`{what}` must be a tensor, an array, a Dataset or an iterable of batches, not a "
            f"{type(data).__name__}."
        )


def _is_one_batch(data: Any, example: Any, what: str) -> bool:
    """Whether `data` is like `(images, labels)`, rather than like `images.split(64)`."""
    if not isinstance(data, tuple | list) or len(data) < 2:
        return False
    if not all(isinstance(item, Tensor | np.ndarray) for item in data):
        return False
    if len(tensors(example)) > 1:
        return True
    like, first, last = tensors(example)[0], data[0], data[-1]
    if first.ndim != like.dim() or any(item.shape[:1] != first.shape[:1] for item in data):
        return False
    floating = ["float" in str(item.dtype) for item in (first, last)]
    if first.ndim != last.ndim or floating[0] != floating[1]:
        return True
    if len(data) == 2 and first.ndim == 2 and floating[0] and first.shape != last.shape:
        return True
    if isinstance(data, tuple) and len(data) == 2 and not are_views_of_one(first, last):
        warnings.warn(
            f"`{what}` is a pair that could be (inputs, targets), and is read as two batches of "
            "inputs. Pass the inputs alone, or a list of batches.",
            MTLassoWarning,
            stacklevel=6,
        )
    return False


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
    masked = item.get("attention_mask") is not None and "attention_mask" in names
    if masked and example.get("attention_mask") is None:
        # Dropping the mask would let padding into the statistics.
        mask = torch.as_tensor(_as_tensor(item["attention_mask"], torch.empty(0), where))
        example = {**example, "attention_mask": widened(torch.ones(1, 1, dtype=mask.dtype))}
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
