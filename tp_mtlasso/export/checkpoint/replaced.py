"""Modules that stand in the place of the dense model's own, described as data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from tp_mtlasso.graph.adapters import adapter_of
from tp_mtlasso.graph.factors import can_be_factorised
from tp_mtlasso.model.replacement import empty_factors, is_factorised, replace_module


@dataclass(frozen=True)
class Replacement:
    by: str  # "factors"
    rank: int  # before any later cut


def replacements(pruner: Any) -> dict[str, Replacement]:
    found = {}
    for name, module in pruner.model.named_modules():
        if is_factorised(module):
            rank = pruner.layer_init_out_ch.get(first := module[0])
            found[name] = Replacement("factors", rank or adapter_of(first).get_out_channels(first))
    return found


def replace_modules(model: nn.Module, replaced: Mapping[str, Replacement]) -> Iterator[str]:
    """Give `model` the file's structure, with no values yet. Yields what stands in the way."""
    modules = dict(model.named_modules())
    for name, replacement in replaced.items():
        module = modules.get(name)
        if module is not None and is_factorised(module):
            continue
        if module is None or not can_be_factorised(module):
            yield f"the file has factors for a layer {name!r}, which the model lacks"
            continue
        adapter = adapter_of(module)
        inputs, outputs = adapter.get_in_channels(module), adapter.get_out_channels(module)
        replace_module(model, module, empty_factors(module, inputs, replacement.rank, outputs))
