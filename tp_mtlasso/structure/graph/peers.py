"""Hidden layers that must stay equally wide, because one module packs their weights together."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import nn

from tp_mtlasso.model.replacement.unpacked import Unpacked
from tp_mtlasso.structure.graph.layer import HiddenLayer


def tie_peer_widths(model: nn.Module, layers: Sequence[HiddenLayer]) -> list[HiddenLayer]:
    """Return `layers`, with those of each packed module constrained to share one width.

    A packed module, such as an LSTM or a stack of experts, stores several layers in one kernel. The
    first of its hidden layers may only take widths that are multiples of what that kernel needs,
    and becomes the leader of the others that are as wide.
    """
    updated = {layer: layer for layer in layers}
    for module in model.modules():
        if not isinstance(module, Unpacked):
            continue
        if members := [layer for layer in layers if layer.owns(module.peers())]:
            first, *others = members
            updated[first] = replace(
                first, allowed_widths=tuple(range(0, first.width, module.multiple))
            )
            updated |= {x: replace(x, leader=first.name) for x in others if x.width == first.width}
    return list(updated.values())


def without_peers(
    model: nn.Module, layers: Sequence[HiddenLayer], skipped: Collection[str]
) -> dict[str, str]:
    """Return a skip reason, by name, for each hidden layer that is held back by its peers.

    Peers are the layers of a packed module, such as an LSTM, that must keep one width. If one is in
    `skipped`, is no hidden layer or has another width, none can be cut.
    """
    reasons: dict[str, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, Unpacked) and module.must_pack:
            members = [x for x in layers if x.owns(module.peers()) and x.name not in skipped]
            all_cuttable = all(any(x.owns([peer]) for x in members) for peer in module.peers())
            if not all_cuttable or len({layer.width for layer in members}) > 1:
                why = f"all layers of {name!r} must have one width, and one of them cannot be cut"
                reasons |= dict.fromkeys((layer.name for layer in members), why)
    return reasons
