"""Inputs that are texts, as a transformers model gets them from its own tokenizer."""

import inspect
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tp_mtlasso.errors import DataError, ModelError
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.base import (
    AnswerKind,
    DynamicAxes,
    Example,
    NamedTensors,
    has_input,
    name_bare_tensor,
)
from tp_mtlasso.io.sources.tuning import TUNING

_PER_TOKEN = ("input_ids", "token_type_ids", "attention_mask")
_SHOWN = 35  # how many characters at each end of a long text the user is shown


class TokenArrayInputs(ArrayInputs):
    """Arrays of token ids, for a transformers text model that comes without a tokenizer."""

    def default_count(self, request: DataRequest) -> int:
        """Return the default number of texts."""
        return TUNING.default_texts

    def example(self) -> Any:
        """Return a sample of eight arbitrary tokens."""
        ids = torch.arange(3, 11, device="cpu")[None]
        return self.complete({"input_ids": ids, "attention_mask": torch.ones_like(ids)})

    def dynamic_axes(self, example: Any) -> DynamicAxes | None:
        """Return the sequence axis of every input, so that the ONNX file takes any length."""
        names = example if isinstance(example, dict) else ["input_ids"]
        return {name: {1: "length"} for name in names}


class TextInputs(TokenArrayInputs):
    """A text or a pair in each sample, with every input that both tokenizer and model know.

    This class suits an encoder, and `text_tasks` extends it for each kind of head. To tokenise in
    another way, override `_encode`. To read other data, override `_stream_raw`.

    Args:
        model: The model that is pruned.
        core: The transformers model, which is `model` itself unless a pooling wraps it.
        tokenizer: The model's tokenizer. Calling it changes its truncation, so pass a copy.
        max_length: A limit on the sequence length that the model's configuration omits, or None.
    """

    answer_kind: AnswerKind | None = None

    def __init__(
        self, model: nn.Module, core: Any, tokenizer: Any, *, max_length: int | None = None
    ) -> None:
        super().__init__(model)
        self._tokenizer = tokenizer
        positions = _count_positions(core)
        limits = max_length, tokenizer.model_max_length, positions
        self._max_length = min(limit for limit in limits if limit and limit > 0)
        offered = {"input_ids", "attention_mask", *tokenizer.model_input_names}
        arguments = inspect.signature(core.forward).parameters
        self._names = [name for name in arguments if name in offered and name in _PER_TOKEN]
        segments = getattr(core.config, "type_vocab_size", 2)
        self._has_segments = "token_type_ids" in self._names and segments > 1
        self._takes_pairs = self._has_segments and model is core  # A pooling embeds one text.

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield the user's texts or pairs as tokenised samples, except those without tokens."""
        for record in self._read_records(request):
            if len(record.values) > 1 and not self._takes_pairs:
                raise DataError(
                    f"{request.path} gives pairs of texts, and this model takes one text at a "
                    "time. Name one column with --column."
                )
            sample = self._encode(record.values, self._length(request))
            if sample["input_ids"].numel():
                yield Example(sample, record.label, record.group)

    def _read_records(self, request: DataRequest) -> Iterator[Record]:
        """Yield the user's texts or pairs. A text with the separator token in it is a pair."""
        separator = self._tokenizer.sep_token if self._takes_pairs else None
        for record in read_texts(request, "text"):
            if separator and len(record.values) == 1:
                record = replace(record, values=_split_at(separator, record.values[0]))
            yield record

    def _length(self, request: DataRequest) -> int:
        """Return the most tokens in a sample: the user's --length, within the model's limit."""
        return int(min(request.length, self._max_length))

    def _encode(self, segments: Sequence[str], length: int) -> NamedTensors:
        """Tokenise one text or a pair of texts into a sample of at most `length` tokens."""
        return self._make_sample(self._tokenizer(*segments, truncation=True, max_length=length))

    def _make_sample(self, encoded: Mapping[str, Sequence[int]]) -> NamedTensors:
        """Return a sample from what the tokenizer gives for one sequence."""
        names = (name for name in self._names if name in encoded)
        sample = {name: torch.tensor([encoded[name]], device="cpu").long() for name in names}
        return self._add_default_inputs(sample)

    def _require_offsets(self) -> None:
        """Raise `ModelError` unless the tokenizer says where in the text each token comes from."""
        if not self._tokenizer.is_fast:
            raise ModelError(
                f"{type(self._tokenizer).__name__} cannot map tokens back to the text, which this "
                "task needs. Save a tokenizer.json with the model, or prune it from Python."
            )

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
        """Return the text or pair of a sample in short, or its shapes if it has no token ids."""
        if not has_input(sample, "input_ids"):
            return super().describe(sample)
        ids, separator = sample["input_ids"][0].tolist(), self._tokenizer.sep_token_id
        runs = (list(run) for _, run in groupby(ids, lambda token: token == separator))
        texts = (self._tokenizer.decode(run, skip_special_tokens=True).strip() for run in runs)
        return " with ".join(ascii(_shorten(text)) for text in islice(filter(None, texts), 2))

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


def _shorten(text: str) -> str:
    """Return both ends of a long text. Its start may be only a prompt that all samples share."""
    return text if len(text) <= 2 * _SHOWN + 5 else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"


def _split_at(separator: str, text: str) -> tuple[str, ...]:
    """Return the texts before and after `separator`, or only `text` if it does not join two."""
    parts = [part.strip() for part in text.split(separator) if part.strip()]
    return (parts[0], f" {separator} ".join(parts[1:])) if len(parts) > 1 else (text,)


def _count_positions(core: Any) -> int:
    """Return the most tokens that a model has positions for, or at most 0 if it has no limit."""
    table = getattr(getattr(core.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its relatives number their positions from after the padding token's index.
    padding = getattr(table, "padding_idx", None)
    reserved = 0 if padding is None else padding + 1
    return int(getattr(core.config, "max_position_embeddings", None) or 0) - reserved
