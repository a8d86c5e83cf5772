"""Embeddings: vectors that are compared with each other by their cosine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure, estimate_share
from tp_mtlasso.model.metrics.tally import OutputPair, Tally
from tp_mtlasso.model.outputs.tensors import zero_masked_entries
from tp_mtlasso.model.tasks.base import BaseTask

# All queries share one gallery, whose luck their standard error leaves out. Hence the wide margin.
NEIGHBOURS = Criterion(
    "neighbours", 0.9, 0.7, "keeps {value} of the nearest neighbours", ".1%", search_margin=3.0
)

_MAX_EMBEDDINGS = 2048  # A process stops collecting held-out or fitted ones at this many.
_MAX_NEIGHBOURS = 10
# A smaller set gets fewer neighbours, so that they are as near as ten are among 640 samples.
_SAMPLES_PER_NEIGHBOUR = 64


class Embeddings(BaseTask):
    """An embedding model, which is judged by the nearest neighbours that each sample keeps."""

    name = "embeddings"
    criteria = (NEIGHBOURS,)

    def make_tallies(self) -> list[Tally[Any]]:
        """Return an accumulator for the nearest neighbours."""
        return [NeighbourTally()]


class NeighbourTally(Tally[tuple[bool, Tensor]]):
    """Measures the share of each held-out sample's nearest neighbours that the slim model keeps."""

    def __init__(self, min_columns: int = 0) -> None:
        """Start an empty tally, which skips outputs with fewer than `min_columns` columns."""
        super().__init__()
        self._min_columns = min_columns
        self._collected = {False: 0, True: 0}  # The held-out and the fitted embeddings so far.

    def add(self, pair: OutputPair) -> None:
        """Record whether the batch was fitted, and each sample's unit embedding in both models.

        The embeddings are samples × 2 × columns, the slim model's first. Positions are pooled.
        """
        is_full = self._collected[pair.fitted] >= _MAX_EMBEDDINGS
        if pair.dense.values.shape[1] < self._min_columns or is_full:
            return
        both = torch.stack(
            [zero_masked_entries(pair.slim.values), zero_masked_entries(pair.dense.values)], 1
        )
        pooled = pair.dense.sum_by_sample(both)[:_MAX_EMBEDDINGS]
        self.records.append((pair.fitted, F.normalize(pooled, dim=2)))
        self._collected[pair.fitted] += len(pooled)

    def measure(self, records: list[tuple[bool, Tensor]]) -> list[Measure]:
        """Return the share of neighbours kept, or nothing if there are under three samples."""
        queries = [vectors for fitted, vectors in records if not fitted]
        gallery = queries + [vectors for fitted, vectors in records if fitted]
        if not queries or sum(map(len, gallery)) <= 2:
            return []
        return [_measure_neighbours(torch.cat(queries), torch.cat(gallery))]


def _measure_neighbours(queries: Tensor, gallery: Tensor) -> Measure:
    """Return the share of each query's nearest neighbours, by cosine, that the slim model keeps.

    Both tensors are samples × 2 × columns, and `gallery` begins with the queries.
    """
    count = min(max(round(len(gallery) / _SAMPLES_PER_NEIGHBOUR), 1), _MAX_NEIGHBOURS)
    slim, dense = ((queries[:, model] @ gallery[:, model].T).fill_diagonal_(-2) for model in (0, 1))
    # Neighbours are matched by similarity and not by index, since copies of one sample tie.
    threshold = dense.topk(count).values[:, -1:] - 1e-6
    kept = (dense.gather(1, slim.topk(count).indices) >= threshold).sum(1).double()
    return estimate_share("neighbours", kept, torch.full_like(kept, count))
