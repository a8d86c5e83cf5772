"""Hugging Face transformers: configurations, lists of layers, and the slots of the cache."""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from tp_mtlasso.replacement.modules import ancestors
from tp_mtlasso.replacement.stand_ins import delete_entries, stand_in_of
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.process import quietly
from tp_mtlasso.utils.trees import tensors

_LAYER_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
)
# What configurations call the residual width, the heads, and the width of a feed-forward layer.
_SIZES = (
    *("hidden_size", "d_model", "num_key_value_heads", "num_attention_heads", "num_heads"),
    *("intermediate_size", "n_inner", "ffn_dim", "hidden_dim", "d_ff", "ffn_hidden_size"),
    *("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "pooler_output_size"),
    "shared_expert_intermediate_size",
)
_PER_LAYER = re.compile("layer|pattern|intermediate_size|heads|window")  # in the name of a list
_SLOT = "layer_idx"
HEADS_IN_CONFIG = "config.num_attention_heads"  # where Phi-3 looks, to split its projection


class HeadsView:
    """A shared configuration, as one attention block that has fewer heads is to see it."""

    def __init__(self, shared: Any, num_attention_heads: int) -> None:
        self.shared: Any = shared.shared if isinstance(shared, HeadsView) else shared
        self.num_attention_heads = num_attention_heads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "shared":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.shared, name)


def set_size(module: nn.Module, attribute: str, value: int) -> None:
    if attribute == HEADS_IN_CONFIG:
        vars(module)["config"] = HeadsView(module.config, value)
    else:
        setattr(module, attribute, value)


def configs_of(model: nn.Module) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "to_dict")}.values())


def is_pretrained(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(getattr(module, "config", 0), "to_dict")


def pretrained_in(model: nn.Module) -> nn.Module | None:
    """The transformers model that `model` is, or wraps."""
    return next(filter(is_pretrained, model.modules()), None)


def size_keys(config: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """The name of a sub-configuration or "", a key that states a size, and its value."""
    for part in ("", *getattr(config, "sub_configs", ())):
        own = getattr(config, part) if part else config
        yield from (((part, key), getattr(own, key)) for key in _SIZES if hasattr(own, key))


def own_head_size(model: Any) -> int | None:
    """The size of a head, if the architecture lets a configuration state it apart from the rest."""
    sizes = {
        m.head_dim
        for m in model.modules()
        if "num_key_value_groups" in vars(m) and hasattr(m, "head_dim")
    }
    return sizes.pop() if len(sizes) == 1 and not getattr(model.config, "head_dim", None) else None


def plain_attention(model: nn.Module) -> Iterator[tuple[object, str, object]]:
    """The settings that put plain attention in the place of a half-only kernel."""
    for config in configs_of(model):
        if getattr(config, compat.ATTENTION_KERNEL, None) not in (None, "eager", "sdpa"):
            yield config, compat.ATTENTION_KERNEL, "eager"


def exportable_experts(model: nn.Module) -> Iterator[tuple[object, str, object]]:
    """The settings that put a kernel which ONNX has in the place of a grouped product."""
    for config in configs_of(model):
        if getattr(config, compat.EXPERTS_KERNEL, None) is not None:
            yield config, compat.EXPERTS_KERNEL, "batched_mm"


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
    above, length = ancestors(model, name), len(list(model.get_submodule(name).children()))
    configs = {id(c): c for m in above if hasattr(c := vars(m).get("config"), "to_dict")}
    if "decoder" not in name and any(hasattr(c, "num_decoder_layers") for c in configs.values()):
        return []  # T5 sizes its decoder's cache by its encoder's count, which so has to stay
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
    """With no gaps, since the first slot tells how many tokens have been seen.

    Self-attention and cross-attention each have slots of their own.
    """
    slots: Counter[str] = Counter()
    for layer in layers:
        for name, module in layer.named_modules():
            if type(vars(module).get(_SLOT)) is int:
                setattr(module, _SLOT, slots[name])
                slots[name] += 1


def cache_is_sound(model: Any, example: Any) -> bool:
    """Whether `generate` gives the same scores with its cache as without, if it can run at all."""
    model, ids = pretrained_in(model), tensors(example)[0][:1, :8]
    if model is None or not model.can_generate() or ids.is_floating_point() or ids.dim() != 2:
        return True
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    try:
        with quietly():
            runs = [
                model.generate(ids.to(model.device), use_cache=on, **options)
                for on in (True, False)
            ]
    except Exception:
        return False
    cached, plain = (torch.stack(run.logits) for run in runs)
    return bool((cached - plain).norm() <= 0.01 * plain.norm())


def special_tokens(model: nn.Module) -> list[int]:
    values = (
        v for c in configs_of(model) for k, v in vars(c).items() if re.search("token_i(d|ndex)$", k)
    )
    return [value for value in values if type(value) is int]
