"""The fallback for an output whose task nothing shows."""

from typing import Any

from tp_mtlasso.model.metrics.tally import RowTally, Tally, same_top_class
from tp_mtlasso.model.tasks.base import R2, BaseTask
from tp_mtlasso.model.tasks.classes import TOP_CLASS
from tp_mtlasso.model.tasks.embeddings import NEIGHBOURS, NeighbourTally

_MIN_EMBEDDING_COLUMNS = 8  # An output with fewer columns is unlikely to be an embedding.


class Unknown(BaseTask):
    """An output of unknown meaning, which is graded by R² and gets any measure that may suit."""

    name = None
    criteria = (R2, TOP_CLASS, NEIGHBOURS)
    judges_each_column = True

    def make_tallies(self) -> list[Tally[Any]]:
        """Return accumulators for the top-1 agreement and for the nearest neighbours."""
        return [RowTally(same_top_class), NeighbourTally(_MIN_EMBEDDING_COLUMNS)]
