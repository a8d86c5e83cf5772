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

from tp_mtlasso.errors import FileError, MTLassoError
from tp_mtlasso.utils.files import (
    DRAFT_PREFIX,
    draft_folder,
    explain_write_error,
    is_disk_full,
    remove_abandoned_drafts,
    writing_atomically,
)

# A path inside the folder, with forward slashes, and the SHA-256 of that file.
Entry = tuple[str, str]


@dataclass(frozen=True)
class Publication:
    """The place where a command's files ended up.

    Attributes:
        folder: The folder that now holds the files.
        is_diverted: Whether that is a new folder, used so that nothing in the requested folder
            is lost.
        conflicts: The user's files that would have been replaced. If a diverted run has none,
            it was diverted to keep earlier results.
    """

    folder: Path
    is_diverted: bool = False
    conflicts: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutputFolder:
    """A command's output folder, and the draft in which its files are made until `publish`.

    Attributes:
        path: The output folder, as the user gave it.
        draft: A hidden folder on the same disk, to which the files are written first.
        command: The name of the subcommand. Each has its own list of files.
        force: Whether files that this subcommand wrote earlier may be replaced.
    """

    path: Path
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
            for folder in (target, target.parent):
                remove_abandoned_drafts(folder)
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

    @property
    def journal(self) -> Path:
        """The hidden folder, beside the draft's, in which a killed run leaves its state."""
        name = hashlib.sha256(os.fsencode(Path(os.path.realpath(self.path)).name)).hexdigest()
        return self.draft.parents[1] / f"{DRAFT_PREFIX}journal-{name[:16]}"

    def check_names(self, names: Iterable[str]) -> None:
        """Raise `FileError` if writing files with these names would replace any of the user's."""
        if conflicts := self._find_conflicts(names, self._find_own_files()):
            raise FileError(
                f"{self.path} holds {', '.join(conflicts)}, which `{self.command}` did not "
                "write, or which has been changed since. Such files are never replaced, even with "
                "--force. Move them away, or name a new folder."
            )

    def publish(self, *, replace: bool = True) -> Publication:
        """Move the draft's files into the folder, and return where they ended up.

        They take the place of the command's earlier files, unless `replace` is false. If they
        cannot go into the folder without loss, they go to a new one beside it.
        """
        files = sorted(file for file in self.draft.rglob("*") if file.is_file())
        new = {(file.relative_to(self.draft).as_posix(), _sync_and_hash(file)) for file in files}
        old = self._find_own_files()
        conflicts = self._find_conflicts((name for name, _ in new), old)
        # Another run may have filled the folder while this one worked.
        if conflicts or (old and not (self.force and replace)):
            publication = Publication(self._find_unused_folder(), True, tuple(conflicts))
        elif self.path.exists():
            self._merge(old, new)
            return Publication(self.path)
        else:
            publication = Publication(self.path)
        _write_list(self.draft / self._list_name, new)
        self.draft.rename(os.path.realpath(publication.folder))
        return publication

    @property
    def _list_name(self) -> str:
        """The name of the hidden file that lists the files that this subcommand wrote."""
        return f".tp-mtlasso-{self.command}-files.json"

    def _find_own_files(self) -> set[Entry]:
        """Return the name and checksum of each file that the command wrote and nobody changed."""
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
            and _hash_file(self.path / name) == checksum
        }

    def _is_plainly_inside(self, name: str) -> bool:
        """Return whether `name` leads to a place in the folder without following a link."""
        folder = Path(os.path.realpath(self.path))
        file = Path(os.path.realpath(folder / name))
        return file == folder / name and file.is_relative_to(folder)

    def _find_conflicts(self, names: Iterable[str], own_files: set[Entry]) -> list[str]:
        """Return the `names` that cannot be written without touching something of the user's.

        A name conflicts if it exists and is not among the command's `own_files`, if a file stands
        where it needs a folder, or if it leads through a link.
        """

        def is_taken(name: str) -> bool:
            in_the_way = any((self.path / parent).is_file() for parent in Path(name).parents)
            return in_the_way or (self.path / name).exists() or not self._is_plainly_inside(name)

        return sorted(filter(is_taken, set(names) - {name for name, _ in own_files}))

    def _find_unused_folder(self) -> Path:
        """Return a free path such as `slim-2`, beside the output folder or else inside it.

        The path is on the disk that holds the draft, so that the draft can be renamed to it.
        """
        target = Path(os.path.realpath(self.path))
        can_write_beside = os.access(target.parent, os.W_OK) and not target.is_mount()
        parent = target.parent if can_write_beside else target
        folders = (parent / f"{target.name}-{number}" for number in count(2))
        return next(folder for folder in folders if not os.path.lexists(folder))

    def _merge(self, old: set[Entry], new: set[Entry]) -> None:
        """Replace the command's `old` files in the output folder with the draft's `new` ones."""
        # Old and new files are both listed meanwhile, so that a killed run leaves none unlisted.
        _write_list(self.path / self._list_name, old | new)
        for name, _ in old - new:
            (self.path / name).unlink()
            with suppress(OSError):  # A subfolder that holds other files stays.
                if (parent := (self.path / name).parent) != self.path:
                    parent.rmdir()
        for subfolder in filter(Path.is_dir, self.draft.rglob("*")):
            (self.path / subfolder.relative_to(self.draft)).mkdir(parents=True, exist_ok=True)
        for name, _ in new:
            (self.draft / name).replace(self.path / name)
        _write_list(self.path / self._list_name, new)


def check_holds_no_input(output: Path, inputs: Iterable[Path | str | None]) -> None:
    """Raise `FileError` if the folder `output` holds an input, or the working or home folder.

    Entries of `inputs` that are None or not an existing path, such as a Hub name, are skipped.
    """
    target = Path(os.path.realpath(output))
    for path in (Path.cwd(), Path.home(), *inputs):
        if path and Path(path).exists():
            resolved = Path(os.path.realpath(path))
            if resolved.is_relative_to(target):
                raise FileError(
                    f"{output} holds {resolved}, which is not to be replaced. Name a new folder."
                )


def _is_in_use(folder: Path) -> bool:
    """Return whether `folder` exists and holds anything other than drafts."""
    return folder.exists() and any(not x.name.startswith(DRAFT_PREFIX) for x in folder.iterdir())


def _write_list(path: Path, entries: set[Entry]) -> None:
    """Write the names and checksums of a command's files to `path`, atomically, as JSON."""
    if path.is_symlink():  # Otherwise the link's target would be overwritten.
        path.unlink()
    with writing_atomically(path) as draft:
        draft.write_text(json.dumps(sorted(entries), indent=2), "utf-8")


def _hash_file(file: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _sync_and_hash(file: Path) -> str:
    """Flush a file to the disk, and return its SHA-256 in hexadecimal."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())  # Otherwise a power cut could leave an empty file behind.
    return _hash_file(file)
