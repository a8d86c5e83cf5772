"""Whatever the user has, read once into batches that look like `example_inputs`."""

from __future__ import annotations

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

from tp_mtlasso.data.conforming import as_inputs, loses_mask
from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.model.padding import mask_names
from tp_mtlasso.model.state import widened
from tp_mtlasso.utils.trees import (
    are_views_of_one,
    map_tensors,
    tensors,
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
    batches, unmasked = [], False
    with torch.inference_mode(False), own_randomness(f"{what} {seed}"):
        for number, item in enumerate(_items(data, example, batch_fn, what)):
            where = f"Batch {number} of `{what}`"
            if batch_fn is not None:
                item = batch_fn(item)
            batch = as_inputs(item, example, model, where)
            if tensors(batch)[0].numel():
                batches.append(batch)
                unmasked = unmasked or loses_mask(item, batch, model)
    if unmasked:
        warnings.warn(
            f"`{what}` seems to hold a padding mask that is not passed to the model, so padding "
            f"would count as data. Give its batches as dicts with {mask_names(model)[0]!r}, "
            "or without that tensor if it is no mask.",
            MTLassoWarning,
            stacklevel=5,
        )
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
