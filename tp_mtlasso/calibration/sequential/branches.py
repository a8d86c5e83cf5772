"""Defer a residual branch's output until the skip connection that it is added to is known.

The branch is refitted to make up for the error in the skip connection, so it can only be solved at
the sum. If its output were computed any earlier, it would have to be computed twice.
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
    """A lazy placeholder for the output of a residual branch, which is computed when it is used.

    Attributes:
        compute: Returns the output. Any operation but a sum calls this.
        compute_at_sum: Takes the skip connection's tensor and returns the branch's output, not yet
            added to it. A sum calls this, and the forward pass may pause inside.
    """

    compute: Callable[[], Tensor]
    compute_at_sum: Callable[[Tensor], Tensor]

    @classmethod
    def of(
        cls, compute: Callable[[], Tensor], compute_at_sum: Callable[[Tensor], Tensor]
    ) -> Branch:
        """Create a placeholder that calls `compute_at_sum` in a sum, and `compute` otherwise."""
        branch = torch.empty(0, device="cpu").as_subclass(cls)
        branch.compute, branch.compute_at_sum = compute, compute_at_sum
        return branch

    def apply_layer(self, layer: Callable[[Tensor], Tensor]) -> Branch:
        """Return a new lazy placeholder for `layer` applied to this branch's output."""
        return Branch.of(
            cache(lambda: layer(self.compute())), lambda skip: layer(self.compute_at_sum(skip))
        )

    def _fix_value(self, value: Tensor) -> Tensor:
        """Make this placeholder stand for `value` from now on, and return `value`.

        Later in-place changes to `value` are then seen through the placeholder too.
        """
        self.compute, self.compute_at_sum = lambda: value, lambda _: value
        return value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function on a placeholder, and compute the branch's output only if needed.

        Inactive dropout and `contiguous` keep it deferred. A sum passes it the skip connection.
        """
        kwargs = kwargs or {}
        branch = next((arg for arg in args if isinstance(arg, cls)), None)
        if branch is None:
            return func(*_compute_branches(args), **_compute_branches(kwargs))
        if func in _DROPOUTS and kwargs.get("training") is False:
            return branch
        if func is Tensor.contiguous:  # It copies for some batches and not for others.
            return branch.apply_layer(partial(func, **kwargs))
        if func in _SUMS and len(args) == 2:
            skip = _compute_branches(args[1] if args[0] is branch else args[0])
            output = branch._fix_value(branch.compute_at_sum(skip))
            return func(*((output, skip) if args[0] is branch else (skip, output)), **kwargs)
        value = branch.compute()
        version = compat.version(value)
        result = func(*_compute_branches(args), **_compute_branches(kwargs))
        if compat.version(value) != version:  # The function wrote to the output in place.
            branch._fix_value(value)
        return branch if result is value else result


def _compute_branches(tree: Any) -> Any:
    """Return `tree` with each `Branch` placeholder replaced by its computed tensor."""
    return map_tensors(
        lambda tensor: tensor.compute() if isinstance(tensor, Branch) else tensor, tree
    )
