"""A reader of the texts in a file: its lines, or one column of a table."""

import re
from itertools import chain, islice
from pathlib import Path

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.sampling import draw_sample
from tp_mtlasso.io.readers.tables import Row, parse_number, read_rows
from tp_mtlasso.io.readers.tuning import TUNING

# Prose has two words, or four characters of a script that may be written without spaces.
_PROSE = re.compile(r"[^\W\d]\W*\s+\W*[^\W\d]|[^\x00-\u024f]{4}")


def read_texts(path: Path, count: int, seed: int, column: str | None) -> list[str]:
    """Return up to `count` random non-empty texts from a text file or a table.

    `column` is a column's name or number. If it is None, the column of text is guessed.
    """
    rows = read_rows(path)
    if not (first := list(islice(rows, TUNING.inspected_rows))):
        raise DataError(f"{path} holds no text.")
    names = list({name: None for row in first for name in row})
    name = (
        _guess_text_column(first, names, path)
        if column is None
        else find_column(column, names, path)
    )
    texts = (cell.strip() for row in chain(first, rows) if isinstance(cell := row.get(name), str))
    return [text.replace("\xa0", " ") for text in draw_sample(filter(None, texts), count, seed)]


def find_column(column: str, names: list[str], path: Path) -> str:
    """Return the one of `names` that `column` means: a name in any case, or a number from 1.

    `DataError` is raised if there is none. `path` serves only for that message.
    """
    known = {str(number): name for number, name in enumerate(names, 1)}
    known |= {name.strip().lower(): name for name in names} | {name: name for name in names}
    if (name := known.get(column, known.get(column.strip().lower()))) is None:
        raise DataError(f"{path} has no column {column!r}. --column takes one of {names}.")
    return name


def _guess_text_column(rows: list[Row], names: list[str], path: Path) -> str:
    """Return the name of the one column that holds texts, or raise `DataError` if unclear.

    Columns of prose are preferred, and those with few distinct values are taken for labels.
    """
    values = {name: _find_distinct_texts(rows, name) for name in names}
    prose = [name for name in names if _is_mostly_prose(values[name])]
    candidates = prose or [name for name in names if values[name]]
    most = max((len(values[name]) for name in candidates), default=0)
    chosen = [name for name in candidates if len(values[name]) > TUNING.max_label_variety * most]
    if len(chosen) != 1:
        which = f"text in {' and '.join(map(repr, chosen))}" if chosen else "no column of text"
        raise DataError(f"{path} has {which}. Choose among {names} with --column.")
    return chosen[0]


def _find_distinct_texts(rows: list[Row], name: str) -> set[str]:
    """Return the distinct cells of column `name` that are strings, but not empty or numbers."""
    cells = (row[name] for row in rows if isinstance(row.get(name), str))
    return {cell for cell in cells if cell and parse_number(cell) is None}


def _is_mostly_prose(cells: set[str]) -> bool:
    """Return whether more than half of the cells look like running text, and not like labels."""
    return 2 * sum(bool(_PROSE.search(cell)) for cell in cells) > len(cells)
