"""Readers of the rows of a text file or a table, one row at a time."""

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
from tp_mtlasso.io.readers.tuning import TUNING
from tp_mtlasso.utils.extras import import_optional

Row = dict[str, Any]

_SEPARATORS = "\t;,|"


@dataclass(frozen=True)
class _Layout:
    """The way in which one separator divides a delimited file into columns.

    Attributes:
        separator: The character between cells.
        width: The most common number of cells in a row.
        regular_rows: How many of the inspected rows have that width.
    """

    separator: str
    width: int
    regular_rows: int


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the non-empty rows of a text file or a table, as dicts from column name to cell.

    A line of plain text is a row with the one column "text".

    Raises:
        DataError: The file's format is unknown, or the file is damaged or not UTF-8.
    """
    if path.is_dir() or (reader := _READERS.get(path.suffix.lower())) is None:
        raise DataError(
            f"{path} is none of the formats that this model takes: {', '.join(_READERS)}, .npy "
            "and .npz."
        )
    try:
        yield from reader(path)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except MTLassoError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {first_line(error)}.") from error


def parse_number(cell: Any) -> float | None:
    """Return a table's cell as a float, or None if it is not a number."""
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None


def _read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, and raise `DataError` if it is binary or UTF-16."""
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            if "\0" in line:
                raise DataError(f"{path} is binary or UTF-16. Save it as UTF-8 text.")
            yield line


def _read_plain_text(path: Path) -> Iterator[Row]:
    """Yield each non-blank line of a text file as a row with the one column "text"."""
    return ({"text": line} for line in _read_lines(path) if line.strip())


def _read_json_lines(path: Path) -> Iterator[Row]:
    """Yield each line of a JSON Lines file as a flat row. A bare value gets the column "text"."""
    for number, line in enumerate(_read_lines(path), 1):
        try:
            value = json.loads(line) if line.strip() else {}
        except ValueError as error:
            raise DataError(f"Line {number} of {path} is not JSON ({error}).") from error
        if value:
            yield _flatten_row(value if isinstance(value, dict) else {"text": value})


def _read_parquet(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file, with nested columns flattened."""
    for batch in import_optional("pyarrow.parquet", "parquet").ParquetFile(path).iter_batches(1024):
        yield from map(_flatten_row, batch.to_pylist())


def _flatten_row(row: Row) -> Row:
    """Return a row with nested keys joined by dots, and each list or chat joined into a text."""
    flat: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": cell for inner, cell in _flatten_row(value).items()}
        elif isinstance(value, list):
            turns = (turn.get("content") if isinstance(turn, dict) else turn for turn in value)
            flat[key] = "\n".join(turn for turn in turns if isinstance(turn, str))
        else:
            flat[key] = value
    return flat


def _read_delimited(path: Path) -> Iterator[Row]:
    """Yield the data rows of a CSV or TSV file, whose separator and header are guessed.

    Columns without a header are named by their number, from 1.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))  # A cell may hold a document.
    one_column = _Layout("\t" if path.suffix.lower() == ".tsv" else ",", 1, 0)
    layouts = filter(None, (_guess_layout(path, separator) for separator in _SEPARATORS))
    layout = max(layouts, key=attrgetter("regular_rows"), default=one_column)
    rows = _read_cells(path, layout.separator)
    first = list(islice(rows, TUNING.inspected_rows))
    if (header_index := _find_header(first, layout.width)) is None:
        header = [str(number) for number in range(1, layout.width + 1)]
        data = list(dropwhile(lambda row: sum(map(bool, row)) < min(layout.width, 2), first))
    else:
        header, *data = first[header_index:]
    names = [
        n if header.count(n) == 1 and n else f"{n} ({i})".strip() for i, n in enumerate(header, 1)
    ]
    start = int(header[0] == "")  # An unnamed first column is a data frame's index.
    for row in chain(data, rows):
        if any(row[len(names) :]):
            raise DataError(
                f"A row of {path} has more cells than the first, at {row[len(names) - 1][:40]!r}. "
                f"Put quotes around cells that hold {layout.separator!r}."
            )
        if header_index is None or row != header:  # Joined files repeat their header.
            yield dict(zip(names[start:], row[start:], strict=False))


def _read_cells(path: Path, separator: str) -> Iterator[list[str]]:
    """Yield each non-empty row of a delimited file as a list of cells, stripped of spaces."""
    # Tab-separated text often has quotes that are part of it, which no strict reader accepts.
    quoting: Any = (
        csv.QUOTE_NONE if separator == "\t" and not _has_valid_quoting(path) else csv.QUOTE_MINIMAL
    )
    rows = csv.reader(
        _read_lines(path), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    return ([cell.strip() for cell in row] for row in rows if any(map(str.strip, row)))


def _has_valid_quoting(path: Path) -> bool:
    """Return whether a tab-separated file parses when its quotes are read strictly, as in CSV."""
    try:
        for _ in csv.reader(_read_lines(path), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _guess_layout(path: Path, separator: str) -> _Layout | None:
    """Return the layout that `separator` gives a file, or None if that makes no table of it.

    A table has rows of mostly one width and, unless tabs separate it, a header or a column of
    numbers.
    """
    cells = csv.reader(_read_lines(path), delimiter=separator, skipinitialspace=True)
    rows = [
        [cell.strip() for cell in row] for row in islice(cells, TUNING.inspected_rows) if any(row)
    ]
    for width, count in Counter(map(len, rows)).most_common(1):
        is_table = (
            separator == "\t" or _find_header(rows, width) is not None or _has_numeric_column(rows)
        )
        is_regular = count >= TUNING.min_regular_share * (len(rows) - TUNING.max_title_rows)
        if width > 1 and is_table and is_regular:
            return _Layout(separator, width, count)
    return None


def _has_numeric_column(rows: list[list[str]]) -> bool:
    """Return whether some column holds only numbers in the last three rows below the first."""
    columns = zip(*rows[1:][-3:], strict=False)
    return any(all(parse_number(cell) is not None for cell in column) for column in columns)


def _find_header(rows: list[list[str]], width: int) -> int | None:
    """Return the index of the header among a table's first `rows`, or None if it has none.

    `width` is the number of columns. Titles above the header are skipped. They are recognised by
    filling only one cell, or by holding a number.
    """
    has_numbers = _has_numeric_column(rows)
    max_words: float = TUNING.max_heading_words if width > 1 else 1
    if has_numbers:  # Then the lack of numbers marks the header, however long its headings are.
        max_words = math.inf
    for index, row in enumerate(rows[: TUNING.max_title_rows + 1]):
        filled = list(filter(None, row))
        if len(row) < width or len(filled) < min(width, 2):
            continue
        is_words = all(parse_number(x) is None and len(x.split()) <= max_words for x in filled)
        # pandas heads unnamed columns with 0, 1, 2 and so on.
        is_numbered = width > 2 and filled == [str(n) for n in range(len(filled))]
        if is_words or is_numbered:
            # A row of group headings may stand directly above the real header.
            below = _find_header(rows[index + 1 :], width) if has_numbers else None
            return index + 1 if below == 0 else index
        if not has_numbers and width > 1:
            return None  # This row is data, so a row of short texts further down is data too.
    return None


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".txt": _read_plain_text,
    ".jsonl": _read_json_lines,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".parquet": _read_parquet,
}
