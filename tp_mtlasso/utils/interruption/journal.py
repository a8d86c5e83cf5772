"""What a run keeps on disk, so that the same command can go on after it has been killed.

A run is repeatable except for its timings. So a second run is given the first one's timings, makes
the same choices, and then finds the weights that the first one had trained for them.

Nothing is kept outside `keeping_journal`, which only the command enters.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout

from tp_mtlasso.errors import FileError
from tp_mtlasso.utils.files import writing_atomically

T = TypeVar("T")

_TIMINGS = "timings"


class _Journal:
    """A folder with a file for each entry. The `run` names the command, its model and its data."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder, self._run = folder, hashlib.sha256(run.encode()).hexdigest()
        self.timings: dict[str, Any] = self.read(_TIMINGS) or {}

    def read(self, name: str) -> Any:
        """Return the entry `name`, or None if this run has none."""
        path = self._locate(name)
        return torch.load(path, "cpu", weights_only=True) if path.is_file() else None

    def write(self, name: str, entry: Any) -> None:
        """Store `entry` as `name`, unless the disk is too full, which must not end the run."""
        with suppress(FileError, RuntimeError), writing_atomically(self._locate(name)) as draft:
            torch.save(entry, draft)

    def _locate(self, name: str) -> Path:
        """Return the path of the entry `name`, which no other run shares."""
        return self._folder / hashlib.sha256(f"{self._run} {name}".encode()).hexdigest()


_JOURNAL: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def keeping_journal(folder: Path, run: str) -> Iterator[None]:
    """Keep the journal of `run` in `folder` inside the block. Only a kill leaves it behind."""
    folder.mkdir(exist_ok=True)
    with ExitStack() as undo:
        with suppress(Timeout):  # Another run with the same output is using the folder.
            lock = FileLock(folder / "lock", blocking=False)
            lock.acquire()
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            undo.callback(lock.release)
            undo.callback(_JOURNAL.reset, _JOURNAL.set(_Journal(folder, run)))
        yield


def time_once(name: str, measure: Callable[[], T]) -> T:
    """Return `measure()`, or else what it gave when the run first measured the thing `name`."""
    if (journal := _JOURNAL.get()) is None:
        return measure()
    if name not in journal.timings:
        journal.timings[name] = measure()
    timing: T = journal.timings[name]
    return timing


def read_entry(name: str) -> Any:
    """Return what a killed run of this command wrote as `name`, or None."""
    return None if (journal := _JOURNAL.get()) is None else journal.read(name)


def write_entry(name: str, entry: Any) -> None:
    """Keep `entry`, which holds only tensors and plain values, with the timings that led to it."""
    if (journal := _JOURNAL.get()) is not None:
        journal.write(_TIMINGS, journal.timings)
        journal.write(name, entry)
