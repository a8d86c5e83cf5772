"""The cuts that a transformers configuration can describe, found by trying them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from tp_mtlasso.blocks.finding import Block, stand_ins_of
from tp_mtlasso.export.pretrained import update_config
from tp_mtlasso.graph.layer import HiddenLayer, cut
from tp_mtlasso.libraries.transformers import configs_of, own_configs, pretrained_in
from tp_mtlasso.model.calling import failing
from tp_mtlasso.model.delivery import settle
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.replacement.stand_ins import remove

UNDESCRIBED = "no configuration describes the cut, and `stock` is set"


def stock_layers(model: nn.Module, layers: Sequence[HiddenLayer]) -> list[HiddenLayer]:
    """Those that may be cut, with layers of one kind tied, and the widths that each may have."""
    kinds: dict[object, list[HiddenLayer]] = defaultdict(list)
    for layer in layers:
        kinds[layer.heads, layer.stream, layer.width, layer.name.rpartition(".")[2]].append(layer)
    found: dict[str, HiddenLayer] = {}
    # Most architectures want the residual width to be a multiple of the heads.
    heads = math.lcm(*(getattr(config, "num_attention_heads", 1) for config in configs_of(model)))
    for first, *others in sorted(kinds.values(), key=lambda kind: not kind[0].heads):
        step = heads if first.stream else 1
        widths = [
            width for width in range(first.width - 1, 0, -1) if width * first.unit % step == 0
        ]
        widths = [width for width in widths if width in (first.only or widths)]
        tried = widths if first.heads else widths[:1]
        passed = [width for width in tried if _is_described(model, [first, *others], width)]
        if passed:
            found[first.name] = replace(
                first, leader=None, only=tuple(passed if first.heads else widths)
            )
            found |= {layer.name: replace(layer, leader=first.name) for layer in others}
        if first.heads:
            heads = math.lcm(heads, *(width * first.unit for width in passed))
    return [found[layer.name] for layer in layers if layer.name in found]


def stock_blocks(model: nn.Module, blocks: Sequence[Block]) -> list[Block]:
    """The whole layers among them."""
    whole = [b for b in blocks if b.name.rpartition(".")[2].isdigit() and len(b.stand_ins) == 1]

    def are_described(chosen: list[Block]) -> bool:
        with tentatively(model):
            remove(model, stand_ins_of(chosen))
            return describe(model)

    failed = failing(whole[::2], are_described) + failing(whole[1::2], are_described)
    return [block for block in whole if block not in failed]


def describe(model: nn.Module) -> bool:
    """Give the model a configuration of its own that describes it, if there is one."""
    settle(model)
    own_configs(model)
    pretrained = pretrained_in(model)
    return pretrained is not None and update_config(pretrained)


def _is_described(model: nn.Module, layers: list[HiddenLayer], width: int) -> bool:
    with tentatively(model):
        cut(model, (), dict.fromkeys(layers, torch.arange(width, device="cpu")))
        return describe(model)
