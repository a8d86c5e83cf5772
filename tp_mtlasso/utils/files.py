"""Atomic writing of files, so that a file is either complete or absent."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tp_mtlasso.errors import ArgumentError, FileError, MTLassoError, first_line

PathLike = str | os.PathLike[str]

DRAFT_PREFIX = ".tp-mtlasso-draft-"


def as_path(path: PathLike) -> Path:
    """Return `path` as a `Path` with "~" expanded, or raise `ArgumentError` if it is not a path."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path` must be a string or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()


@contextmanager
def writing_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `path` if the block succeeds.

    The draft has the final file name, in a hidden folder next to `path`. Any side files that are
    written to that folder are moved too, before the main file that refers to them. Give them names
    that are not in use.

    Raises:
        FileError: If `path` is a folder, its folder does not exist, or writing fails.
    """
    target = Path(os.path.realpath(as_path(path)))  # Follow a symbolic link, as `open` does.
    if target.is_dir():
        raise FileError(f"{path} is a folder. Give the name of the file to write.")
    if not target.parent.is_dir():
        raise FileError(f"Cannot write {path}: there is no folder {target.parent}. Create it.")
    try:
        with draft_folder(target.parent) as folder:
            yield (draft := folder / target.name)
            _publish(draft, target)
    except MTLassoError:
        raise
    except OSError as error:
        raise explain_write_error(path, error) from error


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden folder in `parent`, and remove what is left of it after the block.

    The folder is locked while it is in use. The system releases the lock of a process that is
    killed, which is how a later call tells an abandoned draft from that of a running process.
    """
    remove_abandoned_drafts(parent)
    # `tempfile` is not used, because on Windows its files keep owner-only rights when moved out.
    holder = parent / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
    try:
        holder.mkdir()
        with FileLock(holder / "lock"):
            (holder / "files").mkdir()
            yield holder / "files"
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def remove_abandoned_drafts(parent: Path) -> None:
    """Remove the drafts in `parent` that were left by processes which have been killed."""
    for holder in parent.glob(f"{DRAFT_PREFIX}*"):
        # The owner makes "files" only once it has the lock. A lock that is held raises an OSError.
        with suppress(OSError):
            if (holder / "files").is_dir() and not holder.is_symlink():
                with FileLock(holder / "lock", blocking=False):
                    pass
                shutil.rmtree(holder)


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error`, or an error that caused it, reports a full disk or quota."""
    # Libraries written in Rust or C++ pass on the system's message, but not its number.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return True
    return error.__cause__ is not None and is_disk_full(error.__cause__)


def explain_write_error(path: PathLike, error: BaseException) -> FileError:
    """Return the error that tells the user why `path` could not be written, and what to do."""
    if is_disk_full(error):
        return FileError(
            f"Cannot write {path}, because the disk is full ({first_line(error)}). Free some "
            "space, or use another disk."
        )
    return FileError(
        f"Cannot write {path} ({first_line(error)}). Check the folder's permissions and free space."
    )


def _publish(draft: Path, target: Path) -> None:
    """Flush `draft` and the side files in its folder to disk, and move them to their final place.

    `draft` replaces `target` last, and all files take the permissions of an existing `target`. If
    the move fails, the side files are removed from the destination again.
    """
    side_files = [file for file in draft.parent.iterdir() if file != draft]
    for file in (draft, *side_files):
        with file.open("rb+") as stream:
            # Without this, a power cut could leave an empty file under the new name.
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, file)
    try:
        for file in side_files:
            file.replace(target.with_name(file.name))
        draft.replace(target)
    finally:
        if draft.exists():
            for file in side_files:
                target.with_name(file.name).unlink(missing_ok=True)
