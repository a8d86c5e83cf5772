"""Whatever the user has, read once into batches that look like `example_inputs`."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import TensorDataset

from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.pieces import PIECE_BYTES, Stack, count_of
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError, MemoryLimitError
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.process import seeded_python
from tp_mtlasso.utils.trees import map_tensors, tensors, with_tensors
from tp_mtlasso.utils.units import readable

_COPIES = 2  # as it is read, and batched afresh
_BATCH_BYTES = 1500  # of Python objects
_ALWAYS_READ = 1 << 26  # bytes. A lower limit is refused later, by all ranks together
_MOST_BATCHES = 1_000_000
_STACK = 1024
_TO_GO_BY = 32


@dataclass(frozen=True)
class Data:
    example: Any
    batches: list[Any]
    validation: float | list[Any]  # the share of `batches` to set aside, or batches of its own

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors([self.batches, self.validation]))


def read_batches(
    data: Any,
    signature: Signature,
    example: Any,
    batch_fn: BatchFn | None,
    what: str,
    seed: int,
    limit: float = math.inf,
) -> list[Any]:
    """The batches of `data`, checked and on the CPU. `what` names the argument, for errors."""
    ranks = {name: tensor.dim() for name, tensor in signature.inputs(example).items()}
    parser, store = Parser(signature, ranks, batch_fn, what), _Store(what, limit)
    store.check_ahead(data)
    with torch.inference_mode(False), own_randomness(f"{what} {seed}", data, batch_fn):
        for batch in parser.batches(data, lambda _: example):
            store.add(batch, len(data) if is_indexed(data) else 0)
    if not store.batches:
        raise DataError(
            f"`{what}` is empty. Pass some inputs like those that the model will see; a generator "
            "can be read only once."
        )
    return store.batches


class _Store:
    """The batches that have been read, within a limit."""

    def __init__(self, what: str, limit: float) -> None:
        self.batches: list[Any] = []
        self._what, self._limit = what, max(limit, _ALWAYS_READ)
        self._bytes = self._count = self._alike = 0
        self._layout: object = None

    def check_ahead(self, data: Any) -> None:
        """An array may be mapped from disk, and too large to copy."""
        first = data[0] if isinstance(data, tuple | list) and data else data
        if isinstance(first, Tensor | np.ndarray):
            self._check(_COPIES * math.prod(first.shape) * min(first.itemsize, 4))

    def add(self, batch: Any, expected: int) -> None:
        """`expected` is the number of batches in all, or zero if that is unknown."""
        found = tensors(batch)
        self._bytes += _COPIES * sum(t.nbytes for t in found) + PIECE_BYTES * count_of(batch)
        self._count += 1
        # Samples may differ in size, so only a clear excess is refused ahead.
        ahead = self._bytes / self._count * expected / 2 if self._count >= _TO_GO_BY else 0
        self._check(max(self._bytes + _BATCH_BYTES * len(self.batches), ahead))
        self.batches.append(batch)
        if self._count > _STACK:
            self._stack(batch, single=all(t.shape[:1] == (1,) for t in found))

    def _stack(self, batch: Any, *, single: bool) -> None:
        layout = repr(map_tensors(Tensor.size, batch))
        self._alike = single * (1 + self._alike * (layout == self._layout))
        self._layout = layout
        if self._alike == _STACK:
            columns = zip(*map(tensors, self.batches[-_STACK:]), strict=True)
            self.batches[-_STACK:] = [Stack(with_tensors(batch, list(map(torch.cat, columns))))]
            self._alike = 0

    def _check(self, needed: float) -> None:
        if needed > self._limit or self._count > _MOST_BATCHES:
            cause = f"needs more than `memory_limit` ({readable(self._limit)}) to be held"
            cause = cause if needed > self._limit else f"has over {_MOST_BATCHES:,} items"
            raise MemoryLimitError(
                f"`{self._what}` {cause}, and may be endless. A few thousand samples are enough: "
                "pass a slice, a `Subset`, or `itertools.islice(loader, 64)`."
            )


@contextmanager
def own_randomness(name: str, data: Any, batch_fn: BatchFn | None) -> Iterator[None]:
    """Random states that depend on `name` alone, for loaders that shuffle, sample or augment.

    Each name and each process has its own, or random data would be the same in all of them.
    """
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    seed = zlib.crc32(f"{name} {rank}".encode())
    at_hand = isinstance(data, Tensor | np.ndarray | dict | tuple | list | TensorDataset)
    with ExitStack() as stack:
        if batch_fn is not None or not at_hand:
            stack.enter_context(seeded_python(seed))
            stack.enter_context(Noise(seed).supplied())
        yield
