"""Language modelling: a score for each word of the vocabulary, at each position of a text."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from operator import eq
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.model.calling import result_or_error, rounding_tolerance
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure, estimate_mean
from tp_mtlasso.model.metrics.tally import (
    OutputPair,
    RowFn,
    RowTally,
    Tally,
    kl_divergences,
    log_probabilities,
    same_top_class,
)
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.outputs.tensors import cache_sized, main_outputs, zero_masked_entries
from tp_mtlasso.model.outputs.texts import TextFormat, Texts
from tp_mtlasso.model.tasks.base import BaseTask, Clues
from tp_mtlasso.model.tasks.classes import TOP_CLASS
from tp_mtlasso.model.tasks.language.tuning import TUNING
from tp_mtlasso.utils.trees import map_tensors


class NextToken(BaseTask):
    """A language model, which is judged and distilled by the KL divergence at each token.

    If it reads from left to right, its perplexity on the samples is reported too, and a prompt
    that samples share is left out of the KL divergence and the agreement.
    """

    name = "tokens"
    criteria = (
        Criterion("kl", 0.05, 0.25, "has a KL divergence of {value} nats a token", power=2),
        replace(TOP_CLASS, phrase="agrees on the top-1 token for {value}"),
        # What perplexity is good depends on the data, so it has no limits.
        Criterion(
            "perplexity", math.inf, math.inf, "takes the perplexity from {before} to {value}", ".2f"
        ),
    )
    scores_tokens = True
    squared_error_weight = TUNING.wide_softmax_squares_weight

    @classmethod
    def describe_outputs(
        cls, clues: Clues, described: Mapping[str, OutputInfo]
    ) -> dict[str, OutputInfo]:
        """Add the format of the texts, if the first output predicts each text's next tokens."""
        name, info = next(iter(described.items()))
        if result_or_error(partial(_reads_left_to_right, clues, name, info.axis)) is not True:
            return {}
        return {name: replace(info, text_format=clues.text_format)}

    def make_tallies(self) -> list[Tally[Any]]:
        """Return accumulators for the KL divergence, the top-1 agreement and any perplexity."""
        probabilities, text_format = self.info.probabilities, self.info.text_format
        divergence = partial(kl_divergences, probabilities=probabilities)
        if text_format is None:
            return [RowTally(same_top_class, divergence)]
        return [
            _OwnTokensTally(text_format, divergence),
            _PerplexityTally(text_format, probabilities=probabilities),
        ]

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the KL divergence between the distributions over words, summed over tokens."""
        softened = slim / temperature, dense / temperature
        return kl_divergences(*softened, probabilities=self.info.probabilities).sum()


class _OwnTokensTally(RowTally):
    """Measures the agreement and the KL divergence after any prompt that samples share.

    A causal model computes the same on a system prompt in every chat, so the fit is exact there.
    Counting those tokens would make the model look closer the longer the prompt is.
    """

    def __init__(self, text_format: TextFormat, divergence: RowFn) -> None:
        super().__init__(same_top_class, divergence)
        self._text_format = text_format

    def add(self, pair: OutputPair) -> None:
        """Record a table for each held-out sample, with each row's token and its comparison."""
        if pair.fitted:
            return
        parts = zip(cache_sized(pair.slim.values), cache_sized(pair.dense.values), strict=True)
        compared = torch.cat([self._compare_rows(*part) for part in parts]).cpu().double()
        texts = self._text_format.read(pair.batch, pair.padding)
        if texts is None or (has_row := _find_rows(texts, len(compared))) is None:
            ids = compared.new_zeros(len(compared))
        else:
            ids = texts.ids[has_row]
        table = torch.column_stack([ids, compared])
        self.records += filter(len, table.split(pair.dense.samples.bincount().tolist()))

    def measure(self, records: list[Tensor]) -> list[Measure]:
        """Return the measures over the rows that follow each sample's shared prompt."""
        lengths = _measure_prompts([tuple(table[:, 0].tolist()) for table in records])
        own = (table[length:, 1:] for table, length in zip(records, lengths, strict=True))
        return super().measure([rows.sum(0, keepdim=True) for rows in own])


class _PerplexityTally(Tally[Tensor]):
    """Measures both models' perplexity on the held-out samples' own next tokens."""

    def __init__(self, text_format: TextFormat, *, probabilities: bool) -> None:
        super().__init__()
        self._text_format, self._probabilities = text_format, probabilities

    def add(self, pair: OutputPair) -> None:
        """Record each sample's number of predicted tokens, and both models' summed loss on them."""
        if pair.fitted or (texts := self._text_format.read(pair.batch, pair.padding)) is None:
            return
        rows, words = pair.dense.values.shape
        if (has_row := _find_rows(texts, rows)) is None:
            return
        targets = texts.ids.roll(-1, 1).long()
        counted = texts.real & F.pad(texts.real[:, 1:], (0, 1)) & (targets < words)
        targets, counted = (t[has_row].to(pair.dense.values.device) for t in (targets, counted))
        losses = (self._find_losses(y.values, targets * counted) for y in (pair.slim, pair.dense))
        per_row = torch.stack([counted, *(loss.where(counted, 0) for loss in losses)], 1)
        self.records.append(pair.dense.sum_by_sample(per_row))

    def measure(self, records: list[Tensor]) -> list[Measure]:
        """Return the slim model's perplexity beside the dense one's, if any token was predicted."""
        if not any(record[:, 0].any() for record in records):
            return []
        tokens, slim, dense = torch.cat(records).double().T
        loss = estimate_mean("loss", slim, tokens)
        logs = [loss.value, loss.low, loss.high, float(dense.sum() / tokens.sum())]
        return [Measure("perplexity", *tokens.new_tensor(logs).exp().tolist())]

    def _find_losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-probability that each row of `scores` gives to its target."""
        parts = cache_sized(scores)
        logs = (log_probabilities(part, probabilities=self._probabilities) for part in parts)
        pairs = zip(logs, targets.split([len(part) for part in parts]), strict=True)
        return torch.cat([F.nll_loss(*pair, reduction="none") for pair in pairs])


def _find_rows(texts: Texts, rows: int) -> Tensor | None:
    """Return which positions an output's `rows` belong to, or None if their number fits none."""
    # The rows leave out the padding only if a mask marks it.
    has_row = texts.real if rows < texts.ids.numel() else torch.ones_like(texts.real)
    return has_row if int(has_row.sum()) == rows else None


def _measure_prompts(texts: list[tuple[float, ...]]) -> list[int]:
    """Return the length of the prompt that each text shares with a different one, or 0 if none."""
    lengths = dict.fromkeys(texts, 0)
    # In sorted order, the text that begins most like a given one is next to it.
    for first, second in pairwise(sorted(lengths)):
        shared = sum(takewhile(bool, map(eq, first, second)))
        if TUNING.min_prompt_tokens <= shared < len(first):
            lengths[first], lengths[second] = max(lengths[first], shared), shared
    return [lengths[text] for text in texts]


def _reads_left_to_right(clues: Clues, name: str, axis: int) -> bool:
    """Return whether changing the last token of a text changes no score before that token.

    This is tried on two samples. It is false for a masked language model and for an
    encoder-decoder, whose logits do not predict the next tokens of their input.
    """
    texts = clues.text_format.read(clues.batch, clues.padding)
    if texts is None or clues.first_output.movedim(axis, -1).shape[:-1] != texts.ids.shape:
        return False
    chosen = texts.real.sum(1).argsort(descending=True)[:2]
    last = int(texts.real[chosen[0]].cumsum(0).argmax())
    batch = map_tensors(lambda t: t[chosen] if t.shape[:1] == (len(texts.ids),) else t, clues.batch)

    def find_scores() -> Tensor:
        return zero_masked_entries(main_outputs(clues.run(batch))[name].movedim(axis, -1))

    before, ids = find_scores(), clues.text_format.find_ids(batch)
    assert ids is not None
    others = texts.ids[texts.real & (texts.ids != int(ids[0, last]))]
    ids[0, last] = int(others[0])  # Indexing made a copy, so the user's data stays as it was.
    changes = (find_scores() - before).norm(dim=-1).cpu() * texts.real[chosen]
    own_change, changes[0, last] = float(changes[0, last]), 0
    return float(changes.max()) < rounding_tolerance(clues.run.model) * own_change
