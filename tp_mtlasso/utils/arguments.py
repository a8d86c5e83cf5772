"""Checks on the arguments that users pass, with errors that say what to pass instead."""

import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError


def check_number(name: str, value: Any, interval: str) -> None:
    """`interval` is written as in maths, such as "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))
    if not (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and (low <= float(value) if interval[0] == "[" else low < float(value))
        and (float(value) <= high if interval[-1] == "]" else float(value) < high)
    ):
        raise ArgumentError(f"`{name}` must be a number in {interval}, not {value!r}.")


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= most:
        bounds = f"at least {least}" + (f" and at most {most}" if most < math.inf else "")
        raise ArgumentError(f"`{name}` must be an integer of {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    choices = list(choices)
    if getattr(value, "ndim", 0) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"`{name}` must be one of {listed}, not {value!r}.")


def check_module(name: str, value: Any) -> None:
    if not isinstance(value, nn.Module):
        raise ArgumentError(f"`{name}` must be a torch.nn.Module, not a {type(value).__name__}.")


def check_mappings(**mappings: Any) -> None:
    for name, mapping in mappings.items():
        if mapping is not None and not isinstance(mapping, Mapping):
            raise ArgumentError(f"`{name}` must be a dict or None, not {mapping!r}.")


def types_of(items: Any, name: str) -> tuple[type, ...]:
    found = tuple(items) if isinstance(items, tuple | list | set) else (items,)
    if not all(isinstance(item, type) for item in found):
        raise ArgumentError(f"`{name}` must be a list of classes, such as [nn.Linear].")
    return found


def check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ArgumentError(f"`{name}` must be a function or None, not {function!r}.")


def check_known(given: Iterable[str], known: Iterable[str], refused: Mapping[str, str]) -> None:
    """Raise for a keyword that is not `known`. `refused` has the reasons for some."""
    known = list(known)
    for name in given:
        if name in refused:
            raise ArgumentError(f"`{name}` cannot be honoured: {refused[name]}.")
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean `{close[0]}`?" if close else f"There are: {', '.join(known)}."
            raise ArgumentError(f"There is no keyword `{name}`. {hint}")


def parts_of(model: nn.Module, items: Any, name: str) -> list[Any]:
    """The modules and parameters `items`, which must be the model's, with all their submodules.

    An item may also be a class, a name or a glob.
    """
    own = {id(part) for part in (*model.modules(), *model.parameters())}
    parts: list[Any] = []
    single = isinstance(items, nn.Module | Tensor | str) or not isinstance(items, Iterable)
    for item in [items] if single else items:
        if isinstance(item, type):
            parts += parts_of(model, [m for m in model.modules() if isinstance(m, item)], name)
        elif isinstance(item, str):
            parts += parts_of(model, _matching(model, item, name), name)
        elif id(item) in own:
            parts += item.modules() if isinstance(item, nn.Module) else [item]
        else:
            raise ArgumentError(
                f"`{name}` holds a {type(item).__name__} that is not a layer of this model. Pass "
                "the model's own modules or their names, not those of a copy."
            )
    return parts


def _matching(model: nn.Module, pattern: str, name: str) -> list[Any]:
    named = dict([*model.named_modules(remove_duplicate=False), *model.named_parameters()])
    if found := [part for key, part in named.items() if key and fnmatchcase(key, pattern)]:
        return found
    close = difflib.get_close_matches(pattern, named, 1)
    hint = (
        f"Did you mean {close[0]!r}?" if close else "A glob, such as '*.attn', matches whole names."
    )
    raise ArgumentError(f"`{name}` holds {pattern!r}, which names no layer of this model. {hint}")


def as_number(name: str, value: Any) -> float:
    """What the user's function `name` has returned."""
    if getattr(value, "ndim", None) is not None and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"`{name}` must return one number, not a {type(value).__name__}.")
    return float(value)
