"""The texts in a file: its lines, or one column of a table."""

import re
from itertools import chain, islice
from pathlib import Path

from tp_mtlasso.errors import DataError
from tp_mtlasso.readers.sampling import sample_of
from tp_mtlasso.readers.tables import Row, number_in, rows_in

_ROWS_TO_GO_BY = 200
_PROSE = re.compile(
    r"[^\W\d]\W*\s+\W*[^\W\d]|[^\x00-\u024f]{4}"
)  # two words, or a script without spaces
_FEW_VALUES = 0.2  # of another column's distinct ones: labels, then


def read_texts(path: Path, count: int, seed: int, column: str | None) -> list[str]:
    rows = rows_in(path)
    if not (first := list(islice(rows, _ROWS_TO_GO_BY))):
        raise DataError(f"{path} holds no text.")
    names = list({name: None for row in first for name in row})
    name = _only_prose(first, names, path) if column is None else column_named(column, names, path)
    texts = (cell.strip() for row in chain(first, rows) if isinstance(cell := row.get(name), str))
    return [text.replace("\xa0", " ") for text in sample_of(filter(None, texts), count, seed)]


def column_named(column: str, names: list[str], path: Path) -> str:
    """By its name in any letter case, or by its number from 1."""
    known = {str(place): name for place, name in enumerate(names, 1)}
    known |= {name.strip().lower(): name for name in names} | {name: name for name in names}
    if (name := known.get(column, known.get(column.strip().lower()))) is None:
        raise DataError(f"{path} has no column {column!r}. --column takes one of {names}.")
    return name


def _only_prose(rows: list[Row], names: list[str], path: Path) -> str:
    cells = {name: [row[name] for row in rows if isinstance(row.get(name), str)] for name in names}
    words = {name: {c for c in own if c and number_in(c) is None} for name, own in cells.items()}
    prose = [
        n for n, own in words.items() if 2 * sum(bool(_PROSE.search(c)) for c in own) > len(own)
    ]
    found = prose or [name for name in names if words[name]]
    most = max((len(words[name]) for name in found), default=0)
    if len(found := [name for name in found if len(words[name]) > _FEW_VALUES * most]) != 1:
        which = f"text in {' and '.join(map(repr, found))}" if found else "no column of text"
        raise DataError(f"{path} has {which}. Choose among {names} with --column.")
    return found[0]
