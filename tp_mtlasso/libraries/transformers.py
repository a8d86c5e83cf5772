"""Hugging Face transformers: configurations, lists of layers, and the slots of the cache."""

import copy
import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from tp_mtlasso.replacement.stand_ins import delete_entries, stand_in_of
from tp_mtlasso.utils import compat

_LAYER_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
)
_PER_LAYER = re.compile("layer|pattern|intermediate_size|heads|window")  # in the name of a list
_SLOT = "layer_idx"


def configs_of(model: nn.Module) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "to_dict")}.values())


def plain_attention(model: nn.Module) -> Iterator[tuple[object, str, object]]:
    """The settings that put plain attention in the place of a half-only kernel."""
    for config in configs_of(model):
        if getattr(config, compat.ATTENTION_KERNEL, None) not in (None, "eager", "sdpa"):
            yield config, compat.ATTENTION_KERNEL, "eager"


def own_configs(model: nn.Module) -> None:
    """Give the model copies to change, since other models may have been built from the same."""
    old = configs_of(model)
    new = dict(zip(map(id, old), copy.deepcopy(old), strict=True))
    for module in model.modules():
        if id(vars(module).get("config")) in new:
            module.config = new[id(module.config)]


def close_gaps(model: nn.Module) -> None:
    """Take removed layers out of the lists that a configuration counts, and renumber the cache."""
    for name, layers in list(_stacks(model)):
        if gone := [i for i, layer in enumerate(layers) if stand_in_of(layer)]:
            delete_layers(model, name, gone)
        elif any(map(stand_in_of, layers.modules())):
            _renumber_slots(layers)


def delete_layers(model: nn.Module, name: str, places: Collection[int]) -> None:
    own_configs(model)
    layers = model.get_submodule(name)
    assert isinstance(layers, nn.ModuleList)
    for owner, keys in _counters(model, name):
        for key, value in list(vars(owner).items()):
            if _is_per_layer(key, value, len(layers)):
                kept = (entry for place, entry in enumerate(value) if place not in places)
                setattr(owner, key, type(value)(kept))
        for key in keys:
            setattr(owner, key, len(layers) - len(places))
    delete_entries(layers, places)
    _renumber_slots(layers)


def has_fixed_slot(model: nn.Module, module: nn.Module) -> bool:
    """Whether it attends through a cache whose slots are of several kinds, one for each layer."""
    mixed = any(len(set(getattr(c, "layer_types", None) or ())) > 1 for c in configs_of(model))
    return mixed and any(_SLOT in vars(part) for part in module.modules())


def _stacks(model: nn.Module) -> Iterator[tuple[str, nn.ModuleList]]:
    for name, module in model.named_modules():
        outermost = not any(map(str.isdigit, name.split(".")))
        if isinstance(module, nn.ModuleList) and outermost and _counters(model, name):
            yield name, module


def _counters(model: nn.Module, name: str) -> list[tuple[Any, list[str]]]:
    """The configurations and modules above a list that state its length, and under which keys."""
    path, length = name.split("."), len(list(model.get_submodule(name).children()))
    above = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    configs = {id(c): c for m in above if hasattr(c := vars(m).get("config"), "to_dict")}
    found = []
    for owner in (*configs.values(), *above) if configs else ():
        keys = [key for key in _LAYER_COUNTS if type(getattr(owner, key, None)) is int]
        decoding = "decoder" in name and any("decoder" in key for key in keys)
        keys = [k for k in keys if ("decoder" in k) == decoding and getattr(owner, k) == length]
        found += [(owner, keys)] if keys else []
    return found


def _is_per_layer(key: str, value: Any, count: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == count and bool(_PER_LAYER.search(key))


def _renumber_slots(layers: nn.ModuleList) -> None:
    """With no gaps, since the first slot tells how many tokens have been seen."""
    users = ([m for m in layer.modules() if type(vars(m).get(_SLOT)) is int] for layer in layers)
    # A layer that has lost its attention may still have a number of its own.
    attending = (own for own in users if any(m not in layers for m in own))
    for slot, own in enumerate(attending):
        for module in own:
            setattr(module, _SLOT, slot)
