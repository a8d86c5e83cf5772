"""The rows of a text file or a table, one at a time."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import DataError, MTLassoError, first_line
from tp_mtlasso.utils.extras import optional

Row = dict[str, Any]

_SEPARATORS = "\t;,|"
_ROWS_TO_GO_BY = 200
_MOST_TITLES = 5
_LONGEST_HEADING = 3  # in words


def rows_in(path: Path) -> Iterator[Row]:
    """A line of plain text is a row with the one column "text". Empty rows are left out."""
    if path.is_dir() or (reader := _READERS.get(path.suffix.lower())) is None:
        raise DataError(
            f"{path} is none of {', '.join(_READERS)}, .npy and .npz, which this model takes."
        )
    try:
        yield from reader(path)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except MTLassoError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {first_line(error)}.") from error


def number_in(cell: Any) -> float | None:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            if "\0" in line:
                raise DataError(f"{path} is binary or UTF-16. Save it as UTF-8 text.")
            yield line


def _plain(path: Path) -> Iterator[Row]:
    return ({"text": line} for line in _lines(path) if line.strip())


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), 1):
        try:
            value = json.loads(line) if line.strip() else {}
        except ValueError as error:
            raise DataError(f"Line {number} of {path} is not JSON ({error}).") from error
        if value:
            yield value if isinstance(value, dict) else {"text": value}


def _parquet(path: Path) -> Iterator[Row]:
    for batch in optional("pyarrow.parquet", "parquet").ParquetFile(path).iter_batches(1024):
        yield from batch.to_pylist()


def _separated(path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))  # a cell may hold a whole document
    separator, width = _shape(path)
    rows = _cells(path, separator)
    first = list(islice(rows, _MOST_TITLES + 1))
    # Titles fill one cell, or too few. So does the header of one column, which is the shortest.
    filled = [len(row) >= width and sum(map(bool, row)) > 1 for row in first]
    if width == 1:
        filled = [_is_header(row) and len(row[0].split()) == 1 for row in first]
    header, *data = first[filled.index(True) if any(filled) else 0 :] or [[]]
    names = [name or str(place) for place, name in enumerate(header, 1)]
    if not _is_header(header):
        names, data = [str(place) for place in range(1, len(header) + 1)], [header, *data]
    for row in chain(data, rows):
        if any(row[len(names) :]):
            raise DataError(
                f"A row of {path} has more cells than the first, at {row[len(names) - 1][:40]!r}. "
                f"Put quotes around cells that hold {separator!r}."
            )
        if row != header or names != header:  # files that were joined repeat their header
            yield dict(zip(names, row, strict=False))


def _cells(path: Path, separator: str) -> Iterator[list[str]]:
    # Tab-separated text often has quotes that are part of it, which no strict reader accepts.
    quoting: Any = (
        csv.QUOTE_NONE if separator == "\t" and not _is_quoted(path) else csv.QUOTE_MINIMAL
    )
    rows = csv.reader(_lines(path), delimiter=separator, quoting=quoting, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in rows if any(map(str.strip, row)))


def _is_quoted(path: Path) -> bool:
    try:
        for _ in csv.reader(_lines(path), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _shape(path: Path) -> tuple[str, int]:
    """The separator that gives most rows the same number of cells, and that number."""
    for separator in _SEPARATORS:
        rows = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True)
        counts = [len(row) for row in islice(rows, _ROWS_TO_GO_BY) if any(row)]
        for width, count in Counter(counts).most_common(1):
            if (
                width > 1
                and count >= 0.8 * (len(counts) - _MOST_TITLES)
                and width in counts[: _MOST_TITLES + 1]
            ):
                return separator, width
    return "\t" if path.suffix.lower() == ".tsv" else ",", 1


def _is_header(row: list[str]) -> bool:
    return all(number_in(cell) is None and len(cell.split()) <= _LONGEST_HEADING for cell in row)


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".txt": _plain,
    ".jsonl": _json_lines,
    ".csv": _separated,
    ".tsv": _separated,
    ".parquet": _parquet,
}
