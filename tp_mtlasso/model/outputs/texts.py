"""The texts in a batch of token ids: where they are padded, and where a pair is divided."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.libraries.transformers import configs_of
from tp_mtlasso.model.outputs.entities import read_padding_id
from tp_mtlasso.model.outputs.tensors import is_discrete
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Texts:
    """One batch of texts. Each tensor is samples × positions, and on the CPU.

    Attributes:
        ids: The tokens.
        real: Which positions are not padding.
        second: Which positions hold the second text of a pair, without its separators.
    """

    ids: Tensor
    real: Tensor
    second: Tensor

    @property
    def are_pairs(self) -> bool:
        """Whether most samples hold two texts. In a few, the second may be empty."""
        return 2 * int(self.second.any(1).sum()) > len(self.second)

    def first_texts(self) -> list[tuple[int, ...] | None]:
        """Return the tokens before each sample's second text, or None if it has only one text."""
        before = self.real & (self.second.cumsum(1) == 0)
        rows = zip(self.ids, before, self.second.any(1), strict=True)
        return [tuple(ids[kept].tolist()) if is_pair else None for ids, kept, is_pair in rows]


@dataclass(frozen=True)
class TextFormat:
    """How to find the texts in a model's batches, without its tokenizer.

    Attributes:
        arguments: The names of the model's arguments, which a tuple fills in order.
        padding_id: The token that pads a batch which has no mask.
        separator: The token that ends each text of a pair, if the data shows one.
    """

    arguments: tuple[str, ...] = ()
    padding_id: int | None = None
    separator: int | None = None

    @classmethod
    def of(cls, model: nn.Module, batch: Any, padding: Padding) -> TextFormat:
        """Find the format from a model and one of its batches.

        Few configurations name the separator. It is then the token that ends every sample.
        """
        pads = [getattr(config, "pad_token_id", None) for config in configs_of(model)]
        pad = next((n for n in pads if isinstance(n, int)), read_padding_id(model))
        plain = cls(tuple(inspect.signature(model.forward).parameters), pad)
        if (texts := plain.read(batch, padding)) is None:
            return plain
        for config in configs_of(model):
            named = getattr(config, "sep_token_id", None)
            if isinstance(named, int) and (texts.ids == named).any(1).all():
                return replace(plain, separator=named)
        last = texts.ids.gather(1, texts.real.cumsum(1).argmax(1, keepdim=True)).unique()
        return replace(plain, separator=int(last)) if len(last) == 1 else plain

    def find_ids(self, batch: Any) -> Tensor | None:
        """Return `input_ids`, or else the batch's first tensor, if it is a matrix of tokens."""
        given = tensors(self._name_arguments(batch).get("input_ids", batch))
        ids = given[0] if given else None
        is_text = ids is not None and ids.dim() == 2 and is_discrete(ids) and ids.numel()
        return ids if is_text else None

    def read(self, batch: Any, padding: Padding) -> Texts | None:
        """Return the texts in `batch`, or None if it holds no tokens."""
        if (ids := self.find_ids(batch)) is None:
            return None
        ids = ids.cpu()
        alike = {
            name: value.cpu()
            for name, value in self._name_arguments(batch).items()
            if isinstance(value, Tensor) and value.shape == ids.shape
        }
        masks = [real.cpu() for _, real in padding.real_positions(batch) if real.shape == ids.shape]
        if masks:
            real = masks[0]
        elif "attention_mask" in alike:
            # An additive mask that hides nothing is all zeros.
            real = (alike["attention_mask"] != 0) | ~alike["attention_mask"].any()
        else:
            # Only a trailing run is padding, since the same token may also begin or divide texts.
            is_text = ids != (-1 if self.padding_id is None else self.padding_id)
            real = is_text.flip(1).cumsum(1).flip(1) > 0
        separators = real & (ids == (-1 if self.separator is None else self.separator))
        types = alike.get("token_type_ids", torch.zeros_like(ids))
        second = types == 1 if types.any() else separators.cumsum(1) > 0
        return Texts(ids, real, second & real & ~separators)

    def _name_arguments(self, batch: Any) -> Mapping[str, Any]:
        """Return the items of `batch` by the names of the arguments that they fill."""
        if isinstance(batch, Mapping):
            return batch
        items = batch if isinstance(batch, tuple | list) else (batch,)
        return dict(zip(self.arguments, items, strict=False))
