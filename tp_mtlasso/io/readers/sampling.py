"""Shuffling a stream of records that may be too large for memory."""

import marshal
from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from tempfile import SpooledTemporaryFile

import numpy as np

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.readers.records import Record
from tp_mtlasso.io.readers.tuning import TUNING


def shuffle_records(records: Iterable[Record], seed: int) -> Iterator[Record]:
    """Yield all the records in a random order, in which those of one group stay together.

    The records must hold only built-in types. They wait in a nameless scratch file, so memory
    grows by only a few numbers for each. The whole stream is read before the first record is
    yielded, so whether a damaged row is noticed does not depend on the seed.
    """
    offsets, group_ranks = array("Q", [0]), array("Q")
    with SpooledTemporaryFile(TUNING.shuffle_memory_bytes) as scratch:
        for record in records:
            packed = marshal.dumps((record.values, record.label, record.group))
            try:
                offsets.append(offsets[-1] + scratch.write(packed))
            except OSError as error:
                raise FileError(
                    f"The data cannot be shuffled in the temporary folder ({error}). Set TMPDIR "
                    "to a folder with more room, or use a part of the data."
                ) from error
            group_ranks.append(0 if record.group is None else rank_by_name(record.group, seed))
        order = shuffle_indices(len(group_ranks), seed)
        for index in order[np.argsort(np.asarray(group_ranks)[order], kind="stable")]:
            scratch.seek(offsets[index])
            yield Record(*marshal.loads(scratch.read(offsets[index + 1] - offsets[index])))


def shuffle_indices(count: int, seed: int) -> np.ndarray:
    """Return the numbers from 0 to `count - 1` in the order that the seed decides."""
    return np.random.default_rng(seed % 2**64).permutation(count)


def rank_by_name(name: str, seed: int) -> int:
    """Return a random 64-bit number that depends only on `name` and the seed."""
    key = f"{seed} {name}".encode(errors="surrogatepass")
    return int.from_bytes(blake2b(key, digest_size=8).digest())
