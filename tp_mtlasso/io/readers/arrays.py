"""Readers of data that is numbers already: NumPy files, and tables with a sample in each row."""

import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp_mtlasso.errors import DataError, MTLassoError, first_line
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.sampling import shuffle_indices
from tp_mtlasso.io.readers.tables.names import is_id_name, is_label_name
from tp_mtlasso.io.readers.tables.table import Columns, list_names
from tp_mtlasso.io.readers.vectors import read_vectors

_Arrays = dict[str, np.ndarray]


def is_array_file(path: Path) -> bool:
    """Return whether `path` ends in .npy or .npz."""
    return path.suffix.lower() in (".npy", ".npz")


def read_numbers(request: DataRequest, features: int | None = None) -> Iterator[Record]:
    """Return an iterator over all the rows of a table as float32 tensors, in a random order.

    The inputs are the columns that the request names, in that order, or else all columns but the
    ids and the labels.

    Args:
        request: The file, the seed, and the columns if the user has named them.
        features: How many numbers the model takes in a sample, such as the `in_features` of its
            first layer. Pass it only if it is certain. It settles which columns are inputs where
            their names do not, and a table that gives another number is refused with the flags
            that would mend it.

    Raises:
        DataError: The file cannot be read, an input is no number, or the columns are unclear.
    """
    records = read_vectors(request, features)
    return (Record((torch.from_numpy(record.values[0]),), record.label) for record in records)


def read_arrays(request: DataRequest, arguments: Collection[str]) -> Iterator[Record]:
    """Return an iterator over all the rows of a .npy or .npz file, in a random order.

    Args:
        request: The file, in which each array has a sample in each row. Its `columns` name arrays
            of a .npz file, or number the columns of a table in a .npy file.
        arguments: The names of the arguments of the model's `forward`, in order.

    Returns:
        Records whose one value has no batch axis. It is a dict of tensors by argument if the arrays
        are named after arguments or if there are several, and otherwise a tensor.
    """
    path = request.path
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            arrays, labels = _split_table(stored, request)
        else:
            with stored:
                arrays, labels = _load_archive(stored, request, arguments)
    except MTLassoError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path} as plain arrays ({first_line(error)}).") from error
    lengths = {len(a) if a.ndim > 1 and a.dtype.kind in "biuf" else 0 for a in arrays.values()}
    if len(lengths) > 1 or not (length := lengths.pop()):
        shapes = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays.values())
        raise DataError(f"{path} holds {shapes}. It must have numbers, with a sample in each row.")
    if labels is not None and labels.shape[:1] != (length,):
        raise DataError(
            f"{path} has {length} samples, but labels of the shape {list(labels.shape)}. Name an "
            "array that has a label for each sample with --label-column."
        )

    def make_record(row: int) -> Record:
        named = {name: _to_tensor(array[row]) for name, array in arrays.items()}
        sample = named if set(named) <= set(arguments) else named.popitem()[1]
        return Record((sample,), None if labels is None else labels[row : row + 1].tolist()[0])

    return map(make_record, shuffle_indices(length, request.seed))


def _split_table(array: np.ndarray, request: DataRequest) -> tuple[_Arrays, np.ndarray | None]:
    """Return the inputs and the labels in a .npy file, whose columns have only numbers."""
    if not request.columns and not request.wants_labels:
        return {"": array}, None
    if array.ndim != 2:
        raise DataError(
            f"{request.path} holds one array of the shape {list(array.shape)}, which has no "
            "columns for --column or for labels. Save inputs and labels together in a .npz file."
        )
    columns = Columns(request.path, [str(n + 1) for n in range(array.shape[1])], has_header=False)
    names = columns.find_all(request.columns)
    label = columns.find_label(request, names)
    indices = [int(name) - 1 for name in names or columns.names if name != label]
    return {"": array[:, indices]}, None if label is None else array[:, int(label) - 1]


def _load_archive(
    stored: Any, request: DataRequest, arguments: Collection[str]
) -> tuple[_Arrays, np.ndarray | None]:
    """Return the inputs and the labels in a .npz file.

    Several inputs that are not all named after the model's `arguments` go to those in order.
    """
    columns = Columns(request.path, list(stored))
    names = columns.find_all(request.columns) or _choose_arrays(columns, request, arguments)
    label = columns.find_label(request, names)
    by_position = len(names) > 1 and not set(names) <= set(arguments)
    keys = list(arguments)[: len(names)] if by_position else names
    if len(keys) < len(names):
        raise DataError(f"--column names {len(names)} arrays, but the model takes {len(keys)}.")
    arrays = {key: stored[name] for key, name in zip(keys, names, strict=True)}
    return arrays, None if label is None else stored[label]


def _choose_arrays(columns: Columns, request: DataRequest, arguments: Collection[str]) -> list[str]:
    """Return which arrays of a .npz file are the model's inputs.

    Those are the arrays named after its `arguments`, or else the only one that holds neither ids
    nor labels. `DataError` is raised if that leaves the choice open, or would leave out a mask.
    """
    label = request.label_column and columns.find(request.label_column, "--label-column")
    names = [name for name in columns.names if name != label]
    if matching := [name for name in names if name in arguments and name != "labels"]:
        if masks := [name for name in names if "mask" in name and name not in matching]:
            raise DataError(
                f"{columns.path} holds {masks[0]!r}, which the model does not take. Rename it."
            )
        return matching
    if len(names) > 1:
        names = [name for name in names if not is_label_name(name) and not is_id_name(name)]
    if len(names) != 1:
        raise DataError(
            f"{columns.path} holds {list_names(columns.names)}. Choose the model's input with "
            "--column."
        )
    return names


def _to_tensor(array: Any) -> Tensor:
    """Return a copy of a NumPy array as a float32, bool or int64 tensor, according to its kind."""
    dtype = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
    return torch.from_numpy(np.array(array, dtype=dtype))
