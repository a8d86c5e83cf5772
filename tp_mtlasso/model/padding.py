"""Which positions of a padded batch are real."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import named_arguments


@dataclass(frozen=True)
class Padding:
    """A batch's masks, each samples×length and true at real positions."""

    source: Tensor | None = None
    target: Tensor | None = None  # the decoder's, in an encoder-decoder model

    @classmethod
    def of(cls, model: nn.Module, batch: Any) -> Padding:
        """Read transformers' `attention_mask` and torch's `key_padding_mask` from a batch."""
        source = target = None
        for name, value in named_arguments(model, batch).items():
            if not isinstance(value, Tensor) or value.dim() != 2:
                continue
            if name.endswith("attention_mask"):
                real = value != 0
            elif name.endswith("key_padding_mask"):
                real = value == 0
            elif name == "decoder_input_ids" and target is None:
                real = torch.ones_like(value, dtype=torch.bool)
            else:
                continue
            if name.startswith(("decoder", "tgt")):
                target = real
            else:
                source = real
        return cls(source, target)

    def real(self, positions: torch.Size, *, decoded: bool = True) -> Tensor | None:
        """A mask of shape `positions`, or None where they are not those of a padded sequence.

        `decoded` says that the positions are the decoder's, if the model has one.
        """
        mask = self.target if decoded and self.target is not None else self.source
        if mask is None:
            return None
        for layout in (mask, mask.T, mask.flatten()):
            if layout.shape == positions:
                return layout
        return None
