"""The rows of files whose cells have types and may nest: JSON, JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.tables.cells import check_nesting, make_nesting_error
from tp_mtlasso.io.readers.tables.database import scan_parquet
from tp_mtlasso.io.readers.tables.lines import read_lines
from tp_mtlasso.io.readers.tables.table import Row
from tp_mtlasso.io.readers.tuning import TUNING


def read_parquet(path: Path) -> Iterator[Row]:
    """Return an iterator over the rows of a Parquet file."""
    return map(_flatten_row, scan_parquet(path))


def read_json_lines(path: Path) -> Iterator[Row]:
    """Yield each line of a JSON Lines file as a row."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield from _to_rows(_parse_json(line, f"Line {number} of {path}"))


def read_json(path: Path) -> Iterator[Row]:
    """Yield the rows of a .json file: a list of them, SQuAD's articles, or a saved data frame."""
    if _is_json_lines(path):
        yield from read_json_lines(path)
        return
    if path.stat().st_size > TUNING.max_json_bytes:
        raise DataError(
            f"{path} is larger than the limit of {TUNING.max_json_bytes:,} bytes for a .json "
            "file. Save it as .jsonl, with a sample on each line."
        )
    for item in _find_items(_parse_json(path.read_text("utf-8-sig"), str(path)), path):
        yield from _to_rows(item)


def _is_json_lines(path: Path) -> bool:
    """Return whether a file has a whole object on its first line, and begins another below it."""
    with path.open(encoding="utf-8-sig") as file:
        first = file.readline(TUNING.max_line_characters).strip()
        return first[:1] + first[-1:] == "{}" and file.read(100).lstrip().startswith("{")


def _parse_json(text: str, place: str) -> Any:
    """Return the value that `text` spells. `place` says where it stands, for messages."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise make_nesting_error(place) from None
    except ValueError as error:
        raise DataError(f"{place} is not JSON ({error}).") from error
    if text.count("[") + text.count("{") > TUNING.max_nesting:
        check_nesting(value, place)
    return value


def _find_items(document: Any, path: Path) -> list[Any]:
    """Return the list of samples in a JSON document."""
    match document:
        case list():
            return document
        case {"columns": list(names), "data": list(rows)} if all(type(r) is list for r in rows):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        case dict():
            columns = list(document.values())
            lists = [column for column in columns if isinstance(column, list)]
            if len(lists) == 1 and (len(columns) > 1 or any(type(x) is dict for x in lists[0])):
                return lists[0]  # The samples are wrapped, as in {"version": 1, "data": [...]}.
            if len(lists) == len(columns) and len(set(map(len, lists))) == 1:
                return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
            # pandas saves each column as a dict from row number to cell.
            if columns and all(type(c) is dict and all(map(str.isdigit, c)) for c in columns):
                keys = {key: None for column in columns for key in column}
                return [{name: cells.get(key) for name, cells in document.items()} for key in keys]
    raise DataError(f"{path} holds no list of samples. Save it as a JSON array, or as .jsonl.")


def _to_rows(item: Any) -> Iterator[Row]:
    """Yield an item as a row, or a SQuAD article as a row for each of its questions.

    A bare value gets the column "text".
    """
    match item:
        case {"paragraphs": [], **others} if others.keys() <= {"title"}:
            return  # Filtering may leave an article without paragraphs.
        case {"paragraphs": [{"qas": list()}, *_] as paragraphs}:
            try:
                for paragraph in paragraphs:
                    for question in paragraph["qas"]:
                        yield _flatten_row({"context": paragraph["context"], **question})
            except (KeyError, TypeError) as error:
                raise ValueError("a paragraph lacks SQuAD's 'context' or 'qas'") from error
        case dict():
            if item:
                yield _flatten_row(item)
        case _:
            yield {"text": item}


def _flatten_row(row: Row) -> Row:
    """Return a row in which the keys of nested dicts are joined by dots."""
    flat: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": cell for inner, cell in _flatten_row(value).items()}
        else:
            flat[key] = value
    return flat
