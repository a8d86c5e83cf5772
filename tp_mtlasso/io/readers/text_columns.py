"""Choosing the columns of a table that hold a text model's inputs."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.chats import parse_chat
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.readers.tables.cells import clean_text, parse_any_number, parse_nested
from tp_mtlasso.io.readers.tables.names import is_id_name, is_label_name
from tp_mtlasso.io.readers.tables.table import Table, list_names
from tp_mtlasso.io.readers.tuning import TUNING

TextKind = Literal["text", "pair", "question", "words", "chat", "source"]
# The usual names of a first column, and those of the second column that goes with it.
_Naming = tuple[tuple[str, ...], tuple[str, ...]]

POSITIVES = ("positive", "positives", "pos", "positive_passages")
NEGATIVES = ("negative", "negatives", "neg", "negative_passages")
_PLAIN_PAIRS: list[_Naming] = [
    *(
        ((f"{stem}{first}",), (f"{stem}{second}",))
        for stem in ("sentence", "text", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
    (("premise",), ("hypothesis",)),
    (("text",), ("text_pair",)),
    (("query", "question"), ("passage", "document", "doc", "sentence", "candidate")),
]
_USUAL_NAMES: dict[TextKind, list[_Naming]] = {
    "text": _PLAIN_PAIRS,
    "pair": [
        *_PLAIN_PAIRS,
        (("query", "question", "anchor"), (*POSITIVES, "text", "answer", "response", "context")),
    ],
    "question": [(("question", "query"), ("context", "passage", "paragraph", "document", "text"))],
    "words": [],
    "chat": [
        (("prompt", "instruction", "question"), ("response", "completion", "output", "answer"))
    ],
    "source": [
        (
            ("source", "src", "source_text", "input", "input_text"),
            ("target", "tgt", "target_text", "output", "translation", "reference"),
        ),
        (("article", "document", "dialogue", "text"), ("summary", "highlights", "abstract")),
    ],
}
_UNSPACED_SCRIPT = re.compile(r"[^\x00-\u024f]{4}")
_LETTER = re.compile(r"[^\W\d]")
_IDENTIFIER = re.compile(r"[A-Za-z_-]{0,20}\d{1,20}|[0-9a-fA-F-]{16,64}")


def choose_text_columns(table: Table, request: DataRequest, kind: TextKind) -> list[str]:
    """Return the one or two columns that hold the inputs, or raise `DataError` if that is open."""
    fewest = 2 if kind in ("pair", "question") else 1
    most = 1 if kind == "words" else 2
    if request.columns:
        chosen = table.columns.find_all(request.columns)
        if not fewest <= len(chosen) <= most:
            count = "one column" if most == 1 else f"{'one or ' * (fewest == 1)}two columns"
            raise DataError(
                f"This model reads {count} of {table.path}, but --column names {len(chosen)}. "
                f"{table.columns.describe()}"
            )
        return chosen
    label = request.label_column and table.columns.find(request.label_column, "--label-column")
    names = [name for name in table.columns.names if name != label or label is None]
    if usual := _find_usual_columns(table, names, kind):
        return usual
    chosen = _find_text_columns(table, names, may_repeat=fewest == 2)
    # The order of a question and its context, or of a source and its target, is not guessed.
    if len(chosen) == fewest and kind != "question":
        return chosen
    found = f"text in {list_names(chosen)}" if chosen else "no column of text"
    remedy = {
        "pair": "This model reads pairs, so name two columns with --column A --column B.",
        "question": "Name the two inputs with --column QUESTION --column CONTEXT.",
        "words": "Choose one with --column.",
        "chat": "Choose one with --column, or name two with --column PROMPT --column RESPONSE.",
        "source": "Choose one with --column, or name two with --column SOURCE --column TARGET.",
        "text": "Choose one with --column, or name a pair with --column A --column B.",
    }[kind]
    raise DataError(f"{table.path} has {found}. {remedy} {table.columns.describe()}")


def to_text(cell: Any) -> str:
    """Return the text in a cell. A chat's turns, or a list's strings, are joined by line breaks."""
    if isinstance(cell, str):
        return clean_text(cell)
    if isinstance(cell, dict):
        return to_text(cell.get("text"))
    if not isinstance(cell, list):
        return ""
    parts = [turn["content"] for turn in parse_chat(cell) or []] or map(to_text, cell)
    return "\n".join(filter(None, parts))


def to_words(cell: Any) -> list[str] | None:
    """Return the list of words in a cell, or None if it holds no such list."""
    words = parse_nested(cell)
    if isinstance(words, list) and words and all(isinstance(word, str) for word in words):
        return words
    return None


def _find_usual_columns(table: Table, names: Sequence[str], kind: TextKind) -> list[str]:
    """Return those of `names` that are the inputs by a convention, or none."""
    if kind == "words":
        words = table.columns.find_usual("tokens", "words")
        return [words] if words is not None and words in names else []
    if kind == "chat":
        chats = [name for name in names if any(map(parse_chat, table.inspect(name)))]
        if (usual := table.columns.find_usual("messages", "conversations")) in chats:
            return [usual]
        if len(chats) == 1 and len(_find_text_columns(table, names, may_repeat=False)) == 1:
            return chats
    for naming in _USUAL_NAMES[kind]:
        pair = [table.columns.find_usual(*usual_names) for usual_names in naming]
        found = [name for name in pair if name is not None and name in names]
        if len(found) == 2 and all(_find_distinct_texts(table, name) for name in found):
            return found
    return []


def _find_text_columns(table: Table, names: Sequence[str], *, may_repeat: bool) -> list[str]:
    """Return those of `names` that hold texts, and not ids or labels.

    Columns of prose are preferred. Those with few distinct values are taken for labels, unless
    texts `may_repeat`, as a query does for each of its candidates.
    """
    values = {name: _find_distinct_texts(table, name) for name in names if not is_id_name(name)}
    candidates = [name for name, texts in values.items() if _is_mostly(_is_prose, texts)] or [
        name
        for name, texts in values.items()
        if texts and not is_label_name(name) and not _is_mostly(_IDENTIFIER.fullmatch, texts)
    ]
    most = max((len(values[name]) for name in candidates), default=0)
    varied = [name for name in candidates if len(values[name]) > TUNING.max_label_variety * most]
    if may_repeat and len(varied) < 2:
        return [name for name in candidates if name in varied or not is_label_name(name)]
    return varied


def _find_distinct_texts(table: Table, name: str) -> set[str]:
    """Return the distinct texts in the first rows of a column, without those that are numbers."""
    texts = set(map(to_text, table.inspect(name)))
    return {text for text in texts if text and parse_any_number(text) is None}


def _is_mostly(test: Callable[[str], object], texts: set[str]) -> bool:
    """Return whether more than half of the texts pass a test."""
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)


def _is_prose(text: str) -> bool:
    """Return whether a text has two words, or is in a script that is written without spaces."""
    words = filter(_LETTER.search, text.split(maxsplit=20))
    return len(list(words)) > 1 or bool(_UNSPACED_SCRIPT.search(text))
