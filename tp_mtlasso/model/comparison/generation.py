"""Greedy generation by an encoder-decoder, and a comparison of two models' texts."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tp_mtlasso.model.calling import Runner, device_of, inference_state, named_arguments
from tp_mtlasso.model.comparison.distance import Gather
from tp_mtlasso.model.libraries.transformers import configs_of, is_pretrained
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.sequences import Tokens, measure_identical, measure_tokens_kept
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.packing import finalise_modules
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.process import suppressing_warnings

MOST_NEW_TOKENS = 64
# The limits on one batch. Source tokens bound the memory of the cache, and an image or a recording
# has many more positions than a text.
_BATCH_TOKENS, _BATCH_TEXTS, _BATCH_OTHERS = 4096, 64, 8
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "n_positions")
# A model's own settings may ask for sampling, beams, or a strategy whose code is on the Hub.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_OTHER_STRATEGIES = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "max_time")
_SPEECH_INPUTS = ("input_features", "input_values")
# The settings that name tokens which steer generation, and are no part of the text.
_CONTROL_TOKENS = (
    *("decoder_start_token_id", "bos_token_id", "forced_bos_token_id", "eos_token_id"),
    *("lang_to_id", "task_to_id", "no_timestamps_token_id"),
)
_NO_START = (
    "The decoder's inputs do not begin with its start token and any forced tokens, so it was "
    "fitted on inputs that generation never gives it. Pass the whole sequences of the dense "
    "model's `generate` as `decoder_input_ids`."
)
_NO_GENERATION = (
    "The dense model's `generate` fails on these samples, so no generated texts were compared. "
    "Check its `generation_config`."
)

Prompt = Mapping[str, Tensor]  # the encoder's inputs for one sample, as a batch of one


def is_generator(module: Any) -> bool:
    """Return whether `module` is a transformers encoder-decoder that generates tokens."""
    is_pair = is_pretrained(module) and getattr(module.config, "is_encoder_decoder", False)
    return bool(is_pair and hasattr(module, "can_generate") and module.can_generate())


def start_token(model: Any) -> int | None:
    """Return the token with which an encoder-decoder's decoder begins, if it has one."""
    configs = getattr(model, "generation_config", None), model.config
    names = "decoder_start_token_id", "bos_token_id"
    tokens = (getattr(config, name, None) for name in names for config in configs)
    return next((token for token in tokens if isinstance(token, int)), None)


def generate_greedily(
    model: Any, prompts: Sequence[Prompt], new_tokens: int = MOST_NEW_TOKENS
) -> list[Tensor]:
    """Return the tokens that `model` generates greedily for each prompt.

    Each text runs from the start token to the end token, or has `new_tokens` after the start, or as
    many as the model has positions for.
    """
    limits = (getattr(c, name, None) for c in configs_of(model) for name in _POSITION_LIMITS)
    new_tokens = min([new_tokens, *(n - 1 for n in limits if isinstance(n, int) and n > 1)])
    settings, device = model.generation_config, device_of(model)
    options = _GREEDY | {name: None for name in _OTHER_STRATEGIES if getattr(settings, name, None)}
    # Whisper reads `max_length` in its own way, and leaves the start out of a plain result.
    options |= {"max_length": new_tokens + 1, "max_new_tokens": None}
    options |= {"use_cache": True, "return_dict_in_generate": True}
    options |= dict.fromkeys(("output_scores", "output_logits"), False)
    if "force_unique_generate_call" in inspect.signature(model.generate).parameters:
        # Whisper would start again after a timestamp, and return only the last part.
        options["force_unique_generate_call"] = True
    ends = torch.tensor(
        -1 if settings.eos_token_id is None else settings.eos_token_id, device="cpu"
    )
    texts: dict[int, Tensor] = {}
    with inference_state(model), suppressing_warnings():
        for numbers in _group_prompts(prompts):
            batch = {
                name: x.to(device)
                for name, x in _join_prompts([prompts[n] for n in numbers]).items()
            }
            rows = model.generate(**batch, **options).sequences.cpu()
            for number, row in zip(numbers, rows, strict=True):
                # BART starts with its end token, so the first position does not count.
                stops = torch.isin(row[1:], ends).nonzero()
                texts[number] = row[: int(stops[0]) + 2] if len(stops) else row
    return [texts[number] for number in range(len(prompts))]


def _group_prompts(prompts: Sequence[Prompt]) -> Iterator[list[int]]:
    """Yield the indices of each batch of prompts: texts of similar length, or equal shapes."""

    def shape(number: int) -> tuple[int, ...]:
        return tuple(next(iter(prompts[number].values())).shape)

    def fixed_shape(number: int) -> tuple[int, ...]:
        return () if {"input_ids", "attention_mask"} <= prompts[number].keys() else shape(number)

    order = sorted(range(len(prompts)), key=lambda n: (fixed_shape(n), shape(n)), reverse=True)
    for fixed, group in groupby(order, fixed_shape):
        numbers = list(group)
        while numbers:
            fitting = max(_BATCH_TOKENS // shape(numbers[0])[1], 1)
            count = _BATCH_OTHERS if fixed else min(fitting, _BATCH_TEXTS)
            yield numbers[:count]
            numbers = numbers[count:]


def _join_prompts(prompts: list[Prompt]) -> dict[str, Tensor]:
    """Join single prompts into one batch, padded on the right with zeros."""
    return {name: pad_sequence([p[name][0] for p in prompts], True) for name in prompts[0]}


@dataclass(frozen=True)
class TextComparison:
    """The result of generating with both models. It is empty for a model that cannot generate."""

    measures: tuple[Measure, ...] = ()
    doubts: tuple[str, ...] = ()  # reasons why the slim model cannot be called close
    task_name: TaskName | None = None  # "transcripts" if the texts were generated from speech


def compare_texts(
    run: Runner,
    teacher: Teacher,
    batches: Sequence[Any],
    gather: Gather,
    stand_in: Callable[[], Iterable[tuple[Tokens, Tokens]]] | None = None,
) -> TextComparison:
    """Measure how many of the dense model's texts, and of their tokens, the slim model keeps.

    The share of tokens decides for speech, where each wrong word is an error. The share of texts
    decides otherwise, since one other word may lead to a different text that is just as good.

    For a slim model that cannot generate, `stand_in` gives the pairs of slim and dense texts.
    """
    if (model := next(filter(is_generator, run.model.modules()), None)) is None:
        return TextComparison()
    with teacher.active() as dense:
        expected, doubts = _generate_texts(dense, batches)
    texts: list[Tokens] = []
    if expected and stand_in is not None:
        texts, expected = map(list, zip(*stand_in(), strict=True))
    elif expected:
        with tentatively(run.model):
            # The cache needs the gaps that removed layers left to be closed.
            finalise_modules(run.model)
            texts, _ = _generate_texts(run, batches)
    # A slim model that fails to generate keeps nothing, not even an empty text.
    parts = gather((list(zip(texts or [[-1]] * len(expected), expected, strict=True)), doubts))
    all_doubts = tuple(sorted({doubt for _, part in parts for doubt in part}))
    if not (pairs := [pair for part, _ in parts for pair in part]):
        return TextComparison(doubts=all_doubts)
    identical = measure_identical("texts", pairs)
    control = _find_control_tokens(model)
    kept = measure_tokens_kept(
        "tokens", [(_without(slim, control), _without(dense, control)) for slim, dense in pairs]
    )
    if model.main_input_name in _SPEECH_INPUTS:
        return TextComparison((kept, identical), all_doubts, "transcripts")
    return TextComparison((identical, kept), all_doubts)


def _find_control_tokens(model: Any) -> set[int]:
    """Return the start and end tokens, and those that name a language or a task, as in Whisper."""
    tokens = {start_token(model)}
    for name in _CONTROL_TOKENS:
        value = getattr(model.generation_config, name, None)
        value = list(value.values()) if isinstance(value, Mapping) else value
        tokens.update(value if isinstance(value, list) else [value])
    return {token for token in tokens if token is not None}


def _without(text: Tokens, control: set[int]) -> Tokens:
    """Return a text without its `control` tokens, which any model would get right."""
    return [token for token in text if token not in control]


def _generate_texts(run: Runner, batches: Iterable[Any]) -> tuple[list[Tokens], list[str]]:
    """Return the tokens generated for each sample (none if that fails), and any doubts."""
    model: Any = next(filter(is_generator, run.model.modules()))
    prompts, beginnings = _record_inputs(run, model, batches)
    if not prompts:  # The decoder is not in use.
        return [], []
    try:
        texts: list[Tokens] = [text.tolist() for text in generate_greedily(model, prompts)]
    except Exception:  # Each architecture fails in its own way, and the verdict says so.
        return [], [_NO_GENERATION]
    wrong_starts = {tokens[0] for tokens in beginnings} - {text[0] for text in texts}
    control = _find_control_tokens(model)
    has_prefix = all(len(text) > 2 and text[1] in control for text in texts)
    lacks_prefix = has_prefix and any(_without(tokens[1:], control) for tokens in beginnings)
    return texts, [_NO_START] if wrong_starts or lacks_prefix else []


class _Recorded(Exception):
    """Ends a forward pass once the decoder has been given its inputs."""


def _record_inputs(
    run: Runner, model: Any, batches: Iterable[Any]
) -> tuple[list[Prompt], list[Tokens]]:
    """Return each sample's inputs to the encoder, and the first two tokens of its decoder.

    They are read inside the model, since a wrapper or a `forward_fn` may take any batch.
    """
    prompts: list[Prompt] = []
    beginnings: list[Tokens] = []
    given: dict[str, Any] = {}

    def record_encoder(module: nn.Module, args: Any, kwargs: Any) -> None:
        given.update(named_arguments(module, args) | kwargs)

    def record_decoder(module: nn.Module, args: Any, kwargs: Any) -> None:
        if (ids := (named_arguments(module, args) | kwargs).get("input_ids")) is not None:
            beginnings.extend(ids[:, :2].tolist())
        prompts.extend(_split_prompts(given, model.main_input_name))
        raise _Recorded

    with tentatively(run.model):
        model.get_encoder().register_forward_pre_hook(record_encoder, with_kwargs=True)
        model.get_decoder().register_forward_pre_hook(record_decoder, with_kwargs=True)
        for batch in batches:
            given.clear()
            with suppress(_Recorded):
                run(batch)
    return prompts, beginnings


def _split_prompts(given: Mapping[str, Any], main: str) -> Iterator[Prompt]:
    """Yield each sample's prompt from the encoder's arguments, without trailing padding.

    `main` is the name of the model's main input, such as "input_ids".
    """
    main = main if given.get(main) is not None else "inputs_embeds"
    inputs = {n: given[n].cpu() for n in (main, "attention_mask") if given.get(n) is not None}
    if main == "input_ids":
        inputs.setdefault("attention_mask", torch.ones_like(inputs[main]))
    for row in range(len(inputs.get(main, ()))):
        prompt = {name: x[row : row + 1] for name, x in inputs.items()}
        if main == "input_ids" and (mask := prompt["attention_mask"]).dim() == 2 and mask.any():
            length = int(mask[0].nonzero().max()) + 1
            prompt = {name: x[:, :length] for name, x in prompt.items()}
        yield prompt
