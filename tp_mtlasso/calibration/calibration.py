"""The data and settings that every pass over the calibration samples shares."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from tqdm.auto import tqdm

from tp_mtlasso.calibration.influence import Influence, measure_influence
from tp_mtlasso.calibration.memory.plan import MemoryPlan
from tp_mtlasso.calibration.progress import report_progress
from tp_mtlasso.calibration.sequential.schedule import Schedule
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.replacement.stand_ins import Bypasses
from tp_mtlasso.model.tasks.schema import OutputSchema

T = TypeVar("T")


@dataclass(frozen=True)
class Calibration:
    """Everything that is needed to gather the regression statistics of a model's layers.

    A *site* is one linear or convolutional layer, seen as a regression.

    Attributes:
        run: The callable that runs the model on a batch.
        schema: What the model's outputs are, and how they are compared.
        samples: The fitted and the held-out batches.
        schedule: The sites, in the order in which a forward pass reaches them.
        memory: How the memory limit is shared out.
        processes: The processes of a distributed run, or the only one.
        seed: The seed of every random choice.
        shows_progress: Whether long stages may show their progress.
        influence: How much each site's samples and channels affect the output, by the site's name.
            It is empty except in `weighted`, and then all count equally.
        warnings: Messages for the report. Copies of this object share the list.
        bypassed: The modules or channels that the slim model's passes skip.
    """

    run: Runner
    schema: OutputSchema
    samples: Samples
    schedule: Schedule
    memory: MemoryPlan
    processes: Processes
    seed: int
    shows_progress: bool
    influence: Mapping[str, Influence] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    bypassed: Bypasses = field(default_factory=dict)

    @cached_property
    def weighted(self) -> Calibration:
        """A copy in which samples and channels are weighted by their influence on the output.

        The influence is measured on first use, with backward passes over the samples.
        """
        batches = self.track_progress(self.samples.fit + self.samples.validation, "Weighing")
        sites = self.schedule.sites(self.schedule.stops)
        influence = measure_influence(
            self.run,
            self.schema,
            sites,
            batches,
            self.seed,
            self.processes,
            self.memory.backward_parts,
            first=self.samples.first,
            share=self.samples.volumes[0] / self.samples.total_volumes[0],
            correlated=True,
        )
        if not influence:
            self.warnings.append(
                "The model's backward pass fails, as it does after some in-place operations, so "
                "all samples and channels count equally. The reported output error is still "
                "correct, but a lower one may be possible."
            )
        return replace(self, influence=influence)

    def track_progress(self, items: Collection[T], stage: str) -> Iterator[T]:
        """Yield `items`, and show the progress through them under the name `stage`.

        A terminal or a notebook gets a bar once the work has taken two seconds. Elsewhere nothing
        is shown, except that the command prints plain lines.
        """
        if not self.shows_progress:
            yield from items
            return
        tracked = report_progress(items, stage)
        with tqdm(tracked, stage, len(items), delay=2, leave=False, disable=None) as bar:
            yield from bar

    def fewest_held_out_rows(self) -> int:
        """Return the smallest number of held-out regression rows that any layer gets.

        That is the number of held-out samples, unless every layer has a row per token or pixel.
        """
        rows = min(stop.rows for stop in self.schedule.stops.values())
        return round(rows * self.samples.total_volumes[1])
