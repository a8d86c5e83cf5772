"""Inputs of a causal language model."""

from typing import Any

import torch

from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.base import DataRequest
from tp_mtlasso.io.sources.inputs.texts import TextInputs
from tp_mtlasso.io.sources.tuning import TUNING


class WindowInputs(TextInputs):
    """Windows of running text, all of one length, as a causal language model reads them."""

    def _read_raw(self, request: DataRequest) -> list[Any]:
        """Join the user's texts with line breaks, and return windows cut from their tokens.

        If there is too little text, the windows are shortened so that there are enough of them.
        """
        length = min(request.length, self._max_length)
        count = request.samples or TUNING.default_windows
        text_count = count * TUNING.texts_per_window
        ids: list[int] = []
        for text in read_texts(request.path, text_count, request.seed, request.column):
            if len(ids) < count * length:
                ids += self._tokenizer(text + "\n", verbose=False)["input_ids"]
        length = max(min(length, len(ids) // min(count, TUNING.min_samples)), 2)
        rows = torch.tensor(ids, device="cpu")[: len(ids) // length * length].view(-1, 1, length)
        return [self._add_default_inputs({"input_ids": row}) for row in rows[:count]]

    @property
    def _padding_side(self) -> str:
        """The right side, where padding changes nothing that a causal model computes before it."""
        return "right"

    @property
    def _varied_padding_side(self) -> str:
        """The left side, since only padding there shows whether a causal model reads its mask."""
        return "left"
