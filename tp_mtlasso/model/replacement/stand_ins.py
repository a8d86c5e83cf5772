"""The stand-ins that replace removed residual blocks, and the record of what was removed."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.replacement.modules import replace_module, wrap_forward

# This maps a module to the function that is called instead of its `forward`.
Bypasses = Mapping[nn.Module, Callable[..., Any]]

# These attributes mark a module as a stand-in, and record the entries that a list has lost.
_STAND_IN_ATTRIBUTE = "stands_for_a_block"
_GAPS_ATTRIBUTE = "removed_layers"


@dataclass(frozen=True)
class StandIn:
    """A callable that imitates a removed module by returning its input, or zeros.

    Attributes:
        zeros: Whether to return zeros, because the module ended a residual branch.
        nones: How many Nones follow the tensor if the module returned a tuple. None means that it
            returned a bare tensor.
        plain: Whether the module took one tensor and its result was never overwritten in place, so
            that `nn.Identity` can replace it.
    """

    zeros: bool = False
    nones: int | None = None
    plain: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return a copy of the first argument, or zeros like it, in the removed module's format."""
        x: Tensor = args[0] if args else next(iter(kwargs.values()))
        y = torch.zeros_like(x) if self.zeros else x.clone()
        return y if self.nones is None else (y, *[None] * self.nones)

    def build_module(self, old: nn.Module) -> nn.Module:
        """Build the module that replaces `old`: `nn.Identity` if possible, or else `Removed`."""
        new = nn.Identity() if self == StandIn(plain=True) else Removed(self)
        setattr(new, _STAND_IN_ATTRIBUTE, True)
        # Public string attributes are kept, because a loop over layers may read each one's type.
        vars(new).update({n: v for n, v in vars(old).items() if type(v) is str and n[0] != "_"})
        return new.train(old.training)


class Removed(nn.Module):
    """The module that replaces a removed block where `nn.Identity` would not work.

    It accepts any arguments, and can return zeros or a tuple.
    """

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self.stand_in = stand_in

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return what the stand-in gives for these arguments: the first of them, or zeros."""
        return self.stand_in(*args, **kwargs)


def stand_in_of(module: nn.Module) -> StandIn | None:
    """Return the `StandIn` of a module that replaced a removed block, or None for any other."""
    if isinstance(module, Removed):
        return module.stand_in
    return StandIn(plain=True) if _STAND_IN_ATTRIBUTE in vars(module) else None


def remove(model: nn.Module, stand_ins: Mapping[nn.Module, StandIn]) -> None:
    """Replace each module in `stand_ins` with a module that acts as its stand-in, in place."""
    for old, stand_in in stand_ins.items():
        replace_module(model, old, stand_in.build_module(old))


@contextmanager
def bypassing(stand_ins: Bypasses) -> Iterator[None]:
    """Call each module's function in `stand_ins` instead of its `forward`, inside the block."""
    with ExitStack() as undo:
        for module, stand_in in stand_ins.items():
            wrap_forward(module, lambda _, *a, call=stand_in, **k: call(*a, **k), undo)
        yield


def gaps_in(layers: nn.Module) -> list[int]:
    """Return the sorted indices, in the dense model, of the entries deleted from a layer list."""
    return list(vars(layers).get(_GAPS_ATTRIBUTE, ()))


def delete_entries(layers: nn.ModuleList, places: Collection[int]) -> None:
    """Delete the entries at the current indices `places`, and record their dense-model indices."""
    gaps = gaps_in(layers)
    setattr(layers, _GAPS_ATTRIBUTE, sorted(gaps + [dense_place(place, gaps) for place in places]))
    for place in sorted(places, reverse=True):
        del layers[place]


def dense_place(place: int, gaps: list[int]) -> int:
    """Convert the current index `place` in a layer list to its index in the dense model.

    `gaps` has the sorted dense-model indices of the entries that were deleted.
    """
    for gap in gaps:
        place += gap <= place
    return place


@dataclass(frozen=True)
class Removals:
    """A record of a model's removed blocks, which relates its names to the dense model's.

    Attributes:
        modules: The current names of the stand-in modules.
        gaps: For the current name of each layer list, the dense-model indices of its deleted
            entries.
    """

    modules: list[str]
    gaps: dict[str, list[int]]

    @classmethod
    def of(cls, model: nn.Module) -> "Removals":
        """Collect the stand-in modules and the deleted list entries of `model`."""
        named = list(model.named_modules())
        gaps = {name: gaps_in(module) for name, module in named if gaps_in(module)}
        return cls([name for name, module in named if stand_in_of(module)], gaps)

    def dense_name(self, name: str) -> str:
        """Return the dotted `name` with its layer index converted to that in the dense model."""
        for layers, gaps in self.gaps.items():
            if match := re.match(rf"((?:.*\.)?{re.escape(layers)}\.)(\d+)(.*)", name):
                return f"{match[1]}{dense_place(int(match[2]), gaps)}{match[3]}"
        return name

    def covers(self, dense_name: str) -> bool:
        """Return whether the dense model's tensor `dense_name` was inside a removed block."""
        deleted = [f"{layers}.{gap}" for layers, gaps in self.gaps.items() for gap in gaps]
        return any(
            f".{m}." in f".{dense_name}" for m in (*deleted, *map(self.dense_name, self.modules))
        )
