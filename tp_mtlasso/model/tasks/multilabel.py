"""Multi-label classification: an independent yes or no for each label."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from tp_mtlasso.model.metrics.expected_loss import EXPECTED_LOSS, convert_to_loss
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.tally import RowTally, Tally
from tp_mtlasso.model.metrics.tuning import TUNING
from tp_mtlasso.model.tasks.classes import RARE_ANSWERS, TOP_CLASS, Classifier, RareAnswerTally


class MultiLabel(Classifier):
    """A classifier with a sigmoid for each label. It is distilled by the squared error alone."""

    name = "multilabel"
    criteria = (
        EXPECTED_LOSS,
        replace(TOP_CLASS, phrase="agrees on all labels for {value}"),
        RARE_ANSWERS,
    )

    def make_tallies(self) -> list[Tally[Any]]:
        """Return accumulators for the agreement on all labels and for the rare answers."""
        return [RowTally(self._same_labels, min_columns=0), RareAnswerTally(self.tabulate_answers)]

    def _find_loss(self, available: Mapping[str, Measure]) -> Measure | None:
        """Return the expected loss in the share of samples whose labels are all right."""
        agreement = available.get("agreement")
        return None if agreement is None else convert_to_loss(agreement, TUNING.labels_share_lost)

    def _same_labels(self, slim: Tensor, dense: Tensor) -> Tensor:
        """Return whether both models predict exactly the same labels, for each row of scores."""
        return (self.predict_labels(slim) == self.predict_labels(dense)).all(1)
