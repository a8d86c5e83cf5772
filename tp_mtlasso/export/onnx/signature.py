"""A model's nested arguments and outputs as the flat, named ones of an ONNX graph."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import ForwardFn, arguments, call
from tp_mtlasso.utils.trees import named_tensors, with_tensors


@dataclasses.dataclass(frozen=True)
class Signature:
    """A model and the way in which it is called."""

    model: nn.Module
    forward_fn: ForwardFn | None = None

    @classmethod
    def of(cls, model: nn.Module, forward_fn: ForwardFn | None, argument: str) -> Signature:
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise ArgumentError(f"`{argument}` must be a torch.nn.Module, not a {kind}.")
        return cls(getattr(model, "_orig_mod", model), forward_fn)  # see through torch.compile

    def __call__(self, batch: Any) -> Any:
        return call(self.model, batch, self.forward_fn)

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


def named_outputs(output: Any) -> dict[str, Tensor]:
    """The output's tensors, named after its keys, or `output`, `output_0`, `output_1`, …"""
    if isinstance(output, Tensor):
        return {"output": output}
    prefix = "output_" if isinstance(output, tuple | list) else ""
    return {prefix + name: tensor for name, tensor in named_tensors(output)}


def shaped_like(output: Any, flat: list[Tensor]) -> Any:
    """`flat` in the structure of `output`, so that an `error_fn` sees two of a kind."""
    shaped = with_tensors(output, flat)
    if isinstance(output, Mapping) and dataclasses.is_dataclass(output):  # as in transformers
        kind: Any = type(output)
        return kind(**shaped)
    return shaped


def first_line(error: BaseException) -> str:
    """The gist of another library's error, whose full text stays in the traceback."""
    line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {line[:400].rstrip('. ')}"
