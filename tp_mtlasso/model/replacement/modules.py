"""Replacing a module or its `forward`, and checking whether a replacement is safe."""

import dis
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from typing import Any

from torch import nn

from tp_mtlasso.utils.attributes import iterate_methods

# Methods with these words in their names are assumed not to run during inference.
_NOT_AT_RUN_TIME = re.compile("init|reset|prune|load|resize|repr|fuse|reparam")


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Replace the submodule `old` with `new`, under every name that `old` has in `model`."""
    names = [name for name, m in model.named_modules(remove_duplicate=False) if m is old]
    for name in names:
        model.set_submodule(name, new)


def is_looked_into(model: nn.Module, name: str) -> bool:
    """Return whether the parent of the submodule `name` reads attributes of that submodule.

    An example is `self.proj.weight`. A replacement module may lack such an attribute.
    """
    path, _, attribute = name.rpartition(".")
    parent: type = type(model.get_submodule(path))
    return attribute in _children_with_attributes_read(parent)


@cache
def _children_with_attributes_read(parent: type) -> set[str]:
    """Return every name `x` that the methods of the class `parent` use as in `self.x.attribute`.

    This scans the bytecode for chained attribute reads, since no single run takes every branch.
    """
    return {
        child.argval
        for name, method in iterate_methods(parent, leave_out=nn.Module.__module__)
        if not _NOT_AT_RUN_TIME.search(name)
        for child, attribute in pairwise(dis.get_instructions(method))
        if child.opname == attribute.opname == "LOAD_ATTR"
    }


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Make `module` call `wrapper(forward, *args, **kwargs)` as its `forward` until `undo` closes.

    The wrapper gets the original `forward` and may skip it, which a hook cannot do.
    """
    attributes = vars(module)
    if "forward" in attributes:
        undo.callback(attributes.update, forward=attributes["forward"])
    else:
        undo.callback(attributes.pop, "forward", None)
    attributes["forward"] = partial(wrapper, module.forward)


def ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    """Return the modules that contain the submodule `name`, from `model` down to its parent."""
    path = name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
