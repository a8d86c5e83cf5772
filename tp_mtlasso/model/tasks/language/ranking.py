"""Reranking and similarity: one score for a pair of texts, of which only the order counts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.libraries.transformers import configs_of
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure, estimate_rank_correlation, estimate_share
from tp_mtlasso.model.metrics.tally import OutputPair, Tally
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.outputs.texts import TextFormat
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.base import BaseTask, Clues
from tp_mtlasso.model.tasks.language.tuning import TUNING

_ORDER = Criterion(
    "order", 0.99, 0.95, "keeps {value} of the order of a query's candidates", ".1%", power=2
)
_BEST = Criterion(
    "mrr",
    0.98,
    0.9,
    "gives the dense model's best candidate a mean reciprocal rank of {value}",
    max_width=0.0,  # Among a few queries, two near ties must not count as damage.
)
_SPEARMAN = Criterion(
    "spearman", 0.99, 0.9, "follows the dense scores with a rank correlation of {value}", power=2
)

_Query = tuple[int, ...] | None  # the tokens of a pair's first text, if they can be told apart


class Ranking(BaseTask):
    """A model that scores pairs, which is judged by the order of the scores.

    Where samples share their first text, the query, only the order within each query counts.
    """

    name = "ranking"
    criteria = (_ORDER, _BEST, _SPEARMAN)

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Return whether a transformers classifier with one label is given pairs of texts."""
        configs = configs_of(clues.run.model)
        has_one_label = any(getattr(config, "num_labels", None) == 1 for config in configs)
        if not has_one_label or not _is_one_score(clues.first_output):
            return False
        texts = clues.text_format.read(clues.batch, clues.padding)
        return texts is not None and texts.are_pairs and len(texts.ids) == len(clues.first_output)

    @classmethod
    def describe_outputs(
        cls, clues: Clues, described: Mapping[str, OutputInfo]
    ) -> dict[str, OutputInfo]:
        """Describe the first output, which must be one score for each sample."""
        if not _is_one_score(clues.first_output):
            raise ArgumentError(
                "A model that ranks must return one score for each sample, but this one returns "
                f"{clues.describe_shapes()}. Pass a `forward_fn` that returns the score. Or choose "
                "another `task`."
            )
        return {next(iter(described)): OutputInfo(cls.name, text_format=clues.text_format)}

    def make_tallies(self) -> list[Tally[Any]]:
        """Return an accumulator for both models' scores."""
        return [_OrderTally(self.info.text_format or TextFormat())]

    def choose_measures(
        self, available: Mapping[str, Measure], earlier: tuple[Measure, ...]
    ) -> tuple[Measure, ...]:
        """Return the measures of the order, the one with the worst grade first."""
        criteria = [criterion for criterion in self.criteria if criterion.name in available]
        criteria.sort(key=lambda criterion: -criterion.severity(available[criterion.name]))
        return tuple(available[criterion.name] for criterion in criteria) or (available["r2"],)


class _Candidate(NamedTuple):
    """One sample's query, and its score in both models."""

    query: _Query
    slim: float
    dense: float
    held_out: bool


class _OrderTally(Tally[_Candidate]):
    """Measures how well the order of the held-out samples' scores is kept."""

    def __init__(self, text_format: TextFormat) -> None:
        super().__init__()
        self._text_format = text_format
        self._held_out_queries: set[_Query] = set()

    def add(self, pair: OutputPair) -> None:
        """Record each sample, since a fitted one may be the rival of a held-out one."""
        slim, dense = (rows.values.flatten().tolist() for rows in (pair.slim, pair.dense))
        queries = self._read_queries(pair.batch, pair.padding)
        if len(queries) != len(dense):
            queries = [None] * len(dense)
        rows = zip(queries, slim, dense, strict=True)
        self.records += (_Candidate(*row, held_out=not pair.fitted) for row in rows)
        if not pair.fitted:
            self._held_out_queries |= set(queries) - {None}

    def needs(self, batch: Any, padding: Padding) -> bool:
        """Return whether a fitted batch has a candidate for the query of a held-out sample."""
        return not self._held_out_queries.isdisjoint(self._read_queries(batch, padding))

    def measure(self, records: list[_Candidate]) -> list[Measure]:
        """Return the measures within queries if most are shared, or else the rank correlation."""
        by_query: dict[_Query, list[_Candidate]] = defaultdict(list)
        for candidate in records:
            by_query[candidate.query].append(candidate)
        contests = [
            _to_columns(group)
            for query, group in by_query.items()
            if query and any(c.held_out for c in group) and len({c.dense for c in group}) > 1
        ]
        held_out = [candidate for candidate in records if candidate.held_out]
        with_rivals = sum(int(is_held_out.sum()) for *_, is_held_out in contests)
        if contests and with_rivals >= TUNING.min_share_with_rivals * len(held_out):
            return [_measure_order(contests, with_rivals), *_measure_best_candidates(contests)]
        if len({candidate.dense for candidate in held_out}) < 2:
            return []
        slim, dense, _ = _to_columns(held_out)
        return [estimate_rank_correlation("spearman", slim, dense)]

    def _read_queries(self, batch: Any, padding: Padding) -> list[_Query]:
        """Return each sample's query, or an empty list if the batch holds no tokens."""
        texts = self._text_format.read(batch, padding)
        return [] if texts is None else texts.first_texts()


# The slim scores, the dense scores, and which of them are held out.
_Columns = tuple[Tensor, Tensor, Tensor]


def _to_columns(candidates: Sequence[_Candidate]) -> _Columns:
    """Return the scores of some candidates, and which of them are held out, as tensors."""
    table = torch.tensor([c[1:] for c in candidates], dtype=torch.double, device="cpu")
    return table[:, 0], table[:, 1], table[:, 2].bool()


def _measure_order(contests: Sequence[_Columns], samples: int) -> Measure:
    """Return the share of the pairs of one query's candidates that stay in the same order.

    A pair counts if either candidate is held out, and weighs as much as its dense scores differ.
    A reranker gives all irrelevant candidates nearly one score, and their order means nothing.
    The interval takes all the weight to be worth as many trials as there are held-out `samples`.
    """
    sums = []
    for slim, dense, held_out in contests:
        gaps = (dense[:, None] - dense).clamp(min=0) * (held_out[:, None] | held_out)
        sums.append(torch.stack([gaps[slim[:, None] > slim].sum(), gaps.sum()]))
    kept, total = torch.stack(sums).T
    scale = samples / total.sum()
    return estimate_share("order", kept * scale, total * scale)


def _measure_best_candidates(contests: Sequence[_Columns]) -> list[Measure]:
    """Return the slim model's mean reciprocal rank of each query's best candidate by the dense one.

    Only queries whose best candidate is held out count, and without any the result is empty. A tie
    with a worse candidate counts against the slim model.
    """
    ranks = []
    for slim, dense, held_out in contests:
        is_best = dense == dense.max()
        if held_out[is_best].all():
            ranks.append(1 + (~(slim[~is_best] < slim[is_best].max())).sum())
    if not ranks:
        return []
    reciprocals = 1 / torch.stack(ranks).double()
    return [estimate_share("mrr", reciprocals, torch.ones_like(reciprocals))]


def _is_one_score(y: Tensor) -> bool:
    """Return whether an output has one real number for each sample."""
    return y.dim() > 0 and y.numel() == len(y) and not y.is_complex()
