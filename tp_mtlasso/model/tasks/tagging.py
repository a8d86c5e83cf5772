"""Tagging and segmentation: a class for each token or pixel, most of which are background."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.expected_loss import convert_to_loss
from tp_mtlasso.model.metrics.intervals import Measure, estimate_share
from tp_mtlasso.model.metrics.tally import OutputPair, Tally
from tp_mtlasso.model.metrics.tuning import TUNING
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.outputs.entities import TagScheme
from tp_mtlasso.model.tasks.base import BaseTask
from tp_mtlasso.utils.trees import tensors

_NO_ENTITIES = (
    "The dense model finds no entity in these samples, so they cannot show whether the slim one "
    "still does. Pass data that has some."
)


class Tagging(BaseTask):
    """A tagger or a segmentation model, which is judged by the entities that it finds.

    It refines the output's named task, which may be classes or only a guess: that task supplies
    the loss and the other measures.
    """

    criteria = (
        Criterion("entities", 0.99, 0.9, "finds the dense model's entities with an F1 of {value}"),
    )

    def __init__(self, info: OutputInfo) -> None:
        super().__init__(info)
        assert info.tagging is not None
        self._scheme = info.tagging

    @classmethod
    def applies_to(cls, info: OutputInfo) -> bool:
        """Return whether the output may give a class to each token or pixel."""
        return info.tagging is not None

    def make_tallies(self) -> list[Tally[Any]]:
        """Return an accumulator for the F1 on entities."""
        return [_EntityTally(self._scheme)]

    def choose_measures(
        self, available: Mapping[str, Measure], earlier: tuple[Measure, ...]
    ) -> tuple[Measure, ...]:
        """Return the `earlier` measures with the F1 on entities added, first if it decides."""
        if "no entities" in available and self._scheme.certain:
            # There was nothing to lose, so the interval is all of 0 to 1.
            return (*earlier, Measure("entities", available["no entities"].value, 0.0, 1.0))
        if (entities := available.get("entities")) is None:
            return earlier
        if self._scheme.certain:
            return (convert_to_loss(entities, TUNING.entities_share_lost), entities, *earlier)
        # An output that may hold quantities after all is judged by the lower of its F1 and its R².
        return (entities, *earlier) if entities.value <= earlier[0].value else (*earlier, entities)

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a doubt if the dense model found no entity to compare."""
        is_empty = any(m.name == "entities" and (m.low, m.high) == (0, 1) for m in measures[1:])
        return [_NO_ENTITIES] if is_empty else []


class _EntityTally(Tally[Tensor]):
    """Measures the F1 of the slim model's entities, with the dense model's as the truth."""

    def __init__(self, scheme: TagScheme) -> None:
        super().__init__()
        self._scheme = scheme

    def add(self, pair: OutputPair) -> None:
        """Record each held-out sample's counts of entities, by class."""
        if pair.fitted:
            return
        rows, classes = pair.dense.values.shape
        if (real := self._scheme.find_unpadded(tensors(pair.batch)[0], rows)).any():
            per_row = (pair.slim.values.argmax(1), pair.dense.values.argmax(1), pair.dense.samples)
            slim, dense, samples = (t.cpu()[real] for t in per_row)
            self.records.append(self._scheme.count_entities(slim, dense, samples, classes))

    def measure(self, records: list[Tensor]) -> list[Measure]:
        """Return the F1 on entities, or nothing if no class is a background.

        If the dense model finds none, the measure is named "no entities", and is 1 if the slim
        model finds none either.
        """
        if len({counts.shape[1] for counts in records}) != 1:
            return []
        if (foreground := self._scheme.sum_foreground(torch.cat(records))) is None:
            return []
        shared, slim, dense = foreground.double().T
        if not dense.any():
            return [Measure("no entities", float(not slim.any()), 0.0, 1.0)]
        return [estimate_share("entities", shared, (slim + dense) / 2)]
