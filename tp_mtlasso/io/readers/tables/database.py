"""Running DuckDB's readers on exactly one local file."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

# The CSV and Parquet readers are built in. Without the first two settings, DuckDB would download
# an extension for a path that looks like an address. One thread keeps the memory small.
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
    "temp_directory": "",
}
_ROWS_PER_FETCH = 256
# These match a type, and not a struct's field of the same name, which a space or a quote follows.
_DATES = re.compile(r"\b(TIME(STAMP\w*)?( WITH TIME ZONE)?|DATE|INTERVAL|UUID)(?=[,)\[]|$)")
_DECIMALS = re.compile(r"\bDECIMAL\(\d+, ?\d+\)")


def scan_csv(path: Path, **options: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of a delimited file in order. `options` go to DuckDB's `read_csv`."""
    arguments = "".join(f", {name} = ${name}" for name in options)
    with _connect(path) as (connection, pattern):
        query = f"FROM read_csv($path, hive_partitioning = false{arguments})"
        yield from _fetch(connection.execute(query, {"path": pattern, **options}))


def scan_parquet(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Parquet file in order, with dates as strings and decimals as floats."""
    with _connect(path) as (connection, pattern):
        # Hive partitioning would add a column for each folder of the path that is named like "a=1".
        source = "FROM read_parquet(?, hive_partitioning = false)"
        schema = connection.execute(f"DESCRIBE {source}", [pattern]).fetchall()
        names = [column[0] for column in schema]
        # Casting in DuckDB also spares Python the package for time zones that it would ask for.
        plain = (_DATES.sub("VARCHAR", _DECIMALS.sub("DOUBLE", column[1])) for column in schema)
        casts = ", ".join(f"#{number}::{kind}" for number, kind in enumerate(plain, 1))
        for row in _fetch(connection.execute(f"SELECT {casts} {source}", [pattern])):
            yield dict(zip(names, row, strict=True))


@contextmanager
def _connect(path: Path) -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
    """Open a database in memory, and give it with a pattern that matches only the file `path`."""
    with TemporaryDirectory() as scratch, duckdb.connect(config=_SETTINGS) as connection:
        path = path.absolute()
        if "\\" in path.as_posix():  # DuckDB's patterns cannot spell a backslash in a name.
            (link := Path(scratch, "link")).symlink_to(path)
            path = link
        connection.execute("SET enable_progress_bar = false")
        yield connection, glob.escape(str(path))


def _fetch(result: duckdb.DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of a query's result, of which only a few are in memory at a time."""
    while rows := result.fetchmany(_ROWS_PER_FETCH):
        yield from rows
