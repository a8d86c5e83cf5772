"""Naming the tensors in a batch after the model's arguments that take them."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.model.calling import ForwardFn, Runner, as_arguments
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.arguments import check_module
from tp_mtlasso.utils.trees import named_tensors


@dataclass(frozen=True)
class Signature:
    """A model together with the way in which it is called.

    Attributes:
        forward_fn: Runs the model as `forward_fn(model, batch)`. With None, a dict is passed as
            keyword arguments and a tuple as positional ones.
    """

    model: nn.Module
    forward_fn: ForwardFn | None = None

    @classmethod
    def of(cls, model: nn.Module, forward_fn: ForwardFn | None, argument: str) -> Signature:
        """Return the signature of `model`, without any `torch.compile` wrapper.

        Args:
            argument: The name under which the user passed `model`, for the error if it is no
                module.
        """
        check_module(argument, model)
        return cls(compat.unwrap_compiled(model), forward_fn)

    @cached_property
    def run(self) -> Runner:
        """The runner that calls the model on a batch, with the same random noise each time."""
        return Runner(self.model, self.forward_fn)

    def __call__(self, batch: Any) -> Any:
        """Return the model's output for `batch`."""
        return self.run.run_without_retry(batch)

    @property
    def argument_names(self) -> list[str]:
        """The names of `forward`'s arguments before any `*args`, or none under a `forward_fn`."""
        if self.forward_fn is not None:
            return []
        parameters = inspect.signature(self.model.forward).parameters.values()
        return [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]

    def inputs(self, batch: Any) -> dict[str, Tensor]:
        """Return the batch's tensors by name, which is their dict key or their `forward` argument.

        Positional inputs without a known name are called "input" or "input_0", "input_1" and so on.
        Nested tensors get dotted names.
        """
        items, names = as_arguments(batch), self.argument_names
        if isinstance(items, tuple):
            if isinstance(batch, Tensor) and not names:
                names = ["input"]
            names += [f"input_{position}" for position in range(len(names), len(items))]
            items = dict(zip(names, items, strict=False))
        return dict(named_tensors(items))
