"""Hidden layers that have to stay equally wide."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import nn

from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.replacement.unpacked import Unpacked


def tied(model: nn.Module, layers: Sequence[HiddenLayer]) -> list[HiddenLayer]:
    """The layers of one packed module take the width of the first of them."""
    found = {layer: layer for layer in layers}
    for module in model.modules():
        if not isinstance(module, Unpacked):
            continue
        if members := [layer for layer in layers if layer.owns(module.peers())]:
            first, *others = members
            found[first] = replace(first, only=tuple(range(0, first.width, module.multiple)))
            found |= {x: replace(x, leader=first.name) for x in others if x.width == first.width}
    return list(found.values())


def without_peers(
    model: nn.Module, layers: Sequence[HiddenLayer], skipped: Collection[str]
) -> dict[str, str]:
    """Reasons for the layers that may only be cut together with one that cannot be."""
    reasons: dict[str, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, Unpacked) and module.must_pack:
            members = [x for x in layers if x.owns(module.peers()) and x.name not in skipped]
            whole = all(any(x.owns([peer]) for x in members) for peer in module.peers())
            if not whole or len({layer.width for layer in members}) > 1:
                why = f"all layers of {name!r} have one width, and one of them cannot be cut"
                reasons |= dict.fromkeys((layer.name for layer in members), why)
    return reasons
