"""Reading the user's data once, into batches in main memory that look like `example_inputs`."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import TensorDataset

from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.pieces import PIECE_BYTES, Stack, count_samples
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
            batches.
        validation: The share of the samples to hold out, or separate validation batches.
        test: Separate batches for the verdict alone. There may be none.
    """

    example: Any
    batches: list[Any]
    validation: float | list[Any]
    test: list[Any] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """The number of bytes in all the batches' tensors."""
        return sum(tensor.nbytes for tensor in tensors([self.batches, self.validation, self.test]))


def read_batches(
    data: Any,
    signature: Signature,
    example: Any,
    batch_fn: BatchFn | None,
    what: str,
    seed: int,
    limit: float = math.inf,
) -> list[Any]:
    """Read all of `data` into a list of checked CPU batches that look like `example`.

    Long runs of one-sample batches are stored as a `Stack` each.

    Args:
        batch_fn: The user's function from an item of `data` to the model's inputs, or None.
        what: The name of the argument that holds the data, for errors.
        seed: Seeds any shuffling or augmentation that happens while the data is read.
        limit: The most bytes of memory that the data may take.

    Raises:
        DataError: The data is empty, or does not match the example.
        MemoryLimitError: The data exceeds `limit`, or seems to be endless.
    """
    ranks = {name: tensor.dim() for name, tensor in signature.inputs(example).items()}
    parser = Parser(signature, ranks, batch_fn, what)
    store = _BatchStore(what, limit)
    store.check_array_size(data)
    with torch.inference_mode(False), private_random_state(f"{what} {seed}", data, batch_fn):
        for batch in parser.batches(data, lambda _: example):
            store.add(batch, len(data) if is_indexed(data) else 0)
    if not store.batches:
        raise DataError(
            f"`{what}` is empty. Pass some inputs like those that the model will see; a generator "
            "can be read only once."
        )
    return store.batches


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
        if isinstance(first, Tensor | np.ndarray):
            self._check_limits(_DATA_COPIES * math.prod(first.shape) * min(first.itemsize, 4))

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
