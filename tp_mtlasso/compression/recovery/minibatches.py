"""All the samples that may train, shuffled into batches of a size that suits training."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch

from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.pieces import Piece, group_by_kind, join_pieces, split_into_pieces
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.data.splitting.holdout import drop_related_pieces
from tp_mtlasso.utils.trees import tensors, with_tensors


class Minibatches:
    """A source of training batches. Only samples of the same shape share a batch.

    Attributes:
        samples: About how many samples this process trains on in an epoch.
        per_epoch: About how many batches they make.
    """

    def __init__(self, samples: Samples, seed: int, processes: Processes) -> None:
        self._samples, self._seed = samples, seed
        self._resident = self._split(samples.fit + samples.spare)
        self._judging: list[Piece] = []
        if any(processes.gather(samples.overflow is not None)):
            self._judging = self._split(processes.gather_lists(samples.validation + samples.test))
        in_memory = samples.count_training_samples(with_overflow=False)
        self.samples = samples.count_training_samples()
        self.per_epoch = round(len(self._group(self._resident)) * self.samples / in_memory)

    def iterate(self, plain_epochs: float) -> Iterator[tuple[int, Any]]:
        """Yield shuffled batches, each with the number of its epoch, without end.

        The first `plain_epochs` have the same batches in other orders, so that the teacher's
        outputs for them can be used again.
        """
        shuffler = random.Random(self._seed)
        for epoch in count():
            regroup = epoch >= plain_epochs
            for pieces in self._iterate_buffers(epoch):
                batches = self._group(shuffler.sample(pieces, len(pieces)) if regroup else pieces)
                for batch in shuffler.sample(batches, len(batches)):
                    yield epoch, self._match_memory_format(join_pieces(batch))

    def _iterate_buffers(self, epoch: int) -> Iterator[list[Piece]]:
        """Yield the samples on disk, a part at a time, and then those in memory.

        The latter come last, since the refit has already learnt from many of them.
        """
        overflow, padding = self._samples.overflow, self._samples.padding
        for pieces in overflow.iterate_rest(epoch) if overflow else ():
            if pieces:
                yield drop_related_pieces(pieces, self._judging, padding)
        yield self._resident

    def _split(self, batches: list[Any]) -> list[Piece]:
        """Return the samples of `batches`, in the order of their hashes."""
        return split_into_pieces(batches, self._samples.padding, self._samples.shared, self._seed)

    def _group(self, pieces: list[Piece]) -> list[list[Piece]]:
        """Divide `pieces` into the lists that each make a batch."""
        counts = ((group, self._count_batches(group)) for group in group_by_kind(pieces))
        return [group[first::number] for group, number in counts for first in range(number)]

    def _count_batches(self, group: list[Piece]) -> int:
        """Return how many batches a `group` of same-shaped samples is split into."""
        sample = tensors(group[0].batch)[0]
        size = TUNING.batch_rows if sample.dim() < 3 else TUNING.batch_samples
        if not sample.is_floating_point():
            size = min(max(TUNING.batch_tokens // sample.numel(), 2), TUNING.batch_rows)
        return len(group) if self._samples.shared is None else max(len(group) // size, 1)

    def _match_memory_format(self, batch: Any) -> Any:
        """Return `batch` with its images channels-last if the fitted ones are not contiguous."""
        first, *others = tensors(batch)
        if tensors(self._samples.fit[0])[0].is_contiguous() or first.dim() != 4:
            return batch
        return with_tensors(batch, [first.contiguous(memory_format=torch.channels_last), *others])
