"""Choosing the input columns of a table of numbers, and turning its rows into vectors."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.sampling import shuffle_records
from tp_mtlasso.io.readers.tables.cells import (
    is_empty,
    is_missing_number,
    parse_any_number,
    parse_nested,
    parse_number,
)
from tp_mtlasso.io.readers.tables.formats import open_table
from tp_mtlasso.io.readers.tables.names import is_id_name, is_label_name
from tp_mtlasso.io.readers.tables.table import Row, Table, list_names
from tp_mtlasso.io.readers.tuning import TUNING

_REMEDY = (
    "Name the inputs in order with --column (--column 2-5 names four), and the labels with "
    "--label-column."
)


def read_vectors(request: DataRequest, features: int | None = None) -> Iterator[Record]:
    """Return an iterator over a table's rows as float32 NumPy arrays, in a random order.

    `features` is the number of values that the model takes, or None if that is unknown.
    """
    table = open_table(request.path, of_numbers=True)
    inputs = table.columns.find_all(request.columns) or _choose_inputs(table, request, features)
    label = table.columns.find_label(request, inputs)
    shape = _read_vector(table, table.head[0], inputs, 1).shape
    if features is not None and features not in (shape[-1], np.prod(shape)):
        raise DataError(
            f"The model takes {features} numbers, but {list_names(inputs)} of {table.path} give "
            f"{np.prod(shape)}. {_REMEDY} {table.columns.describe()}"
        )
    return (
        Record((np.frombuffer(record.values[0], np.float32).reshape(shape).copy(),), record.label)
        for record in shuffle_records(_pack_rows(table, inputs, label, shape), request.seed)
    )


def _choose_inputs(table: Table, request: DataRequest, features: int | None) -> list[str]:
    """Return the columns that are neither ids nor labels, or raise `DataError` if that is open."""
    columns = table.columns
    label = request.label_column and columns.find(request.label_column, "--label-column")
    names = [name for name in columns.names if name != label and not _is_id(table, name)]
    sizes = {name: _count_numbers(table, name) for name in names}
    inputs = [name for name in names if not is_label_name(name)]
    # Beside a single number called x, y may be a coordinate.
    x, y = columns.find_usual("x"), columns.find_usual("y")
    if y in names and sizes.get(x or "") == 1:
        with_y = [name for name in names if name in inputs or name == y]
        if features is None and label is None and columns.find_usual("z") is None:
            raise DataError(f"Column {y!r} of {table.path} may be an input or the label. {_REMEDY}")
        if features is None or features == sum(sizes[name] for name in with_y):
            inputs = with_y
    numeric = [name for name in inputs if sizes[name]]
    vectors = [name for name in numeric if sizes[name] > 1]
    if not numeric:
        raise DataError(
            f"{table.path} has no column of numbers besides ids and labels, and this model has no "
            f"tokenizer. {_REMEDY} {columns.describe()}"
        )
    if features is not None:
        fitting = [name for name in vectors if sizes[name] == features]
        if len(fitting) == 1:
            return fitting
        # Words in the first or last column are names or classes. Elsewhere they may be an input.
        are_words_at_ends = all(sizes[name] for name in inputs[1:-1])
        if are_words_at_ends and sum(sizes[name] for name in numeric) == features:
            return numeric
    if vectors and len(inputs) > 1:
        raise DataError(
            f"{table.path} has lists of numbers in {list_names(vectors)}, and other columns too. "
            f"{_REMEDY} {columns.describe()}"
        )
    return inputs  # If some of them hold words, or there are too many, reading them will say so.


def _is_id(table: Table, name: str) -> bool:
    """Return whether a column identifies the rows, by its name or because it counts them."""
    if is_id_name(name):
        return _count_numbers(table, name) <= 1  # A list, such as "ids", holds inputs.
    if len(table.head) < TUNING.min_pattern_rows or len(table.columns.names) == 1:
        return False
    numbers = map(parse_number, (row.get(name) for row in table.head))
    return all(a is not None and a.is_integer() and b == a + 1 for a, b in pairwise(numbers))


def _count_numbers(table: Table, name: str) -> int:
    """Return how many numbers a cell of a column holds. That is 0 for a column of words."""
    for cell in (parse_nested(row.get(name)) for row in table.head):
        if isinstance(cell, list):
            with suppress(ValueError, TypeError):
                return np.array(cell, dtype=np.float32).size
        elif not is_missing_number(cell) and parse_any_number(cell) is not None:
            return 1
    return 0


def _pack_rows(
    table: Table, inputs: list[str], label: str | None, shape: tuple[int, ...]
) -> Iterator[Record]:
    """Yield each row with its vector as bytes, and warn of those that lack a wanted label."""
    number = unlabelled = 0
    for number, row in enumerate(table.read_rows(), 1):
        vector = _read_vector(table, row, inputs, number)
        if vector.shape != shape:
            raise DataError(
                f"Row {number} of {table.path} has the shape {list(vector.shape)}, and the first "
                f"has {list(shape)}. All rows must have the same."
            )
        value = None if label is None else table.read_label(row, label)
        if label is not None and is_empty(value):
            unlabelled += 1
        else:
            yield Record((vector.tobytes(),), value)
    if unlabelled == number:
        raise DataError(f"Column {label!r} of {table.path} is empty. Check --label-column.")
    if unlabelled:
        warnings.warn(
            f"{unlabelled:,} rows of {table.path} are left out, because they lack a label in "
            f"{label!r}.",
            MTLassoWarning,
            stacklevel=2,
        )


def _read_vector(table: Table, row: Row, inputs: list[str], number: int) -> np.ndarray:
    """Return the numbers in row `number`. A list that is the only input keeps its shape."""
    cells: list[Any] = [row.get(name) for name in inputs]
    if "," not in table.decimal_marks:
        with suppress(ValueError, TypeError):  # Most rows need nothing more than this.
            return np.array(list(map(float, cells)), dtype=np.float32)
    parts = [
        _read_cell(table, cell, name, number) for cell, name in zip(cells, inputs, strict=True)
    ]
    return np.atleast_1d(parts[0]) if len(parts) == 1 else np.concatenate(parts, axis=None)


def _read_cell(table: Table, cell: Any, name: str, number: int) -> np.ndarray:
    """Return the number or the list of numbers in a cell, or raise `DataError`."""
    place = f"Column {name!r} of {table.path} holds {str(cell or '')[:40]!r} in row {number}"
    if isinstance(nested := parse_nested(cell), list):
        with suppress(ValueError, TypeError):
            return np.array(nested, dtype=np.float32)
    with_point, with_comma = parse_number(cell), parse_number(cell, ",")
    if with_point is None and with_comma is None:
        remedy = "Fill it in, or remove the row." if is_missing_number(cell) else _REMEDY
        raise DataError(
            f"{place}. This model has no tokenizer, so each of its inputs must be a number. "
            f"{remedy} {table.columns.describe()}"
        )
    if (
        with_point is None
        or with_comma is None
        or with_point == with_comma
        or math.isnan(with_point)
    ):
        return np.array(with_comma if with_point is None else with_point, dtype=np.float32)
    marks = table.decimal_marks or ({"."} if "." in cell else set())
    if len(marks) != 1:
        raise DataError(
            f"{place}, which may mean {with_point:g} or {with_comma:g}. Save the numbers with a "
            "point for decimals, and without separators for thousands."
        )
    return np.array(with_comma if "," in marks else with_point, dtype=np.float32)
