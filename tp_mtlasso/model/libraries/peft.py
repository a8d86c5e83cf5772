"""Support for PEFT and other LoRA adapters.

An adapter's widths follow those of its base layer, and its rank is not pruned as a hidden layer.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

_ADAPTER = re.compile(r"(?i)(^|\.)(lora_(a|b|down|up)|base_layer)(\.|$)")
_FIRST_FACTOR = re.compile(r"(?i)(^|\.)lora_(a|down)(\.|$)")


def is_adapted(name: str) -> bool:
    """Return whether the dotted `name` is that of a LoRA factor, or of the layer that it adapts."""
    return bool(_ADAPTER.search(name))


def makes_rank(name: str) -> bool:
    """Return whether the dotted `name` is in LoRA's first factor, whose outputs are the rank."""
    return bool(_FIRST_FACTOR.search(name))


def peft_width_updates(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Yield a callback for each LoRA wrapper, which copies its base layer's widths to it.

    Call them after a cut, so that an adapter that is added later gets the new widths.
    """
    for module in model.modules():
        if isinstance(dict(module.named_children()).get("base_layer"), nn.Linear):
            yield partial(_copy_base_widths, module)


def _copy_base_widths(wrapper: Any) -> None:
    """Copy `in_features` and `out_features` from a LoRA wrapper's base layer to the wrapper."""
    for name in ("in_features", "out_features"):
        setattr(wrapper, name, getattr(wrapper.base_layer, name))
