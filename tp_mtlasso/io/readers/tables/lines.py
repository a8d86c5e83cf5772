"""Reading a text file line by line, within the limit on a line's length."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.tuning import TUNING


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, without their endings and without byte-order marks.

    Raises:
        DataError: The file is binary or UTF-16, or a line is too long.
    """
    limit = TUNING.max_line_characters
    with path.open(encoding="utf-8") as file:
        for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
            if "\0" in line:
                raise DataError(f"{path} is binary or UTF-16. Save it as UTF-8 text.")
            if len(line := line.removesuffix("\n")) > limit:
                raise DataError(
                    f"Line {number} of {path} is longer than the limit of {limit:,} characters. "
                    "Put each sample on a line of its own."
                )
            yield line.removeprefix("\ufeff")  # Joined files have a mark where each one begins.
