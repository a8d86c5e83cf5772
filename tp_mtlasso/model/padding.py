"""Which positions of a padded batch are real."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import named_arguments


def mask_names(model: nn.Module) -> list[str]:
    """The arguments of `forward` that mark padding."""
    names = inspect.signature(model.forward).parameters
    return [name for name in names if name.endswith(("attention_mask", "key_padding_mask"))]


def could_mask(value: Tensor, tokens: Tensor) -> bool:
    """Whether `value` holds a zero or a one for each token, and changes once at most in a row."""
    if tokens.is_floating_point() or not tokens.dim() or value.shape != tokens.shape:
        return False
    changes = value[..., 1:] != value[..., :-1]
    return bool(((value == 0) | (value == 1)).all() and changes.any() and changes.sum(-1).max() < 2)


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
