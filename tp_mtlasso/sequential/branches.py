"""A residual branch's output, put off until it is known what it is added to.

The branch is refitted to make up for what the skip connection has lost, so it can only be solved
at the sum. Computing it any earlier would be computing it twice.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import map_tensors

_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


class Branch(Tensor):
    """Stands in for a tensor. A sum gets it from `meet(skip)`, and anything else from `peek()`."""

    peek: Callable[[], Tensor]
    meet: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, peek: Callable[[], Tensor], meet: Callable[[Tensor], Tensor]) -> Branch:
        branch = torch.empty(0, device="cpu").as_subclass(cls)
        branch.peek, branch.meet = peek, meet
        return branch

    def through(self, layer: Callable[[Tensor], Tensor]) -> Branch:
        return Branch.of(cache(lambda: layer(self.peek())), lambda skip: layer(self.meet(skip)))

    def _settle(self, value: Tensor) -> Tensor:
        """Stand for `value` from now on, with whatever is written to it."""
        self.peek, self.meet = lambda: value, lambda _: value
        return value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        branch, kwargs = next((arg for arg in args if isinstance(arg, cls)), None), kwargs or {}
        if branch is None:
            return func(*_peeked(args), **_peeked(kwargs))
        if func in _DROPOUTS and kwargs.get("training") is False:
            return branch
        if func is Tensor.contiguous:  # which copies for some batches and not for others
            return branch.through(partial(func, **kwargs))
        if func in _SUMS and len(args) == 2:
            skip = _peeked(args[1] if args[0] is branch else args[0])
            output = branch._settle(branch.meet(skip))
            return func(*((output, skip) if args[0] is branch else (skip, output)), **kwargs)
        version = compat.version(value := branch.peek())
        result = func(*_peeked(args), **_peeked(kwargs))
        if compat.version(value) != version:
            branch._settle(value)
        return branch if result is value else result


def _peeked(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.peek() if isinstance(tensor, Branch) else tensor, tree)
