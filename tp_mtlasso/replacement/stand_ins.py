"""What is left where a residual block was."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.replacement.modules import replace_module, wrap_forward

Bypasses = Mapping[nn.Module, Callable[..., Any]]

_MARK = "stands_for_a_block"
_GAPS = "removed_layers"


@dataclass(frozen=True)
class StandIn:
    """What a call of a removed module gives: its input, or zeros if it ended a branch."""

    zeros: bool = False
    nones: int | None = None  # after that in a tuple, if it returned one
    plain: bool = False  # whether it took one tensor, and its result was never overwritten

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x: Tensor = args[0] if args else next(iter(kwargs.values()))
        y = torch.zeros_like(x) if self.zeros else x.clone()
        return y if self.nones is None else (y, *[None] * self.nones)

    def module_for(self, old: nn.Module) -> nn.Module:
        new = nn.Identity() if self == StandIn(plain=True) else Removed(self)
        setattr(new, _MARK, True)
        # A loop over layers may ask each for its kind.
        vars(new).update({n: v for n, v in vars(old).items() if type(v) is str and n[0] != "_"})
        return new.train(old.training)


class Removed(nn.Module):
    """Where `nn.Identity` would not do."""

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self.stand_in = stand_in

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stand_in(*args, **kwargs)


def stand_in_of(module: nn.Module) -> StandIn | None:
    if isinstance(module, Removed):
        return module.stand_in
    return StandIn(plain=True) if _MARK in vars(module) else None


def remove(model: nn.Module, stand_ins: Mapping[nn.Module, StandIn]) -> None:
    for old, stand_in in stand_ins.items():
        replace_module(model, old, stand_in.module_for(old))


@contextmanager
def bypassing(stand_ins: Bypasses) -> Iterator[None]:
    """Inside, other calls take the place of the modules' own."""
    with ExitStack() as undo:
        for module, stand_in in stand_ins.items():
            wrap_forward(module, lambda _, *a, call=stand_in, **k: call(*a, **k), undo)
        yield


def gaps_in(layers: nn.Module) -> list[int]:
    """The places, in the dense model's numbers, of the entries that a list has lost."""
    return list(vars(layers).get(_GAPS, ()))


def delete_entries(layers: nn.ModuleList, places: Collection[int]) -> None:
    gaps = gaps_in(layers)
    setattr(layers, _GAPS, sorted(gaps + [dense_place(place, gaps) for place in places]))
    for place in sorted(places, reverse=True):
        del layers[place]


def dense_place(place: int, gaps: list[int]) -> int:
    for gap in gaps:
        place += gap <= place
    return place


@dataclass(frozen=True)
class Removals:
    """What a model has lost, in its own names. That relates those to the dense model's."""

    modules: list[str]
    gaps: dict[str, list[int]]  # of each list of layers

    @classmethod
    def of(cls, model: nn.Module) -> "Removals":
        named = list(model.named_modules())
        gaps = {name: gaps_in(module) for name, module in named if gaps_in(module)}
        return cls([name for name, module in named if stand_in_of(module)], gaps)

    def dense_name(self, name: str) -> str:
        for layers, gaps in self.gaps.items():
            if found := re.match(rf"((?:.*\.)?{re.escape(layers)}\.)(\d+)(.*)", name):
                return f"{found[1]}{dense_place(int(found[2]), gaps)}{found[3]}"
        return name

    def covers(self, dense_name: str) -> bool:
        """Whether that tensor of the dense model lay in a block that was removed."""
        gone = [f"{layers}.{gap}" for layers, gaps in self.gaps.items() for gap in gaps]
        return any(
            f".{m}." in f".{dense_name}" for m in (*gone, *map(self.dense_name, self.modules))
        )
