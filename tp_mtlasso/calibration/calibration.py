"""What every sweep over the calibration data shares: samples, schedule, memory and weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from tqdm.auto import tqdm

from tp_mtlasso.calibration.influence import Influence, measure_influence
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.memory.plan import MemoryPlan
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.task import Task
from tp_mtlasso.replacement.stand_ins import Bypasses
from tp_mtlasso.sequential.schedule import Schedule

T = TypeVar("T")


@dataclass(frozen=True)
class Calibration:
    """All that is needed to pose a site's regression."""

    run: Runner
    task: Task
    samples: Samples
    schedule: Schedule
    memory: MemoryPlan
    processes: Processes
    seed: int
    shows_progress: bool
    influence: Mapping[str, Influence] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    bypassed: Bypasses = field(default_factory=dict)  # by the student

    @cached_property
    def weighted(self) -> Calibration:
        """The same with samples and channels weighed by their influence, measured at first use."""
        batches = self.progress(self.samples.fit + self.samples.validation, "Weighing")
        sites, parts_of = self.schedule.sites(self.schedule.stops), self.memory.backward_parts
        influence = measure_influence(
            self.run,
            self.task,
            sites,
            batches,
            self.seed,
            self.processes,
            parts_of,
            first=self.samples.first,
            share=self.samples.volumes[0] / self.samples.total_volumes[0],
        )
        if not influence:
            self.warnings.append(
                "The model's backward pass fails, as it does after some in-place operations, so "
                "all samples and channels count alike. The output error holds, but could be lower."
            )
        return replace(self, influence=influence)

    def progress(self, items: Collection[T], what: str) -> Iterator[T]:
        """A bar on a terminal or in a notebook, once the work has taken two seconds."""
        hidden = None if self.shows_progress else True
        with tqdm(items, desc=what, delay=2, leave=False, disable=hidden) as bar:
            yield from bar

    def fewest_held_out_rows(self) -> int:
        """At any site: the number of validation samples, unless every layer sees positions."""
        rows = min(stop.rows for stop in self.schedule.stops.values())
        return round(rows * self.samples.total_volumes[1])
