"""Torch-Pruning's own keywords: checked, and put in this package's terms or refused."""

from collections.abc import Callable, Mapping
from typing import Any

import torch_pruning as tp
from torch import nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.tracing import TraceOptions
from tp_mtlasso.libraries.transformers import pretrained_in
from tp_mtlasso.search.targets import Target
from tp_mtlasso.search.widths import FixedRatio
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

_GROUPS = "the groups of convolutions and splits are found by tracing; leave it out"
REFUSED = {
    "importance": "the lasso is the criterion here; for another, use a stock pruner and `refit`",
    "in_channel_groups": _GROUPS,
    "out_channel_groups": _GROUPS,
    "channel_groups": _GROUPS,
    "ch_sparsity": "Torch-Pruning has renamed it `pruning_ratio`",
    "ch_sparsity_dict": "Torch-Pruning has renamed it `pruning_ratio_dict`",
}


def fixed_ratios(model: nn.Module, ratios: Ratios | None, name: str) -> list[FixedRatio]:
    check_mappings(**{name: ratios})
    fixed = []
    for modules, ratio in (ratios or {}).items():
        check_number(name, ratio, "[0, 1)")
        if not (parts := parts_of(model, modules, name)):
            raise ArgumentError(f"`{name}` names {modules!r}, and this model has none. Remove it.")
        fixed.append(FixedRatio(parts, ratio, heads=name.startswith("head")))
    return fixed


def fixed_head_ratios(
    model: nn.Module, wanted: bool, ratio: float | None, ratios: Ratios | None
) -> list[FixedRatio]:
    check_choice("prune_num_heads", wanted, (True, False))
    fixed = fixed_ratios(model, ratios, "head_pruning_ratio_dict")
    if ratio is not None or fixed:
        check_number("head_pruning_ratio", ratio or 0.0, "[0, 1)")
        fixed.insert(0, FixedRatio(None, ratio or 0.0, heads=True))
    if not wanted and any(entry.ratio > 0 for entry in fixed):
        raise ArgumentError("A ratio for the heads needs prune_num_heads=True.")
    return fixed


def trace_options(output_transform: Any, customized: Any, unwrapped: Any) -> TraceOptions:
    check_functions(output_transform=output_transform)
    check_mappings(customized_pruners=customized)
    customized = dict(customized or {})
    if not all(isinstance(f, tp.pruner.BasePruningFunc) for f in customized.values()):
        raise ArgumentError("`customized_pruners` must map types to instances of BasePruningFunc.")
    try:
        axes = dict(() if unwrapped is None else unwrapped)
    except (TypeError, ValueError):
        axes = {None: None}
    if not all(isinstance(p, nn.Parameter) and isinstance(axis, int) for p, axis in axes.items()):
        raise ArgumentError("`unwrapped_parameters` must hold pairs of a parameter and its axis.")
    return TraceOptions(output_transform, customized, list(axes.items()))


def check_steps(steps: int, scheduler: Scheduler, target: Target) -> None:
    check_integer("iterative_steps", steps, 1)
    check_functions(iterative_pruning_ratio_scheduler=scheduler)
    if steps > 1 and not target.iterative:
        raise ArgumentError(
            f"`iterative_steps` cannot be honoured: `{target.keyword}` has no share to schedule. "
            "Use `pruning_ratio`, `target_macs` or `target_params`."
        )
    schedule = list(scheduler(0.5, steps))
    if len(schedule) != steps + 1 or not all(0 <= share < 1 for share in schedule):
        raise ArgumentError(
            "`iterative_pruning_ratio_scheduler(ratio, steps)` must return steps + 1 ratios in "
            f"[0, 1), the first for before any step, not {schedule}."
        )


def check_shared_out(target: Target, **kinds_of_cut: bool) -> None:
    for name, wanted in kinds_of_cut.items():
        check_choice(name, wanted, (True, False))
        if wanted and not target.shares_out:
            raise ArgumentError(
                f"`{name}` cannot be honoured: `{target.keyword}` cuts channels and nothing else. "
                "Use `speedup`, `max_drop`, `target_macs`, `target_params` or `tolerance`."
            )


def check_stock(model: nn.Module, stock: bool, factorize: bool) -> None:
    check_choice("stock", stock, (True, False))
    if stock and pretrained_in(model) is None:
        raise ArgumentError("`stock` cannot be honoured: this is no transformers model.")
    if stock and factorize:
        raise ArgumentError("`factorize` cannot be honoured: no `stock` configuration has factors.")


def check_honoured(isomorphic: bool, head_dims: bool) -> None:
    if isomorphic:
        raise ArgumentError(
            "`isomorphic` cannot be honoured, and is not needed: `global_pruning` compares layers "
            "of any kind by their measured effect on the output."
        )
    if head_dims:
        raise ArgumentError(
            "`prune_head_dims` cannot be honoured: narrower heads attend differently. Pass "
            "prune_num_heads=True to drop whole heads."
        )
