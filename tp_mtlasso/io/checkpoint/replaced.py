"""Describe, as JSON data, the modules that replace a dense model's own, and rebuild them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import nn

from tp_mtlasso.model.libraries.transformers import (
    HEADS_IN_CONFIG,
    HeadsView,
    close_gaps,
    delete_layers,
    set_size,
)
from tp_mtlasso.model.replacement.attention import Attention, avoid_nested_tensors
from tp_mtlasso.model.replacement.experts import Experts
from tp_mtlasso.model.replacement.factors import FoldableFactors, empty_factors, is_factorised
from tp_mtlasso.model.replacement.modules import replace_module
from tp_mtlasso.model.replacement.stand_ins import (
    StandIn,
    dense_place,
    gaps_in,
    remove,
    stand_in_of,
)
from tp_mtlasso.model.replacement.unpacked import Unpacked
from tp_mtlasso.structure.graph.adapters import adapter_of
from tp_mtlasso.structure.graph.factors import can_be_factorised

# The key "by" names the kind of replacement, and the other keys are that kind's arguments.
Replacement = dict[str, Any]


def describe_replacements(
    model: nn.Module, initial_widths: Mapping[nn.Module, int]
) -> dict[str, Replacement]:
    """Return a JSON description of each module that pruning replaced or restructured, by name.

    Parents come before their children. `initial_widths` has the output channels that layers had
    when the pruner first saw them. It gives a factorised layer's rank before any later cut.
    """
    described: dict[str, Replacement] = {}
    for name, module in model.named_modules():
        if is_factorised(module):
            first = module[0]
            rank = initial_widths.get(first) or adapter_of(first).get_out_channels(first)
            kind = "foldable factors" if isinstance(module, FoldableFactors) else "factors"
            described[name] = {"by": kind, "rank": rank}
        elif (stand_in := stand_in_of(module)) is not None:
            described[name] = {"by": "stand-in", **asdict(stand_in)}
        elif isinstance(module, Attention | Experts):
            described[name] = {"by": "plain layers"}
        elif isinstance(config := vars(module).get("config"), HeadsView):
            described[name] = {"by": "fewer heads", "count": config.num_attention_heads}
        elif gaps := gaps_in(module):
            described[name] = {"by": "fewer layers", "removed": gaps}
    return described


def replace_modules(model: nn.Module, replaced: Mapping[str, Replacement]) -> Iterator[str]:
    """Apply a checkpoint's module replacements to `model`, and yield a message for each that fails.

    The model changes in place as the generator is consumed. The new modules get their saved values
    later.
    """
    for name, replacement in replaced.items():
        module = dict(model.named_modules()).get(name)
        described = {key: value for key, value in replacement.items() if key != "by"}
        if module is None or not _REPLACERS[replacement["by"]](model, name, module, **described):
            yield f"the file has {replacement['by']} for a layer {name!r}, which the model lacks"
    avoid_nested_tensors(model)
    close_gaps(model)


def _replace_by_factors(
    model: nn.Module, _: str, module: nn.Module, rank: int, foldable: bool = False
) -> bool:
    """Replace `module` by two empty factors of this rank, and return whether it is factorised."""
    if not can_be_factorised(module):
        return is_factorised(module)
    adapter = adapter_of(module)
    inputs, outputs = adapter.get_in_channels(module), adapter.get_out_channels(module)
    replace_module(model, module, empty_factors(module, inputs, rank, outputs, foldable=foldable))
    return True


def _replace_by_stand_in(model: nn.Module, _: str, module: nn.Module, **described: Any) -> bool:
    """Replace `module` by the described stand-in for a removed block, and return True."""
    remove(model, {module: StandIn(**described)})
    return True


def _delete_removed_layers(
    model: nn.Module, name: str, module: nn.Module, removed: list[int]
) -> bool:
    """Delete the `removed` layers from a list of layers, and return whether that succeeded.

    `removed` has the indices that the layers had in the dense model.
    """
    if not isinstance(module, nn.ModuleList):
        return False
    gaps = gaps_in(module)
    places = [place for place in range(len(module)) if dense_place(place, gaps) in removed]
    delete_layers(model, name, places)
    return gaps_in(module) == removed


def _unpack_module(model: nn.Module, name: str, module: Any) -> bool:
    """Replace packed attention or experts by plain layers, and return whether that succeeded."""
    for kind in (Attention, Experts):
        if kind.can_replace(module):
            model.set_submodule(name, unpacked := kind(module))
            del unpacked.packed
            return True
    return isinstance(module, Unpacked)


def _set_head_count(_: nn.Module, __: str, module: nn.Module, count: int) -> bool:
    """Set the number of attention heads in the module's config, and return whether it has one."""
    if has_config := hasattr(module, "config"):
        set_size(module, HEADS_IN_CONFIG, count)
    return has_config


# Each function takes the model, the module's name, the module and the replacement's arguments. It
# returns whether the module could be replaced.
_REPLACERS: dict[str, Callable[..., bool]] = {
    "factors": _replace_by_factors,
    "foldable factors": partial(_replace_by_factors, foldable=True),
    "stand-in": _replace_by_stand_in,
    "fewer layers": _delete_removed_layers,
    "plain layers": _unpack_module,
    "fewer heads": _set_head_count,
}
