"""Multi-label classification: an independent yes or no for each label."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tp_mtlasso.model.metrics.tally import RowTally, Tally
from tp_mtlasso.model.tasks.classes import RARE_ANSWERS, TOP_CLASS, Classifier, RareAnswerTally


class MultiLabel(Classifier):
    """A classifier with a sigmoid for each label. It is distilled by the squared error alone."""

    name = "multilabel"
    criteria = (replace(TOP_CLASS, phrase="agrees on all labels for {value}"), RARE_ANSWERS)

    def make_tallies(self) -> list[Tally[Any]]:
        """Return accumulators for the agreement on all labels and for the rare answers."""
        return [RowTally(self._same_labels, min_columns=0), RareAnswerTally(self.tabulate_answers)]

    def _same_labels(self, slim: Tensor, dense: Tensor) -> Tensor:
        """Return whether both models predict exactly the same labels, for each row of scores."""
        return (self.predict_labels(slim) == self.predict_labels(dense)).all(1)
