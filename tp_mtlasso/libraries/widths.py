"""Keeping true what libraries note of their layers' widths."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tp_mtlasso.libraries.peft import wrapper_widths
from tp_mtlasso.libraries.timm import stated_widths


@contextmanager
def following_widths(model: nn.Module) -> Iterator[None]:
    """For a block that changes the widths."""
    updates = [*stated_widths(model), *wrapper_widths(model)]
    yield
    for update in updates:
        update()
