"""Two stock layers in the place of one."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

FACTORS = ("first_factor", "second_factor")


def is_factorised(module: nn.Module) -> bool:
    return type(module) is nn.Sequential and tuple(dict(module.named_children())) == FACTORS


def first_axes(layer: nn.Module) -> int:
    """How many of a convolution's axes its first factor takes: up to the first with any extent."""
    kernel = getattr(layer, "kernel_size", ())
    extended = [axis for axis, size in enumerate(kernel) if size > 1]
    return extended[0] + 1 if len(extended) > 1 else len(kernel)


def empty_factors(layer: Any, inputs: int, rank: int, outputs: int) -> nn.Sequential:
    """Two layers with the geometry of `layer` between them, and weights that are yet to be set.

    The first has no bias, so padding its outputs is the same as padding its inputs.
    """
    like: Tensor = layer.weight
    common = {"device": "meta", "dtype": like.dtype}
    if hasattr(layer, "kernel_size"):
        first = type(layer)(inputs, rank, bias=False, **_geometry(layer, first=True), **common)
        second = type(layer)(
            rank, outputs, bias=layer.bias is not None, **_geometry(layer, first=False), **common
        )
    else:
        first = nn.Linear(inputs, rank, bias=False, **common)
        second = nn.Linear(rank, outputs, bias=layer.bias is not None, **common)
    factors = nn.Sequential(OrderedDict(zip(FACTORS, (first, second), strict=True)))
    return (
        factors.to_empty(device=like.device)
        .train(layer.training)
        .requires_grad_(like.requires_grad)
    )


def _geometry(layer: Any, *, first: bool) -> dict[str, Any]:
    def own(values: tuple[int, ...], neutral: int) -> tuple[int, ...]:
        return tuple(
            v if (i < first_axes(layer)) == first else neutral for i, v in enumerate(values)
        )

    geometry: dict[str, Any] = {
        n: own(getattr(layer, n), 1) for n in ("kernel_size", "stride", "dilation")
    }
    padding = layer.padding if isinstance(layer.padding, str) else own(layer.padding, 0)
    return geometry | {"padding": padding, "padding_mode": layer.padding_mode}
