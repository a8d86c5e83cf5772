"""Checks of the pruner's keywords, and their conversion to the pipeline's options."""

from collections.abc import Callable, Mapping
from typing import Any

import torch_pruning as tp
from torch import nn

from tp_mtlasso.compression.search.targets import Target
from tp_mtlasso.compression.search.widths import FixedRatio
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.libraries.transformers import pretrained_in
from tp_mtlasso.structure.graph.tracing import TraceOptions
from tp_mtlasso.utils.arguments import (
    check_choice,
    check_functions,
    check_integer,
    check_mappings,
    check_number,
    parts_of,
)

Ratios = Mapping[Any, float]
Scheduler = Callable[[float, int], Any]

_CHANNEL_GROUPS_REASON = "the groups of convolutions and splits are found by tracing; leave it out"
# Torch-Pruning's keywords that the pruner rejects, with the reason that the error gives.
REFUSED_KEYWORDS = {
    "importance": "the lasso is the criterion here; for another, use a stock pruner and `refit`",
    "in_channel_groups": _CHANNEL_GROUPS_REASON,
    "out_channel_groups": _CHANNEL_GROUPS_REASON,
    "channel_groups": _CHANNEL_GROUPS_REASON,
    "ch_sparsity": "Torch-Pruning has renamed it `pruning_ratio`",
    "ch_sparsity_dict": "Torch-Pruning has renamed it `pruning_ratio_dict`",
}


def parse_ratio_dict(model: nn.Module, ratios: Ratios | None, name: str) -> list[FixedRatio]:
    """Check a dict of pruning ratios by layer, and return one `FixedRatio` for each key.

    `name` is the keyword that the dict was passed as, for error messages. If it starts with "head",
    the ratios apply to attention heads. None gives an empty list.
    """
    check_mappings(**{name: ratios})
    fixed = []
    for modules, ratio in (ratios or {}).items():
        check_number(name, ratio, "[0, 1)")
        if not (parts := parts_of(model, modules, name)):
            raise ArgumentError(f"`{name}` names {modules!r}, and this model has none. Remove it.")
        fixed.append(FixedRatio(parts, ratio, heads=name.startswith("head")))
    return fixed


def parse_head_ratios(
    model: nn.Module, prune_num_heads: bool, ratio: float | None, ratios: Ratios | None
) -> list[FixedRatio]:
    """Check the keywords for pruning attention heads, and return their fixed ratios.

    Args:
        prune_num_heads: Whether heads may be removed. If not, a positive ratio is an error.
        ratio: `head_pruning_ratio`, for all heads. None counts as 0 if `ratios` has entries.
        ratios: `head_pruning_ratio_dict`, for particular modules.

    Returns:
        The ratio for all heads followed by those that override it, or an empty list if the heads
        are left to the target.
    """
    check_choice("prune_num_heads", prune_num_heads, (True, False))
    fixed = parse_ratio_dict(model, ratios, "head_pruning_ratio_dict")
    if ratio is not None or fixed:
        check_number("head_pruning_ratio", ratio or 0.0, "[0, 1)")
        fixed.insert(0, FixedRatio(None, ratio or 0.0, heads=True))
    if not prune_num_heads and any(entry.ratio > 0 for entry in fixed):
        raise ArgumentError("A ratio for the heads needs prune_num_heads=True.")
    return fixed


def parse_trace_options(output_transform: Any, customized: Any, unwrapped: Any) -> TraceOptions:
    """Check Torch-Pruning's three tracing keywords, and return them as `TraceOptions`.

    `customized` is the user's `customized_pruners`, and `unwrapped` is `unwrapped_parameters`.
    """
    check_functions(output_transform=output_transform)
    check_mappings(customized_pruners=customized)
    customized = dict(customized or {})
    if not all(isinstance(f, tp.pruner.BasePruningFunc) for f in customized.values()):
        raise ArgumentError("`customized_pruners` must map types to instances of BasePruningFunc.")
    try:
        axes = dict(() if unwrapped is None else unwrapped)
    except (TypeError, ValueError):
        axes = {None: None}  # This fails the check below, which raises the error.
    if not all(isinstance(p, nn.Parameter) and isinstance(axis, int) for p, axis in axes.items()):
        raise ArgumentError("`unwrapped_parameters` must hold pairs of a parameter and its axis.")
    return TraceOptions(output_transform, customized, list(axes.items()))


def check_steps(steps: int, scheduler: Scheduler, target: Target) -> None:
    """Raise `ArgumentError` unless `steps` and `scheduler` give a valid schedule for `target`."""
    check_integer("iterative_steps", steps, 1)
    check_functions(iterative_pruning_ratio_scheduler=scheduler)
    if steps > 1 and not target.iterative:
        raise ArgumentError(
            f"`iterative_steps` cannot be honoured: `{target.keyword}` has no share to schedule "
            "over several steps. Use `pruning_ratio`, `target_macs` or `target_params`."
        )
    schedule = list(scheduler(0.5, steps))
    if len(schedule) != steps + 1 or not all(0 <= share < 1 for share in schedule):
        raise ArgumentError(
            "`iterative_pruning_ratio_scheduler(ratio, steps)` must return steps + 1 ratios in "
            f"[0, 1), starting with the one before any step, but it returned {schedule}."
        )


def check_cut_kinds(target: Target, **kinds_of_cut: bool) -> None:
    """Raise `ArgumentError` if a kind of cut is requested under a target that cuts only channels.

    `kinds_of_cut` holds the user's flags by keyword, such as `factorize` and `prune_blocks`.
    """
    for name, wanted in kinds_of_cut.items():
        check_choice(name, wanted, (True, False))
        if wanted and not target.chooses_where_to_cut:
            raise ArgumentError(
                f"`{name}` cannot be honoured: `{target.keyword}` cuts channels and nothing else. "
                "Use `speedup`, `max_drop`, `target_macs`, `target_params` or `tolerance`."
            )


def check_stock(model: nn.Module, stock: bool, factorize: bool) -> None:
    """Raise `ArgumentError` if `stock` is set with `factorize` or without a transformers model."""
    check_choice("stock", stock, (True, False))
    if stock and pretrained_in(model) is None:
        raise ArgumentError(
            "`stock` cannot be honoured: "
            "no transformers model was found in `model`. Leave `stock` out."
        )
    if stock and factorize:
        raise ArgumentError(
            "`factorize` cannot be honoured: "
            "no `stock` configuration has factors. Leave one of the two out."
        )


def check_unsupported_flags(isomorphic: bool, prune_head_dims: bool) -> None:
    """Raise `ArgumentError` if Torch-Pruning's `isomorphic` or `prune_head_dims` is set."""
    if isomorphic:
        raise ArgumentError(
            "`isomorphic` cannot be honoured, and is not needed: `global_pruning` compares layers "
            "of any kind by their measured effect on the output."
        )
    if prune_head_dims:
        raise ArgumentError(
            "`prune_head_dims` cannot be honoured: narrower heads attend differently. Pass "
            "prune_num_heads=True to drop whole heads."
        )
