"""A model's nested arguments as flat, named tensors."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.model.calling import ForwardFn, Runner, arguments
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.arguments import check_module
from tp_mtlasso.utils.trees import named_tensors


@dataclass(frozen=True)
class Signature:
    """A model and the way in which it is called."""

    model: nn.Module
    forward_fn: ForwardFn | None = None

    @classmethod
    def of(cls, model: nn.Module, forward_fn: ForwardFn | None, argument: str) -> Signature:
        check_module(argument, model)
        return cls(compat.uncompiled(model), forward_fn)

    @cached_property
    def run(self) -> Runner:
        return Runner(self.model, self.forward_fn)

    def __call__(self, batch: Any) -> Any:
        return self.run.once(batch)

    @property
    def argument_names(self) -> list[str]:
        """The names of `forward`'s arguments before any `*args`; none under a `forward_fn`."""
        if self.forward_fn is not None:
            return []
        found = inspect.signature(self.model.forward).parameters.values()
        return [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def inputs(self, batch: Any) -> dict[str, Tensor]:
        """The batch's tensors, named after its keys or the arguments that take them."""
        items, names = arguments(batch), self.argument_names
        if isinstance(items, tuple):
            if isinstance(batch, Tensor) and not names:
                names = ["input"]
            names += [f"input_{position}" for position in range(len(names), len(items))]
            items = dict(zip(names, items, strict=False))
        return dict(named_tensors(items))
