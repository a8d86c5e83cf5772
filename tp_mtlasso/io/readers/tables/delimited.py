"""A CSV or TSV file as a table with named columns."""

import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tp_mtlasso.errors import MTLassoWarning
from tp_mtlasso.io.readers.tables.dialects import DelimitedFile, make_extra_cells_error
from tp_mtlasso.io.readers.tables.headers import Cells, Top, find_top
from tp_mtlasso.io.readers.tables.table import Row, Table

_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "average", "mean"}


def open_delimited(path: Path, *, of_numbers: bool = False) -> Table:
    """Return the table in a delimited file. Columns without a header are numbered from 1."""
    file = DelimitedFile(path, of_numbers=of_numbers)
    top = find_top(file.head, file.width) if file.head else Top([])
    _warn_of_guesses(top, path, file.separator)
    names = _name_columns(top.header, file.width)

    def read() -> Iterator[Row]:
        for cells in islice(file.read_rows(), len(top.titles), None):
            if any(cells[len(names) :]):
                raise make_extra_cells_error(path, file.separator.join(cells), file.separator)
            if of_numbers and cells[0].lower().rstrip(":") in _SUMMARIES:
                message = f"The row {cells[0]!r} of {path} is left out, as it sums up the others."
                warnings.warn(message, MTLassoWarning, stacklevel=2)
            elif cells != top.header:  # Joined files repeat their header.
                yield dict(zip(names, cells, strict=False))

    return Table(path, read, names, has_header=top.header is not None)


def _name_columns(header: Cells | None, width: int) -> list[str]:
    """Return a distinct name for each column. Only a data frame's index keeps a blank name."""
    if header is None:
        return [str(number) for number in range(1, width + 1)]
    counts = Counter(header)
    return [
        name
        if (counts[name] == 1 if name else number == 1)
        else f"{name} (column {number})".strip()
        for number, name in enumerate(header[:width], 1)
    ]


def _warn_of_guesses(top: Top, path: Path, separator: str) -> None:
    """Warn of the rows at the top of a file that are not read as data, but might be data."""
    if top.titles:
        warnings.warn(
            f"{len(top.titles)} row(s) at the top of {path} are taken for titles and left out, "
            f"from {separator.join(top.titles[0])[:40]!r} on.",
            MTLassoWarning,
            stacklevel=2,
        )
    if top.header and top.is_doubtful:
        warnings.warn(
            f"The row {separator.join(top.header)[:40]!r} of {path} is unlike those below it, so "
            "it is taken for the header. If it is data, add a header above it.",
            MTLassoWarning,
            stacklevel=2,
        )
