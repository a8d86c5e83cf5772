"""Support for Hugging Face transformers: configurations, layer lists and the key-value cache.

A *slot* is an attention module's index in the key-value cache, which it stores as `layer_idx`.
"""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from tp_mtlasso.model.replacement.modules import ancestors
from tp_mtlasso.model.replacement.stand_ins import delete_entries, stand_in_of
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.process import suppressing_warnings
from tp_mtlasso.utils.trees import tensors

# Configurations state the number of layers under these keys.
_LAYER_COUNT_KEYS = (
    "num_hidden_layers",
    "num_layers",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
)
# These keys state the residual width, the number of heads, or the width of a feed-forward layer.
_SIZE_KEYS = (
    *("hidden_size", "d_model", "num_key_value_heads", "num_attention_heads", "num_heads"),
    *("intermediate_size", "n_inner", "ffn_dim", "hidden_dim", "d_ff", "ffn_hidden_size"),
    *("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "pooler_output_size"),
    "shared_expert_intermediate_size",
)
# A list with one of these words in its name may have an entry for each layer.
_PER_LAYER = re.compile("layer|pattern|intermediate_size|heads|window")
_SLOT_ATTRIBUTE = "layer_idx"
# Phi-3's attention reads the number of heads from here to split its fused projection.
HEADS_IN_CONFIG = "config.num_attention_heads"


class HeadsView:
    """A view of a shared configuration with a different `num_attention_heads`.

    An attention block that has lost heads gets one, so that the other blocks are not affected.
    """

    def __init__(self, shared: Any, num_attention_heads: int) -> None:
        self.shared: Any = shared.shared if isinstance(shared, HeadsView) else shared
        self.num_attention_heads = num_attention_heads

    def __getattr__(self, name: str) -> Any:
        """Return any attribute other than the head count from the shared configuration."""
        # `shared` is not set yet while the view is being copied, and looking it up would recurse.
        if name.startswith("__") or name == "shared":
            raise AttributeError(name)
        return getattr(self.shared, name)


def set_size(module: nn.Module, attribute: str, value: int) -> None:
    """Set a size attribute of `module`, such as its number of heads, to `value`.

    If `attribute` is `HEADS_IN_CONFIG`, the module gets a `HeadsView`, so that the shared
    configuration stays unchanged.
    """
    if attribute == HEADS_IN_CONFIG:
        vars(module)["config"] = HeadsView(module.config, value)
    else:
        setattr(module, attribute, value)


def configs_of(model: nn.Module) -> list[Any]:
    """Return the distinct transformers configurations that the modules of `model` hold."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if hasattr(config, "to_dict")}.values())


def is_pretrained(module: nn.Module) -> bool:
    """Return whether `module` is a transformers model, with `save_pretrained` and a `config`."""
    return hasattr(module, "save_pretrained") and hasattr(getattr(module, "config", 0), "to_dict")


def pretrained_in(model: nn.Module) -> nn.Module | None:
    """Return the outermost transformers model that `model` is or contains, or None."""
    return next(filter(is_pretrained, model.modules()), None)


def is_text_generator(model: nn.Module) -> bool:
    """Return whether `model` is or contains a transformers language model without an encoder."""
    core: Any = pretrained_in(model)
    return core is not None and core.can_generate() and not core.config.is_encoder_decoder


def size_keys(config: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yield `((part, key), value)` for each width or head count in a configuration.

    `part` is the name of the sub-configuration that has the key, or "" for `config` itself.
    """
    for part in ("", *getattr(config, "sub_configs", ())):
        section = getattr(config, part) if part else config
        yield from (
            ((part, key), getattr(section, key)) for key in _SIZE_KEYS if hasattr(section, key)
        )


def own_head_size(model: Any) -> int | None:
    """Return the head size to write into the model's configuration as `head_dim`, or None.

    Architectures with grouped-query attention let a configuration state the head size independently
    of the hidden size. The result is None for other models, if the attention modules differ in head
    size, or if the configuration already states one.
    """
    sizes = {
        m.head_dim
        for m in model.modules()
        if "num_key_value_groups" in vars(m) and hasattr(m, "head_dim")
    }
    return sizes.pop() if len(sizes) == 1 and not getattr(model.config, "head_dim", None) else None


def eager_attention_overrides(model: nn.Module) -> Iterator[tuple[object, str, object]]:
    """Yield the `(config, attribute, value)` overrides that select eager attention.

    Only kernels other than "eager" and "sdpa" are overridden, since those, like FlashAttention, may
    work in half precision only.
    """
    for config in configs_of(model):
        if getattr(config, compat.ATTENTION_KERNEL, None) not in (None, "eager", "sdpa"):
            yield config, compat.ATTENTION_KERNEL, "eager"


def plain_attention_overrides(model: nn.Module) -> Iterator[tuple[object, str, object]]:
    """Yield the `(config, attribute, value)` overrides that replace "sdpa" with eager attention.

    The exported form of "sdpa" also looks for NaN, which takes 5% of an int8 BERT's time.
    """
    for config in configs_of(model):
        if getattr(config, compat.ATTENTION_KERNEL, None) == "sdpa":
            yield config, compat.ATTENTION_KERNEL, "eager"


def exportable_experts(model: nn.Module) -> Iterator[tuple[object, str, object]]:
    """Yield the `(config, attribute, value)` overrides that make a mixture of experts exportable.

    They select a batched matrix product, because ONNX has no grouped one.
    """
    for config in configs_of(model):
        if getattr(config, compat.EXPERTS_KERNEL, None) is not None:
            yield config, compat.EXPERTS_KERNEL, "batched_mm"


def own_configs(model: nn.Module) -> None:
    """Replace the model's configurations with deep copies, which are then safe to change.

    Other models may have been built from the same configuration objects.
    """
    old = configs_of(model)
    new = dict(zip(map(id, old), copy.deepcopy(old), strict=True))
    for module in model.modules():
        if id(vars(module).get("config")) in new:
            module.config = new[id(module.config)]


def close_gaps(model: nn.Module) -> None:
    """Delete the stand-ins of removed layers from the model's layer lists, in place.

    Only lists whose length a configuration states are changed. The configuration is updated, and
    the key-value cache's slots are renumbered, also if only a part of a layer was removed.
    """
    for name, layers in list(_find_layer_lists(model)):
        if removed := [i for i, layer in enumerate(layers) if stand_in_of(layer)]:
            delete_layers(model, name, removed)
        elif any(map(stand_in_of, layers.modules())):
            _renumber_slots(layers)


def delete_layers(model: nn.Module, name: str, places: Collection[int]) -> None:
    """Delete the layers at the indices `places` from the model's `ModuleList` called `name`.

    The model gets copies of its configurations, with the new layer count and per-layer lists, and
    the key-value cache's slots are renumbered.
    """
    own_configs(model)
    layers = model.get_submodule(name)
    assert isinstance(layers, nn.ModuleList)
    for owner, keys in _find_layer_counts(model, name):
        for key, value in list(vars(owner).items()):
            if _is_per_layer(key, value, len(layers)):
                kept = (entry for place, entry in enumerate(value) if place not in places)
                setattr(owner, key, type(value)(kept))
        for key in keys:
            setattr(owner, key, len(layers) - len(places))
    delete_entries(layers, places)
    _renumber_slots(layers)


def has_fixed_slot(model: nn.Module, module: nn.Module) -> bool:
    """Return whether `module` uses a key-value cache slot that cannot be renumbered.

    That is so if the model mixes layer types, such as sliding-window and full attention, because
    the cache then has a slot of the matching type for each layer.
    """
    mixed = any(len(set(getattr(c, "layer_types", None) or ())) > 1 for c in configs_of(model))
    return mixed and any(_SLOT_ATTRIBUTE in vars(part) for part in module.modules())


def _find_layer_lists(model: nn.Module) -> Iterator[tuple[str, nn.ModuleList]]:
    """Yield the name and module of each outermost `ModuleList` with a configured layer count."""
    for name, module in model.named_modules():
        outermost = not any(map(str.isdigit, name.split(".")))
        if isinstance(module, nn.ModuleList) and outermost and _find_layer_counts(model, name):
            yield name, module


def _find_layer_counts(model: nn.Module, name: str) -> list[tuple[Any, list[str]]]:
    """Return the places that record the length of the layer list called `name`.

    Returns:
        Pairs of a configuration or a module above the list, and the names of its attributes that
        equal the length. The result is empty if the list must not be shortened.
    """
    above = ancestors(model, name)
    length = len(list(model.get_submodule(name).children()))
    configs = {id(c): c for m in above if hasattr(c := vars(m).get("config"), "to_dict")}
    if "decoder" not in name and any(hasattr(c, "num_decoder_layers") for c in configs.values()):
        # T5 sizes its decoder's cache by the encoder's layer count, so that count must not change.
        return []
    counters = []
    for owner in (*configs.values(), *above) if configs else ():
        keys = [key for key in _LAYER_COUNT_KEYS if type(getattr(owner, key, None)) is int]
        decoding = "decoder" in name and any("decoder" in key for key in keys)
        keys = [k for k in keys if ("decoder" in k) == decoding and getattr(owner, k) == length]
        if keys:
            counters.append((owner, keys))
    return counters


def _is_per_layer(key: str, value: Any, count: int) -> bool:
    """Return whether the attribute `key` is a list with an entry for each of `count` layers."""
    return isinstance(value, list | tuple) and len(value) == count and bool(_PER_LAYER.search(key))


def _renumber_slots(layers: nn.ModuleList) -> None:
    """Number the `layer_idx` cache slots of the modules in `layers` consecutively from zero.

    There must be no gaps, since the first slot tells how many tokens have been seen. Self-attention
    and cross-attention are numbered separately.
    """
    slots: Counter[str] = Counter()
    for layer in layers:
        for name, module in layer.named_modules():
            if type(vars(module).get(_SLOT_ATTRIBUTE)) is int:
                setattr(module, _SLOT_ATTRIBUTE, slots[name])
                slots[name] += 1


def is_cache_consistent(model: Any, example: Any) -> bool:
    """Return whether `generate` runs and gives the same logits with its cache as without, to 1%.

    Three tokens are generated from the start of `example`. The result is True if there is nothing
    to check, because the model cannot generate or the example does not hold token ids.
    """
    model = pretrained_in(model)
    ids = tensors(example)[0][:1, :8]
    if model is None or not model.can_generate() or ids.is_floating_point() or ids.dim() != 2:
        return True
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    try:
        with suppressing_warnings():
            runs = [
                model.generate(ids.to(model.device), use_cache=on, **options)
                for on in (True, False)
            ]
    except Exception:
        return False
    cached, plain = (torch.stack(run.logits) for run in runs)
    return bool((cached - plain).norm() <= 0.01 * plain.norm())


def special_tokens(model: nn.Module) -> list[int]:
    """Return the special token ids, such as `pad_token_id`, in the model's configurations."""
    values = (
        v for c in configs_of(model) for k, v in vars(c).items() if re.search("token_i(d|ndex)$", k)
    )
    return [value for value in values if type(value) is int]
