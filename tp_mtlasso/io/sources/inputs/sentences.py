"""Inputs that sentence-transformers tokenises itself, with the model's own prompts and settings."""

import random
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.io.sources.inputs.base import NamedTensors
from tp_mtlasso.io.sources.inputs.labels import read_class_names
from tp_mtlasso.io.sources.inputs.text_tasks.classifiers import ClassifierInputs
from tp_mtlasso.io.sources.inputs.texts import TextInputs


class SentenceTokenizer:
    """The preprocessing of a `SentenceTransformer` or a `CrossEncoder`.

    A text gets the model's default prompt. If the model has prompts but no default, as for queries
    and documents, each text gets one of them or none, since the model may be used in all these
    ways. That is not done if the pooling skips the prompt, as it can skip only one length.
    """

    def __init__(self, library_model: Any) -> None:
        self._preprocess = library_model.preprocess
        self._default = library_model.prompts.get(library_model.default_prompt_name) or ""
        skips_prompt = any(not getattr(stage, "include_prompt", True) for stage in library_model)
        others = () if self._default or skips_prompt else library_model.prompts.values()
        self._prompts = sorted({self._default, *filter(None, others)})

    def encode(self, segments: Sequence[str], length: int) -> dict[str, list[int]]:
        """Return the tokenizer's output for a text or a pair, of at most `length` tokens."""
        # Seeding by the text gives all its copies the same prompt.
        prompt = random.Random(segments[0]).choice(self._prompts)
        features = self._preprocess(
            [_join(segments)], prompt=prompt, processing_kwargs={"text": {"max_length": length}}
        )
        return {name: x[0].tolist() for name, x in features.items() if isinstance(x, Tensor)}

    def find_constants(self, *, on_pairs: bool) -> dict[str, Any]:
        """Return what the model's stages are told besides the tokens, such as a prompt's length."""
        features = self._preprocess([_join(["a"] * (2 if on_pairs else 1))], prompt=self._default)
        return {name: value for name, value in features.items() if not isinstance(value, Tensor)}


def _join(segments: Sequence[str]) -> str | tuple[str, ...]:
    """Return one text or a pair, in the form in which the library takes it."""
    return segments[0] if len(segments) == 1 else tuple(segments)


class SentenceInputs(TextInputs):
    """Texts as `SentenceTransformer.encode` tokenises them.

    Args:
        model: The model that is pruned.
        library_model: The `SentenceTransformer` that `model` wraps.
    """

    def __init__(self, model: nn.Module, library_model: Any) -> None:
        super().__init__(model, library_model.transformers_model, library_model.tokenizer)
        self.task = "embeddings"
        self._preprocessing = SentenceTokenizer(library_model)

    def _encode(self, segments: Sequence[str], length: int) -> NamedTensors:
        """Tokenise a text, after its prompt, into a sample of at most `length` tokens."""
        return self._make_sample(self._preprocessing.encode(segments, length))


class CrossEncoderInputs(ClassifierInputs):
    """Pairs as `CrossEncoder.predict` tokenises them.

    Args:
        model: The model that is pruned.
        library_model: The `CrossEncoder` that `model` wraps.
    """

    def __init__(self, model: nn.Module, library_model: Any) -> None:
        core = library_model.transformers_model
        super().__init__(model, core, library_model.tokenizer, needs_pairs=True)
        self._preprocessing = SentenceTokenizer(library_model)
        # The encoder's configuration does not count the outputs if a later stage makes them.
        self._has_one_output = library_model.num_labels == 1
        self._has_segments = True  # This makes `vary` give pairs, even without segment ids.
        self._set_task(on_pairs=True)
        if library_model.num_labels == core.config.num_labels:
            self.class_names = read_class_names(core)

    def _encode(self, segments: Sequence[str], length: int) -> NamedTensors:
        """Tokenise a pair, with any prompt or template, into at most `length` tokens."""
        return self._make_sample(self._preprocessing.encode(segments, length))
