"""What a cell holds: a text, a number or a list."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.tuning import TUNING

DecimalMark = Literal[".", ","]

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
# No number is longer. Longer cells are not matched against patterns, whatever they are padded with.
_MAX_NUMBER_LENGTH = 100
_GROUPING_SPACE = re.compile(r"(?<=\d)[ \xa0\u202f'’](?=\d{3}(?!\d))")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def parse_number(cell: Any, mark: DecimalMark = ".") -> float | None:
    """Return a cell as a float, or None if it is no number with `mark` as its decimal mark.

    True and False are 1 and 0. Digits may be grouped in threes.
    """
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) else None
    if len(text := cell.strip()) > _MAX_NUMBER_LENGTH or "_" in text:
        return None
    text = _GROUPING_SPACE.sub("", text).replace("−", "-")
    other_mark = "," if mark == "." else "."
    if other_mark in text and not _GROUPED[mark].fullmatch(text):
        return None
    try:
        return float(text.replace(other_mark, "").replace(",", "."))
    except ValueError:
        return _TRUTH_VALUES.get(text.lower())


def parse_any_number(cell: Any) -> float | None:
    """Return a cell as a float with whichever decimal mark fits, to tell numbers from words."""
    number = parse_number(cell)
    return parse_number(cell, ",") if number is None else number


def find_decimal_marks(cells: Iterable[Any]) -> set[DecimalMark]:
    """Return the decimal marks that some cell proves. "1,5" proves a comma, and "1,500" nothing."""
    marks: set[DecimalMark] = set()
    for cell in cells:
        if isinstance(cell, str) and ("," in cell or ("." in cell and "." not in marks)):
            with_point, with_comma = parse_number(cell), parse_number(cell, ",")
            if (with_point is None) != (with_comma is None):
                marks.add("," if with_point is None else ".")
    return marks


def is_empty(cell: Any) -> bool:
    """Return whether a cell is absent or blank, or is NaN, which pandas uses for the same."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing_number(cell: Any) -> bool:
    """Return whether a cell is empty, or is one of the usual ways to write a missing number."""
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def clean_text(text: str) -> str:
    """Return a text without outer spaces, no-break spaces, or halves of a cut-off emoji."""
    if text.isascii():
        return text.strip()
    return text.strip().replace("\xa0", " ").encode(errors="ignore").decode()


def parse_nested(cell: Any) -> Any:
    """Return the list or dict that a cell spells as JSON or as Python, or else the cell itself.

    This is how pandas saves such cells in a CSV file.
    """
    if not isinstance(cell, str) or cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    for parse in (json.loads, ast.literal_eval):
        # NumPy prints strings without commas between them, and Python would join those into one.
        if parse is ast.literal_eval and re.search(r"""['"]\s+['"]\w""", cell):
            break
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(cell)
            check_nesting(value, "A cell")
            return value if isinstance(value, list | dict) else cell
    return cell


def check_nesting(value: Any, place: str) -> None:
    """Raise `DataError` if lists and dicts nest too deeply in `value`, which is at `place`."""
    level = [value]
    for _ in range(TUNING.max_nesting + 1):
        if not (containers := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [x for item in containers for x in (item.values() if type(item) is dict else item)]
    raise make_nesting_error(place)


def make_nesting_error(place: str) -> DataError:
    """Return the error for data at `place` that nests too deeply."""
    return DataError(
        f"{place} nests deeper than the limit of {TUNING.max_nesting} levels. Save only the "
        "fields that the model reads."
    )
