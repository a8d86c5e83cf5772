"""Making a pruned transformers model open with stock `from_pretrained`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.libraries.transformers import is_pretrained, own_head_size, size_keys
from tp_mtlasso.utils.noise import Noise

Changes = dict[tuple[str, str], Any]  # by the name of a sub-configuration, or "", and a key
Mismatches = list[tuple[str, int, int]]  # a tensor's name, and a size that it has and should have


def update_config(model: nn.Module) -> bool:
    """Write the widths and heads into `model.config`, if a configuration can describe the model.

    Then this returns True, and what `save_pretrained` writes opens without this package. If none
    can, as with uneven widths, it returns False and changes nothing: use `save` and `load`.
    Each guess is checked by building a model from it, on the meta device.
    """
    if hasattr(model, "peft_config"):
        raise ArgumentError("`model` has LoRA adapters. Pass `model.merge_and_unload()`.")
    if not is_pretrained(model):
        raise ArgumentError(f"`model` must be a transformers model, not a {type(model).__name__}.")
    if (changes := _describing(model)) is not None:
        _write(model.config, changes)
    return changes is not None


def _describing(model: Any) -> Changes | None:
    """Found one key at a time, by how many sizes each guess puts right."""
    changes: Changes = {("", "head_dim"): size} if (size := own_head_size(model)) else {}
    if (wrong := _mismatches(model, {})) == []:
        return {} if _scales_alike(model, {}) else None
    if wrong is None:
        return None
    wrong = _mismatches(model, changes)
    for place, value in size_keys(model.config):
        for guess in _guesses(value, wrong or []):
            left = _mismatches(model, changes | {place: guess})
            if left is not None and wrong is not None and len(left) < len(wrong):
                wrong, changes[place] = left, guess
    return changes if wrong == [] and _scales_alike(model, changes) else None


def _guesses(value: Any, wrong: Mismatches) -> Iterator[Any]:
    if isinstance(value, list):  # one for each layer
        yield [
            next((new for name, old, new in wrong if old == size and f".{layer}." in name), size)
            for layer, size in enumerate(value)
        ]
        return
    scaled = {new * (value or old) / old for _, old, new in wrong if old}
    yield from (int(guess) for guess in sorted(scaled) if guess.is_integer())


def _write(config: Any, changes: Changes) -> None:
    for (part, key), value in changes.items():
        setattr(getattr(config, part) if part else config, key, value)


def _built(model: Any, changes: Changes, *, reloaded: bool = False) -> nn.Module | None:
    config = copy.deepcopy(model.config)
    try:
        _write(config, changes)
        config = type(config).from_dict(config.to_dict()) if reloaded else config
        with torch.device("meta"), Noise().supplied():
            built: nn.Module = type(model)(config)
    except Exception:  # each architecture refuses sizes in its own way
        return None
    return built


def _mismatches(model: nn.Module, changes: Changes) -> Mismatches | None:
    """Of a model that is built with `changes`. None if that has other tensors altogether."""
    built, wanted = _built(model, changes), model.state_dict()
    if built is None or (found := built.state_dict()).keys() != wanted.keys():
        return None
    pairs = ((name, zip(found[name].shape, wanted[name].shape, strict=True)) for name in wanted)
    return [(name, old, new) for name, sizes in pairs for old, new in sizes if old != new]


def _scales_alike(model: nn.Module, changes: Changes) -> bool:
    """Whether it loads, and computes alike too. Gemma scales by the root of its hidden size."""

    def scales(net: nn.Module) -> dict[tuple[str, str], float]:
        attributes = ((name, *item) for name, m in net.named_modules() for item in vars(m).items())
        return {(n, key): v for n, key, v in attributes if type(v) is float and "scal" in key}

    built = _built(model, changes, reloaded=True)
    return built is not None and scales(built) == scales(model)
