"""Opening a file of rows by the ending of its name."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.tables.conll import is_conll, read_conll
from tp_mtlasso.io.readers.tables.delimited import open_delimited
from tp_mtlasso.io.readers.tables.lines import read_lines
from tp_mtlasso.io.readers.tables.structured import read_json, read_json_lines, read_parquet
from tp_mtlasso.io.readers.tables.table import Row, Table, explain_errors


def open_table(path: Path, *, of_numbers: bool = False) -> Table:
    """Return the table in a file.

    Args:
        path: The file.
        of_numbers: Whether the model takes numbers. A .txt file is then a table, and not prose.

    Raises:
        DataError: The format is unknown, or the file is empty, damaged or not UTF-8.
    """
    suffix = path.suffix.lower()
    if path.is_dir() or suffix not in (*_DELIMITED, *_READERS):
        raise DataError(
            f"{path} is none of the formats that this model takes: "
            f"{', '.join((*_DELIMITED, *_READERS))}, .npy and .npz."
        )
    with explain_errors(path):
        if suffix in (".txt", ".tsv") and not of_numbers and is_conll(path):
            table = Table(path, partial(read_conll, path))
        elif suffix in _DELIMITED or (suffix == ".txt" and of_numbers):
            table = open_delimited(path, of_numbers=of_numbers)
        else:
            table = Table(path, partial(_READERS[suffix], path))
    if not table.head:
        raise DataError(f"{path} holds no {'numbers' if of_numbers else 'text'}.")
    return table


def _read_plain_text(path: Path) -> Iterator[Row]:
    """Yield each line of a text file that is not blank as a row with the one column "text"."""
    return ({"text": line} for line in read_lines(path) if line.strip())


_DELIMITED = (".csv", ".tsv")
_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".txt": _read_plain_text,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".parquet": read_parquet,
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), read_conll),
}
