"""Update a pruned transformers model's config, so that plain `from_pretrained` can load it."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.libraries.transformers import is_pretrained, own_head_size, size_keys
from tp_mtlasso.utils.dispatch.noise import Noise

# New config values, by the name of the sub-configuration ("" for the top level) and the key.
Changes = dict[tuple[str, str], Any]
# Each entry is a tensor's name, a size that the config gives it, and the size that it should have.
Mismatches = list[tuple[str, int, int]]


def update_config(model: nn.Module) -> bool:
    """Write a pruned model's widths and numbers of heads into `model.config`, if that is possible.

    Each proposed config is checked by building a model from it on the meta device.

    Args:
        model: A pruned transformers model.

    Returns:
        True if the config now describes the model. Then `from_pretrained` can load what
            `save_pretrained` writes, without this package. False if no config can describe the
            model, as when its layers have different widths. Then nothing is changed: use `save` and
            `load`.

    Raises:
        ArgumentError: `model` is not a transformers model, or has LoRA adapters that are not
            merged.
    """
    if hasattr(model, "peft_config"):
        raise ArgumentError("`model` has LoRA adapters. Pass `model.merge_and_unload()`.")
    if not is_pretrained(model):
        raise ArgumentError(f"`model` must be a transformers model, not a {type(model).__name__}.")
    if (changes := _find_config_changes(model)) is not None:
        _apply_changes(model.config, changes)
    return changes is not None


def _find_config_changes(model: Any) -> Changes | None:
    """Return the config changes that make the config describe `model`, or None if none are found.

    The search is greedy. It takes one key at a time, and keeps a value if fewer tensor sizes are
    wrong with it.
    """
    changes: Changes = {("", "head_dim"): size} if (size := own_head_size(model)) else {}
    if (mismatches := _find_size_mismatches(model, {})) == []:
        return {} if _has_same_scales(model, {}) else None
    if mismatches is None:
        return None
    mismatches = _find_size_mismatches(model, changes)
    for place, value in size_keys(model.config):
        for guess in _guess_values(value, mismatches or []):
            remaining = _find_size_mismatches(model, changes | {place: guess})
            if (
                remaining is not None
                and mismatches is not None
                and len(remaining) < len(mismatches)
            ):
                mismatches, changes[place] = remaining, guess
    return changes if mismatches == [] and _has_same_scales(model, changes) else None


def _guess_values(value: Any, mismatches: Mismatches) -> Iterator[Any]:
    """Yield new values for a config size that is now `value`, which might fix some of `mismatches`.

    A number is scaled by each mismatch's ratio of wanted to built size. A list has one size for
    each layer, and takes each from that layer's mismatches.
    """
    if isinstance(value, list):  # The list has one size for each layer.
        yield [
            next(
                (new for name, old, new in mismatches if old == size and f".{layer}." in name), size
            )
            for layer, size in enumerate(value)
        ]
        return
    scaled = {new * (value or old) / old for _, old, new in mismatches if old}
    yield from (int(guess) for guess in sorted(scaled) if guess.is_integer())


def _apply_changes(config: Any, changes: Changes) -> None:
    """Set each key of `changes` on `config` or on its sub-configuration, in place."""
    for (part, key), value in changes.items():
        setattr(getattr(config, part) if part else config, key, value)


def _build_on_meta(model: Any, changes: Changes, *, reloaded: bool = False) -> nn.Module | None:
    """Build the model's class on the meta device from a copy of its config with `changes` applied.

    With `reloaded`, the config first goes through a dict, as it does when it is saved and loaded.
    Return None if building fails.
    """
    config = copy.deepcopy(model.config)
    try:
        _apply_changes(config, changes)
        config = type(config).from_dict(config.to_dict()) if reloaded else config
        with torch.device("meta"), Noise().active():
            built: nn.Module = type(model)(config)
    except Exception:  # Each architecture rejects invalid sizes with a different exception.
        return None
    return built


def _find_size_mismatches(model: nn.Module, changes: Changes) -> Mismatches | None:
    """Return the tensor sizes that differ between `model` and one built with config `changes`.

    Return None if that model cannot be built, or has tensors of other names.
    """
    built, wanted = _build_on_meta(model, changes), model.state_dict()
    if built is None or (built_state := built.state_dict()).keys() != wanted.keys():
        return None
    pairs = (
        (name, zip(built_state[name].shape, wanted[name].shape, strict=True)) for name in wanted
    )
    return [(name, old, new) for name, sizes in pairs for old, new in sizes if old != new]


def _has_same_scales(model: nn.Module, changes: Changes) -> bool:
    """Return whether the changed config can be reloaded, and gives the scale factors of `model`.

    Equal shapes do not ensure equal outputs. Gemma, for example, scales by the square root of its
    hidden size.
    """

    def scales(net: nn.Module) -> dict[tuple[str, str], float]:
        attributes = ((name, *item) for name, m in net.named_modules() for item in vars(m).items())
        return {(n, key): v for n, key, v in attributes if type(v) is float and "scal" in key}

    built = _build_on_meta(model, changes, reloaded=True)
    return built is not None and scales(built) == scales(model)
