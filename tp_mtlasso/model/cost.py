"""The weight-decay cost: the sum of squares of the parameters that weight decay acts on."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.arguments import check_module

Decayed = Literal["all", "weights"] | Callable[[str, nn.Parameter], bool]

# This many values are converted to float64 at a time, so that a large tensor is not copied in full.
_CHUNK_ELEMENTS = 1 << 18


def decayed_parameters(model: nn.Module, decayed: Decayed = "all") -> dict[str, nn.Parameter]:
    """Return the parameters that weight decay acts on, by name. A tied one appears once.

    `decayed` is "all", "weights" (no biases or norms), or a predicate of `(name, parameter)`.
    """
    check_module("model", model)
    parameters = dict(model.named_parameters())
    if callable(decayed):
        return {name: p for name, p in parameters.items() if decayed(name, p)}
    if decayed == "all":
        return parameters
    if decayed == "weights":
        norms = {p for m in model.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
        return {name: p for name, p in parameters.items() if p.dim() > 1 and p not in norms}
    raise ArgumentError(
        f"`decayed` must be 'all', 'weights' or a function of (name, parameter), not {decayed!r}."
    )


def decayed_set(model: nn.Module, decayed: Decayed) -> set[Tensor]:
    """Return the set of the parameters of `model` that `decayed` selects for weight decay."""
    return set(decayed_parameters(model, decayed).values())


def sum_of_squares(tensor: Tensor) -> float:
    """Return the sum of the squares of the tensor's values, accumulated in float64."""
    pieces = (piece.double() for piece in tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS))
    return float(sum(piece.dot(piece) for piece in pieces))


def weight_decay_cost(model: nn.Module, *, decayed: Decayed = "all") -> float:
    """Return the sum of squares of the parameters that weight decay acts on.

    This is the quantity that weight decay penalises, without any coefficient or factor of one half.
    A parameter that several layers share is counted once. The model is not changed.

    Args:
        model: The model to measure.
        decayed: Which parameters count. `"all"` counts every one, as `torch.optim` does.
            `"weights"` leaves out biases, the parameters of normalisation layers, and any other
            parameter with fewer than two dimensions. A function of `(name, parameter)` returns
            whether that parameter counts.

    Returns:
        The cost, summed in double precision. It is 0.0 if no parameter counts.

    Raises:
        ArgumentError: If `model` is not an `nn.Module`, or `decayed` is none of the above.
    """
    return sum((sum_of_squares(p) for p in decayed_parameters(model, decayed).values()), 0.0)
