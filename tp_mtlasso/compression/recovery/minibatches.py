"""The fitted samples, shuffled into batches of a size that suits training."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.pieces import Piece, group_by_kind, join_pieces, split_into_pieces
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.utils.trees import tensors, with_tensors


class Minibatches:
    """An endless iterable of training batches, reshuffled for each epoch.

    Only samples of the same shape share a batch.
    """

    def __init__(self, samples: Samples, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._groups = group_by_kind(
            split_into_pieces(samples.fit + samples.spare, samples.padding, samples.shared, seed)
        )
        self._separable = samples.shared is not None
        self._reference = tensors(samples.fit[0])[0]

    def __len__(self) -> int:
        """Return the number of batches in one epoch."""
        return sum(map(self._count_batches, self._groups))

    def __iter__(self) -> Iterator[Any]:
        """Yield shuffled batches, epoch after epoch, without end."""
        while True:
            batches = [
                [group[i] for i in part.tolist()]
                for group in self._groups
                for part in self._draw_permutation(len(group)).tensor_split(
                    self._count_batches(group)
                )
            ]
            for i in self._draw_permutation(len(batches)).tolist():
                yield self._match_memory_format(join_pieces(batches[i]))

    def _draw_permutation(self, count: int) -> Tensor:
        """Return a random permutation of `range(count)` from the seeded generator."""
        return torch.randperm(count, generator=self._generator, device="cpu")

    def _count_batches(self, group: list[Piece]) -> int:
        """Return how many batches a `group` of same-shaped samples is split into in each epoch."""
        sample = tensors(group[0].batch)[0]
        size = TUNING.batch_rows if sample.dim() < 3 else TUNING.batch_samples
        if not sample.is_floating_point():
            size = min(max(TUNING.batch_tokens // sample.numel(), 2), TUNING.batch_rows)
        return max(len(group) // size, 1) if self._separable else len(group)

    def _match_memory_format(self, batch: Any) -> Any:
        """Return `batch` with its images channels-last if the user's are not contiguous."""
        if self._reference.is_contiguous():
            return batch
        first, *others = tensors(batch)
        converted = (
            first.contiguous(memory_format=torch.channels_last) if first.dim() == 4 else first
        )
        return with_tensors(batch, [converted, *others])
