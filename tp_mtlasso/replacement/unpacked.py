"""Modules whose weights are packed into one kernel, as plain layers while they are pruned."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.replacement.modules import replace_module


class Unpacked(nn.Module, ABC):
    """Computes what `packed` did. That waits here without its weights, so that it keeps its id."""

    packed: Any
    must_pack = False  # whether its layers have to keep equal widths
    multiple = 1  # that the kernel of `packed` wants them to be of

    @classmethod
    @abstractmethod
    def takes(cls, module: nn.Module) -> bool: ...

    @abstractmethod
    def packed_weights(self) -> dict[str, Tensor] | None:
        """By their names in `packed`, or None if that cannot have the present shapes."""

    def packed_sizes(self) -> dict[str, int]:
        """The attributes of `packed` that follow its weights."""
        return {}

    def peers(self) -> list[nn.Module]:
        """The layers whose outputs are to stay equally wide."""
        return []

    def keep(self, packed: nn.Module, names: Iterable[str]) -> None:
        """Take over from `packed`, whose parameters `names` are held in plain layers by now."""
        self.train(packed.training)
        self.packed = packed
        for name in names:
            setattr(packed, name, None)


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A layer that holds these very values."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            setattr(layer, name, nn.Parameter(value.detach(), value.requires_grad))
    return layer


def packed_from(parameters: Sequence[Tensor], stack: bool = False) -> Tensor:
    values = (torch.stack if stack else torch.cat)([p.detach() for p in parameters])
    return values.requires_grad_(parameters[0].requires_grad)


def pack(model: nn.Module) -> None:
    """Put each packed module back, with the new weights, if it can hold them."""
    for module in list(model.modules()):
        if not isinstance(module, Unpacked) or not hasattr(module, "packed"):
            continue
        if (weights := module.packed_weights()) is None:
            del module.packed
            continue
        for name, value in weights.items():
            setattr(module.packed, name, nn.Parameter(value.detach(), value.requires_grad))
        vars(module.packed).update(module.packed_sizes())
        replace_module(model, module, module.packed.train(module.training))


def with_unpacked(model: nn.Module, modules: Iterable[Any]) -> list[Any]:
    """`modules`, and the plain layers that stand for any of them."""
    modules = list(modules)
    standing = (m for m in model.modules() if any(getattr(m, "packed", 0) is x for x in modules))
    return modules + [part for module in standing for part in module.modules()]
