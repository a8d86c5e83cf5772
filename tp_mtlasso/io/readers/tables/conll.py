"""The sentences of a CoNLL file, which has a word on each line and a blank line after each."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.tables.lines import read_lines
from tp_mtlasso.io.readers.tables.table import Row
from tp_mtlasso.io.readers.tuning import TUNING

_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")


def is_conll(path: Path) -> bool:
    """Return whether a text file's first lines are words, each followed by its entity tag."""
    lines = list(islice(read_lines(path), TUNING.inspected_rows))
    rows = [line.split() for line in lines if _is_word_line(line)]
    return (
        bool(rows)
        and len(set(map(len, rows))) == 1
        and all(len(row) > 1 and _ENTITY_TAG.fullmatch(row[-1]) for row in rows)
    )


def read_conll(path: Path) -> Iterator[Row]:
    """Yield each sentence as a row with the list "tokens" and, if it has tags, the list "tags".

    The word is the first field of its line, and the tag is the last. In CoNLL-U they are the
    second and the fourth, which is the part of speech.
    """
    is_universal = path.suffix.lower() == ".conllu"
    for _, lines in groupby(read_lines(path), key=lambda line: bool(line.strip())):
        rows = [line.split("\t" if is_universal else None) for line in filter(_is_word_line, lines)]
        if is_universal:  # Lines numbered like "1-2" or "1.1" are not words of their own.
            rows = [row[1:4] for row in rows if row[0].isdigit()]
        tags = [row[-1] for row in rows if len(row) > 1]
        if not all(rows) or 0 < len(tags) < len(rows):
            line = " ".join(next(row for row in rows if len(row) < 2))
            raise DataError(f"The line {line[:40]!r} of {path} lacks its word or its tag.")
        if rows:
            yield {"tokens": [row[0] for row in rows], **({"tags": tags} if tags else {})}


def _is_word_line(line: str) -> bool:
    """Return whether a line holds a word, which may be "#", and not a comment or a marker."""
    if line.startswith("# "):
        return "=" not in line and bool(_ENTITY_TAG.fullmatch((line.split() or [""])[-1]))
    return bool(line.strip()) and not line.startswith("-DOCSTART-")
