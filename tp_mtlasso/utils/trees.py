"""Tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp_mtlasso.utils import compat


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def named_tensors(tree: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in `tree`, with the dotted keys and positions that lead to it."""
    children: Any = ()
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, tuple | list):
        children = enumerate(tree)
    elif _is_record(tree):
        children = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    for key, child in children:
        yield from named_tensors(child, f"{path}.{key}" if path else str(key))


def tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tree)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` with each tensor changed. Arrays count as tensors; mappings become dicts."""
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        tree = torch.from_numpy(tree.copy())
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(change, child) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        children = [map_tensors(change, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if _is_record(tree):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_tensors(change, getattr(tree, field.name)))
        return record
    return tree


def with_tensors(tree: Any, replacements: list[Tensor]) -> Any:
    """A copy of `tree` that holds `replacements`, in the order of `tensors(tree)`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)


def shaped_like(output: Any, flat: list[Tensor]) -> Any:
    """`flat` in the structure of `output`, so that an `error_fn` sees two of a kind."""
    shaped = with_tensors(output, flat)
    if isinstance(output, Mapping) and dataclasses.is_dataclass(output):  # as in transformers
        kind: Any = type(output)
        return kind(**shaped)
    return shaped


def are_views_of_one(*items: Any) -> bool:
    """Whether `items` are parts of one tensor or array along its first axis, as `split` gives."""
    bases = [
        compat.view_base(item) if isinstance(item, Tensor) else getattr(item, "base", None)
        for item in items
    ]
    shared = bases[0] is not None and all(base is bases[0] for base in bases)
    return shared and len({item.shape[1:] for item in items}) == 1
