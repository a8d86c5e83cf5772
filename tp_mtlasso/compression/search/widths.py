"""The widths that the user's ratios and limits leave open to each layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.replacement.unpacked import with_unpacked
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.size import Widths
from tp_mtlasso.utils.arguments import check_choice, check_integer, check_number


@dataclass(frozen=True)
class FixedRatio:
    """A pruning ratio that the user set for certain layers, which holds under any target.

    Attributes:
        modules: The modules whose outputs are narrowed, or None for every layer of the kind.
        ratio: The share to remove.
        heads: Whether the ratio is for attention heads, and not for channels.
    """

    modules: Sequence[Any] | None
    ratio: float
    heads: bool


@dataclass(frozen=True)
class Limits:
    """Torch-Pruning's constraints on the widths, at one of its iterative steps.

    Attributes:
        ratios: The ratios that the user fixed. A later one overrides an earlier one.
        max_pruning_ratio: The largest share of any one layer that may be removed.
        round_to: The number that narrowed widths must be a multiple of, if any.
        global_pruning: Whether the layers under one ratio share a total, instead of each losing
            that ratio.
        share_due: Maps a final ratio to the part of it that this step is to reach.
        first: The model's sizes before the first step, or None if this is the first step.
    """

    ratios: Sequence[FixedRatio] = ()
    max_pruning_ratio: float = 1.0
    round_to: int | None = None
    global_pruning: bool = False
    share_due: Callable[[float], float] = float
    first: Sizes | None = None

    def __post_init__(self) -> None:
        """Raise `ArgumentError` if a limit has the wrong type or is out of range."""
        check_number("max_pruning_ratio", self.max_pruning_ratio, "[0, 1]")
        check_choice("global_pruning", self.global_pruning, (True, False))
        if self.round_to is not None:
            check_integer("round_to", self.round_to, 1)


@dataclass(frozen=True)
class Pool:
    """Globally pruned layers, by index, that together keep `total` channels or heads."""

    members: list[int]
    total: int


@dataclass(frozen=True)
class AllowedWidths:
    """The widths that each hidden layer may have, in neurons, then the ranks and the blocks.

    Attributes:
        options: Each layer's widths in descending order. A layer whose width is fixed has one.
        original: The widths before the first iterative step.
        pools: The groups of layers that share a total under `global_pruning`.
        unmet: A warning for each request that can have no effect.
    """

    options: list[Widths]
    original: Widths
    pools: list[Pool]
    unmet: tuple[str, ...] = ()

    @property
    def pooled(self) -> set[int]:
        """The indices of the layers that are in a pool."""
        return {i for pool in self.pools for i in pool.members}


def find_allowed_widths(
    student: Student, limits: Limits, default_ratio: float | None = None
) -> AllowedWidths:
    """Return the widths, ranks and block removals that `limits` allow in the student.

    `default_ratio` applies to the layers that have no ratio of their own. If it is None, their
    widths are left for the search to choose.
    """
    layers, first = student.layers, limits.first.widths if limits.first else {}
    original = np.array([first.get(layer.name, layer.width) for layer in layers], dtype=int)
    options = [
        _list_allowed_widths(layer, int(w), limits)
        for layer, w in zip(layers, original, strict=True)
    ]
    ratios = [
        fixed
        if fixed.modules is None
        else replace(fixed, modules=with_unpacked(student.model, fixed.modules))
        for fixed in limits.ratios
    ]
    if default_ratio is not None:
        ratios = [FixedRatio(None, default_ratio, heads) for heads in (False, True)] + ratios
    pools, stuck, units = [], [], np.array([layer.unit for layer in layers], dtype=int)
    assigned = _assign_ratios(layers, ratios)
    fixed_layers = [i for fixed, members in assigned if fixed.modules is not None for i in members]
    for fixed, members in assigned:
        ratio = limits.share_due(fixed.ratio)
        if limits.global_pruning and len(members) > 1:
            pools.append(Pool(members, int((original * units)[members].sum() * (1 - ratio))))
            continue
        for i in members:
            # This rounds as Torch-Pruning does, but never down to a width of zero.
            wanted = int(original[i] * (1 - ratio))
            if fixed.heads:
                wanted = original[i] - math.ceil(ratio * original[i])
            if wanted < layers[i].width and len(options[i]) == 1 and limits.round_to:
                stuck.append(layers[i].name)
            options[i] = options[i][[min((options[i] > wanted).sum(), len(options[i]) - 1)]]
    for i, layer in enumerate(layers):
        options[i] = np.array([layer.width]) if layer.leader else options[i]
    unmet = [f"`round_to` allows no narrower width for {', '.join(stuck)}."] if stuck else []
    heads_asked = any(fixed.heads and fixed.ratio for fixed in limits.ratios)
    if heads_asked and not any(layer.heads for layer in layers):
        unmet.append("A ratio is set for the heads, but none can be pruned; see `report.skipped`.")
    options += [_list_allowed_ranks(layer.width, limits) for layer in student.factorable]
    # A block cannot be removed if the user gave a layer in it a ratio of its own.
    options += [
        np.array([1] if in_block[fixed_layers].any() else [1, 0])
        for in_block in student.inside_blocks
    ]
    original = np.append(original, student.sizes.macs.full[len(layers) :])
    return AllowedWidths(options, original, pools, tuple(unmet))


def _list_allowed_ranks(full_rank: int, limits: Limits) -> Widths:
    """Return the ranks that `limits` allow for a factorable layer, from `full_rank` down."""
    step = limits.round_to or 1
    step *= math.ceil(full_rank / step / TUNING.max_rank_options)
    least = max(math.ceil(full_rank * (1 - limits.max_pruning_ratio)), 1)
    lower = [rank for rank in range(full_rank - 1, least - 1, -1) if rank % step == 0]
    return np.array([full_rank, *lower], dtype=int)


def _list_allowed_widths(layer: HiddenLayer, original: int, limits: Limits) -> Widths:
    """Return the widths that `layer` may have, in neurons, from its current width down.

    `original` is its width before the first iterative step, which `max_pruning_ratio` refers to.
    """
    step = 1 if layer.heads else math.lcm(limits.round_to or 1, layer.unit) // layer.unit
    least = max(math.ceil(original * (1 - limits.max_pruning_ratio) - 1e-9), 1)
    for port in (port for port in layer.ports if port.joint_axis is not None):
        # A channel that is normalised among fewer than four keeps little more than its sign.
        # GroupNorm also normalises over positions, so two are enough.
        least = max(least, 2 if isinstance(port.module, nn.GroupNorm) or layer.heads else 4)
    narrower = [width for width in range(layer.width - 1, least - 1, -1) if width % step == 0]
    narrower = sorted(set(narrower).intersection(layer.allowed_widths or narrower), reverse=True)
    return np.array([layer.width, *narrower], dtype=int)


def _assign_ratios(
    layers: Sequence[HiddenLayer], ratios: list[FixedRatio]
) -> list[tuple[FixedRatio, list[int]]]:
    """Pair each ratio with the indices of the layers that it applies to.

    If two ratios name one layer, the later one wins.

    Raises:
        ArgumentError: A ratio names modules that have nothing to narrow.
    """
    deciding: dict[int, int] = {}
    for number, fixed in enumerate(ratios):
        named = [
            i
            for i, layer in enumerate(layers)
            if layer.heads == fixed.heads and (fixed.modules is None or layer.owns(fixed.modules))
        ]
        if not named and fixed.modules is not None and fixed.ratio > 0:
            keyword = "head_pruning_ratio_dict" if fixed.heads else "pruning_ratio_dict"
            raise ArgumentError(
                f"`{keyword}` names a {type(fixed.modules[0]).__name__} "
                "with nothing that can be narrowed: it makes the model's outputs, is ignored or "
                "is skipped. Remove it; the report of a run without it gives the reason."
            )
        deciding.update(dict.fromkeys(named, number))
    return [
        (fixed, [i for i, n in deciding.items() if n == number])
        for number, fixed in enumerate(ratios)
    ]
