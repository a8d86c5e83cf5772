"""The weight-decay cost: the sum of squares of the decayed parameters."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.arguments import check_module

Decayed = Literal["all", "weights"] | Callable[[str, nn.Parameter], bool]


def decayed_parameters(model: nn.Module, decayed: Decayed = "all") -> dict[str, nn.Parameter]:
    """The parameters that weight decay acts on, by name. A tied one appears once."""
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
    return set(decayed_parameters(model, decayed).values())


def sum_of_squares(tensor: Tensor) -> float:
    """Summed in double precision, a piece at a time so that a large tensor is not copied."""
    pieces = (piece.double() for piece in tensor.detach().reshape(-1).split(1 << 18))
    return float(sum(piece.dot(piece) for piece in pieces))


def weight_decay_cost(model: nn.Module, *, decayed: Decayed = "all") -> float:
    """The sum of squares of the model's decayed parameters.

    Args:
        decayed: `"all"`, as in `torch.optim`; `"weights"`, which leaves out biases and the
            parameters of norms; or a predicate of `(name, parameter)`.
    """
    return sum((sum_of_squares(p) for p in decayed_parameters(model, decayed).values()), 0.0)
