"""Telling a delimited file's titles and header from its data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tp_mtlasso.io.readers.tables.cells import is_missing_number, parse_any_number
from tp_mtlasso.io.readers.tables.names import is_known_name
from tp_mtlasso.io.readers.tuning import TUNING

Cells = list[str]


@dataclass(frozen=True)
class Top:
    """What stands at the top of a table.

    Attributes:
        titles: The rows above the header, or above the data if there is no header.
        header: The row of column names, or None.
        is_doubtful: Whether the header is made of numbers, and so might be data after all.
    """

    titles: list[Cells]
    header: Cells | None = None
    is_doubtful: bool = False


def find_top(rows: list[Cells], width: int) -> Top:
    """Return the titles and the header among the first `rows` of a table of `width` columns."""
    if numeric := find_numeric_columns(rows, width):
        return _find_top_above_numbers(rows, width, numeric)
    return _find_top_above_texts(rows, width)


def find_numeric_columns(rows: list[Cells], width: int) -> list[int]:
    """Return the indices of the columns that hold numbers in the last few of the `rows`."""
    last = [row for row in rows[1:] or rows if len(row) >= width][-TUNING.min_pattern_rows :]
    last = last[len(last) // 2 :]  # In a short table, the first half may be titles.
    columns = ([row[i] for row in last if not is_missing_number(row[i])] for i in range(width))
    return [i for i, cells in enumerate(columns) if cells and not any(map(_is_word, cells))]


def _find_top_above_numbers(rows: list[Cells], width: int, numeric: list[int]) -> Top:
    """Return the top of a table in which the columns `numeric` hold numbers."""
    full = [i for i, row in enumerate(rows[: TUNING.max_title_rows + 1]) if _is_full(row, width)]
    if not full:
        return Top([])
    # A title such as "Exported, 2024" may be as wide as the table, so the second row is tried too.
    for place, index in enumerate(full):
        if _has_words_above(rows[index], numeric):
            for below in full[place + 1 :]:  # Titles or group headings may stand above the header.
                if _is_plainly_header(rows[index]) or not _has_words_above(rows[below], numeric):
                    break
                index = below
            return Top(rows[:index], rows[index])
        if place > 0:
            break
    index = full[0]
    row = rows[index]
    # pandas heads unnamed columns with 0, 1, 2 and so on, and its index with a blank.
    numbers_columns = row[0] == "" and row[1:] == [str(n) for n in range(width - 1)]
    if numbers_columns or any(_is_word(row[i]) for i in numeric):
        return Top(rows[:index], row, is_doubtful=not numbers_columns and not _has_known_name(row))
    if _is_header_of_numbers(row, rows[index + 1 :], numeric):
        return Top(rows[:index], row, is_doubtful=row != [str(n) for n in range(width)])
    # A row that holds only numbers is data, however few of its cells are filled.
    first = next(i for i, row in enumerate(rows) if i == index or _is_sparse_data(row, width))
    return Top(rows[:first])


def _find_top_above_texts(rows: list[Cells], width: int) -> Top:
    """Return the top of a table without numbers, where a header is known by its short names."""
    candidates = rows[: TUNING.max_title_rows + 1]
    for index, row in enumerate(candidates):
        if _is_full(row, width) and _is_plainly_header(row) and _are_headings(row, rows, width):
            return Top(rows[:index], row)
    index = next((i for i, row in enumerate(candidates) if _is_full(row, width)), 0)
    return Top(rows[:index], rows[index] if _are_headings(rows[index], rows, width) else None)


def _are_headings(row: Cells, rows: list[Cells], width: int) -> bool:
    """Return whether a row's cells are short words that do not recur below it, as labels would."""
    max_words = TUNING.max_heading_words if width > 1 else 1
    filled = [(i, cell) for i, cell in enumerate(row) if cell]
    if not all(_is_word(cell) and len(cell.split()) <= max_words for _, cell in filled):
        return False
    others = [other for other in rows if other != row]
    return not any(other[i : i + 1] == [cell] for i, cell in filled for other in others)


def _is_header_of_numbers(row: Cells, below: list[Cells], numeric: list[int]) -> bool:
    """Return whether a row of numbers, such as years or wavelengths, is unlike the rows below."""
    parsed = [
        [parse_any_number(r[i]) for i in numeric] for r in (row, *below) if len(r) > numeric[-1]
    ]
    table = np.array(parsed, dtype=float)
    first, body = table[0], table[1:][np.isfinite(table[1:]).all(axis=1)]
    if not len(body) or not np.isfinite(first).all() or len(set(first)) < len(first):
        return False
    if len(first) > 2 and (first == np.arange(len(first))).all():
        return not _is_evenly_spaced(body).all()
    if len(body) < TUNING.min_pattern_rows:
        return False
    if len(first) > 3 and _is_evenly_spaced(first) and not _is_evenly_spaced(body).any():
        return True
    # The other signs are weak in a single column, where an outlier or a round number is no rarity.
    if len(first) == 1:
        return row == ["0"] and bool((body % 1 != 0).all())
    low, high = body.min(axis=0), body.max(axis=0)
    is_far = (first < low - (high - low)) | (first > high + (high - low))
    is_whole = all(row[i].isdigit() for i in numeric) and (body % 1 != 0).mean() > 0.8
    return bool(is_far.all() or (is_whole and (np.diff(first) > 0).all()))


def _is_evenly_spaced(rows: np.ndarray) -> np.ndarray:
    """Return whether the numbers of each row rise or fall in equal steps."""
    steps = np.diff(rows)
    return np.asarray(np.isclose(steps, steps[..., :1]).all(axis=-1) & (steps[..., 0] != 0))


def _is_full(row: Cells, width: int) -> bool:
    """Return whether a row spans the table, unlike a title, which fills only a cell or so."""
    if len(row) < width or any(row[width:]):
        return False
    return sum(map(bool, row)) >= min(width, 2) or (width == 2 and row[0] == "")


def _is_sparse_data(row: Cells, width: int) -> bool:
    """Return whether a row has a cell for each column, and no words."""
    return len(row) >= width and not any(map(_is_word, row))


def _is_plainly_header(row: Cells) -> bool:
    """Return whether a row names every column after the first, and one of them in a usual way."""
    return all(row[1:]) and _has_known_name(row)


def _has_known_name(row: Cells) -> bool:
    """Return whether some cell is one of the usual names of a column."""
    return any(map(is_known_name, row))


def _has_words_above(row: Cells, numeric: Sequence[int]) -> bool:
    """Return whether a row has words, and no numbers, in the columns that hold numbers."""
    cells = [row[i] for i in numeric]
    if numeric[0] == 0 and row[0] == "" and len(numeric) == 1:  # This heads a data frame's index.
        return all(map(_is_word, row[1:]))
    return any(map(_is_word, cells)) and all(parse_any_number(cell) is None for cell in cells)


def _is_word(cell: str) -> bool:
    """Return whether a cell is neither a number nor a missing number."""
    return not is_missing_number(cell) and parse_any_number(cell) is None
