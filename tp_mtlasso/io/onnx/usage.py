"""Find the parameters that do not affect a model's outputs, which an exporter rightly drops."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors


class _DependencyTracker(compat.DispatchMode):
    """A dispatch mode that tracks which parameters each tensor storage was computed from.

    Autograd would miss frozen and detached parameters, and those that only choose an index.

    Attributes:
        escaped: The names of the parameters that went into a Python number, beyond which they
            cannot be tracked.
    """

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sources: WeakKeyDictionary[torch.UntypedStorage, set[str]] = WeakKeyDictionary()
        self.escaped: set[str] = set()
        for name, parameter in parameters.items():
            self._mark([parameter], {name})

    def parameters_behind(self, tree: Any) -> set[str]:
        """Return the names of the parameters that any tensor in `tree` was computed from."""
        return {
            name
            for storage in _storages_of(tensors(tree))
            for name in self._sources.get(storage, ())
        }

    def _mark(self, results: list[Tensor], names: set[str]) -> None:
        """Record that the tensors in `results` were computed from the parameters in `names`."""
        for storage in _storages_of(results):
            self._sources.setdefault(storage, set()).update(names)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, and mark its results with the parameters behind its arguments."""
        result = func(*args, **(kwargs or {}))
        operator = func.overloadpacket.__name__
        # These operators read only the shape of their argument, and not its values.
        if operator.startswith("new_") or operator.endswith("_like"):
            return result
        names = self.parameters_behind((args, kwargs))
        if isinstance(result, int | float):
            self.escaped |= names
        self._mark(tensors(result), names)
        return result


def _storages_of(candidates: list[Tensor]) -> Iterable[torch.UntypedStorage]:
    """Return the storages of the tensors, skipping those that are not strided, such as sparse."""
    return (tensor.untyped_storage() for tensor in candidates if tensor.layout == torch.strided)


def find_unused_parameters(parameters: dict[str, Tensor], forward: Callable[[], Any]) -> list[str]:
    """Call `forward`, and return the names of the `parameters` that do not affect its output."""
    if not parameters:
        return []
    sources = _DependencyTracker(parameters)
    with sources:
        output = forward()
    used = sources.parameters_behind(output) | sources.escaped
    return [name for name in parameters if name not in used]
