"""Inputs of a model that writes one text from another, such as a translation or a summary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError, first_line
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.base import Example
from tp_mtlasso.io.sources.inputs.encoder_decoder import add_decoder_ids
from tp_mtlasso.io.sources.inputs.texts import TextInputs
from tp_mtlasso.model.comparison.generation import start_token


class TranslationInputs(TextInputs):
    """Sources for the encoder, and the user's targets for the decoder if there are any.

    Without targets, `EncoderDecoderInputs` gives the decoder what the model itself generates. The
    verdict compares generated texts in both cases.
    """

    def __init__(self, model: nn.Module, core: Any, tokenizer: Any) -> None:
        super().__init__(model, core, tokenizer)
        self._core = core
        self._markers = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield the tokenised sources. Those with several targets form a group each."""
        length = self._length(request)
        for record in read_texts(request, "source"):
            source, *targets = record.values
            sample = self._encode([source], length)
            if not sample["input_ids"].numel():
                continue
            if targets:
                sample = add_decoder_ids(sample, self._encode_target(targets[0], length))
            yield Example(sample, group=source if targets else None)

    def _encode_target(self, target: str, length: int) -> Tensor:
        """Return what the decoder would read while it generated `target`, as a batch of one."""
        try:
            encoded = self._tokenizer(text_target=target, truncation=True, max_length=length)
        except (KeyError, ValueError) as error:
            raise ModelError(
                f"The tokenizer cannot encode targets ({first_line(error)}). Save it with its "
                "`tgt_lang`, or name only the sources with --column."
            ) from error
        ids = list(encoded["input_ids"])
        # Multilingual models force the target's language, whichever one the tokenizer has written.
        if (forced := self._core.generation_config.forced_bos_token_id) is not None:
            is_marked = len(ids) > 1 and ids[0] in self._markers
            ids = [forced, *ids[is_marked:]]
        # The last token is never fed back.
        return torch.tensor([[start_token(self._core) or 0, *ids[:-1]]], device="cpu")
