"""The pair of standard layers that replaces a linear or convolutional layer after factorisation."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

FACTORS = ("first_factor", "second_factor")
_FOLDED = ("weight", "bias")


class FoldableFactors(nn.Sequential):
    """Two factors, into which a BatchNorm that follows can be folded as if they were one layer.

    Folding only scales and shifts the outputs, so `weight` and `bias` are the second factor's.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(self[1], name) if name in _FOLDED else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FOLDED:
            setattr(self[1], name, value)
        else:
            super().__setattr__(name, value)


def is_factorised(module: nn.Module) -> bool:
    """Return whether `module` is the `nn.Sequential` of two factors that replaced one layer."""
    return isinstance(module, nn.Sequential) and tuple(dict(module.named_children())) == FACTORS


def join_factors(first: nn.Module, second: nn.Module, *, foldable: bool) -> nn.Sequential:
    """Return the module that runs both factors. Unless `foldable`, it is of PyTorch's own class."""
    named = OrderedDict(zip(FACTORS, (first, second), strict=True))
    return FoldableFactors(named) if foldable else nn.Sequential(named)


def first_axes(layer: nn.Module) -> int:
    """Return how many leading spatial axes of a convolution's kernel go to its first factor.

    The first factor takes the axes up to and including the first one longer than 1, so k×k becomes
    k×1 and 1×k. If at most one axis is longer than 1, it takes them all. A linear layer gives 0.
    """
    kernel = getattr(layer, "kernel_size", ())
    extended = [axis for axis, size in enumerate(kernel) if size > 1]
    return extended[0] + 1 if len(extended) > 1 else len(kernel)


def empty_factors(
    layer: Any, inputs: int, rank: int, outputs: int, *, foldable: bool = False
) -> nn.Sequential:
    """Return two uninitialised layers, `inputs` → `rank` → `outputs` wide, to replace `layer`.

    A convolution's kernel size, stride, dilation and padding are divided between the two by axis.
    The first factor has no bias, so padding its outputs is the same as padding its inputs.
    """
    weight: Tensor = layer.weight
    common = {"device": "meta", "dtype": weight.dtype}
    if hasattr(layer, "kernel_size"):
        first = type(layer)(
            inputs, rank, bias=False, **_factor_geometry(layer, first=True), **common
        )
        second = type(layer)(
            rank,
            outputs,
            bias=layer.bias is not None,
            **_factor_geometry(layer, first=False),
            **common,
        )
    else:
        first = nn.Linear(inputs, rank, bias=False, **common)
        second = nn.Linear(rank, outputs, bias=layer.bias is not None, **common)
    return (
        join_factors(first, second, foldable=foldable)
        .to_empty(device=weight.device)
        .train(layer.training)
        .requires_grad_(weight.requires_grad)
    )


def _factor_geometry(layer: Any, *, first: bool) -> dict[str, Any]:
    """Return the kernel size, stride, dilation and padding keywords for one factor of `layer`.

    `first` selects the first factor or the second. Each keeps the convolution's settings on the
    axes that it handles, and is pointwise on the others.
    """

    def for_this_factor(values: tuple[int, ...], neutral: int) -> tuple[int, ...]:
        return tuple(
            v if (i < first_axes(layer)) == first else neutral for i, v in enumerate(values)
        )

    geometry: dict[str, Any] = {
        n: for_this_factor(getattr(layer, n), 1) for n in ("kernel_size", "stride", "dilation")
    }
    padding = layer.padding if isinstance(layer.padding, str) else for_this_factor(layer.padding, 0)
    return geometry | {"padding": padding, "padding_mode": layer.padding_mode}
