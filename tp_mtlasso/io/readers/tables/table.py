"""A file of rows, and finding its columns by what the user calls them."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from tp_mtlasso.errors import DataError, MTLassoError, first_line
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.readers.tables.cells import DecimalMark, find_decimal_marks, parse_number
from tp_mtlasso.io.readers.tables.names import LABELS, normalize_name
from tp_mtlasso.io.readers.tuning import TUNING

Row = dict[str, Any]

# "NA", "none" and "nan" are not among these, because they are also the names of real classes.
_MISSING_LABELS = {"NaN", "n/a", "N/A", "#N/A"}


class Columns:
    """The names of a file's columns or arrays, and the ways in which a user may refer to them.

    Args:
        path: The file, for messages.
        names: The names, in the file's order.
        has_header: Whether the file gives the names. Otherwise they are numbers from 1.
    """

    def __init__(self, path: Path, names: Sequence[str], has_header: bool = True) -> None:
        self.path, self.names, self.has_header = path, list(names), has_header
        self._by_plain_name = {normalize_name(name): name for name in reversed(names)}
        numbered = {str(number): name for number, name in enumerate(names, 1)}
        # A dict such as SQuAD's "answers" has been split into columns, and stands for its texts.
        nested = {name.removesuffix(".text"): name for name in names}
        self._known = numbered | nested | self._by_plain_name | {name: name for name in names}

    def find(self, column: str, flag: str = "--column") -> str:
        """Return the column that the value of `flag` means: a name in any case, or a number."""
        if column in self._known:
            return self._known[column]
        if (plain := normalize_name(column)) in self._known and not column.startswith("-"):
            return self._known[plain]
        raise DataError(f"{self.path} has no column {column!r} for {flag}. {self.describe()}")

    def find_all(self, columns: Sequence[str]) -> list[str]:
        """Return the columns that the values of --column mean. "2-5" stands for four of them."""
        found = []
        for column in columns:
            span = None if column in self._known else re.fullmatch(r"(\d+)-(\d+)", column)
            if span and 1 <= int(span[1]) <= int(span[2]) <= len(self.names):
                found += self.names[int(span[1]) - 1 : int(span[2])]
            else:
                found.append(self.find(column))
        return found

    def find_usual(self, *usual_names: str) -> str | None:
        """Return the column with the first of `usual_names` that the file has, in any case."""
        return next(filter(None, map(self._by_plain_name.get, usual_names)), None)

    def find_label(
        self, request: DataRequest, inputs: Collection[str], usual_names: Collection[str] = LABELS
    ) -> str | None:
        """Return the column of labels, or None if the request wants no labels.

        Unless the request names it, it is the one column outside `inputs` that has one of the
        `usual_names`. Among several, one that is simply called "label" or "labels" wins.
        """
        if request.label_column is not None:
            if (name := self.find(request.label_column, "--label-column")) in inputs:
                raise DataError(
                    f"Column {name!r} of {self.path} cannot be both an input and the label. "
                    "Change --column or --label-column."
                )
            return name
        if not request.needs_labels:
            return None
        found = [n for n in self.names if normalize_name(n) in usual_names and n not in inputs]
        found = [name for name in found if normalize_name(name) in ("label", "labels")] or found
        if len(found) != 1:
            raise DataError(
                f"It is not clear which column of {self.path} holds the labels. Name it with "
                f"--label-column. {self.describe()}"
            )
        return found[0]

    def describe(self) -> str:
        """Return a sentence that tells the user which columns there are."""
        if not self.has_header:
            return f"No header was found, so the columns are numbered from 1 to {len(self.names)}."
        return f"It has {list_names(self.names)}."


class Table:
    """The rows of a file, as dicts from a column's name to a cell.

    Args:
        path: The file.
        read: A function that yields the rows that are not empty, anew each time it is called.
        names: The names of the columns. None takes them from the first rows.
        has_header: Whether the file names its columns.

    Attributes:
        head: The first rows, by which the columns are judged.
        columns: The names of the columns.
    """

    def __init__(
        self,
        path: Path,
        read: Callable[[], Iterator[Row]],
        names: Sequence[str] | None = None,
        has_header: bool = True,
    ) -> None:
        self.path, self._read = path, read
        self.head = list(islice(self.read_rows(), TUNING.inspected_rows))
        names = names or list({name: None for row in self.head for name in row})
        self.columns = Columns(path, names, has_header)

    def read_rows(self) -> Iterator[Row]:
        """Yield all the rows in the file's order."""
        with explain_errors(self.path):
            yield from self._read()

    def inspect(self, name: str) -> list[Any]:
        """Return the cells of one column in the first rows."""
        return [row.get(name) for row in self.head]

    def read_label(self, row: Row, name: str) -> Any:
        """Return a row's label as the file has it, but with a point for a decimal comma.

        A label that a spreadsheet or pandas has marked as missing is None.
        """
        label = row.get(name)
        if not isinstance(label, str):
            return label
        if "," in label and self.decimal_marks == {","} and parse_number(label, ",") is not None:
            return str(parse_number(label, ","))
        return None if label.strip() in _MISSING_LABELS else label.strip()

    @cached_property
    def decimal_marks(self) -> set[DecimalMark]:
        """The decimal marks that the first rows are known to use."""
        return find_decimal_marks(cell for row in self.head for cell in row.values())


@contextmanager
def explain_errors(path: Path) -> Iterator[None]:
    """Turn the errors of reading the file at `path` into a `DataError` that names it."""
    try:
        yield
    except MTLassoError:
        raise
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, ValueError, duckdb.Error) as error:
        raise DataError(f"Cannot read {path}: {first_line(error)}.") from error


def list_names(names: Sequence[str]) -> str:
    """Return names for a message, quoted, and shortened if there are many."""
    shown = [repr(name[:40]) for name in names]
    if len(shown) > 12:
        shown[8:-3] = [f"{len(shown) - 11} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
