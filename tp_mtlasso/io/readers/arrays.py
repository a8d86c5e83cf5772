"""Readers of data that is numbers already: NumPy files, and tables with a sample per row."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp_mtlasso.errors import DataError, MTLassoError, first_line
from tp_mtlasso.io.readers.sampling import draw_sample
from tp_mtlasso.io.readers.tables import parse_number, read_rows
from tp_mtlasso.io.readers.texts import find_column


def is_array_file(path: Path) -> bool:
    """Return whether `path` ends in .npy or .npz."""
    return path.suffix.lower() in (".npy", ".npz")


def read_arrays(
    path: Path, count: int, seed: int, column: str | None, arguments: Collection[str]
) -> Tensor | dict[str, Tensor]:
    """Return up to `count` random rows of the arrays in a .npy or .npz file.

    Args:
        path: The file. Each array has one sample in each row.
        count: The most rows to draw. All arrays give the same rows.
        seed: The seed of the draw.
        column: The name or number of the array to read. None reads the arrays that are named
            after `arguments`, or else the file's only array.
        arguments: The names of the arguments of the model's `forward`.

    Returns:
        Tensors by name if the arrays are named after arguments, and otherwise a single tensor.
    """
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        names = (
            []
            if isinstance(stored, np.ndarray)
            else _choose_arrays(list(stored), column, arguments, path)
        )
        arrays = {name: stored[name] for name in names} or {"": stored}
    except MTLassoError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path} as plain arrays ({first_line(error)}).") from error
    lengths = {len(a) if a.ndim > 1 and a.dtype.kind in "biuf" else 0 for a in arrays.values()}
    if len(lengths) > 1 or not (length := lengths.pop()):
        shapes = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays.values())
        raise DataError(f"{path} holds {shapes}. It must have numbers, with a sample in each row.")
    rows = np.random.default_rng(seed).choice(length, min(count, length), replace=False)
    sampled = {name: _to_tensor(array[rows]) for name, array in arrays.items()}
    return sampled if set(sampled) <= set(arguments) else sampled.popitem()[1]


def read_numbers(path: Path, count: int, seed: int) -> Tensor:
    """Return up to `count` random rows of a table of numbers, as a (rows, columns) tensor."""
    rows = draw_sample(read_rows(path), count, seed)
    for name, cell in ((name, row.get(name)) for row in rows for name in rows[0]):
        if parse_number(cell) is None:
            raise DataError(
                f"Column {name!r} of {path} holds {cell!r}. This model has no tokenizer, so every "
                "cell must be one of its inputs: a number, with a point for decimals."
            )
    return _to_tensor(np.array([[float(row[name]) for name in rows[0]] for row in rows]))


def _choose_arrays(
    names: list[str], column: str | None, arguments: Collection[str], path: Path
) -> list[str]:
    """Return which of the `names` of the arrays in a .npz file are the model's inputs.

    That is the one that `column` names, or else those among the model's `arguments` other than
    "labels", or else the only one. `DataError` is raised if that leaves the choice open, or if a
    mask would be left out.
    """
    if column is not None:
        return [find_column(column, names, path)]
    if matching := [name for name in names if name in arguments and name != "labels"]:
        if masks := [name for name in names if "mask" in name and name not in matching]:
            raise DataError(f"{path} holds {masks[0]!r}, which the model does not take. Rename it.")
        return matching
    if len(names) == 1:
        return names
    raise DataError(f"{path} holds {names}. Choose the model's input with --column.")


def _to_tensor(array: Any) -> Tensor:
    """Return a copy of a NumPy array as a float32, bool or int64 tensor, according to its kind."""
    dtype = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
    return torch.from_numpy(np.array(array, dtype=dtype))
