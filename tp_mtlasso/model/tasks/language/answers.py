"""Extractive question answering: scores for where in a context the answer starts and ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.expected_loss import EXPECTED_LOSS, LossTally
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.sequences import Tokens, measure_identical, measure_token_f1
from tp_mtlasso.model.metrics.tally import OutputPair, Tally, kl_divergences
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows
from tp_mtlasso.model.outputs.tensors import centre_rows, masked_entries
from tp_mtlasso.model.outputs.texts import TextFormat, Texts
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.base import BaseTask, Clues
from tp_mtlasso.model.tasks.language.tuning import TUNING

_NO_ANSWERS = (
    "Neither model finds an answer in these samples, so they cannot show whether the answers are "
    "kept. Pass questions that their contexts answer."
)


class Answers(BaseTask):
    """A model that marks the answer in a context, which is judged by the answers that it keeps.

    The start logits and the end logits are each a softmax over a sample's positions.
    """

    name = "answers"
    criteria = (
        EXPECTED_LOSS,
        Criterion("answers", 0.96, 0.85, "keeps the dense model's answers with an F1 of {value}"),
        Criterion("exact", 0.94, 0.75, "gives exactly the same answer for {value}", ".1%"),
    )
    graded_by_signal = False  # Nearly all logits are for positions that are never the answer.
    squared_error_weight = TUNING.wide_softmax_squares_weight

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Return whether the model names its outputs as start and end logits."""
        return _are_span_logits(clues, _find_named_logits(clues))

    @classmethod
    def describe_outputs(
        cls, clues: Clues, described: Mapping[str, OutputInfo]
    ) -> dict[str, OutputInfo]:
        """Describe the start and end logits, which are the first two outputs unless named so."""
        unnamed = [name for name, y in clues.outputs.items() if y.dim()]  # A loss may come first.
        names = _find_named_logits(clues) or tuple(unnamed[:2])
        if not _are_span_logits(clues, names):
            raise ArgumentError(
                "A model that answers questions must return start and end logits, each of shape "
                f"(samples, positions), but this one returns {clues.describe_shapes()}. Pass a "
                "`forward_fn` that returns those two. Or choose another `task`."
            )
        info = OutputInfo(cls.name, centred=True, text_format=clues.text_format, joined=names)
        return {next(iter(described)): OutputInfo()} | dict.fromkeys(names, info)

    def to_rows(self, name: str, y: Tensor, batch: Any, padding: Padding) -> OutputRows:
        """Return a row for each sample and a column for each position, with −∞ at padding.

        Rows are centred here, so that their values do not depend on the amount of padding.
        """
        rows = OutputRows.of(y, -1, None)
        real = _read_texts(self.info.text_format, rows.values, batch, padding).real.to(y.device)
        if (masked := masked_entries(rows.values.detach().where(real, 0))) is not None:
            real = real & ~masked
        centred = centre_rows(rows.values.where(real, 0), real)
        return OutputRows(centred.where(real, -math.inf), rows.samples, 1)

    def make_tallies(self) -> list[Tally[Any]]:
        """Return accumulators for the expected loss, and for both models' answers."""
        return [_SpanLossTally(self.info.text_format), _AnswerTally(self.info.text_format)]

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a doubt if there was no answer to compare."""
        return [_NO_ANSWERS] if any(m.name == "answers" and m.is_vacuous for m in measures) else []

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the KL divergence between the distributions over positions, summed over rows."""
        return kl_divergences(slim / temperature, dense / temperature, probabilities=False).sum()


class _SpanLossTally(LossTally):
    """Measures the expected loss, over the positions at which an answer can start and end."""

    def __init__(self, text_format: TextFormat | None) -> None:
        super().__init__(choices=2)
        self._text_format = text_format

    def add(self, pair: OutputPair) -> None:
        """Record the batch, with −∞ for all logits but those of the context and the first token."""
        start = pair.dense.values.cpu().chunk(2, 1)[0]
        texts = _read_texts(self._text_format, start, pair.batch, pair.padding)
        possible = _find_context(texts).scatter(1, _find_first_token(texts), True).repeat(1, 2)
        slim, dense = (
            replace(rows, values=rows.values.cpu().where(possible, -math.inf))
            for rows in (pair.slim, pair.dense)
        )
        super().add(replace(pair, slim=slim, dense=dense))


class _AnswerTally(Tally[tuple[Tokens, Tokens]]):
    """Measures the slim model's answers, with the dense model's as the truth."""

    def __init__(self, text_format: TextFormat | None) -> None:
        super().__init__()
        self._text_format = text_format

    def add(self, pair: OutputPair) -> None:
        """Record both models' answers to each held-out question that either of them answers."""
        if pair.fitted:
            return
        slim, dense = pair.slim.values.cpu(), pair.dense.values.cpu()
        texts = _read_texts(self._text_format, dense.chunk(2, 1)[0], pair.batch, pair.padding)
        answers = zip(_find_answers(slim, texts), _find_answers(dense, texts), strict=True)
        self.records += filter(any, answers)

    def measure(self, records: list[tuple[Tokens, Tokens]]) -> list[Measure]:
        """Return the F1 between the answers' tokens, and the share of answers that are the same."""
        return [measure_token_f1("answers", records), measure_identical("exact", records)]


def find_best_spans(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the score, the first position and the length of each sample's best span.

    `start` and `end` are logits of shape (samples, positions), with −∞ where no answer may lie.
    """
    width = TUNING.max_answer_tokens
    ends = F.pad(end, (0, width - 1), value=-math.inf).unfold(1, width, 1)
    scores, spans = (start[..., None] + ends).flatten(1).max(1)
    return scores, spans // width, spans % width + 1


def _find_answers(logits: Tensor, texts: Texts) -> list[Tokens]:
    """Return the tokens of each sample's best span inside its context, which is its second text.

    `logits` has the start and the end logits side by side. A sample with only one text is all
    context. In a pair, a model says that there is no answer by scoring the first token above every
    span, as in SQuAD 2, and its answer is then empty.
    """
    start, end = logits.chunk(2, 1)
    is_pair, context = texts.second.any(1, keepdim=True), _find_context(texts)
    scores, starts, lengths = find_best_spans(*(y.where(context, -math.inf) for y in (start, end)))
    first_token = _find_first_token(texts)
    abstains = (is_pair & ((start + end).gather(1, first_token) > scores[:, None])).flatten()
    lengths = lengths * ~abstains
    return [ids[i : i + n].tolist() for ids, i, n in zip(texts.ids, starts, lengths, strict=True)]


def _find_context(texts: Texts) -> Tensor:
    """Return the mask of each sample's second text, or of its only one."""
    return texts.second.where(texts.second.any(1, keepdim=True), texts.real)


def _find_first_token(texts: Texts) -> Tensor:
    """Return the position of each sample's first real token, as samples × 1."""
    return texts.real.int().argmax(1, keepdim=True)


def _read_texts(text_format: TextFormat | None, y: Tensor, batch: Any, padding: Padding) -> Texts:
    """Return the texts that the logits `y` score. Without tokens, each position counts as one."""
    texts = None if text_format is None else text_format.read(batch, padding)
    if texts is not None and texts.ids.shape == y.shape:
        return texts
    masks = (real.cpu() for _, real in padding.real_positions(batch) if real.shape == y.shape)
    real = next(masks, torch.ones(y.shape, dtype=torch.bool, device="cpu"))
    positions = torch.arange(y.shape[1], device="cpu").expand(y.shape)
    return Texts(positions, real, torch.zeros_like(real))


def _find_named_logits(clues: Clues) -> tuple[str, ...]:
    """Return the names of the outputs that are called start and end logits, in that order."""
    endings = ("start_logits", "end_logits")
    return tuple(name for ending in endings for name in clues.outputs if name.endswith(ending))


def _are_span_logits(clues: Clues, names: Sequence[str]) -> bool:
    """Return whether `names` are two matrices of one shape, which the output error measures."""
    shapes = [clues.outputs[name].shape for name in names]
    is_matched = len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0]) == 2
    return is_matched and "logits" not in clues.outputs
