"""Modules that stand in the place of the dense model's own, described as data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from torch import nn

from tp_mtlasso.graph.adapters import adapter_of
from tp_mtlasso.graph.factors import can_be_factorised
from tp_mtlasso.libraries.transformers import (
    HEADS_IN_CONFIG,
    HeadsView,
    close_gaps,
    delete_layers,
    set_size,
)
from tp_mtlasso.replacement.attention import Attention, avoid_nested_tensors
from tp_mtlasso.replacement.experts import Experts
from tp_mtlasso.replacement.factors import empty_factors, is_factorised
from tp_mtlasso.replacement.modules import replace_module
from tp_mtlasso.replacement.stand_ins import StandIn, dense_place, gaps_in, remove, stand_in_of
from tp_mtlasso.replacement.unpacked import Unpacked

Replacement = dict[str, Any]  # "by" says what it is, and the other keys depend on that


def replacements(model: nn.Module, first_widths: Mapping[nn.Module, int]) -> dict[str, Replacement]:
    """Parents come first. `first_widths` has the outputs of layers from before any later cut."""
    found: dict[str, Replacement] = {}
    for name, module in model.named_modules():
        if is_factorised(module):
            rank = first_widths.get(first := module[0]) or adapter_of(first).get_out_channels(first)
            found[name] = {"by": "factors", "rank": rank}
        elif (stand_in := stand_in_of(module)) is not None:
            found[name] = {"by": "stand-in", **asdict(stand_in)}
        elif isinstance(module, Attention | Experts):
            found[name] = {"by": "plain layers"}
        elif isinstance(config := vars(module).get("config"), HeadsView):
            found[name] = {"by": "fewer heads", "count": config.num_attention_heads}
        elif gaps := gaps_in(module):
            found[name] = {"by": "fewer layers", "removed": gaps}
    return found


def replace_modules(model: nn.Module, replaced: Mapping[str, Replacement]) -> Iterator[str]:
    """Give `model` the file's structure, with no values yet. Yields what stands in the way."""
    for name, replacement in replaced.items():
        module = dict(model.named_modules()).get(name)
        described = {key: value for key, value in replacement.items() if key != "by"}
        if module is None or not _REPLACERS[replacement["by"]](model, name, module, **described):
            yield f"the file has {replacement['by']} for a layer {name!r}, which the model lacks"
    avoid_nested_tensors(model)
    close_gaps(model)


def _factors(model: nn.Module, _: str, module: nn.Module, rank: int) -> bool:
    if not can_be_factorised(module):
        return is_factorised(module)
    adapter = adapter_of(module)
    inputs, outputs = adapter.get_in_channels(module), adapter.get_out_channels(module)
    replace_module(model, module, empty_factors(module, inputs, rank, outputs))
    return True


def _stand_in(model: nn.Module, _: str, module: nn.Module, **described: Any) -> bool:
    remove(model, {module: StandIn(**described)})
    return True


def _fewer_layers(model: nn.Module, name: str, module: nn.Module, removed: list[int]) -> bool:
    if not isinstance(module, nn.ModuleList):
        return False
    gaps = gaps_in(module)
    places = [place for place in range(len(module)) if dense_place(place, gaps) in removed]
    delete_layers(model, name, places)
    return gaps_in(module) == removed


def _plain_layers(model: nn.Module, name: str, module: Any) -> bool:
    for kind in (Attention, Experts):
        if kind.takes(module):
            model.set_submodule(name, unpacked := kind(module))
            del unpacked.packed
            return True
    return isinstance(module, Unpacked)


def _fewer_heads(_: nn.Module, __: str, module: nn.Module, count: int) -> bool:
    if has_config := hasattr(module, "config"):
        set_size(module, HEADS_IN_CONFIG, count)
    return has_config


_REPLACERS: dict[str, Callable[..., bool]] = {
    "factors": _factors,
    "stand-in": _stand_in,
    "fewer layers": _fewer_layers,
    "plain layers": _plain_layers,
    "fewer heads": _fewer_heads,
}
