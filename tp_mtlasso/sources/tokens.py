"""Texts as the inputs that a transformers model gets from its own tokenizer."""

import inspect
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tp_mtlasso.readers.texts import read_texts
from tp_mtlasso.sources.source import FEWEST_SAMPLES, Request

Inputs = dict[str, Tensor]

_TEXTS, _WINDOWS = 2048, 64
_TEXTS_PER_WINDOW = 32  # enough even of short lines
_BATCH = 32
_VARIED_SIZES = (5, 1, 2)  # of the batches that are added to check a file
_PER_TOKEN = ("input_ids", "token_type_ids", "attention_mask")


class TextInputs:
    """Makes samples and batches with every input that the tokenizer gives and the model reads.

    Args:
        longest: The most tokens that the model is meant to read, if its configuration omits that.
        single: Whether the model is known to be used on single texts, and never on pairs.
    """

    def __init__(self, tokenizer: Any, model: Any, longest: int | None, *, single: bool) -> None:
        self._tokenizer, config = tokenizer, model.config
        limits = longest, tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0)
        self._longest = min(limit for limit in limits if limit and limit > 0)
        self._is_causal = model.can_generate() and not config.is_encoder_decoder
        given = {"input_ids", "attention_mask", *tokenizer.model_input_names}
        read = inspect.signature(model.forward).parameters
        self.names = [name for name in read if name in given and name in _PER_TOKEN]
        segments = getattr(config, "type_vocab_size", 2)
        self._has_segments = "token_type_ids" in self.names and segments > 1
        self._takes_pairs = self._has_segments and not single

    def read(self, request: Request) -> list[Inputs]:
        """Return the user's texts as samples.

        A model with segment embeddings may be deployed on pairs, such as a query and a passage.
        So every second text is split in two, and the model is fitted and judged on both kinds.
        """
        length = min(request.length, self._longest)
        if self._is_causal:
            return self._read_windows(request, length)
        texts = read_texts(request.path, request.samples or _TEXTS, request.seed, request.column)
        separator, samples = self._takes_pairs and self._tokenizer.sep_token, []
        for text in texts:
            draw = random.Random(text)  # so that copies of a text stay copies
            if separator and separator in text:
                parts = text.split(separator, 1)
            else:
                parts = (
                    _split_text(text, draw) if self._takes_pairs and draw.random() < 0.5 else [text]
                )
            samples.append(self._encode(parts, length))
        return [sample for sample in samples if sample["input_ids"].numel()]

    def _read_windows(self, request: Request, length: int) -> list[Inputs]:
        """A language model reads running text, so lines are joined and cut to one length."""
        count, ids = request.samples or _WINDOWS, list[int]()
        for text in read_texts(
            request.path, count * _TEXTS_PER_WINDOW, request.seed, request.column
        ):
            if len(ids) < count * length:
                ids += self._tokenizer(text + "\n", verbose=False)["input_ids"]
        length = max(min(length, len(ids) // min(count, FEWEST_SAMPLES)), 2)
        rows = torch.tensor(ids, device="cpu")[: len(ids) // length * length].view(-1, 1, length)
        return [self.complete({"input_ids": row}) for row in rows[:count]]

    def _encode(self, parts: Sequence[str], length: int) -> Inputs:
        encoded = self._tokenizer(*parts, truncation=True, max_length=length)
        names = (name for name in self.names if name in encoded)
        return self.complete({n: torch.tensor([encoded[n]], device="cpu").long() for n in names})

    def complete(self, sample: Inputs) -> Inputs:
        """Return `sample` with the inputs that it lacks, as they are for one unpadded text."""
        ids = sample["input_ids"]
        usual = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        return {name: (usual | sample)[name] for name in self.names} | sample

    def describe(self, sample: Inputs) -> str:
        """Return the start of a sample's text."""
        return ascii(self._decode(sample)[:70])

    def _decode(self, sample: Inputs) -> str:
        return str(self._tokenizer.decode(sample["input_ids"][0], skip_special_tokens=True))

    def batch(self, samples: list[Inputs]) -> list[Inputs]:
        """Pad texts of like lengths together, if the model and its tokenizer allow padding."""
        if self._tokenizer.pad_token_id is None or not self._can_pad(samples[0]):
            return samples
        ordered = sorted(samples, key=lambda sample: sum(x.shape[1] for x in sample.values()))
        side = "right" if self._is_causal else self._tokenizer.padding_side
        return [self._pad(ordered[i : i + _BATCH], side) for i in range(0, len(ordered), _BATCH)]

    def vary(self, batches: list[Inputs]) -> list[Inputs]:
        """Return a few more batches, with other sizes and lengths, padding, and pairs of texts."""
        if not self._can_pad(batches[0]):
            return []
        rows = [
            {name: x[row : row + 1] for name, x in batch.items()}
            for batch in batches
            for row in range(len(batch["input_ids"]))
        ]
        longest = min(max(batch["input_ids"].shape[1] for batch in batches), self._longest)
        # Padding on the right changes nothing that a causal model computes before it.
        side = "left" if self._is_causal else self._tokenizer.padding_side
        draw, varied = random.Random(0), []
        for size in _VARIED_SIZES:
            samples = []
            for place, row in enumerate(draw.choices(rows, k=size)):
                parts = [self._decode(row)]
                parts += [self._decode(draw.choice(rows))] if self._has_segments else []
                length = max(longest * (size - place) // size, min(6, self._longest))
                sample = self._encode(parts, length)
                samples.append(row | sample if sample["input_ids"].numel() else row)
            varied.append(self._pad(samples, side))
        return varied

    def _can_pad(self, sample: Inputs) -> bool:
        known = all(name.removeprefix("decoder_") in _PER_TOKEN for name in sample)
        masked = all(n.replace("input_ids", "attention_mask") in sample for n in sample)
        return known and masked and all(x.dim() == 2 for x in sample.values())

    def _pad(self, samples: list[Inputs], side: str) -> Inputs:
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


def _split_text(text: str, draw: random.Random) -> list[str]:
    """Split a text in two between words, or between characters in a script without spaces."""
    units, glue = (text.split(), " ") if " " in text or text.isascii() else (list(text), "")
    if len(units) < 2:
        return [text]
    cut = draw.randint(1, len(units) // 2)  # the first of a pair is seldom the longer
    return [glue.join(units[:cut]), glue.join(units[cut:])]
