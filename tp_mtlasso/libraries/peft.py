"""PEFT and other LoRA: an adapter follows its base layer, and its rank is no hidden layer."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

_ADAPTER = re.compile(r"(?i)(^|\.)(lora_(a|b|down|up)|base_layer)(\.|$)")
_FIRST_FACTOR = re.compile(r"(?i)(^|\.)lora_(a|down)(\.|$)")


def is_adapted(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def makes_rank(name: str) -> bool:
    return bool(_FIRST_FACTOR.search(name))


def wrapper_widths(model: nn.Module) -> Iterator[Callable[[], None]]:
    """What to call after a cut, so that a new adapter gets the base layer's widths."""
    for module in model.modules():
        if isinstance(dict(module.named_children()).get("base_layer"), nn.Linear):
            yield partial(_update, module)


def _update(wrapper: Any) -> None:
    for name in ("in_features", "out_features"):
        setattr(wrapper, name, getattr(wrapper.base_layer, name))
