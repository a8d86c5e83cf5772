"""The rows of a text file or a table, one at a time."""

import csv
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import DataError, MTLassoError, first_line
from tp_mtlasso.utils.extras import optional

Row = dict[str, Any]

_SEPARATORS = "\t;,|"
_ROWS_TO_GO_BY = 200
_MOST_TITLES = 5
_LONGEST_HEADING = 3  # in words


@dataclass(frozen=True)
class _Layout:
    separator: str
    width: int
    rows: int  # of the first ones, that have this width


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
            yield _flat(value if isinstance(value, dict) else {"text": value})


def _parquet(path: Path) -> Iterator[Row]:
    for batch in optional("pyarrow.parquet", "parquet").ParquetFile(path).iter_batches(1024):
        yield from map(_flat, batch.to_pylist())


def _flat(row: Row) -> Row:
    """Nested keys are joined with dots, and the turns of a chat become one text."""
    flat: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": cell for inner, cell in _flat(value).items()}
        elif isinstance(value, list):
            turns = (turn.get("content") if isinstance(turn, dict) else turn for turn in value)
            flat[key] = "\n".join(turn for turn in turns if isinstance(turn, str))
        else:
            flat[key] = value
    return flat


def _separated(path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))  # a cell may hold a whole document
    plain = _Layout("\t" if path.suffix.lower() == ".tsv" else ",", 1, 0)
    layouts = filter(None, (_layout(path, separator) for separator in _SEPARATORS))
    layout = max(layouts, key=attrgetter("rows"), default=plain)
    rows = _cells(path, layout.separator)
    first = list(islice(rows, _ROWS_TO_GO_BY))
    if (top := _header_place(first, layout.width)) is None:
        header = [str(place) for place in range(1, layout.width + 1)]
        data = list(dropwhile(lambda row: sum(map(bool, row)) < min(layout.width, 2), first))
    else:
        header, *data = first[top:]
    names = [
        n if header.count(n) == 1 and n else f"{n} ({i})".strip() for i, n in enumerate(header, 1)
    ]
    start = int(header[0] == "")  # a data frame's index
    for row in chain(data, rows):
        if any(row[len(names) :]):
            raise DataError(
                f"A row of {path} has more cells than the first, at {row[len(names) - 1][:40]!r}. "
                f"Put quotes around cells that hold {layout.separator!r}."
            )
        if top is None or row != header:  # files that were joined repeat their header
            yield dict(zip(names[start:], row[start:], strict=False))


def _cells(path: Path, separator: str) -> Iterator[list[str]]:
    # Tab-separated text often has quotes that are part of it, which no strict reader accepts.
    quoting: Any = (
        csv.QUOTE_NONE if separator == "\t" and not _is_quoted(path) else csv.QUOTE_MINIMAL
    )
    rows = csv.reader(
        _lines(path), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    return ([cell.strip() for cell in row] for row in rows if any(map(str.strip, row)))


def _is_quoted(path: Path) -> bool:
    try:
        for _ in csv.reader(_lines(path), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _layout(path: Path, separator: str) -> _Layout | None:
    """If the separator makes a table: rows of one width, with a header or a column of numbers."""
    cells = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in islice(cells, _ROWS_TO_GO_BY) if any(row)]
    for width, count in Counter(map(len, rows)).most_common(1):
        is_table = separator == "\t" or _header_place(rows, width) is not None or _has_numbers(rows)
        if width > 1 and is_table and count >= 0.8 * (len(rows) - _MOST_TITLES):
            return _Layout(separator, width, count)
    return None


def _has_numbers(rows: list[list[str]]) -> bool:
    """Whether the last rows have a column of them."""
    columns = zip(*rows[1:][-3:], strict=False)
    return any(all(number_in(cell) is not None for cell in column) for column in columns)


def _header_place(rows: list[list[str]], width: int) -> int | None:
    """Titles above it fill one cell, or hold a number."""
    longest = math.inf if _has_numbers(rows) else _LONGEST_HEADING if width > 1 else 1
    for place, row in enumerate(rows[: _MOST_TITLES + 1]):
        filled = list(filter(None, row))
        if len(row) < width or len(filled) < min(width, 2):
            continue
        words = all(number_in(cell) is None and len(cell.split()) <= longest for cell in filled)
        if words or (
            width > 2 and filled == [str(n) for n in range(len(filled))]
        ):  # as pandas has it
            below = _header_place(rows[place + 1 :], width) if longest == math.inf else None
            return place + 1 if below == 0 else place  # a row of group headings may stand above
        if not _has_numbers(rows) and width > 1:
            return None  # it is data, and a short row further down is too
    return None


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".txt": _plain,
    ".jsonl": _json_lines,
    ".csv": _separated,
    ".tsv": _separated,
    ".parquet": _parquet,
}
