"""Inputs of an encoder-decoder, such as a model that translates, transcribes or captions."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError, first_line
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.base import (
    DynamicAxes,
    Example,
    Inputs,
    NamedTensors,
    has_input,
    name_bare_tensor,
)
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.model.calling import inference_state
from tp_mtlasso.model.comparison.generation import (
    MOST_NEW_TOKENS,
    generate_greedily,
    is_generator,
    start_token,
)


class EncoderDecoderInputs(Inputs):
    """The encoder's inputs, together with the tokens that the decoder reads.

    Args:
        model: The model that is pruned.
        core: The transformers model, which is `model` itself unless a pooling wraps it.
        encoder_inputs: What the encoder takes: texts, recordings, images or arrays.
    """

    def __init__(self, model: nn.Module, core: Any, encoder_inputs: Inputs) -> None:
        self._model = model
        self._core = core
        self._encoder_inputs = encoder_inputs
        self._copy_attributes()

    @staticmethod
    def applies_to(model: nn.Module, core: Any) -> bool:
        """Return whether a model generates with a decoder, or has arguments for a decoder."""
        arguments = inspect.signature(model.forward).parameters
        return is_generator(core) or any(name.startswith("decoder_") for name in arguments)

    def stream(self, request: DataRequest) -> Iterator[Example]:
        """Yield the encoder's examples, with decoder inputs added where the model needs them.

        The model generates for one chunk of examples at a time, with the weights that it has then.
        """
        examples = self._encoder_inputs.stream(request)
        size = min(request.samples or TUNING.generation_chunk, TUNING.generation_chunk)
        new_tokens = min(request.length, MOST_NEW_TOKENS)
        while chunk := list(islice(examples, size)):
            self._copy_attributes()
            samples = [self._name_input(example.sample) for example in chunk]
            lacking = [sample for sample in samples if not has_input(sample, "decoder_input_ids")]
            completed = iter(self._add_decoder_inputs(lacking, new_tokens))
            for example, sample in zip(chunk, samples, strict=True):
                has_target = has_input(sample, "decoder_input_ids")
                yield replace(example, sample=sample if has_target else next(completed))

    def _copy_attributes(self) -> None:
        """Take over what the encoder's inputs know of the task, which may change as they read."""
        inputs = self._encoder_inputs
        self.task, self.class_names = inputs.task, inputs.class_names
        self.reading_cost = TUNING.generation_cost if is_generator(self._core) else 1
        self.answer_kind = None if is_generator(self._core) else inputs.answer_kind

    def _name_input(self, sample: Any) -> Any:
        """Return a sample as keyword arguments, so that decoder inputs can be added to it."""
        return name_bare_tensor(sample, self._core.main_input_name)

    def default_count(self, request: DataRequest) -> int:
        """Return the default number of examples for the encoder's kind of input."""
        return self._encoder_inputs.default_count(request)

    def answer(self, output: Any, example: Example) -> Any:
        """Return the answer of a model that classifies or extracts, and does not generate."""
        return self._encoder_inputs.answer(output, example)

    def _add_decoder_inputs(self, samples: list[Any], new_tokens: int) -> list[Any]:
        """Add what generation feeds the decoder: the start token and the model's own output.

        That includes the tokens which generation forces, such as Whisper's language and task. At
        most `new_tokens` are generated for a sample. Samples stay unchanged if the model makes its
        own decoder inputs.
        """
        core = self._core
        if not samples:
            return samples
        if is_generator(core):
            try:
                texts = generate_greedily(core, samples, new_tokens)
            except Exception as error:
                raise ModelError(
                    f"The model cannot generate from these samples ({first_line(error)}). Check "
                    "the data and its generation_config.json."
                ) from error
            rows = [text[None, :-1] for text in texts]  # The last token is never fed back.
        elif self._needs_decoder_inputs(samples[0]):
            # A model without a head has no output to feed back. Its decoder reads the encoder's
            # text, shifted by one token, as BART's does.
            start = start_token(core) or 0
            rows = [F.pad(sample["input_ids"], (1, -1), value=start) for sample in samples]
        else:
            return samples
        return [add_decoder_ids(sample, ids) for sample, ids in zip(samples, rows, strict=True)]

    def _needs_decoder_inputs(self, sample: NamedTensors) -> bool:
        """Return whether the model fails on `sample` because it has no `decoder_input_ids`.

        This is tried on the model, since some, such as classifiers, make those inputs themselves.
        """
        arguments = inspect.signature(self._model.forward).parameters
        if "input_ids" not in sample or "decoder_input_ids" not in arguments:
            return False
        try:
            with inference_state(self._core):
                self._core(**sample)
        except (ValueError, TypeError):
            return True
        return False

    def describe(self, sample: Any) -> str:
        """Return a short description of a sample, as the encoder's kind of input gives it."""
        return self._encoder_inputs.describe(sample)

    def example(self) -> Any:
        """Return a synthetic sample for the encoder, with decoder inputs if they are needed."""
        sample = self._name_input(self._encoder_inputs.example())
        if not is_generator(self._core):
            return self._add_decoder_inputs([sample], 0)[0]
        # Any tokens show the structure, whereas generation could end after a single one.
        ids = F.pad(torch.arange(3, 9, device="cpu")[None], (1, 0), value=start_token(self._core))
        return add_decoder_ids(sample, ids)

    def batch(self, samples: list[Any]) -> list[Any]:
        """Group samples into batches, as the encoder's kind of input does."""
        return self._encoder_inputs.batch(samples)

    def vary(self, batches: list[Any]) -> list[Any]:
        """Return `batches`, followed by synthetic ones in which the encoder's inputs vary."""
        return self._encoder_inputs.vary(batches)

    def dynamic_axes(self, example: Any) -> DynamicAxes | None:
        """Return the encoder's dynamic axes, and the sequence axis of each decoder input."""
        axes = self._encoder_inputs.dynamic_axes(example) or {}
        names = example if isinstance(example, dict) else ()
        axes |= {name: {1: "decoder_length"} for name in names if name.startswith("decoder_")}
        return axes or None


def add_decoder_ids(sample: NamedTensors, ids: Tensor) -> NamedTensors:
    """Return `sample` with `ids`, of shape (1, length), as its decoder's unmasked input."""
    return sample | {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
