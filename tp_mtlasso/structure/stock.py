"""Find, by trying them, the cuts that a transformers config can describe.

With `stock=True` only these cuts are made, so that plain `from_pretrained` loads the result.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from tp_mtlasso.model.calling import find_failing
from tp_mtlasso.model.libraries.transformers import (
    configs_of,
    is_text_generator,
    own_configs,
    pretrained_in,
)
from tp_mtlasso.model.packing import finalise_modules
from tp_mtlasso.model.pretrained import update_config
from tp_mtlasso.model.replacement.stand_ins import remove
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.blocks import Block, stand_ins_of
from tp_mtlasso.structure.graph.layer import HiddenLayer, cut

# This is the reason that is reported for a layer that is skipped because of `stock=True`.
UNDESCRIBED = "no configuration describes the cut, and `stock` is set"

# Generation runtimes quantise a matrix's rows in blocks: of 256 in llama.cpp's K formats, and of
# 32 in its others and in ONNX Runtime GenAI.
_BLOCK_SIZES = (256, 32)
_MIN_BLOCKS = 4  # With fewer blocks in a layer, there would be too few widths to choose from.


def stock_layers(model: nn.Module, layers: Sequence[HiddenLayer]) -> list[HiddenLayer]:
    """Return the hidden layers that can be narrowed while a config still describes the model.

    A config has one size for all layers of a kind. So the first layer of each kind lists the widths
    that it may have in `allowed_widths`, and the others name it as their `leader` and take its
    width.
    """
    kinds: dict[object, list[HiddenLayer]] = defaultdict(list)
    for layer in layers:
        kinds[layer.heads, layer.stream, layer.width, layer.name.rpartition(".")[2]].append(layer)
    allowed: dict[str, HiddenLayer] = {}
    # Most architectures want the residual width to be a multiple of the number of heads.
    heads = math.lcm(*(getattr(config, "num_attention_heads", 1) for config in configs_of(model)))
    for first, *others in sorted(kinds.values(), key=lambda kind: not kind[0].heads):
        step = heads if first.stream else 1
        if is_text_generator(model) and not first.heads:
            step = math.lcm(step, _choose_block_size(first.width * first.unit))
        widths = [
            width for width in range(first.width - 1, 0, -1) if width * first.unit % step == 0
        ]
        widths = [width for width in widths if width in (first.allowed_widths or widths)]
        tried = widths if first.heads else widths[:1]
        passed = [width for width in tried if _can_describe_cut(model, [first, *others], width)]
        if passed:
            allowed[first.name] = replace(
                first, leader=None, allowed_widths=tuple(passed if first.heads else widths)
            )
            allowed |= {layer.name: replace(layer, leader=first.name) for layer in others}
        if first.heads:
            heads = math.lcm(heads, *(width * first.unit for width in passed))
    return [allowed[layer.name] for layer in layers if layer.name in allowed]


def stock_blocks(model: nn.Module, blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks that are entire layers, and whose removal a config can describe."""
    entire_layers = [
        b for b in blocks if b.name.rpartition(".")[2].isdigit() and len(b.stand_ins) == 1
    ]

    def can_describe_removal(chosen: list[Block]) -> bool:
        with tentatively(model):
            remove(model, stand_ins_of(chosen))
            return update_stock_config(model)

    failed = find_failing(entire_layers[::2], can_describe_removal) + find_failing(
        entire_layers[1::2], can_describe_removal
    )
    return [block for block in entire_layers if block not in failed]


def update_stock_config(model: nn.Module) -> bool:
    """Update the model's transformers config to match its shapes, and return whether that worked.

    The model is first put into its final form and given its own copy of the config, so that models
    that shared the config are not affected.
    """
    finalise_modules(model)
    own_configs(model)
    pretrained = pretrained_in(model)
    return pretrained is not None and update_config(pretrained)


def _choose_block_size(width: int) -> int:
    """Return the largest block size of the quantised formats that suits a dense `width`, or 1."""
    return next((n for n in _BLOCK_SIZES if width % n == 0 and width >= _MIN_BLOCKS * n), 1)


def _can_describe_cut(model: nn.Module, layers: list[HiddenLayer], width: int) -> bool:
    """Return whether a config can describe `model` with all `layers` cut to `width` neurons.

    The cut is only a trial, and is undone.
    """
    with tentatively(model):
        cut(model, (), dict.fromkeys(layers, torch.arange(width, device="cpu")))
        return update_stock_config(model)
