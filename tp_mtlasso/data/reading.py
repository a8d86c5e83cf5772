"""Reading the user's data once, into batches that look like `example_inputs`."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import TensorDataset

from tp_mtlasso.data.overflow.drawing import SpooledBatches, measure_load
from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.pieces import PIECE_BYTES, Stack, count_samples, expand_stacks
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.errors import DataError, MemoryLimitError
from tp_mtlasso.utils.dispatch.noise import Noise
from tp_mtlasso.utils.process import seeding_python
from tp_mtlasso.utils.trees import map_tensors, tensors, with_tensors
from tp_mtlasso.utils.units import format_bytes

_DATA_COPIES = 2  # The data is stored once as it was read, and once in new batches.
_BATCH_BYTES = 1500  # This is the overhead of one batch's Python objects.


@dataclass(frozen=True)
class Data:
    """The user's inputs after they have been read.

    Attributes:
        example: A private copy of `example_inputs`.
        batches: The calibration batches, on the CPU. An entry may be a `Stack` of one-sample
            batches. With recovery, large data is on disk instead.
        validation: The share of the samples to hold out, or separate validation batches.
        test: Separate batches for the verdict alone. There may be none.
    """

    example: Any
    batches: list[Any] | SpooledBatches
    validation: float | list[Any]
    test: list[Any] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """The number of bytes in the tensors of all the batches that are in memory."""
        return sum(tensor.nbytes for tensor in tensors([self.batches, self.validation, self.test]))


@dataclass(frozen=True)
class Reader:
    """A reader of the user's data into checked CPU batches that look like `example`.

    Attributes:
        batch_fn: The user's function from an item of the data to the model's inputs, or None.
        seed: Seeds any shuffling or augmentation that happens while the data is read.
        limit: The most bytes of memory that the data may take.
    """

    signature: Signature
    example: Any
    batch_fn: BatchFn | None
    seed: int
    limit: float = math.inf

    def read(self, data: Any, what: str) -> list[Any]:
        """Read all of `data` into a list. Long runs of one-sample batches become a `Stack` each.

        `what` is the name of the argument that holds the data, for errors.

        Raises:
            DataError: The data is empty, or does not match the example.
            MemoryLimitError: The data exceeds the limit, or seems to be endless.
        """
        store = _BatchStore(what, self.limit)
        with self._parsing(data, what, store) as batches:
            for batch in batches:
                store.add(batch, len(data) if is_indexed(data) else 0)
        return store.finish()

    def read_or_spool(self, data: Any, what: str) -> list[Any] | SpooledBatches:
        """Read `data` as `read` does, but onto the disk if it is more than the refit can use."""
        store, load = _BatchStore(what, self.limit), 0.0
        max_bytes = max(self.limit, TUNING.always_read_bytes) / (2 * _DATA_COPIES)
        with self._parsing(data, what, store) as batches:
            for batch in batches:
                if load >= 1:
                    held, store.batches = expand_stacks(store.batches), []
                    return _spool(chain(held, [batch], batches), what, max_bytes)
                store.add(batch, 0)
                load += measure_load(batch, max_bytes)
        return store.finish()

    @contextmanager
    def _parsing(self, data: Any, what: str, store: "_BatchStore") -> Iterator[Iterator[Any]]:
        """Yield an iterator over the batches of `data`, with seeded randomness inside the block."""
        ranks = {name: x.dim() for name, x in self.signature.inputs(self.example).items()}
        parser = Parser(self.signature, ranks, self.batch_fn, what)
        store.check_array_size(data)
        name = f"{what} {self.seed}"
        with torch.inference_mode(False), private_random_state(name, data, self.batch_fn):
            yield parser.batches(data, lambda _: self.example)


def _spool(batches: Iterator[Any], what: str, max_bytes: float) -> SpooledBatches:
    """Write `batches` to a temporary file, or raise `MemoryLimitError` if they are too many."""
    spool = SpooledBatches()
    for batch in batches:
        spool.add(batch, measure_load(batch, max_bytes))
        if spool.nbytes > spool.capacity or len(spool) > TUNING.max_items:
            raise MemoryLimitError(
                f"`{what}` has more than can wait on disk for recovery, and may be endless. The "
                f"limits are {TUNING.max_items:,} items, and {format_bytes(spool.capacity)} of "
                "the temporary folder. Pass less, or set TMPDIR to a larger disk."
            )
    return spool


class _BatchStore:
    """A growing list of batches that raises `MemoryLimitError` once it exceeds a limit in bytes."""

    def __init__(self, what: str, limit: float) -> None:
        self.batches: list[Any] = []
        self._what = what
        self._limit = max(limit, TUNING.always_read_bytes)
        self._bytes = self._count = 0
        self._streak = 0  # This many one-sample batches in a row have had the same layout.
        self._layout: object = None

    def check_array_size(self, data: Any) -> None:
        """Raise `MemoryLimitError` before reading if `data` is an array that is too large to copy.

        An array may be mapped from disk, and so be larger than the memory.
        """
        first = data[0] if isinstance(data, tuple | list) and data else data
        if not isinstance(first, Tensor | np.ndarray):
            return
        needed = _DATA_COPIES * math.prod(first.shape) * min(first.itemsize, 4)
        if needed > self._limit:
            raise MemoryLimitError(
                f"`{self._what}` needs about {format_bytes(1.01 * needed)} to be held, which is "
                "more than `memory_limit`. Raise the limit, or pass a slice: a few thousand "
                "samples are enough."
            )

    def add(self, batch: Any, expected: int) -> None:
        """Store `batch`, and raise `MemoryLimitError` if the data is or will be too large.

        Args:
            expected: The total number of batches, or zero if that is unknown.
        """
        batch_tensors = tensors(batch)
        tensor_bytes = sum(tensor.nbytes for tensor in batch_tensors)
        self._bytes += _DATA_COPIES * tensor_bytes + PIECE_BYTES * count_samples(batch)
        self._count += 1
        # Samples may differ in size, so the forecast is halved to refuse only a clear excess.
        forecast = (
            self._bytes / self._count * expected / 2
            if self._count >= TUNING.items_before_forecast
            else 0
        )
        self._check_limits(max(self._bytes + _BATCH_BYTES * len(self.batches), forecast))
        self.batches.append(batch)
        if self._count > TUNING.stack_size:
            self._stack_single_samples(
                batch, single=all(t.shape[:1] == (1,) for t in batch_tensors)
            )

    def finish(self) -> list[Any]:
        """Return the batches, or raise `DataError` if there are none."""
        if not self.batches:
            raise DataError(
                f"`{self._what}` is empty. Pass some inputs like those that the model will see; a "
                "generator can be read only once."
            )
        return self.batches

    def _stack_single_samples(self, batch: Any, *, single: bool) -> None:
        """Merge the latest batches into one `Stack` once enough in a row are same-shaped samples.

        Args:
            batch: The batch that has just been stored.
            single: Whether `batch` holds exactly one sample.
        """
        layout = repr(map_tensors(Tensor.size, batch))
        earlier = self._streak if layout == self._layout else 0
        self._streak = earlier + 1 if single else 0
        self._layout = layout
        if self._streak == TUNING.stack_size:
            columns = zip(*map(tensors, self.batches[-TUNING.stack_size :]), strict=True)
            self.batches[-TUNING.stack_size :] = [
                Stack(with_tensors(batch, list(map(torch.cat, columns))))
            ]
            self._streak = 0

    def _check_limits(self, needed: float) -> None:
        """Raise `MemoryLimitError` if `needed` bytes or the number of items exceed the limit."""
        if needed > self._limit or self._count > TUNING.max_items:
            if needed > self._limit:
                cause = f"needs more than `memory_limit` ({format_bytes(self._limit)}) to be held"
            else:
                cause = f"has over {TUNING.max_items:,} items"
            raise MemoryLimitError(
                f"`{self._what}` {cause}, and may be endless. A few thousand samples are enough: "
                "pass a slice, a `Subset`, or `itertools.islice(loader, 64)`."
            )


@contextmanager
def private_random_state(name: str, data: Any, batch_fn: BatchFn | None) -> Iterator[None]:
    """Seed the Python, NumPy and torch randomness in the block from `name` and the process rank.

    This makes loaders that shuffle, sample or augment repeatable. Each name and each process gets a
    different seed, or random data would be the same in all of them. Nothing is seeded if `data` is
    already in memory and there is no `batch_fn`.
    """
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    seed = zlib.crc32(f"{name} {rank}".encode())
    is_in_memory = isinstance(data, Tensor | np.ndarray | dict | tuple | list | TensorDataset)
    with ExitStack() as stack:
        if batch_fn is not None or not is_in_memory:
            stack.enter_context(seeding_python(seed))
            stack.enter_context(Noise(seed).active())
        yield
