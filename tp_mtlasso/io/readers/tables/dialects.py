"""Splitting a delimited file into cells with DuckDB, in a way that is checked to lose no row.

DuckDB parses the file, but is told the dialect. Its own sniffer skips all the rows above one that
has an extra cell, takes apostrophes for quotes, and splits numbers at their decimal commas.
"""

import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.io.readers.tables.cells import parse_any_number
from tp_mtlasso.io.readers.tables.database import scan_csv
from tp_mtlasso.io.readers.tables.headers import Cells, find_numeric_columns, find_top
from tp_mtlasso.io.readers.tables.lines import read_lines
from tp_mtlasso.io.readers.tuning import TUNING

_SEPARATORS = "\t;|,"  # Of two that fit equally well, the one that is rarer in text wins.
# DuckDB drops the rest of a file after a quote that is never closed. So this line is added at the
# end, and a reading that does not reach it is refused.
_END = "\x03end of file\x03"
_SPACES_BEFORE_QUOTE = re.compile(r'(?<=[,;|\t]) {2,}(?=")')  # DuckDB allows only one there.
# One heading above numbers such as "1,5" is one column with decimal commas, and not two columns.
_COLUMN_OF_DECIMALS = re.compile(r"[^,;|\t\n]*(\n-?\d+(,\d+)?)+")
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class _Dialect:
    """The characters that separate cells, enclose them, and escape a quote inside them."""

    separator: str
    quote: str = '"'
    escape: str = '"'


class DelimitedFile:
    """The rows of a CSV or TSV file, as lists of cells.

    DuckDB reads a scratch copy, which has one kind of line ending and lives as long as this object.

    Args:
        path: The file.
        of_numbers: Whether the file is a table of numbers. Then spaces may separate the cells, and
            a title or the header may begin with "#", as NumPy writes them.

    Attributes:
        head: The first rows.
        width: The number of columns.
    """

    def __init__(self, path: Path, *, of_numbers: bool = False) -> None:
        self._path = path
        self._scratch = TemporaryDirectory()
        self._copy = Path(self._scratch.name, "table.csv")
        self._top_text = ""
        self._has_quotes = False
        self._write_copy(of_numbers)
        self._dialect, self.width = self._choose_separator()
        if self._has_quotes:
            self._dialect = self._choose_quoting()
        self.head = list(islice(self.read_rows(), TUNING.inspected_rows))

    def read_rows(self) -> Iterator[Cells]:
        """Yield each row that is not empty, with its cells stripped of spaces."""
        return self._parse(self._dialect)

    @property
    def separator(self) -> str:
        """The character between cells."""
        return self._dialect.separator

    def __del__(self) -> None:
        self._scratch.cleanup()

    def _write_copy(self, of_numbers: bool) -> None:
        """Write the scratch copy, and keep its first lines."""
        spaced = of_numbers and _is_separated_by_spaces(self._path)
        top: list[str] = []
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for line in read_lines(self._path):
                if of_numbers and line.startswith("# "):
                    line = line[2:]
                if spaced:
                    line = "\t".join(line.split())
                if '"' in line:
                    self._has_quotes = True
                    line = _SPACES_BEFORE_QUOTE.sub(" ", line)
                if len(top) < TUNING.inspected_rows and line.strip():
                    top.append(line)
                copy.write(line + "\n")
            copy.write(_END + "\n")
        self._top_text = "\n".join(top)

    def _choose_separator(self) -> tuple[_Dialect, int]:
        """Return the dialect that makes the most regular table of the first rows, and its width."""
        if _COLUMN_OF_DECIMALS.fullmatch(self._top_text):
            return _Dialect("\t"), 1
        default = _Dialect("\t" if self._path.suffix.lower() == ".tsv" else ",")
        best, best_width, best_count = default, 1, 0
        for dialect in (_Dialect("\t", "", ""), *map(_Dialect, _SEPARATORS)):
            if dialect.separator not in self._top_text:
                continue
            rows = list(islice(self._parse(dialect, lenient=True), TUNING.inspected_rows))
            width, count = _measure_table(rows, dialect.separator)
            if count > best_count:
                best, best_width, best_count = _Dialect(dialect.separator), width, count
        return best, best_width

    def _choose_quoting(self) -> _Dialect:
        """Return the first way of reading quotes under which the whole file parses.

        Tab-separated text is often written without any quoting, so its quotes are taken literally
        if they do not parse, or if they would merge whole rows.
        """
        literal = replace(self._dialect, quote="", escape="") if self.separator == "\t" else None
        errors = []
        for dialect in (self._dialect, replace(self._dialect, escape="\\")):
            try:
                merged = self._find_merged_rows(dialect)
            except DataError as error:
                errors.append(error)
                continue
            if merged and literal and self.width > 1:
                return literal
            if merged:
                lines = sum("".join(row).count("\n") + 1 for row in merged)
                warnings.warn(
                    f"Quotes in {self._path} join {lines} lines into {len(merged)} row(s), from "
                    f"{self.separator.join(merged[0])[:40]!r} on. If each line is a row, put "
                    "quotes around the cells that hold a quote, and double that quote.",
                    MTLassoWarning,
                    stacklevel=2,
                )
            return dialect
        if literal is None:
            raise errors[0]
        return literal

    def _find_merged_rows(self, dialect: _Dialect) -> list[Cells]:
        """Return the rows that span lines, if each of those lines could be a row of its own.

        That is what two stray quotes do. Real cells of several lines seldom have the separators.
        """
        merged: list[Cells] = []
        is_meant = False
        for row in self._parse(dialect):
            if is_meant or "\n" not in (text := dialect.separator.join(row)):
                continue
            lines = filter(str.strip, text.split("\n"))
            merged.append(row)
            if self.width == 1:
                is_meant = len(merged) > TUNING.max_stray_quote_pairs
            else:
                is_meant = not all(_is_like(line.split(dialect.separator), row) for line in lines)
        return [] if is_meant else merged

    def _parse(self, dialect: _Dialect, *, lenient: bool = False) -> Iterator[Cells]:
        """Yield the rows under `dialect`. A lenient reading skips the rows that do not parse."""
        max_bytes = min(4 * TUNING.max_line_characters, self._copy.stat().st_size + 1024)
        rows = scan_csv(
            self._copy,
            auto_detect=False,
            header=False,
            delim=dialect.separator,
            quote=dialect.quote,
            escape=dialect.escape,
            new_line=r"\n",
            columns={f"c{i}": "VARCHAR" for i in range(self._count_most_cells(dialect))},
            null_padding=True,
            nullstr=_END * 2,  # So an empty cell is "", and only a cell that is absent is None.
            parallel=False,
            ignore_errors=lenient,
            max_line_size=max_bytes,
            buffer_size=max_bytes,
        )
        cells: Cells = []
        try:
            for row in rows:
                if (cells := [c.strip() for c in row if c is not None]) == [_END]:
                    return
                if any(cells):
                    yield cells
        except duckdb.InvalidInputException as error:
            raise self._explain(str(error), dialect) from error
        if not lenient:
            raise self._explain("unterminated quote", dialect, dialect.separator.join(cells))

    def _count_most_cells(self, dialect: _Dialect) -> int:
        """Return how many columns DuckDB must be given to hold any of the first rows."""
        text = _QUOTED.sub("", self._top_text) if dialect.quote else self._top_text
        counts = [line.count(dialect.separator) + 1 for line in text.split("\n")]
        if statistics.median_high(counts) > TUNING.max_columns:
            raise DataError(
                f"{self._path} has more than the limit of {TUNING.max_columns:,} columns. Save it "
                "as a .npy file."
            )
        return min(max(counts), TUNING.max_columns) + 1

    def _explain(self, message: str, dialect: _Dialect, line: str = "") -> DataError:
        """Return our error for DuckDB's `message`, whose advice names options that users lack."""
        line = line or message.partition("Original Line:")[2].strip().partition("\n")[0]
        if "Expected Number of Columns" in message:
            return make_extra_cells_error(self._path, line, dialect.separator)
        if "unterminated quote" in message:
            return DataError(
                f"A quote in {self._path} is not closed at the end of its cell, near "
                f"{line[:60]!r}. Put quotes around the whole cell, and double those inside it."
            )
        return DataError(f"Cannot read {self._path}: {' '.join(message.splitlines()[:3])[:300]}")


def make_extra_cells_error(path: Path, line: str, separator: str) -> DataError:
    """Return the error for a `line` that has more cells than the table has columns."""
    return DataError(
        f"A row of {path} has more cells than the table has columns: {line[:60]!r}. Put quotes "
        f"around cells that hold {separator!r}."
    )


def _measure_table(rows: list[Cells], separator: str) -> tuple[int, int]:
    """Return the width of the table that `rows` make, and how many of them are regular.

    The count is 0 if they are only sentences that were split at their punctuation. A table has rows
    of mostly one length and, unless tabs separate it, a header, numbers, or a column of labels.
    """
    length, count = max(Counter(map(len, rows[::-1])).items(), key=itemgetter(1), default=(1, 0))
    if length == 1 or count < TUNING.min_regular_share * (len(rows) - TUNING.max_title_rows):
        return 1, 0
    columns = list(zip(*(row for row in rows if len(row) == length), strict=True))
    width = max(number for number, cells in enumerate(columns, 1) if any(cells))
    has_labels = count == len(rows) and any(
        1 < len(set(cells)) <= TUNING.max_label_variety * count for cells in columns
    )
    is_table = (
        separator == "\t"
        or has_labels
        or find_numeric_columns(rows, width)
        or (find_top(rows, width).header and (width > 1 or count == len(rows)))
    )
    return (width, count) if is_table else (1, 0)


def _is_like(cells: Cells, row: Cells) -> bool:
    """Return whether `cells` are as many as a row's, and have numbers at the ends where it has."""
    ends = [end for end in (0, -1) if parse_any_number(row[end]) is not None]
    return len(cells) >= len(row) and all(parse_any_number(cells[i]) is not None for i in ends)


def _is_separated_by_spaces(path: Path) -> bool:
    """Return whether the data rows of a table of numbers have only spaces between their cells."""
    lines = list(islice(filter(str.strip, read_lines(path)), TUNING.max_title_rows + 2))
    last = lines[-1] if lines else ""
    return len(last.split()) > 1 and not any(separator in last for separator in _SEPARATORS)
