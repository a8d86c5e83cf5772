"""Choosing the kind of input that a transformers model takes."""

import copy
from typing import Any

from torch import nn

from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.audio import AudioInputs
from tp_mtlasso.io.sources.inputs.base import Inputs
from tp_mtlasso.io.sources.inputs.encoder_decoder import EncoderDecoderInputs
from tp_mtlasso.io.sources.inputs.images import PixelArrayInputs, ProcessorImageInputs
from tp_mtlasso.io.sources.inputs.text_tasks.classifiers import ClassifierInputs
from tp_mtlasso.io.sources.inputs.text_tasks.language import LanguageInputs
from tp_mtlasso.io.sources.inputs.text_tasks.questions import QuestionInputs
from tp_mtlasso.io.sources.inputs.text_tasks.tags import TagInputs
from tp_mtlasso.io.sources.inputs.text_tasks.translation import TranslationInputs
from tp_mtlasso.io.sources.inputs.texts import TextInputs, TokenArrayInputs

# transformers names each model's class after its head.
_HEADS: dict[str, type[TextInputs]] = {
    "ForSequenceClassification": ClassifierInputs,
    "ForTokenClassification": TagInputs,
    "ForQuestionAnswering": QuestionInputs,
}
_AUDIO_NAMES = ("input_values", "input_features")


def choose_inputs(
    model: nn.Module,
    core: Any,
    *,
    tokenizer: Any = None,
    image_processor: Any = None,
    feature_extractor: Any = None,
) -> Inputs:
    """Return the kind of input that a model takes, including its decoder's if it has one.

    Args:
        model: The model that is pruned.
        core: The transformers model, which is `model` itself unless another module wraps it.
        tokenizer: The model's tokenizer, or None. It is left unchanged.
        image_processor: The model's image processor, or None.
        feature_extractor: The model's preprocessing of audio, or None.
    """
    inputs: Inputs
    if core.main_input_name == "input_ids":
        inputs = _choose_text_inputs(model, core, tokenizer)
    elif image_processor is not None:
        inputs = ProcessorImageInputs(model, image_processor)
    elif core.main_input_name == "pixel_values":
        inputs = PixelArrayInputs(model, _find_image_shape(core.config))
    elif core.main_input_name in _AUDIO_NAMES:
        inputs = AudioInputs(model, core, feature_extractor)
    else:
        inputs = ArrayInputs(model)
    if EncoderDecoderInputs.applies_to(model, core):
        return EncoderDecoderInputs(model, core, inputs)
    return inputs


def _choose_text_inputs(model: nn.Module, core: Any, tokenizer: Any) -> Inputs:
    """Return the kind of input for a model that reads tokens, according to its head."""
    if tokenizer is None:
        return TokenArrayInputs(model)
    kind = next((kind for head, kind in _HEADS.items() if head in type(core).__name__), TextInputs)
    if kind is TextInputs and core.can_generate():
        kind = TranslationInputs if core.config.is_encoder_decoder else LanguageInputs
    # A tokenizer saves the truncation and padding of its last call, so a copy is called.
    return kind(model, core, copy.deepcopy(tokenizer))


def _find_image_shape(config: Any) -> tuple[int, ...] | None:
    """Return the channels, height and width of an image, if the configuration states them."""
    config = getattr(config, "encoder", config)
    if not (size := getattr(config, "image_size", None)):
        return None
    sides = (size, size) if isinstance(size, int) else size
    return getattr(config, "num_channels", 3), *sides
