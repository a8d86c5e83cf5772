"""Inputs that are recordings, as a speech model gets them from its own feature extractor."""

import inspect
import random
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.audio import read_audio
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.base import DynamicAxes, Example, NamedTensors, has_input

# A recording has hundreds of frames, so fewer recordings are needed than texts.
_DEFAULT_RECORDINGS = 128
# Whisper hears no more than this, and the memory of attention grows with the square of the length.
_LONGEST_SECONDS = 30
# Shorter recordings are padded with silence, since a model's convolutions need some length.
_SHORTEST_SECONDS = 0.1
_USUAL_RATE = 16_000  # samples a second, for a model that has no feature extractor to state it


class AudioInputs(ArrayInputs):
    """The recordings in a folder, resampled and passed through a feature extractor.

    Each recording is a batch of its own, because padding changes the outputs of the models that
    take no mask, such as wav2vec2-base.

    Args:
        model: The model that is pruned.
        core: The transformers model, which is `model` itself unless something wraps it.
        feature_extractor: The model's feature extractor. With None, only arrays can be read.
    """

    def __init__(self, model: nn.Module, core: Any, feature_extractor: Any) -> None:
        super().__init__(model)
        self._core = core
        self._extractor = feature_extractor
        self._rate: int = getattr(feature_extractor, "sampling_rate", _USUAL_RATE)
        if type(core).__name__.endswith("ForCTC"):
            self.task, self.answer_kind, self.class_names = "transcripts", None, None

    def default_count(self, request: DataRequest) -> int:
        """Return how many recordings are read unless the user passes --samples."""
        return _DEFAULT_RECORDINGS

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield the features of each recording in the folder that `request` names."""
        if self._extractor is None:
            raise DataError(
                "This model comes without a feature extractor, so it cannot read recordings. Save "
                "its processor in the model's folder, or pass its inputs as a .npy file."
            )
        for record in read_audio(request, self._rate):
            yield Example(self._extract(self._fit_length(record.values[0])), record.label)

    def _fit_length(self, wave: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a random clip of a long recording, or a short recording padded with silence."""
        longest, shortest = _LONGEST_SECONDS * self._rate, int(_SHORTEST_SECONDS * self._rate)
        # Seeding by the length cuts all copies of a recording alike, so they stay copies.
        start = random.Random(len(wave)).randint(0, max(len(wave) - longest, 0))
        return np.pad(wave[start : start + longest], (0, max(shortest - len(wave), 0)))

    def _extract(self, waves: Any, **options: Any) -> NamedTensors:
        """Run the feature extractor on recordings, and keep the outputs that the model takes."""
        arguments = inspect.signature(self._core.forward).parameters
        features = self._extractor(waves, sampling_rate=self._rate, return_tensors="pt", **options)
        return {name: value for name, value in features.items() if name in arguments}

    def _make_noise(self, seconds: int) -> NDArray[np.float32]:
        """Return a recording of quiet, seeded noise."""
        return 0.1 * np.random.default_rng(0).standard_normal(seconds * self._rate, np.float32)

    def example(self) -> Any:
        """Return the features of a second of noise, or noise of the shape that the config gives."""
        if self._extractor is not None:
            return self._extract(self._make_noise(1))
        config, name = self._core.config, self._core.main_input_name
        if hasattr(config, "conv_kernel"):  # wav2vec2 and its relatives take the wave itself.
            return {name: torch.from_numpy(self._make_noise(1))[None]}
        if config.model_type == "whisper":  # Its convolutions halve the number of frames.
            shape = 1, config.num_mel_bins, 2 * config.max_source_positions
            generator = torch.Generator().manual_seed(0)
            return {name: torch.randn(shape, generator=generator, device="cpu")}
        return super().example()

    def vary(self, batches: list[Any]) -> list[Any]:
        """Return `batches`, and a padded batch of two lengths if the model is given a mask."""
        if self._extractor is None or not has_input(batches[0], "attention_mask"):
            return batches
        if not self._length_axes:
            return batches
        padded = self._extract([self._make_noise(1), self._make_noise(2)], padding=True)
        return [*batches, padded] if padded.keys() == batches[0].keys() else batches

    def dynamic_axes(self, example: Any) -> DynamicAxes | None:
        """Return the time axis of each input, unless the extractor pads all to one length."""
        names = example if isinstance(example, dict) else [self._core.main_input_name]
        return {name: axes for name, axes in self._length_axes.items() if name in names} or None

    @cached_property
    def _length_axes(self) -> DynamicAxes:
        """The axes of the model's inputs that grow with the length of a recording."""
        if self._extractor is None:
            takes_wave = hasattr(self._core.config, "conv_kernel")
            names = (self._core.main_input_name, "attention_mask") if takes_wave else ()
            return {name: {1: "length"} for name in names}
        short, long = (self._extract(self._make_noise(seconds)) for seconds in (1, 2))
        return {
            name: {axis: "length"}
            for name, tensor in short.items()
            for axis, size in enumerate(tensor.shape)
            if size != long[name].shape[axis]
        }
