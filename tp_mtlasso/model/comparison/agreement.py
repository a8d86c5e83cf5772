"""How far two models agree on one output, in the terms of that output's task."""

from dataclasses import replace
from typing import Any

import torch

from tp_mtlasso.model.comparison.distance import Distance, Gather
from tp_mtlasso.model.metrics.intervals import Measure, estimate_r2
from tp_mtlasso.model.metrics.tally import OutputPair
from tp_mtlasso.model.outputs.description import OutputRows
from tp_mtlasso.model.outputs.tensors import main_outputs
from tp_mtlasso.model.tasks.registry import find_tasks
from tp_mtlasso.model.tasks.schema import OutputSchema

__all__ = ["Agreement", "Measure"]


class Agreement:
    """Accumulates the task's measures of one output, batch by batch."""

    def __init__(self, schema: OutputSchema, name: str) -> None:
        """Start measuring the output called `name`, which `schema` describes."""
        self._schema, self._name = schema, name
        self._tasks = find_tasks(schema.describe(name))
        self._tallies = [tally for task in self._tasks for tally in task.make_tallies()]

    def add(self, slim: Any, dense: Any, batch: Any, *, fitted: bool = False) -> None:
        """Take in all that the slim and the dense model return for one batch.

        Samples that were `fitted` are not judged, but may be the neighbours of others.
        """
        slim_rows, dense_rows = self._to_rows(slim, batch), self._to_rows(dense, batch)
        if len(dense_rows.values):
            for tally in self._tallies:
                tally.add(OutputPair(slim_rows, dense_rows, batch, self._schema.padding, fitted))

    def needs(self, batch: Any) -> bool:
        """Return whether the held-out samples so far need this fitted batch as their context."""
        return any(tally.needs(batch, self._schema.padding) for tally in self._tallies)

    def measures(self, distance: Distance, gather: Gather) -> tuple[Measure, ...]:
        """Return the task's measures over all batches, with the one that decides the grade first.

        Args:
            distance: The errors on the same held-out samples, from which R² follows.
            gather: Returns a list with every process's value of its argument.
        """
        available = {"r2": estimate_r2(distance.signal_error, distance.effective_samples)}
        by_process = gather([tally.records for tally in self._tallies])
        for tally, *parts in zip(self._tallies, *by_process, strict=True):
            records = [record for part in parts for record in part]
            available |= {measure.name: measure for measure in tally.measure(records)}
        chosen: tuple[Measure, ...] = ()
        for task in self._tasks:
            chosen = task.choose_measures(available, chosen)
        return chosen

    def _to_rows(self, output: Any, batch: Any) -> OutputRows:
        """Return the judged output as rows, side by side with any that are joined to it."""
        names, outputs = self._schema.describe(self._name).joined, main_outputs(output)
        if not names:
            return self._schema.to_rows(self._name, outputs[self._name], batch)
        parts = [self._schema.to_rows(name, outputs[name], batch) for name in names]
        return replace(parts[0], values=torch.cat([part.values for part in parts], 1))
