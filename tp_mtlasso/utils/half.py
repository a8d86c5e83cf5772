"""Computing in float32 with weights that stay in half precision, for models too large to upcast."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.utils.tuning import TUNING

HALF_PRECISION = (torch.float16, torch.bfloat16)


def to_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` as float32 if it is float16 or bfloat16, and unchanged otherwise."""
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


@dataclass(frozen=True)
class HalfLayers:
    """The linear layers and embeddings that keep half-precision weights but compute in float32.

    A linear layer's weight is upcast a strip of rows at a time whenever it is used, so no float32
    copy of the model is needed. An instance is false if it has no layers.
    """

    modules: tuple[Any, ...] = ()

    @classmethod
    def of(cls, model: nn.Module) -> HalfLayers:
        """Find the layers of `model` whose weights can stay in half precision.

        A layer is left out if its weight is tied to a module that does not qualify. The result is
        empty unless the model is large.
        """
        eligible = [module for module in model.modules() if _can_stay_half(module)]
        others = set(model.modules()).difference(eligible)
        tied = {p for module in others for p in module.parameters(recurse=False)}
        layers = cls(tuple(module for module in eligible if module.weight not in tied))
        return layers if layers.nbytes > TUNING.min_half_precision_bytes else cls()

    def __bool__(self) -> bool:
        return bool(self.modules)

    @property
    def weights(self) -> set[Tensor]:
        """The layers' weight matrices. A tied weight appears once."""
        return {module.weight for module in self.modules}

    @property
    def nbytes(self) -> int:
        """The total size of the half-precision weights, in bytes."""
        return sum(weight.nbytes for weight in self.weights)

    def install(self, undo: ExitStack) -> None:
        """Override each layer's `forward` so that it computes in float32, until `undo` closes."""
        undo.callback(self.uninstall)
        if self.modules:
            widest = max(weight.shape[1] for weight in self.weights)
            size = max(TUNING.half_scratch_elements, widest)
            scratch = self.modules[0].weight.new_empty(size, dtype=torch.float32)
        for module in self.modules:
            if isinstance(module, nn.Linear):
                vars(module)["forward"] = partial(_forward_linear, module, scratch)
            else:
                vars(module)["forward"] = partial(_forward_embedding, module.forward)

    def uninstall(self) -> None:
        """Give each layer its original `forward` back."""
        for module in self.modules:
            vars(module).pop("forward", None)


def _can_stay_half(module: nn.Module) -> bool:
    """Return whether `module` is an `nn.Linear` or an embedding with a half-precision weight.

    A subclass of `nn.Linear` does not count, nor does an instance whose `forward` was replaced.
    """
    plain = type(module) is nn.Linear or isinstance(module, nn.Embedding)
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_half = weight is not None and weight.dtype in HALF_PRECISION
    return plain and is_half and "forward" not in vars(module)


def _forward_embedding(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call an embedding's original `forward`, and return the output as float32."""
    return to_float32(forward(*args, **kwargs))


def _forward_linear(layer: nn.Linear, scratch: Tensor, input: Tensor) -> Tensor:
    """Apply a half-precision linear layer to a float32 input, and return a float32 output.

    The weight is upcast in strips into the buffer `scratch`. Any other input raises `TypeError`.
    """
    if input.dtype != torch.float32:
        raise TypeError(
            f"The model has cast its activations to {input.dtype}, but pruning needs float32. "
            "Convert the model with `.float()` first."
        )
    output: Tensor = _HalfWeightProduct.apply(input, layer.weight, scratch)
    return output if layer.bias is None else output + layer.bias


class _HalfWeightProduct(torch.autograd.Function):
    """The product x·Wᵀ of a float32 x and a half-precision W, with a gradient for x only.

    Plain autograd would keep the float32 copy of every weight for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scratch: Tensor) -> Tensor:
        """Return `x @ weight.T` in float32, upcasting `weight` in strips into `scratch`."""
        ctx.weight, ctx.scratch = weight.detach(), scratch
        y = x.new_empty(*x.shape[:-1], len(weight))
        rows, columns = x.reshape(-1, x.shape[-1]), y.view(-1, len(weight))
        for span, strip in _upcast_strips(weight, scratch):
            columns[:, span].addmm_(rows, strip.T, beta=0)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient for the input x, and None for the weight and the scratch buffer."""
        rows = gradient.reshape(-1, len(ctx.weight))
        total = rows.new_zeros(len(rows), ctx.weight.shape[1])
        for span, strip in _upcast_strips(ctx.weight, ctx.scratch):
            total.addmm_(rows[:, span], strip)
        return total.view(*gradient.shape[:-1], total.shape[1]), None, None


def _upcast_strips(weight: Tensor, scratch: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield consecutive strips of the rows of `weight`, each as its slice and a float32 copy.

    Every copy lives in the buffer `scratch`, so it is valid only until the next one is yielded.
    """
    count = len(scratch) // weight.shape[1]
    for first in range(0, len(weight), count):
        span = slice(first, first + count)
        strip = weight[span]
        yield span, scratch[: strip.numel()].view(strip.shape).copy_(strip)
