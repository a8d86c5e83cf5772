"""Checks on the arguments that users pass, with errors that say what to pass instead.

Throughout this module, `name` is the argument's name as the error message shows it.
"""

import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError

# The command's flags whose keyword in Python has another name, which spelling would not find.
_KEYWORDS_OF_FLAGS = {
    "ratio": "pruning_ratio",
    "macs": "target_macs",
    "params": "target_params",
    "ignore": "ignored_layers",
}


def check_number(name: str, value: Any, interval: str) -> None:
    """Raise `ArgumentError` unless `value` is a real number (not a bool) inside `interval`.

    `interval` is in mathematical notation, such as "[0, 1)". `name` is the argument's name.
    """
    low, high = map(float, interval[1:-1].split(","))
    if not (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and (low <= float(value) if interval[0] == "[" else low < float(value))
        and (float(value) <= high if interval[-1] == "]" else float(value) < high)
    ):
        raise ArgumentError(f"`{name}` must be a number in {interval}, not {value!r}.")


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    """Raise `ArgumentError` unless `value` is an integer from `least` to `most`, inclusive."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= int(value) <= most:
        bounds = f"at least {least}" + (f" and at most {most}" if most < math.inf else "")
        raise ArgumentError(f"`{name}` must be an integer of {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise `ArgumentError` unless `value` is one of `choices`. An array never counts as one."""
    choices = list(choices)
    if getattr(value, "ndim", 0) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"`{name}` must be one of {listed}, not {value!r}.")


def check_module(name: str, value: Any) -> None:
    """Raise `ArgumentError` unless `value`, the argument called `name`, is an `nn.Module`."""
    if not isinstance(value, nn.Module):
        raise ArgumentError(f"`{name}` must be a torch.nn.Module, not a {type(value).__name__}.")


def check_mappings(**mappings: Any) -> None:
    """Raise `ArgumentError` unless the value of every keyword is a mapping or None."""
    for name, mapping in mappings.items():
        if mapping is not None and not isinstance(mapping, Mapping):
            raise ArgumentError(f"`{name}` must be a dict or None, not {mapping!r}.")


def types_of(items: Any, name: str) -> tuple[type, ...]:
    """Return a class, or a collection of classes, as a tuple of classes.

    Raises:
        ArgumentError: If an item of the argument called `name` is not a class.
    """
    classes = tuple(items) if isinstance(items, tuple | list | set) else (items,)
    if not all(isinstance(item, type) for item in classes):
        raise ArgumentError(f"`{name}` must be a list of classes, such as [nn.Linear].")
    return classes


def check_functions(**functions: Any) -> None:
    """Raise `ArgumentError` unless the value of every keyword is callable or None."""
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ArgumentError(f"`{name}` must be a function or None, not {function!r}.")


def check_known(given: Iterable[str], known: Iterable[str], refused: Mapping[str, str]) -> None:
    """Raise `ArgumentError` for a keyword that is unknown or is deliberately unsupported.

    Args:
        given: The keywords that the user passed.
        known: The accepted keywords. The closest one is suggested for a misspelling, and the
            matching one for a flag of the command.
        refused: The unsupported keywords, each with the reason to show to the user.
    """
    known = list(known)
    for name in given:
        if name in refused:
            raise ArgumentError(f"`{name}` cannot be honoured: {refused[name]}.")
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            if _KEYWORDS_OF_FLAGS.get(name) in known:
                close = [_KEYWORDS_OF_FLAGS[name]]
            hint = f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}."
            raise ArgumentError(f"There is no keyword `{name}`. {hint}")


def parts_of(model: nn.Module, items: Any, name: str) -> list[Any]:
    """Return the modules and parameters of `model` that `items` selects, with all submodules.

    Args:
        model: The model to select from.
        items: One selector or several. Each is a module, a parameter, a module class, a dotted name
            or a glob pattern.
        name: The name of the user's argument, for error messages.

    Raises:
        ArgumentError: If an object is not part of `model`, or a name or pattern matches nothing.
    """
    model_part_ids = {id(part) for part in (*model.modules(), *model.parameters())}
    parts: list[Any] = []
    is_single_item = isinstance(items, nn.Module | Tensor | str) or not isinstance(items, Iterable)
    for item in [items] if is_single_item else items:
        if isinstance(item, type):
            parts += parts_of(model, [m for m in model.modules() if isinstance(m, item)], name)
        elif isinstance(item, str):
            parts += parts_of(model, _find_by_pattern(model, item, name), name)
        elif id(item) in model_part_ids:
            parts += item.modules() if isinstance(item, nn.Module) else [item]
        else:
            raise ArgumentError(
                f"`{name}` holds a {type(item).__name__} that is not a layer of this model. Pass "
                "the model's own modules or their names, not those of a copy."
            )
    return parts


def _find_by_pattern(model: nn.Module, pattern: str, name: str) -> list[Any]:
    """Return the modules and parameters whose dotted names match the glob `pattern`.

    Raises:
        ArgumentError: If nothing matches. The message names the user's argument, `name`.
    """
    named = dict([*model.named_modules(remove_duplicate=False), *model.named_parameters()])
    if matches := [part for key, part in named.items() if key and fnmatchcase(key, pattern)]:
        return matches
    close = difflib.get_close_matches(pattern, named, 1)
    hint = "A glob pattern, such as '*.attn', has to match the full dotted name."
    if close:
        hint = f"Did you mean {close[0]!r}?"
    raise ArgumentError(f"`{name}` holds {pattern!r}, which names no layer of this model. {hint}")


def as_number(name: str, value: Any) -> float:
    """Return as a float the `value` that the user's function called `name` has returned.

    Raises:
        ArgumentError: Unless `value` is a real number, or a tensor or array with one element.
    """
    if getattr(value, "ndim", None) is not None and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"`{name}` must return one number, not a {type(value).__name__}.")
    return float(value)
