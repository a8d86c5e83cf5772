"""Drawing the files of a folder in a fair random order, with their classes."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.sampling import rank_by_name

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def read_folder(
    request: DataRequest,
    noun: str,
    suffixes: Collection[str],
    decode: Callable[[Path], Any],
) -> Iterator[Record]:
    """Yield a record for each file in a folder, at any depth, in a random order.

    Args:
        request: The folder and the seed. If it wants labels, they are the class folders' names.
        noun: What the files are, in the plural, for messages.
        suffixes: The endings of the files to read, in lower case.
        decode: A function that loads one file. If it raises `OSError`, the file is left out with
            a warning.
    """
    folder = request.path
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. This model takes a folder of {noun}, or arrays."
        )
    names = [path.relative_to(folder) for path in _find_files(folder, suffixes)]
    if not names:
        raise DataError(
            f"{folder} holds no {noun}. Their names must end in {', '.join(sorted(suffixes))}."
        )
    classes = _find_classes(names, folder) if request.wants_labels else {}
    # A file's rank depends on its own path alone, so adding a file does not reshuffle the rest.
    for name in sorted(names, key=lambda name: rank_by_name(name.as_posix(), request.seed)):
        try:
            value = decode(folder / name)
        except OSError as error:
            _warn_left_out(folder / name, error)
        else:
            yield Record((value,), classes.get(name))


def _find_files(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Yield each file with one of the `suffixes` once, however many links lead to it.

    Hidden files and folders are skipped. Links are followed last, so that a file is known by its
    own path if that is in the folder.
    """
    # A link to a folder above this one is a loop, and would also bring in the folder's siblings.
    seen = set(map(_identify, folder.resolve().parents))
    waiting = deque([folder])
    while waiting:
        path = waiting.popleft()
        try:
            is_folder = path.is_dir()
            if not (is_folder or path.suffix.lower() in suffixes):
                continue
            if (identity := _identify(path)) in seen:
                continue
            seen.add(identity)
            children = sorted(path.iterdir()) if is_folder else []
        except OSError as error:
            _warn_left_out(path, error)
            continue
        if path.is_file():
            yield path
        visible = [child for child in children if not child.name.startswith(".")]
        waiting.extendleft(child for child in visible if not child.is_symlink())
        waiting.extend(child for child in visible if child.is_symlink())


def _identify(path: Path) -> tuple[int, int | str]:
    """Return a value that all links to one file share. Some file systems number no files."""
    status = path.stat()
    return status.st_dev, status.st_ino or os.path.realpath(path)


def _find_classes(names: list[Path], folder: Path) -> dict[Path, str]:
    """Return the class of each file, which is the name of the topmost folder that sorts them.

    Folders that wrap all the classes, and splits such as train and test, are looked through.
    """
    if loose := [name for name in names if len(name.parts) == 1]:
        raise DataError(
            f"{folder / loose[0]} has no label. Put each file in a folder named after its class."
        )
    depth, deepest = 0, min(len(name.parts) for name in names) - 2
    while depth < deepest:
        found = {name.parts[depth].lower() for name in names}
        if len(found) > 1 and not found <= _SPLITS:
            break
        depth += 1
    return {name: name.parts[depth] for name in names}


def _warn_left_out(path: Path, error: OSError) -> None:
    """Warn that a file or folder cannot be read."""
    warnings.warn(f"{path} is left out: {error}", MTLassoWarning, stacklevel=3)
