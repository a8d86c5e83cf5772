"""Computing in float32 with matrices that stay in half precision, for models too large to widen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

HALF_PRECISION = (torch.float16, torch.bfloat16)
_LARGE = 2**29  # bytes of such matrices; the float32 copy of a smaller model is no burden
_AT_ONCE = 2**21  # numbers that are widened together


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


@dataclass(frozen=True)
class HalfLayers:
    """The linear layers and embeddings whose weights are widened a strip at a time, when used."""

    modules: tuple[Any, ...] = ()

    @classmethod
    def of(cls, model: nn.Module) -> HalfLayers:
        """Empty unless the model is large."""
        suited = [module for module in model.modules() if _suits(module)]
        others = set(model.modules()).difference(suited)
        tied = {p for module in others for p in module.parameters(recurse=False)}
        found = cls(tuple(module for module in suited if module.weight not in tied))
        return found if found.nbytes > _LARGE else cls()

    def __bool__(self) -> bool:
        return bool(self.modules)

    @property
    def weights(self) -> set[Tensor]:
        return {module.weight for module in self.modules}

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    def install(self, undo: ExitStack) -> None:
        """Until `undo` closes, the layers take and return float32."""
        undo.callback(self.uninstall)
        if self.modules:
            widest = max(weight.shape[1] for weight in self.weights)
            scratch = self.modules[0].weight.new_empty(max(_AT_ONCE, widest), dtype=torch.float32)
        for module in self.modules:
            if isinstance(module, nn.Linear):
                vars(module)["forward"] = partial(_linear, module, scratch)
            else:
                vars(module)["forward"] = partial(_embedding, module.forward)

    def uninstall(self) -> None:
        for module in self.modules:
            vars(module).pop("forward", None)


def _suits(module: nn.Module) -> bool:
    plain = type(module) is nn.Linear or isinstance(module, nn.Embedding)
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_half = weight is not None and weight.dtype in HALF_PRECISION
    return plain and is_half and "forward" not in vars(module)


def _embedding(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return widened(forward(*args, **kwargs))


def _linear(layer: nn.Linear, scratch: Tensor, input: Tensor) -> Tensor:
    if input.dtype != torch.float32:
        raise TypeError(f"The model has made its activations {input.dtype}.")
    output: Tensor = _Product.apply(input, layer.weight, scratch)
    return output if layer.bias is None else output + layer.bias


class _Product(torch.autograd.Function):
    """x·Wᵀ, with a gradient for x alone. Autograd's own would keep every widened weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scratch: Tensor) -> Tensor:
        ctx.weight, ctx.scratch = weight.detach(), scratch
        y = x.new_empty(*x.shape[:-1], len(weight))
        rows, columns = x.reshape(-1, x.shape[-1]), y.view(-1, len(weight))
        for own, strip in _strips(weight, scratch):
            columns[:, own].addmm_(rows, strip.T, beta=0)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = gradient.reshape(-1, len(ctx.weight))
        total = rows.new_zeros(len(rows), ctx.weight.shape[1])
        for own, strip in _strips(ctx.weight, ctx.scratch):
            total.addmm_(rows[:, own], strip)
        return total.view(*gradient.shape[:-1], total.shape[1]), None, None


def _strips(weight: Tensor, scratch: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, each time in `scratch`."""
    count = len(scratch) // weight.shape[1]
    for first in range(0, len(weight), count):
        strip = weight[own := slice(first, first + count)]
        yield own, scratch[: strip.numel()].view(strip.shape).copy_(strip)
