"""Libraries' own last step before deployment, which folds norms and branches into single layers.

It is `fuse` in ultralytics, whose `predict` and `export` call it. In timm, `reparameterize_model`
calls one of three methods on each module that has one.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

_METHODS = ("fuse", "reparameterize", "switch_to_deploy")


@cache
def find_fusing_method(kind: type) -> Callable[..., Any] | None:
    """Return the method by which modules of the class `kind` fuse themselves, if they have one."""
    for name in _METHODS:
        if inspect.isfunction(method := getattr(kind, name, None)):
            _, *others = inspect.signature(method).parameters.values()
            if all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in others):
                return method
    return None


def can_fuse(module: nn.Module) -> bool:
    """Return whether `module` has a method that fuses it."""
    kind: type = type(module)
    return find_fusing_method(kind) is not None


def fuse(module: nn.Module) -> nn.Module:
    """Fuse `module` and all inside it, in place, and return the module that takes its place."""
    kind: type = type(module)
    if (method := find_fusing_method(kind)) is not None:
        quiet = {"verbose": False} if "verbose" in inspect.signature(method).parameters else {}
        result = method(module, **quiet)
        module = result if isinstance(result, nn.Module) else module
    for name, child in list(module.named_children()):
        setattr(module, name, fuse(child))
    return module
