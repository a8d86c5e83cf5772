"""The folder that a command writes to. Only files that the command wrote are ever replaced.

Each command keeps a hidden list of its files in the folder, with a checksum of each. A file that
is not on the list, or has been changed since, belongs to the user.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

import click

from tp_mtlasso.errors import FileError, MTLassoError
from tp_mtlasso.utils.files import (
    DRAFT_PREFIX,
    draft_folder,
    explain_write_error,
    is_disk_full,
    remove_abandoned_drafts,
    writing,
)

# A path inside the folder, with forward slashes, and the SHA-256 of that file.
Entry = tuple[str, str]


@dataclass(frozen=True)
class OutputFolder:
    """A command's output folder, and the draft in which its files are made until `publish`."""

    path: Path  # as the user gave it
    draft: Path
    command: str
    force: bool

    @classmethod
    @contextmanager
    def open(cls, path: Path, command: str, *, force: bool) -> Iterator[Self]:
        """Yield the folder with an empty draft, which is removed after the block.

        Raises:
            FileError: `path` is a file, cannot be written to, or is not empty without `force`.
        """
        target = Path(os.path.realpath(path))
        try:
            if target.is_file():
                raise FileError(f"{path} is a file. Name a folder for the results.")
            for place in (target, target.parent):
                remove_abandoned_drafts(place)
            if not force and _is_in_use(target):
                raise FileError(
                    f"{path} is not empty. Name a new folder, or pass --force to replace the files "
                    f"that an earlier `{command}` wrote there. Other files always stay."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            # A folder that exists may be a mount point, and files cannot be moved between disks.
            with draft_folder(target if target.exists() else target.parent) as draft:
                yield cls(path, draft, command, force)
        except MTLassoError:
            raise
        except Exception as error:
            if isinstance(error, OSError) or is_disk_full(error):
                raise explain_write_error(path, error) from error
            raise

    def check_names(self, names: Iterable[str]) -> None:
        """Raise before the work starts if a file of the user's has one of these names."""
        if taken := self._taken_by_the_user(names, self._own_files()):
            raise FileError(
                f"{self.path} holds {', '.join(taken)}, which `{self.command}` did not write, or "
                "which has been changed since. Such files are never replaced, even with --force. "
                "Move them away, or name a new folder."
            )

    def publish(self, *, replace: bool = True) -> Path:
        """Move the draft's files into the folder, and return the folder that they are now in.

        They take the place of the command's earlier files, unless `replace` is false. If they
        cannot go into the folder without loss, they go to a new one beside it.
        """
        files = sorted(file for file in self.draft.rglob("*") if file.is_file())
        new = {(file.relative_to(self.draft).as_posix(), _sync_and_hash(file)) for file in files}
        old = self._own_files()
        taken = self._taken_by_the_user((name for name, _ in new), old)
        # Another run may have filled the folder while this one worked.
        if taken or (old and not (self.force and replace)):
            place = self._unused_place()
            kept = ", ".join(taken) or "earlier results"
            click.echo(f"Warning: to keep {kept} in {self.path}, this run uses {place}.", err=True)
        elif self.path.exists():
            self._merge(old, new)
            return self.path
        else:
            place = self.path
        _write_list(self.draft / self._list_name, new)
        self.draft.rename(os.path.realpath(place))
        return place

    @property
    def _list_name(self) -> str:
        return f".tp-mtlasso-{self.command}-files.json"

    def _own_files(self) -> set[Entry]:
        """Return the listed files that are inside the folder and still as they were written."""
        try:
            listed = json.loads((self.path / self._list_name).read_bytes())
            entries = {(str(name), str(checksum)) for name, checksum in listed}
        except (OSError, ValueError, TypeError):
            return set()
        return {
            (name, checksum)
            for name, checksum in entries
            if self._is_plainly_inside(name)
            and (self.path / name).is_file()
            and _hash(self.path / name) == checksum
        }

    def _is_plainly_inside(self, name: str) -> bool:
        """Return whether `name` leads to a place in the folder without following a link."""
        folder = Path(os.path.realpath(self.path))
        file = Path(os.path.realpath(folder / name))
        return file == folder / name and file.is_relative_to(folder)

    def _taken_by_the_user(self, names: Iterable[str], own: set[Entry]) -> list[str]:
        def is_taken(name: str) -> bool:
            in_the_way = any((self.path / parent).is_file() for parent in Path(name).parents)
            return in_the_way or (self.path / name).exists() or not self._is_plainly_inside(name)

        return sorted(filter(is_taken, set(names) - {name for name, _ in own}))

    def _unused_place(self) -> Path:
        """Return a name that is free, on the disk that holds the draft."""
        target = Path(os.path.realpath(self.path))
        has_room_beside = os.access(target.parent, os.W_OK) and not target.is_mount()
        parent = target.parent if has_room_beside else target
        places = (parent / f"{target.name}-{number}" for number in count(2))
        return next(place for place in places if not os.path.lexists(place))

    def _merge(self, old: set[Entry], new: set[Entry]) -> None:
        # Both are listed while they are exchanged, so that a killed run leaves no file unlisted.
        _write_list(self.path / self._list_name, old | new)
        for name, _ in old - new:
            (self.path / name).unlink()
            with suppress(OSError):  # a subfolder that holds other files stays
                if (parent := (self.path / name).parent) != self.path:
                    parent.rmdir()
        for subfolder in filter(Path.is_dir, self.draft.rglob("*")):
            (self.path / subfolder.relative_to(self.draft)).mkdir(parents=True, exist_ok=True)
        for name, _ in new:
            (self.draft / name).replace(self.path / name)
        _write_list(self.path / self._list_name, new)


def _is_in_use(folder: Path) -> bool:
    return folder.exists() and any(not x.name.startswith(DRAFT_PREFIX) for x in folder.iterdir())


def _write_list(path: Path, entries: set[Entry]) -> None:
    if path.is_symlink():  # which would be written through
        path.unlink()
    with writing(path) as draft:
        draft.write_text(json.dumps(sorted(entries), indent=2), "utf-8")


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _sync_and_hash(file: Path) -> str:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())  # or a power cut could leave the final name on an empty file
    return _hash(file)
