"""Drawing a fair sample from spooled data into memory, and reading the rest a buffer at a time."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tp_mtlasso.data.overflow.spool import Spool
from tp_mtlasso.data.pieces import Piece, count_samples, group_by_kind, join_pieces
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.utils.trees import tensors

Split = Callable[[list[Any]], list[Piece]]  # This takes batches apart into their samples.


class SpooledBatches(Spool):
    """The user's batches on disk.

    Attributes:
        samples: The number of samples in all the batches.
        loads: How many times the batches would fill the memory that is allowed for data.
    """

    def __init__(self) -> None:
        super().__init__()
        self.samples, self.loads = 0, 0.0

    def add(self, batch: Any, load: float) -> None:
        """Store `batch`, which would take the share `load` of the memory for data."""
        self.append(batch)
        self.samples += count_samples(batch)
        self.loads += load

    def iterate_buffers(self, seed: int, order: int = 0) -> Iterator[list[Any]]:
        """Yield all the batches, in random groups that are each small enough to hold.

        `seed` decides which batches share a group, and `order` only the order of the groups.
        """
        indices = random.Random(seed).sample(range(len(self)), len(self))
        count = min(math.ceil(self.loads / TUNING.buffer_load), len(self))
        for first in random.Random(order).sample(range(count), count):
            yield [self[index] for index in indices[first::count]]


def measure_load(batch: Any, max_bytes: float) -> float:
    """Return the share that `batch` takes of the data that is held in memory.

    That is as many samples as the refit and the verdict can use, in at most `max_bytes`.
    """
    inputs = tensors(batch)
    is_table = inputs[0].is_floating_point() and inputs[0].dim() <= 2
    samples = TUNING.resident_rows if is_table else TUNING.resident_samples
    size = sum(tensor.nbytes for tensor in inputs)
    return max(count_samples(batch) / samples, size / min(max_bytes, TUNING.resident_bytes))


@dataclass(frozen=True)
class Overflow:
    """Spooled batches, of which one load of samples is drawn into memory and the rest is not.

    A sample's hash decides its side, so the draw is fair however the data is sorted.
    """

    batches: SpooledBatches
    split: Split
    seed: int

    @property
    def samples(self) -> int:
        """About how many samples stay on disk."""
        return round(self.batches.samples * (1 - 1 / self.batches.loads))

    def draw(self) -> list[Piece]:
        """Return the samples that are to be held in memory."""
        drawn: list[Any] = []
        for buffer in self.batches.iterate_buffers(self.seed):
            pieces = [piece for piece in self.split(buffer) if self._is_drawn(piece)]
            # New batches are made, since a piece keeps all of its old batch alive.
            drawn += map(join_pieces, group_by_kind(pieces))
        return self.split(drawn)

    def iterate_rest(self, order: int) -> Iterator[list[Piece]]:
        """Yield the other samples in random groups. `order` shuffles the groups, which stay."""
        for buffer in self.batches.iterate_buffers(self.seed, order):
            yield [piece for piece in self.split(buffer) if not self._is_drawn(piece)]

    def _is_drawn(self, piece: Piece) -> bool:
        """Return whether the sample's hash puts it among those in memory."""
        # The bytes at both ends of the hash decide which of those are held out.
        return int.from_bytes(piece.digest[8:12]) * self.batches.loads < 1 << 32
