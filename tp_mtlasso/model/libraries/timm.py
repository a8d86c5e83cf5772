"""Support for timm: updating attributes such as `num_features`, which a new head is built from."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

# These are timm's names for the attributes that record a width, and for the classifier's parts.
_WIDTH_ATTRIBUTES = ("num_features", "head_hidden_size", "embed_dim", "in_features")
_HEAD_ATTRIBUTES = ("conv_head", "head", "fc", "classifier", "last_linear", "head_dist")

Update = Callable[[], None]


def timm_width_updates(model: nn.Module) -> Iterator[Update]:
    """Yield callbacks that update the width attributes of timm models after a cut.

    Call this before the cut. Each attribute, such as `num_features` or `feature_info`, is matched
    with a layer that has that width now, and its callback later copies that layer's new width. An
    attribute that matches no layer is left alone.
    """
    net: Any
    for net in (m for m in model.modules() if hasattr(m, "reset_classifier")):
        heads = [
            getattr(net, name)
            for name in _HEAD_ATTRIBUTES
            if isinstance(getattr(net, name, 0), nn.Module)
        ]
        layers = [m for head in heads for m in head.modules() if _layer_widths(m)]
        for owner in (net, *(head for head in heads if not _layer_widths(head))):
            for name in (
                name for name in _WIDTH_ATTRIBUTES if type(getattr(owner, name, None)) is int
            ):
                order = layers[::-1] if name == "head_hidden_size" else layers
                for layer in [m for m in order if _layer_widths(m)[0] == getattr(owner, name)][:1]:
                    yield partial(_update_width, owner, name, layer)
        for block in net.modules():
            if hasattr(block, "conv_kxk") and hasattr(block, "groups"):
                yield partial(_update_groups, block)
        if isinstance(getattr(net, "feature_info", None), list):
            yield partial(
                _update_feature_info,
                net,
                [_find_feature_producer(net, entry) for entry in net.feature_info],
            )


def _layer_widths(layer: Any) -> tuple[int, ...]:
    """Return the input and output widths of a `Linear` or `Conv2d`, and () for any other module."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.in_channels, layer.out_channels) if isinstance(layer, nn.Conv2d) else ()


def _find_feature_producer(net: nn.Module, entry: dict[str, Any]) -> nn.Module | None:
    """Return the layer that produces the feature map in a timm `feature_info` entry, or None.

    This is the last layer with that many output channels, up to the end of the entry's module.
    """
    named = list(net.named_modules())
    inside = [
        i for i, (name, _) in enumerate(named) if f"{name}.".startswith(f"{entry['module']}.")
    ]
    earlier = (module for _, module in reversed(named[: max(inside, default=-1) + 1]))
    return next((m for m in earlier if _layer_widths(m)[1:] == (entry["num_chs"],)), None)


def _update_width(owner: nn.Module, name: str, reader: nn.Module) -> None:
    """Set the attribute `name` of `owner` to the current input width of the layer `reader`."""
    setattr(owner, name, _layer_widths(reader)[0])


def _update_groups(block: Any) -> None:
    """Copy into a MobileOne or RepVGG block its branches' `groups`, for `reparameterize`."""
    # A squeeze-and-excitation gate has convolutions too, but it is not one of the branches.
    branches = (child for name, child in block.named_children() if "conv" in name)
    convolutions = (m for branch in branches for m in branch.modules() if isinstance(m, nn.Conv2d))
    block.groups = next(convolutions, block).groups


def _update_feature_info(net: Any, producers: list[nn.Module | None]) -> None:
    """Set `num_chs` in each entry of `net.feature_info` to the output width of its producer.

    `producers` has one layer for each entry, or None to leave that entry as it is.
    """
    pairs = zip(net.feature_info, producers, strict=True)
    net.feature_info = [e | {"num_chs": _layer_widths(m)[1]} if m else e for e, m in pairs]
