"""Emptying the caches that modules keep for each size of input, such as a detector's anchors.

To look into such a cache is to compare sizes, which makes the exporter fix them. With the cache
empty, the values are computed in the graph instead, for whatever size arrives.
"""

import dis
from collections import UserDict
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from tp_mtlasso.model.calling import find_failing
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.attributes import iterate_methods

Attribute = tuple[nn.Module, str]


class _TableByText(UserDict[Any, Any]):
    """A table that files each key under its text, since symbolic sizes cannot be hashed."""

    def __contains__(self, key: object) -> bool:
        return repr(key) in self.data

    def __setitem__(self, key: Any, value: Any) -> None:
        self.data[repr(key)] = value

    def __getitem__(self, key: Any) -> Any:
        return self.data[repr(key)]


def empty_shape_caches(model: nn.Module, run: Callable[[], object]) -> None:
    """Empty the caches that `model` fills again by itself. Call this inside `tentatively`.

    A cache is a size that a module notes down as it runs, or a table whose keys are sizes. `run`
    runs the model on the batch that it saw last.
    """
    suspects = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if _is_noted_size(module, name, value) or _is_table_by_size(value)
    ]

    def are_refilled(chosen: list[Attribute]) -> bool:
        before = [vars(module)[name] for module, name in chosen]
        with tentatively(model):
            _empty(chosen)
            run()
            after = [vars(module)[name] for module, name in chosen]
        return all(
            len(new) > 0 if isinstance(old, dict) else new == old
            for old, new in zip(before, after, strict=True)
        )

    others = find_failing(suspects, are_refilled)
    _empty([attribute for attribute in suspects if attribute not in others])


def _empty(attributes: list[Attribute]) -> None:
    """Set each noted size to None, and replace each table with an empty one for symbolic sizes."""
    for module, name in attributes:
        vars(module)[name] = _TableByText() if isinstance(vars(module)[name], dict) else None


def _is_size(value: object) -> bool:
    """Return whether `value` is an integer, or a tuple that holds a size."""
    return type(value) is int or (isinstance(value, tuple) and any(map(_is_size, value)))


def _is_noted_size(module: nn.Module, name: str, value: object) -> bool:
    """Return whether `value` is a size that the module may assign to `name` as it runs."""
    kind: type = type(module)
    return _is_size(value) and name in _find_names_assigned_later(kind)


def _is_table_by_size(value: object) -> bool:
    """Return whether `value` is a plain dict that has entries, with tuples of sizes as keys."""
    keys = value if type(value) is dict else {}
    return bool(keys) and all(isinstance(key, tuple) and _is_size(key) for key in keys)


@cache
def _find_names_assigned_later(kind: type) -> set[str]:
    """Return the attributes that the class's own methods assign to, other than its constructor."""
    return {
        step.argval
        for name, method in iterate_methods(kind, leave_out="torch.nn")
        for step in dis.get_instructions(method)
        if name != "__init__" and step.opname == "STORE_ATTR"
    }
