"""Writing a file so that it is either complete or not there."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tp_mtlasso.errors import ArgumentError, FileError, MTLassoError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path` must be a string or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()


@contextmanager
def writing(path: PathLike) -> Iterator[Path]:
    """Give a draft to write to, which replaces `path` in one step if the block succeeds.

    The draft has the final name, in a hidden folder next to it. Side files written to that folder
    move too, before the file that refers to them: give them names that are not in use.
    """
    target = Path(os.path.realpath(as_path(path)))  # write through a link, as `open` does
    if target.is_dir():
        raise FileError(f"{path} is a folder. Give the name of the file to write.")
    if not target.parent.is_dir():
        raise FileError(f"Cannot write {path}: there is no folder {target.parent}. Create it.")
    # Not by `tempfile`: on Windows, files keep its owner-only rights when they are moved out.
    folder = target.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        folder.mkdir()
        yield (draft := folder / target.name)
        _publish(draft, target)
    except MTLassoError:
        raise
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error}. Check the folder's permissions and free space."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(draft: Path, target: Path) -> None:
    side_files = [file for file in draft.parent.iterdir() if file != draft]
    for file in (draft, *side_files):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())  # or a power cut could leave the new name on an empty file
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


@contextmanager
def writing_folder(path: Path, *, replace: bool, keep_others: bool = False) -> Iterator[Path]:
    """Give a draft folder, which becomes `path` if the block succeeds, and is gone if not.

    With `keep_others`, a folder that is replaced loses only the files that the draft has too.
    """
    target = Path(os.path.realpath(path))

    def check_free() -> None:
        if target.is_file():
            raise FileError(f"{path} is a file. Name a folder for the results.")
        if not replace and target.exists() and any(target.iterdir()):
            raise FileError(f"{path} is in use. Name a new folder, or pass --force to replace it.")

    draft, old = (target.with_name(f".{kind}-{secrets.token_hex(8)}") for kind in ("draft", "old"))
    try:
        check_free()
        draft.mkdir(parents=True)
        yield draft
        check_free()  # the work may have taken hours
        if target.exists() and keep_others and any(target.iterdir()):
            shutil.copytree(draft, target, copy_function=os.replace, dirs_exist_ok=True)
            return
        if target.exists():
            target.rename(old)
        draft.rename(target)
    except MTLassoError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error}.") from error
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for folder in (draft, old):
            shutil.rmtree(folder, ignore_errors=True)
