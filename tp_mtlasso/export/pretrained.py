"""Making a pruned transformers model open with stock `from_pretrained`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.noise import Noise

# What configurations call the width of a feed-forward layer. Some have one for each stack.
_WIDTHS = (
    "intermediate_size",
    "n_inner",
    "ffn_dim",
    "hidden_dim",
    "d_ff",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
)

Shapes = dict[str, torch.Size]


def update_config(model: nn.Module) -> bool:
    """Write the feed-forward width into `model.config`, if a configuration can describe the model.

    Then this returns True, and what `save_pretrained` writes opens without this package. With
    uneven widths or fewer heads it returns False and changes nothing: use `save` and `load`.
    Each guess is checked by building a model from it, on the meta device.
    """
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        raise ArgumentError(f"`model` must be a transformers model, not a {type(model).__name__}.")
    wanted, changes = _shapes(model), dict[str, int]()
    wrong = _wrong(model, changes, wanted)
    for key in (key for key in _WIDTHS if hasattr(model.config, key)):
        for width in sorted(set(_new_sizes(wrong, wanted))):
            if len(left := _wrong(model, changes | {key: width}, wanted)) < len(wrong):
                wrong, changes[key] = left, width
    if wrong:
        return False
    for key, width in changes.items():
        setattr(model.config, key, width)
    return True


def _shapes(model: nn.Module) -> Shapes:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _wrong(model: Any, changes: dict[str, int], wanted: Shapes) -> Shapes:
    """The shapes that a model built with `changes` has, where they are not as `wanted`."""
    config = copy.deepcopy(model.config)
    config.update(changes)
    with torch.device("meta"), Noise().supplied():
        built = _shapes(type(model)(config))
    names = (name for name in built | wanted if built.get(name) != wanted.get(name))
    return {name: built.get(name, torch.Size()) for name in names}


def _new_sizes(wrong: Shapes, wanted: Shapes) -> Iterator[int]:
    for name, shape in wrong.items():
        yield from (
            new for old, new in zip(shape, wanted.get(name, ()), strict=False) if new != old
        )
