"""What the user asks for, and which widths that leaves open to each layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.search.allocation import Widths
from tp_mtlasso.utils.arguments import check_choice, check_integer, check_number

_INTERVALS = {
    "tolerance": "(0, inf)",
    "pruning_ratio": "[0, 1)",
    "target_macs": "(0, 1]",
    "target_params": "(0, 1]",
    "lam_ratio": "(0, 1)",
}
_DEFAULT_TOLERANCE = 0.01


@dataclass(frozen=True)
class Target:
    kind: str  # the keyword
    value: float

    @property
    def ratio(self) -> float | None:
        return self.value if self.kind == "pruning_ratio" else None

    @classmethod
    def among(cls, exact: bool, **values: float | None) -> Target:
        check_choice("exact", exact, (True, False))
        given = {kind: value for kind, value in values.items() if value is not None}
        for kind, value in given.items():
            check_number(kind, value, _INTERVALS[kind])
        given |= {"exact": 0.0} if exact else {}
        if len(given) > 1:
            raise ArgumentError(f"Pass one target at most, not {' and '.join(given)}.")
        return cls(*next(iter(given.items()), ("tolerance", _DEFAULT_TOLERANCE)))


@dataclass(frozen=True)
class Pin:
    """A ratio for some layers, whatever the target."""

    modules: Sequence[Any] | None  # None for every layer of its kind
    ratio: float
    heads: bool


@dataclass(frozen=True)
class Limits:
    """Torch-Pruning's constraints on the widths."""

    pins: Sequence[Pin] = ()
    max_pruning_ratio: float = 1.0
    round_to: int | None = None
    global_pruning: bool = False

    def __post_init__(self) -> None:
        check_number("max_pruning_ratio", self.max_pruning_ratio, "[0, 1]")
        check_choice("global_pruning", self.global_pruning, (True, False))
        if self.round_to is not None:
            check_integer("round_to", self.round_to, 1)


@dataclass(frozen=True)
class Stage:
    """One of the iterative steps: how far along it is, and what the model was before the first."""

    share_of: Callable[[float], float]  # the part of a ratio that is due by now
    widths: Mapping[str, int] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)  # by the keyword of their target


@dataclass(frozen=True)
class Pool:
    """Layers, by their positions, that are to keep `total` channels or heads among them."""

    members: list[int]
    total: int


@dataclass(frozen=True)
class Room:
    """The widths that are open to each layer, in neurons."""

    ladders: list[Widths]  # descending; just one width for a layer that is settled
    original: Widths
    pools: list[Pool]
    unmet: Sequence[str] = ()  # what was asked for and comes to nothing


def room_for(layers: Sequence[HiddenLayer], target: Target, limits: Limits, stage: Stage) -> Room:
    original = np.array([stage.widths.get(layer.name, layer.width) for layer in layers], dtype=int)
    ladders = [_ladder(layer, int(w), limits) for layer, w in zip(layers, original, strict=True)]
    pins = list(limits.pins)
    if target.kind == "pruning_ratio":
        pins = [Pin(None, target.value, heads) for heads in (False, True)] + pins
    pools, stuck, units = [], [], np.array([layer.unit for layer in layers], dtype=int)
    for pin, members in _assigned(layers, pins):
        ratio = stage.share_of(pin.ratio)
        if limits.global_pruning and len(members) > 1:
            pools.append(Pool(members, int((original * units)[members].sum() * (1 - ratio))))
            continue
        for i in members:
            # As Torch-Pruning rounds, but never down to nothing.
            wanted = int(original[i] * (1 - ratio))
            if pin.heads:
                wanted = original[i] - math.ceil(ratio * original[i])
            if wanted < layers[i].width and len(ladders[i]) == 1 and limits.round_to:
                stuck.append(layers[i].name)
            ladders[i] = ladders[i][[min((ladders[i] > wanted).sum(), len(ladders[i]) - 1)]]
    unmet = [f"`round_to` allows no narrower width for {', '.join(stuck)}."] if stuck else []
    if any(pin.heads and pin.ratio for pin in limits.pins) and not any(x.heads for x in layers):
        unmet.append("A ratio is set for the heads, but none can be pruned; see `report.skipped`.")
    return Room(ladders, original, pools, unmet)


def _ladder(layer: HiddenLayer, original: int, limits: Limits) -> Widths:
    step = 1 if layer.heads else math.lcm(limits.round_to or 1, layer.unit) // layer.unit
    least = max(math.ceil(original * (1 - limits.max_pruning_ratio) - 1e-9), 1)
    narrower = [width for width in range(layer.width - 1, least - 1, -1) if width % step == 0]
    return np.array([layer.width, *narrower], dtype=int)


def _assigned(layers: Sequence[HiddenLayer], pins: list[Pin]) -> list[tuple[Pin, list[int]]]:
    """The layers that each pin decides. Where two name one layer, the later does."""
    deciding: dict[int, int] = {}
    for number, pin in enumerate(pins):
        named = [
            i
            for i, layer in enumerate(layers)
            if layer.heads == pin.heads and (pin.modules is None or layer.owns(pin.modules))
        ]
        if not named and pin.modules is not None and pin.ratio > 0:
            keyword = "head_pruning_ratio_dict" if pin.heads else "pruning_ratio_dict"
            raise ArgumentError(
                f"`{keyword}` names a {type(pin.modules[0]).__name__} "
                "with nothing that can be narrowed: it makes the model's outputs, is ignored or "
                "is skipped. Remove it; the report of a run without it gives the reason."
            )
        deciding.update(dict.fromkeys(named, number))
    return [
        (pin, [i for i, n in deciding.items() if n == number]) for number, pin in enumerate(pins)
    ]
