"""timm: the widths that a model states, for those who put a new head on it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

_STATED = ("num_features", "head_hidden_size", "embed_dim", "in_features")
_HEADS = ("conv_head", "head", "fc", "classifier", "last_linear", "head_dist")

Update = Callable[[], None]


def stated_widths(model: nn.Module) -> Iterator[Update]:
    """What to call after a cut, so that each width that is true now is true then too."""
    net: Any
    for net in (m for m in model.modules() if hasattr(m, "reset_classifier")):
        heads = [
            getattr(net, name) for name in _HEADS if isinstance(getattr(net, name, 0), nn.Module)
        ]
        layers = [m for head in heads for m in head.modules() if _widths(m)]
        for owner in (net, *(head for head in heads if not _widths(head))):
            for name in (name for name in _STATED if type(getattr(owner, name, None)) is int):
                order = layers[::-1] if name == "head_hidden_size" else layers
                for layer in [m for m in order if _widths(m)[0] == getattr(owner, name)][:1]:
                    yield partial(_update_width, owner, name, layer)
        if isinstance(getattr(net, "feature_info", None), list):
            yield partial(_update_features, net, [_maker(net, entry) for entry in net.feature_info])


def _widths(layer: Any) -> tuple[int, ...]:
    """A matrix layer's inputs and outputs."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.in_channels, layer.out_channels) if isinstance(layer, nn.Conv2d) else ()


def _maker(net: nn.Module, entry: dict[str, Any]) -> nn.Module | None:
    """The last layer, up to the end of the module that gives a feature map, that is as wide."""
    named = list(net.named_modules())
    inside = [
        i for i, (name, _) in enumerate(named) if f"{name}.".startswith(f"{entry['module']}.")
    ]
    earlier = (module for _, module in reversed(named[: max(inside, default=-1) + 1]))
    return next((m for m in earlier if _widths(m)[1:] == (entry["num_chs"],)), None)


def _update_width(owner: nn.Module, name: str, reader: nn.Module) -> None:
    setattr(owner, name, _widths(reader)[0])


def _update_features(net: Any, makers: list[nn.Module | None]) -> None:
    pairs = zip(net.feature_info, makers, strict=True)
    net.feature_info = [e | {"num_chs": _widths(m)[1]} if m else e for e, m in pairs]
