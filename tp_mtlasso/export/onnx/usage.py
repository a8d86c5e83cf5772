"""Which parameters reach a model's outputs. An exporter rightly drops the others."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors


class _Sources(compat.DispatchMode):
    """Follows, operator by operator, which parameters each block of memory was computed from.

    Autograd would miss frozen and detached parameters, and those that only choose an index.
    """

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sources: WeakKeyDictionary[torch.UntypedStorage, set[str]] = WeakKeyDictionary()
        self.escaped: set[str] = set()  # those that became Python numbers, and cannot be followed
        for name, parameter in parameters.items():
            self._mark([parameter], {name})

    def of(self, tree: Any) -> set[str]:
        return {name for block in _memory(tensors(tree)) for name in self._sources.get(block, ())}

    def _mark(self, results: list[Tensor], names: set[str]) -> None:
        for block in _memory(results):
            self._sources.setdefault(block, set()).update(names)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operator = func.overloadpacket.__name__
        if operator.startswith("new_") or operator.endswith("_like"):  # these read only a shape
            return result
        names = self.of((args, kwargs))
        if isinstance(result, int | float):
            self.escaped |= names
        self._mark(tensors(result), names)
        return result


def _memory(found: list[Tensor]) -> Iterable[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in found if tensor.layout == torch.strided)


def unused(parameters: dict[str, Tensor], forward: Callable[[], Any]) -> list[str]:
    """The names among `parameters` on which no tensor that `forward` returns depends."""
    if not parameters:
        return []
    sources = _Sources(parameters)
    with sources:
        output = forward()
    used = sources.of(output) | sources.escaped
    return [name for name in parameters if name not in used]
