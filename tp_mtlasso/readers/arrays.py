"""Inputs that are numbers already: NumPy's files, and tables with a sample in each row."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp_mtlasso.errors import DataError, MTLassoError, first_line
from tp_mtlasso.readers.sampling import sample_of
from tp_mtlasso.readers.tables import number_in, rows_in
from tp_mtlasso.readers.texts import column_named


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_arrays(
    path: Path, count: int, seed: int, column: str | None, arguments: Collection[str]
) -> Tensor | dict[str, Tensor]:
    """The one array, the one that `column` names, or those that are named after `arguments`."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        names = (
            [] if isinstance(stored, np.ndarray) else _chosen(list(stored), column, arguments, path)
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
    found = {name: _tensor(array[rows]) for name, array in arrays.items()}
    return found if set(found) <= set(arguments) else found.popitem()[1]


def read_numbers(path: Path, count: int, seed: int) -> Tensor:
    rows = sample_of(rows_in(path), count, seed)
    for name, cell in ((name, row.get(name)) for row in rows for name in rows[0]):
        if number_in(cell) is None:
            raise DataError(
                f"Column {name!r} of {path} holds {cell!r}. This model has no tokenizer, so every "
                "cell must be one of its inputs: a number, with a point for decimals."
            )
    return _tensor(np.array([[float(row[name]) for name in rows[0]] for row in rows]))


def _chosen(
    names: list[str], column: str | None, arguments: Collection[str], path: Path
) -> list[str]:
    if column is not None:
        return [column_named(column, names, path)]
    if taken := [name for name in names if name in arguments and name != "labels"]:
        if masks := [name for name in names if "mask" in name and name not in taken]:
            raise DataError(f"{path} holds {masks[0]!r}, which the model does not take. Rename it.")
        return taken
    if len(names) == 1:
        return names
    raise DataError(f"{path} holds {names}. Choose the model's input with --column.")


def _tensor(array: Any) -> Tensor:
    kind = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
    return torch.from_numpy(np.array(array, dtype=kind))
