"""A list that lives in a temporary file, so that its length costs no memory."""

import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import Any

from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.utils.trees import map_tensors


class Spool:
    """Trees of tensors, which are appended to a file and read back by their index.

    The file has no name. So nobody else can change it, and it vanishes even after a kill.

    Attributes:
        capacity: The bytes that the file may take, which is a share of the free disk space.
    """

    def __init__(self) -> None:
        self.capacity = TUNING.spool_disk_share * shutil.disk_usage(tempfile.gettempdir()).free
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    @property
    def nbytes(self) -> int:
        """The size of the file."""
        return self._offsets[-1]

    def append(self, tree: Any) -> None:
        """Store a copy of `tree`, with its tensors on the CPU."""
        self._file.seek(self.nbytes)
        # A view would be stored with all of the memory that it looks into.
        pickle.dump(map_tensors(lambda tensor: tensor.to("cpu", copy=True), tree), self._file)
        self._offsets.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[range(len(self))[index]])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
