"""Keeping the width attributes of timm and PEFT modules up to date when layers are cut."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tp_mtlasso.model.libraries.peft import peft_width_updates
from tp_mtlasso.model.libraries.timm import timm_width_updates


@contextmanager
def updating_width_attributes(model: nn.Module) -> Iterator[None]:
    """Update timm's and PEFT's width attributes after a block that changes layer widths.

    An example is timm's `num_features`. Nothing is updated if the block raises.
    """
    updates = [*timm_width_updates(model), *peft_width_updates(model)]
    yield
    for update in updates:
        update()
