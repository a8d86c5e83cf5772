"""Accumulators that turn two models' outputs into measures, batch by batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tp_mtlasso.model.metrics.intervals import Measure, estimate_mean, estimate_share
from tp_mtlasso.model.outputs.description import OutputRows
from tp_mtlasso.model.outputs.tensors import cache_sized
from tp_mtlasso.model.padding import Padding

Record = TypeVar("Record")
# Takes the slim and the dense values as rows × columns, and returns one value for each row.
RowFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class OutputPair:
    """One output of the slim and of the dense model on one batch.

    Attributes:
        padding: The masks that mark the padding in `batch`.
        fitted: Whether the slim model was fitted on the batch. Such samples are never judged, but
            may serve as context, such as the neighbours of held-out ones.
    """

    slim: OutputRows
    dense: OutputRows
    batch: Any
    padding: Padding
    fitted: bool


class Tally(ABC, Generic[Record]):
    """An accumulator that keeps a small record of each batch, and computes measures from them.

    Attributes:
        records: This process's records, which must be picklable and on the CPU.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []

    @abstractmethod
    def add(self, pair: OutputPair) -> None:
        """Append to `records` whatever the measures need of one batch."""

    def needs(self, batch: Any, padding: Padding) -> bool:
        """Return whether the held-out samples so far need this fitted batch as their context."""
        return False

    @abstractmethod
    def measure(self, records: list[Record]) -> list[Measure]:
        """Return the measures that the records of all processes allow, which may be none."""


class RowTally(Tally[Tensor]):
    """Measures the share of rows on which two models agree, and optionally their KL divergence."""

    def __init__(self, agree: RowFn, divergence: RowFn | None = None, min_columns: int = 2) -> None:
        """Take the functions that compare rows. Outputs with under `min_columns` are skipped."""
        super().__init__()
        self._agree, self._divergence, self._min_columns = agree, divergence, min_columns

    def add(self, pair: OutputPair) -> None:
        """Record each held-out sample's rows, agreeing rows and summed divergence."""
        if pair.fitted or pair.dense.values.shape[1] < self._min_columns:
            return
        parts = zip(cache_sized(pair.slim.values), cache_sized(pair.dense.values), strict=True)
        per_row = torch.cat([self._compare_rows(*part) for part in parts])
        self.records.append(pair.dense.sum_by_sample(per_row))

    def measure(self, records: list[Tensor]) -> list[Measure]:
        """Return the share of rows that agree, and the mean KL divergence if it was asked for."""
        if not records:
            return []
        rows, agreeing, divergence = torch.cat(records).double().T
        measures = [estimate_share("agreement", agreeing, rows)]
        if self._divergence is not None:
            measures.append(estimate_mean("kl", divergence, rows))
        return measures

    def _compare_rows(self, slim: Tensor, dense: Tensor) -> Tensor:
        """Return rows × 3: a one, whether the models agree, and their divergence or zero."""
        ones = slim.new_ones(len(slim))
        divergence = 0 * ones if self._divergence is None else self._divergence(slim, dense)
        return torch.stack([ones, self._agree(slim, dense) * ones, divergence], 1)


def same_top_class(slim: Tensor, dense: Tensor) -> Tensor:
    """Return whether two tables of scores have their largest in the same column, for each row."""
    return slim.argmax(1) == dense.argmax(1)


def log_probabilities(scores: Tensor, *, probabilities: bool) -> Tensor:
    """Return finite log-probabilities for each row of logits, or of `probabilities`."""
    logits = scores.clamp(min=1e-30).log() if probabilities else scores.clamp(min=-1e30)
    return logits.log_softmax(1)


def kl_divergences(slim: Tensor, dense: Tensor, *, probabilities: bool) -> Tensor:
    """Return KL(dense ‖ slim) for each row of logits, or of `probabilities`."""
    log_slim, log_dense = (log_probabilities(y, probabilities=probabilities) for y in (slim, dense))
    return (log_dense.exp() * (log_dense - log_slim)).sum(1)
