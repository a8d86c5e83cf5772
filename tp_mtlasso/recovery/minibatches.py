"""The samples to fit, shuffled into batches of a size that suits training."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.data.pieces import Piece, by_kind, joined, pieces_of
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.recovery.tuning import TUNING
from tp_mtlasso.utils.trees import tensors, with_tensors


class Minibatches:
    """An endless iterable. Samples of one shape share a batch."""

    def __init__(self, samples: Samples, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._kinds = by_kind(pieces_of(samples.fit, samples.padding, samples.shared, seed))
        self._separable, self._like = samples.shared is not None, tensors(samples.fit[0])[0]

    def __len__(self) -> int:
        """The batches in an epoch."""
        return sum(map(self._count, self._kinds))

    def __iter__(self) -> Iterator[Any]:
        while True:
            batches = [
                [alike[i] for i in part.tolist()]
                for alike in self._kinds
                for part in self._shuffled(len(alike)).tensor_split(self._count(alike))
            ]
            for i in self._shuffled(len(batches)).tolist():
                yield self._in_layout(joined(batches[i]))

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device="cpu")

    def _count(self, alike: list[Piece]) -> int:
        sample = tensors(alike[0].batch)[0]
        size = TUNING.batch_rows if sample.dim() < 3 else TUNING.batch_samples
        if not sample.is_floating_point():
            size = min(max(TUNING.batch_tokens // sample.numel(), 2), TUNING.batch_rows)
        return max(len(alike) // size, 1) if self._separable else len(alike)

    def _in_layout(self, batch: Any) -> Any:
        if self._like.is_contiguous():
            return batch
        first, *others = tensors(batch)
        last = first.contiguous(memory_format=torch.channels_last) if first.dim() == 4 else first
        return with_tensors(batch, [last, *others])
