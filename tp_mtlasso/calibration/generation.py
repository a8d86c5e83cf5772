"""Greedy generation by an encoder-decoder, which is what its users see of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tp_mtlasso.libraries.transformers import configs_of, is_pretrained
from tp_mtlasso.model.agreement import Measure, share_with_interval
from tp_mtlasso.model.calling import Runner, device_of, evaluating, named_arguments
from tp_mtlasso.model.delivery import settle
from tp_mtlasso.model.distance import Gather
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.process import quietly

MOST_NEW_TOKENS = 64
_BATCH_TOKENS = 4096  # of source text, which bounds the memory of the cache
_MOST_TEXTS, _MOST_OTHERS = 64, 8  # in a batch; an image or a recording has many more positions
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "n_positions")
# A model's own settings may ask for sampling, beams, or a strategy whose code is on the Hub.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_OTHER_STRATEGIES = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "max_time")
_NO_START = (
    "The decoder's inputs do not begin with its start token, so it was fitted on inputs that "
    "generation never gives it. Pass what the dense model's `generate` returns as "
    "`decoder_input_ids`."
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
    found = (getattr(config, name, None) for name in names for config in configs)
    return next((token for token in found if isinstance(token, int)), None)


def generate_greedily(
    model: Any, prompts: Sequence[Prompt], new_tokens: int = MOST_NEW_TOKENS
) -> list[Tensor]:
    """Return the tokens that `model` generates for each prompt, from the start token to the end."""
    limits = (getattr(c, name, None) for c in configs_of(model) for name in _POSITION_LIMITS)
    new_tokens = min([new_tokens, *(n - 1 for n in limits if isinstance(n, int) and n > 1)])
    settings, device = model.generation_config, device_of(model)
    options = _GREEDY | {name: None for name in _OTHER_STRATEGIES if getattr(settings, name, None)}
    # Whisper reads `max_length` in its own way, and leaves the start out of a plain result.
    options |= {"max_length": new_tokens + 1, "max_new_tokens": None}
    options |= {"use_cache": True, "return_dict_in_generate": True}
    options |= dict.fromkeys(("output_scores", "output_logits"), False)
    ends = torch.tensor(
        -1 if settings.eos_token_id is None else settings.eos_token_id, device="cpu"
    )
    texts: dict[int, Tensor] = {}
    with evaluating(model), quietly():
        for numbers in _group_prompts(prompts):
            batch = {name: x.to(device) for name, x in _join([prompts[n] for n in numbers]).items()}
            rows = model.generate(**batch, **options).sequences.cpu()
            for number, row in zip(numbers, rows, strict=True):
                # BART starts with its end token, so the first position does not count.
                found = torch.isin(row[1:], ends).nonzero()
                texts[number] = row[: int(found[0]) + 2] if len(found) else row
    return [texts[number] for number in range(len(prompts))]


def _group_prompts(prompts: Sequence[Prompt]) -> Iterator[list[int]]:
    """Yield the numbers of prompts that make a batch: texts of like lengths, or equal shapes."""

    def shape(number: int) -> tuple[int, ...]:
        return tuple(next(iter(prompts[number].values())).shape)

    def kind(number: int) -> tuple[int, ...]:
        return () if {"input_ids", "attention_mask"} <= prompts[number].keys() else shape(number)

    order = sorted(range(len(prompts)), key=lambda n: (kind(n), shape(n)), reverse=True)
    for fixed, alike in groupby(order, kind):
        numbers = list(alike)
        while numbers:
            fitting = max(_BATCH_TOKENS // shape(numbers[0])[1], 1)
            count = _MOST_OTHERS if fixed else min(fitting, _MOST_TEXTS)
            yield numbers[:count]
            numbers = numbers[count:]


def _join(prompts: list[Prompt]) -> dict[str, Tensor]:
    return {name: pad_sequence([p[name][0] for p in prompts], True) for name in prompts[0]}


@dataclass(frozen=True)
class TextComparison:
    """What generating with both models showed. It is empty for a model that generates nothing."""

    measures: tuple[Measure, ...] = ()
    doubts: tuple[str, ...] = ()  # reasons why the slim model cannot be called close


def compare_texts(
    run: Runner, teacher: Teacher, batches: Sequence[Any], gather: Gather
) -> TextComparison:
    """Measure the share of samples on which the slim and the dense model generate one text."""
    if not any(map(is_generator, run.model.modules())):
        return TextComparison()
    with teacher.active() as dense:
        expected, doubts = _generate_for(dense, batches)
    found: list[Tensor] = []
    if expected:
        with tentatively(run.model):
            settle(run.model)  # the cache needs the gaps closed that removed layers left
            found, _ = _generate_for(run, batches)
    kept = [bool(found) and text.equal(found[number]) for number, text in enumerate(expected)]
    parts = gather((kept, doubts))
    hits = torch.tensor([hit for own, _ in parts for hit in own], dtype=torch.double, device="cpu")
    measures = (share_with_interval("texts", hits, torch.ones_like(hits)),) if len(hits) else ()
    return TextComparison(measures, tuple(sorted({doubt for _, own in parts for doubt in own})))


def _generate_for(run: Runner, batches: Iterable[Any]) -> tuple[list[Tensor], list[str]]:
    """Return a text for each sample, or none if generation fails, and any doubts."""
    model = next(filter(is_generator, run.model.modules()))
    prompts, first_tokens = _record_inputs(run, model, batches)
    if not prompts:  # the decoder is not in use
        return [], []
    try:
        texts = generate_greedily(model, prompts)
    except Exception:  # each architecture fails in its own way, and the verdict says so
        return [], [_NO_GENERATION]
    return texts, [_NO_START] * bool(first_tokens - {int(text[0]) for text in texts})


class _Recorded(Exception):
    """Ends a forward pass once the decoder has been given its inputs."""


def _record_inputs(
    run: Runner, model: Any, batches: Iterable[Any]
) -> tuple[list[Prompt], set[int]]:
    """Return each sample's inputs to the encoder, and the tokens that the decoder began with.

    They are read inside the model, since a wrapper or a `forward_fn` may take any batch.
    """
    prompts: list[Prompt] = []
    first_tokens: set[int] = set()
    given: dict[str, Any] = {}

    def note_encoder(module: nn.Module, args: Any, kwargs: Any) -> None:
        given.update(named_arguments(module, args) | kwargs)

    def note_decoder(module: nn.Module, args: Any, kwargs: Any) -> None:
        if (ids := (named_arguments(module, args) | kwargs).get("input_ids")) is not None:
            first_tokens.update(ids[:, 0].tolist())
        prompts.extend(_split_prompts(given, model.main_input_name))
        raise _Recorded

    with tentatively(run.model):
        model.get_encoder().register_forward_pre_hook(note_encoder, with_kwargs=True)
        model.get_decoder().register_forward_pre_hook(note_decoder, with_kwargs=True)
        for batch in batches:
            given.clear()
            with suppress(_Recorded):
                run(batch)
    return prompts, first_tokens


def _split_prompts(given: Mapping[str, Any], main: str) -> Iterator[Prompt]:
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
