"""Finding and replacing tensors in trees: nested tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp_mtlasso.utils import compat


def _is_dataclass_instance(value: Any) -> bool:
    """Return whether `value` is an instance of a dataclass, and not the class itself."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def named_tensors(tree: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in a nested structure, after the dotted keys and indices that lead to it.

    `path` is the name of `tree` itself, and so the prefix of every name.
    """
    children: Any = ()
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, tuple | list):
        children = enumerate(tree)
    elif _is_dataclass_instance(tree):
        children = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    for key, child in children:
        yield from named_tensors(child, f"{path}.{key}" if path else str(key))


def tensors(tree: Any) -> list[Tensor]:
    """Return all tensors in nested tuples, lists, mappings and dataclasses, depth first."""
    return [tensor for _, tensor in named_tensors(tree)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a copy of the nested structure `tree` with `change` applied to each tensor.

    Numeric NumPy arrays are converted to tensors first, and mappings become plain dicts.
    """
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        tree = torch.from_numpy(tree.copy())
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(change, child) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        children = [map_tensors(change, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if _is_dataclass_instance(tree):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_tensors(change, getattr(tree, field.name)))
        return record
    return tree


def with_tensors(tree: Any, replacements: list[Tensor]) -> Any:
    """Return a copy of `tree` with `replacements` for its tensors, in the order of `tensors`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)


def shaped_like(output: Any, flat: list[Tensor]) -> Any:
    """Return the tensors `flat` arranged in the nested structure of the model output `output`.

    Unlike `with_tensors`, this keeps the class of a transformers `ModelOutput`, so that a user's
    `error_fn` gets two arguments of the same type.
    """
    shaped = with_tensors(output, flat)
    if isinstance(output, Mapping) and dataclasses.is_dataclass(output):  # This is a `ModelOutput`.
        kind: Any = type(output)
        return kind(**shaped)
    return shaped


def are_views_of_one(*items: Any) -> bool:
    """Return whether all `items` are views of one tensor or array, as `split` gives them.

    The views must have the same shape except along the first axis.
    """
    bases = [
        compat.view_base(item) if isinstance(item, Tensor) else getattr(item, "base", None)
        for item in items
    ]
    shared = bases[0] is not None and all(base is bases[0] for base in bases)
    return shared and len({item.shape[1:] for item in items}) == 1
