"""Putting one module in the place of another, and knowing when that is safe."""

import dis
import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from typing import Any

from torch import nn

_NOT_AT_RUN_TIME = re.compile("init|reset|prune|load|resize|repr|fuse|reparam")


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Under all of its names."""
    names = [name for name, m in model.named_modules(remove_duplicate=False) if m is old]
    for name in names:
        model.set_submodule(name, new)


def is_looked_into(model: nn.Module, name: str) -> bool:
    """Whether the module's parent reads its attributes, which a replacement may lack."""
    path, _, attribute = name.rpartition(".")
    parent: type = type(model.get_submodule(path))
    return attribute in _looked_into(parent)


@cache
def _looked_into(parent: type) -> set[str]:
    """The children whose attributes a class reads on any route, which no one run would show."""
    own = (kind for kind in parent.__mro__ if kind is not nn.Module)
    methods = (m for kind in own for n, m in vars(kind).items() if not _NOT_AT_RUN_TIME.search(n))
    functions = (inspect.unwrap(m) for m in methods if inspect.isfunction(m))
    return {
        child.argval
        for function in filter(inspect.isfunction, functions)
        for child, attribute in pairwise(dis.get_instructions(function))
        if child.opname == attribute.opname == "LOAD_ATTR"
    }


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Call `wrapper(forward, ...)` in place of the module's `forward`, which no hook can skip."""
    attributes = vars(module)
    if "forward" in attributes:
        undo.callback(attributes.update, forward=attributes["forward"])
    else:
        undo.callback(attributes.pop, "forward", None)
    attributes["forward"] = partial(wrapper, module.forward)


def ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules around the one with that name, from the model inwards."""
    path = name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
