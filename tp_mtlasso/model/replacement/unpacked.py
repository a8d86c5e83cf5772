"""Replacing modules whose weights are packed for one fused kernel with plain, prunable layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.replacement.modules import replace_module


class Unpacked(nn.Module, ABC):
    """The base class of modules that compute with plain layers what a packed module computes.

    Attributes:
        packed: The original module. It is kept without its weights, so that the same object can be
            put back after pruning. The attribute is deleted if the new shapes do not fit it.
        must_pack: Whether the original has to be put back, so that the `peers` must keep equal
            widths.
        multiple: The number that the widths must be a multiple of for the original's kernel.
    """

    packed: Any
    must_pack = False
    multiple = 1

    @classmethod
    @abstractmethod
    def can_replace(cls, module: nn.Module) -> bool:
        """Return whether this class can replace `module`."""

    @abstractmethod
    def packed_weights(self) -> dict[str, Tensor] | None:
        """Return the current weights in the original module's layout, by their names there.

        The result is None if the original module cannot hold the current shapes.
        """

    def packed_sizes(self) -> dict[str, int]:
        """Return the original module's size attributes, by name, to match the new weights."""
        return {}

    def peers(self) -> list[nn.Module]:
        """Return the layers whose outputs should stay equally wide, to allow repacking."""
        return []

    def take_over(self, packed: nn.Module, names: Iterable[str]) -> None:
        """Store the original module `packed`, copy its training mode, and clear its weights.

        `names` lists the parameters to set to None, which the plain layers hold by now.
        """
        self.train(packed.training)
        self.packed = packed
        for name in names:
            setattr(packed, name, None)


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Return an `nn.Linear` whose parameters share their memory with `weight` and `bias`."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            setattr(layer, name, nn.Parameter(value.detach(), value.requires_grad))
    return layer


def join_parameters(parameters: Sequence[Tensor], stack: bool = False) -> Tensor:
    """Concatenate `parameters` along the first axis, or stack them along a new one if `stack`.

    The result is a leaf tensor with the `requires_grad` of the first parameter.
    """
    values = (torch.stack if stack else torch.cat)([p.detach() for p in parameters])
    return values.requires_grad_(parameters[0].requires_grad)


def repack(model: nn.Module) -> None:
    """Replace each `Unpacked` module in `model` with its original, which gets the new weights.

    A module whose original cannot hold the new shapes stays unpacked for good.
    """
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
    """Return `modules`, plus each `Unpacked` module that replaced one of them and its layers."""
    modules = list(modules)
    replacements = (
        m for m in model.modules() if any(getattr(m, "packed", 0) is x for x in modules)
    )
    return modules + [part for module in replacements for part in module.modules()]
