"""How far two models agree, in the terms of their task, with an interval of 95%."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.model.columns import rare
from tp_mtlasso.model.columns.entities import Tagging
from tp_mtlasso.model.distance import Distance, Gather
from tp_mtlasso.model.outputs import cache_sized, main_outputs, unmasked
from tp_mtlasso.model.task import Head, Rows, Task
from tp_mtlasso.utils.trees import tensors

_Z = 1.96
_MOST_EMBEDDINGS = 2048
_SAMPLES_PER_NEIGHBOUR = 64  # so that a neighbour is as near in a small set as ten are in 640
_MOST_NEIGHBOURS = 10
_LEAST_EMBEDDING = 8  # columns, for an output of unknown kind to be possibly one
_NO_ENTITIES = (
    "The dense model finds no entity in these samples, so they cannot show whether the slim one "
    "still does. Pass data that has some."
)
# The share of the dense model's answers from which one dominates, and the least that its
# confidence bound may be, so that a few samples of a balanced classifier do not pass by chance.
_DOMINANT, _SURELY_DOMINANT = 0.9, 0.85
_FEW_RARE_ANSWERS = (
    "The dense model gives the same answer for nearly all of these samples, and too few get "
    "another to show whether the slim model keeps the rare answers. Pass more data, or "
    "`validation` samples with more of the rare cases."
)


@dataclass(frozen=True)
class Measure:
    name: str  # such as "agreement", "entities", "kl", "neighbours" or "r2"
    value: float
    low: float
    high: float


class Agreement:
    """Gathers the measures of the output `name`, batch by batch."""

    def __init__(self, task: Task, name: str) -> None:
        self._task, self._name, self._head = task, name, task.head(name)
        self._samples: list[Tensor] = []  # each one's rows, rows that agree, and sum of KL
        self._queries: list[Tensor] = []  # each sample's embedding in the two models
        self._gallery: list[Tensor] = []
        self._finds: list[Tensor] = []  # each sample's counts of entities, by class
        self._answers: list[tuple[bool, Tensor]] = []  # whether fitted, and the table of answers

    def add(self, slim: Any, dense: Any, batch: Any, *, fitted: bool = False) -> None:
        """Samples that were `fitted` are not judged, but may be the neighbours of others."""
        ours, theirs = (
            self._task.rows(self._name, main_outputs(output)[self._name], batch)
            for output in (slim, dense)
        )
        if not len(theirs.values):
            return

        def by_sample(rows: Tensor) -> Tensor:
            sums = rows.new_zeros(int(theirs.samples.max()) + 1, *rows.shape[1:])
            return sums.index_add_(0, theirs.samples, rows).cpu()

        embeddings = self._gallery if fitted else self._queries
        if self._may_embed(theirs.values) and sum(map(len, embeddings)) < _MOST_EMBEDDINGS:
            both = torch.stack([unmasked(ours.values), unmasked(theirs.values)], 1)
            embeddings.append(F.normalize(by_sample(both)[:_MOST_EMBEDDINGS], dim=2))
        if not fitted and (theirs.values.shape[1] > 1 or self._head.kind == "multilabel"):
            parts = zip(cache_sized(ours.values), cache_sized(theirs.values), strict=True)
            self._samples.append(by_sample(torch.cat([self._scores(*part) for part in parts])))
        if not fitted and self._head.tagging is not None:
            self._add_finds(self._head.tagging, ours, theirs, batch)
        if self._head.kind in ("classes", "multilabel") and self._head.tagging is None:
            self._answers.append((fitted, self._count_answers(ours, theirs)))

    def measures(self, distance: Distance, gather: Gather) -> tuple[Measure, ...]:
        """The one that suits the task first. An output of unknown kind gets all that may."""
        parts = zip(
            *gather((self._samples, self._queries, self._gallery, self._finds)), strict=True
        )
        samples, queries, gallery, finds = ([t for own in part for t in own] for part in parts)
        found = {"r2": _r2(distance)}
        if samples:
            rows, agreeing, divergence = torch.cat(samples).double().T
            found |= {"agreement": share_with_interval("agreement", agreeing, rows)}
            found |= {"kl": _mean("kl", divergence, rows)}
        if queries and sum(map(len, queries + gallery)) > 2:
            found["neighbours"] = _neighbours(torch.cat(queries), torch.cat(queries + gallery))
        wanted = {
            "classes": ["agreement"],
            "multilabel": ["agreement"],
            "tokens": ["kl", "agreement"],
            "embeddings": ["neighbours"],
            "regression": ["r2"],
            None: ["r2", "agreement", "neighbours"],
        }[self._head.kind]
        measures = tuple(found[name] for name in wanted if name in found) or (found["r2"],)
        measures += _measure_rare([part for own in gather(self._answers) for part in own])
        if self._head.tagging is None or len({counts.shape[1] for counts in finds}) != 1:
            return measures
        return _with_entities(measures, self._head.tagging, torch.cat(finds))

    def _count_answers(self, ours: Rows, theirs: Rows) -> Tensor:
        if self._head.kind == "classes" and theirs.values.shape[1] > 1:
            return rare.count_classes(ours.values, theirs.values)
        threshold = 0.5 * self._head.probabilities
        return rare.count_labels(ours.values > threshold, theirs.values > threshold, theirs.samples)

    def _add_finds(self, tagging: Tagging, ours: Rows, theirs: Rows, batch: Any) -> None:
        rows, classes = theirs.values.shape
        if (real := tagging.find_real(tensors(batch)[0], rows)).any():
            tags = (ours.values.argmax(1), theirs.values.argmax(1), theirs.samples)
            slim, dense, samples = (t.cpu()[real] for t in tags)
            self._finds.append(tagging.count(slim, dense, samples, classes))

    def _may_embed(self, values: Tensor) -> bool:
        kind = self._head.kind
        return kind == "embeddings" or (kind is None and values.shape[1] >= _LEAST_EMBEDDING)

    def _scores(self, ours: Tensor, theirs: Tensor) -> Tensor:
        if self._head.kind == "multilabel":
            threshold = 0.5 * self._head.probabilities
            agree = ((ours > threshold) == (theirs > threshold)).all(1)
        else:
            agree = ours.argmax(1) == theirs.argmax(1)
        ones = ours.new_ones(len(ours))
        kl = divergences(ours, theirs, self._head) if self._head.kind == "tokens" else 0 * ones
        return torch.stack([ones, agree * ones, kl], 1)


def find_entity_doubts(measures: Sequence[Measure]) -> list[str]:
    """Return a doubt for the verdict if there were too few entities or rare answers to compare."""
    empty = any(m.name == "entities" and (m.low, m.high) == (0, 1) for m in measures[1:])
    close, damaged = rare.RARE_LIMITS
    few = any(m.name == "rare" and m.low < damaged and m.high >= close for m in measures)
    return [_NO_ENTITIES] * empty + [_FEW_RARE_ANSWERS] * few


def _measure_rare(parts: list[tuple[bool, Tensor]]) -> tuple[Measure, ...]:
    """Return the F1 on the dense model's rare answers, if another answer dominates them."""
    judged = [table for fitted, table in parts if not fitted]
    if not judged or len({table.shape[1] for _, table in parts}) > 1:
        return ()
    usual, hits, answers = rare.count_usual(torch.cat([table for _, table in parts]))
    share = share_with_interval("usual", hits, answers)
    if share.value < _DOMINANT or share.low < _SURELY_DOMINANT:
        return ()
    shared, given = rare.count_rare(torch.cat(judged), usual)
    if not given.any():
        return (Measure("rare", 1.0, 0.0, 1.0),)
    return (share_with_interval("rare", shared, given),)


def _with_entities(
    measures: tuple[Measure, ...], tagging: Tagging, counts: Tensor
) -> tuple[Measure, ...]:
    """Add the F1 against the dense model's entities, if one of the classes is a background."""
    if (finds := tagging.without_background(counts)) is None:
        return measures
    shared, ours, theirs = finds.double().T
    if not theirs.any():  # nothing was there to lose, so the interval is all of 0 to 1
        unknown = Measure("entities", float(not ours.any()), 0.0, 1.0)
        return (*measures, unknown) if tagging.certain else measures
    entities = share_with_interval("entities", shared, (ours + theirs) / 2)
    # An output that may hold quantities after all is judged by the lower of its F1 and its R².
    leads = tagging.certain or entities.value <= measures[0].value
    return (entities, *measures) if leads else (*measures, entities)


def divergences(slim: Tensor, dense: Tensor, head: Head) -> Tensor:
    """KL(dense ‖ slim) for each row of scores."""
    ours, theirs = (
        (y.clamp(min=1e-30).log() if head.probabilities else y.clamp(min=-1e30)).log_softmax(1)
        for y in (slim, dense)
    )
    return (theirs.exp() * (theirs - ours)).sum(1)


def _mean(name: str, sums: Tensor, rows: Tensor) -> Measure:
    """Over rows, of which those of one sample are not independent."""
    value, count = float(sums.sum() / rows.sum()), len(rows)
    if count < 2:
        return Measure(name, value, 0.0, math.inf)
    error = float((sums - value * rows).norm() / rows.sum()) * math.sqrt(count / (count - 1))
    margin = (_Z + 2.5 / (count - 1) + 7.5 / (count - 1) ** 2) * error  # near Student's quantile
    return Measure(name, value, max(value - margin, 0.0), value + margin)


def share_with_interval(name: str, hits: Tensor, rows: Tensor) -> Measure:
    """Return the share of hits, with Wilson's interval or the samples' own if that is wider.

    `hits` and `rows` hold one count for each sample.
    """
    mean, spread = _mean(name, hits, rows), _Z**2 / float(rows.sum())
    centre = (mean.value + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * (mean.value * (1 - mean.value) + spread / 4)) / (1 + spread)
    low, high = centre - margin, centre + margin
    if rows.max() > 1:
        low, high = min(low, mean.low), max(high, mean.high)
    return Measure(name, mean.value, max(min(low, mean.value), 0), min(max(high, mean.value), 1))


def _neighbours(queries: Tensor, everything: Tensor) -> Measure:
    """The share of each query's nearest neighbours, by cosine, that the slim model keeps."""
    count = min(max(round(len(everything) / _SAMPLES_PER_NEIGHBOUR), 1), _MOST_NEIGHBOURS)
    ours, theirs = (
        (queries[:, model] @ everything[:, model].T).fill_diagonal_(-2) for model in (0, 1)
    )
    # By similarity and not by index, since copies of one sample tie.
    least = theirs.topk(count).values[:, -1:] - 1e-6
    kept = (theirs.gather(1, ours.topk(count).indices) >= least).sum(1).double()
    return share_with_interval("neighbours", kept, torch.full_like(kept, count))


def _r2(distance: Distance) -> Measure:
    unexplained = distance.signal_error**2
    factor = math.exp(_Z * math.sqrt(2 / distance.carriers))
    return Measure("r2", 1 - unexplained, 1 - unexplained * factor, 1 - unexplained / factor)
