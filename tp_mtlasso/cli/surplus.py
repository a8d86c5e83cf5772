"""The part of --data that is read only for recovery to train on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tp_mtlasso.api.labels.fingerprints import fingerprint_sample
from tp_mtlasso.api.labels.splitting import drop_related
from tp_mtlasso.cli.common import print_status, samples_of
from tp_mtlasso.cli.ranks import Team
from tp_mtlasso.data.overflow.drawing import measure_load
from tp_mtlasso.data.tuning import TUNING as DATA_TUNING
from tp_mtlasso.io.sources.inputs.base import Example, Inputs


@dataclass
class Surplus:
    """The examples that follow those which were read for fitting and judging.

    Attributes:
        examples: The rest of the stream of data.
        limit: The most examples to read, which is about as many as recovery has time for.
        judging: The examples that guide the search or judge its result. Nothing like them trains.
        fingerprints: The hash of each sample that has been handed out so far, to any rank.
    """

    examples: Iterator[Example]
    limit: int
    judging: list[Example]
    fingerprints: set[str] = field(default_factory=set)

    def iterate_batches(self, inputs: Inputs, team: Team) -> Iterator[Any]:
        """Yield this rank's batches, holding only a part of the data at a time."""
        count = 0
        for part in self._iterate_parts():
            samples = samples_of(drop_related(part, self.judging))
            self.fingerprints.update(map(fingerprint_sample, samples))
            count += len(samples)
            if share := team.take_share(samples):
                yield from inputs.batch(share)
        if count:
            is_cut_short = next(self.examples, None) is not None
            advice = ". With more --minutes it would use more of the data" * is_cut_short
            print_status(f"Read {count:,} more samples for recovery{advice}")

    def _iterate_parts(self) -> Iterator[list[Example]]:
        """Yield up to `limit` examples, in lists that are small enough to hold."""
        part, load = [], 0.0
        for _, example in zip(range(self.limit), self.examples, strict=False):
            part.append(example)
            load += measure_load(example.sample, DATA_TUNING.resident_bytes)
            if load >= DATA_TUNING.buffer_load:
                yield part
                part, load = [], 0.0
        if part:
            yield part
