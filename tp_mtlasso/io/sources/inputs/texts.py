"""Inputs that are texts, as a transformers model gets them from its own tokenizer."""

import inspect
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.base import (
    DataRequest,
    DynamicAxes,
    NamedTensors,
    has_input,
    name_bare_tensor,
)
from tp_mtlasso.io.sources.tuning import TUNING

_PER_TOKEN = ("input_ids", "token_type_ids", "attention_mask")


class TokenArrayInputs(ArrayInputs):
    """Arrays of token ids, for a transformers text model that comes without a tokenizer."""

    def example(self) -> Any:
        """Return a sample of eight arbitrary tokens."""
        ids = torch.arange(3, 11, device="cpu")[None]
        return self.complete({"input_ids": ids, "attention_mask": torch.ones_like(ids)})

    def dynamic_axes(self, example: Any) -> DynamicAxes | None:
        """Return the sequence axis of every input, so that the ONNX file takes any length."""
        names = example if isinstance(example, dict) else ["input_ids"]
        return {name: {1: "length"} for name in names}


class TextInputs(TokenArrayInputs):
    """One text in each sample, with every input that the tokenizer gives and the model takes.

    Args:
        model: The model that is pruned.
        core: The transformers model, which is `model` itself unless a pooling wraps it.
        tokenizer: The model's tokenizer. Calling it changes its truncation, so pass a copy.
        max_length: A limit on the sequence length that the model's configuration omits, or None.
        single_texts: Whether the model is known to be used on single texts, and never on pairs.
    """

    def __init__(
        self,
        model: nn.Module,
        core: Any,
        tokenizer: Any,
        *,
        max_length: int | None,
        single_texts: bool,
    ) -> None:
        super().__init__(model)
        self._tokenizer = tokenizer
        positions = getattr(core.config, "max_position_embeddings", 0)
        limits = max_length, tokenizer.model_max_length, positions
        self._max_length = min(limit for limit in limits if limit and limit > 0)
        offered = {"input_ids", "attention_mask", *tokenizer.model_input_names}
        arguments = inspect.signature(core.forward).parameters
        self._names = [name for name in arguments if name in offered and name in _PER_TOKEN]
        segments = getattr(core.config, "type_vocab_size", 2)
        self._has_segments = "token_type_ids" in self._names and segments > 1
        self._takes_pairs = self._has_segments and not single_texts

    def _read_raw(self, request: DataRequest) -> list[Any]:
        """Return the user's texts as tokenised samples, without those that have no tokens."""
        length = min(request.length, self._max_length)
        count = request.samples or TUNING.default_texts
        texts = read_texts(request.path, count, request.seed, request.column)
        samples = [self._encode(self._split_into_segments(text), length) for text in texts]
        return [sample for sample in samples if sample["input_ids"].numel()]

    def _split_into_segments(self, text: str) -> list[str]:
        """Return a text as one segment, or as a pair of segments if the model takes pairs.

        A model with segment embeddings may be deployed on pairs, such as a query and a passage.
        So a text is split at the tokenizer's separator if it has one, and half of the other texts
        are split at random. The model is then fitted and judged on both kinds.
        """
        if not self._takes_pairs:
            return [text]
        separator = self._tokenizer.sep_token
        if separator and separator in text:
            return text.split(separator, 1)
        draw = random.Random(text)  # Seeding by the text splits all its copies in the same way.
        return _split_text(text, draw) if draw.random() < 0.5 else [text]

    def _encode(self, segments: Sequence[str], length: int) -> NamedTensors:
        """Tokenise one text or a pair of texts into a sample of at most `length` tokens."""
        encoded = self._tokenizer(*segments, truncation=True, max_length=length)
        names = (name for name in self._names if name in encoded)
        sample = {name: torch.tensor([encoded[name]], device="cpu").long() for name in names}
        return self._add_default_inputs(sample)

    def complete(self, sample: Any) -> Any:
        """Add the attention mask and segment ids that a sample of token ids lacks."""
        named = name_bare_tensor(sample, "input_ids")
        if not has_input(named, "input_ids") or named["input_ids"].is_floating_point():
            return sample
        return self._add_default_inputs(named)

    def _add_default_inputs(self, sample: NamedTensors) -> NamedTensors:
        """Return `sample` with the inputs that it lacks, as they are for one unpadded text."""
        ids = sample["input_ids"]
        defaults = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        return {name: (defaults | sample)[name] for name in self._names} | sample

    def describe(self, sample: Any) -> str:
        """Return the start of a sample's text, or its shapes if it has no token ids."""
        if not has_input(sample, "input_ids"):
            return super().describe(sample)
        return ascii(self._decode(sample)[:70])

    def _decode(self, sample: NamedTensors) -> str:
        """Return the text of a sample, without special tokens."""
        return str(self._tokenizer.decode(sample["input_ids"][0], skip_special_tokens=True))

    def batch(self, samples: list[Any]) -> list[Any]:
        """Pad texts of similar lengths into batches, if the model and tokenizer allow padding."""
        if self._tokenizer.pad_token_id is None or not _can_pad(samples[0]):
            return samples
        ordered = sorted(samples, key=lambda sample: sum(x.shape[1] for x in sample.values()))
        size, side = TUNING.text_batch_size, self._padding_side
        return [self._pad(ordered[i : i + size], side) for i in range(0, len(ordered), size)]

    def vary(self, batches: list[Any]) -> list[Any]:
        """Return `batches` and a few more, with other sizes and lengths, padding, and pairs."""
        if not _can_pad(batches[0]):
            return batches
        rows = [
            {name: x[row : row + 1] for name, x in batch.items()}
            for batch in batches
            for row in range(len(batch["input_ids"]))
        ]
        longest = min(max(batch["input_ids"].shape[1] for batch in batches), self._max_length)
        draw, varied = random.Random(0), []
        for size in TUNING.varied_batch_sizes:
            samples = []
            for index, row in enumerate(draw.choices(rows, k=size)):
                segments = [self._decode(row)]
                if self._has_segments:
                    segments.append(self._decode(draw.choice(rows)))
                length = max(longest * (size - index) // size, min(6, self._max_length))
                sample = self._encode(segments, length)
                samples.append(row | sample if sample["input_ids"].numel() else row)
            varied.append(self._pad(samples, self._varied_padding_side))
        return batches + varied

    @property
    def _padding_side(self) -> str:
        """The side, "left" or "right", on which `batch` pads texts."""
        return str(self._tokenizer.padding_side)

    @property
    def _varied_padding_side(self) -> str:
        """The side, "left" or "right", on which `vary` pads the batches that it adds."""
        return self._padding_side

    def _pad(self, samples: list[NamedTensors], side: str) -> NamedTensors:
        """Join samples into one batch, padded on `side`. Decoder inputs are padded on the right."""
        pad, segment = self._tokenizer.pad_token_id or 0, self._tokenizer.pad_token_type_id
        fillers = {"input_ids": pad, "decoder_input_ids": pad, "token_type_ids": segment}
        return {
            name: pad_sequence(
                [sample[name][0] for sample in samples],
                batch_first=True,
                padding_value=fillers.get(name, 0),
                padding_side="right" if name.startswith("decoder_") else side,
            )
            for name in samples[0]
        }


def _can_pad(sample: Any) -> bool:
    """Return whether a sample has only per-token inputs, and a mask that would hide padding."""
    if not has_input(sample, "input_ids"):
        return False
    is_per_token = all(name.removeprefix("decoder_") in _PER_TOKEN for name in sample)
    has_masks = all(name.replace("input_ids", "attention_mask") in sample for name in sample)
    return is_per_token and has_masks and all(x.dim() == 2 for x in sample.values())


def _split_text(text: str, draw: random.Random) -> list[str]:
    """Split a text in two between words, or between characters in a script without spaces."""
    units, glue = (text.split(), " ") if " " in text or text.isascii() else (list(text), "")
    if len(units) < 2:
        return [text]
    cut = draw.randint(1, len(units) // 2)  # The first text of a pair is seldom the longer one.
    return [glue.join(units[:cut]), glue.join(units[cut:])]
