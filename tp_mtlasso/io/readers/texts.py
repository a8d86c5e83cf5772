"""A reader of the texts, pairs, questions, tagged words and chats in a file."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.io.readers.chats import Turn, parse_chat
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.sampling import shuffle_records
from tp_mtlasso.io.readers.tables.cells import is_empty, parse_nested
from tp_mtlasso.io.readers.tables.formats import open_table
from tp_mtlasso.io.readers.tables.names import LABELS, normalize_name
from tp_mtlasso.io.readers.tables.table import Row, Table, list_names
from tp_mtlasso.io.readers.text_columns import (
    NEGATIVES,
    POSITIVES,
    TextKind,
    choose_text_columns,
    to_text,
    to_words,
)


def read_texts(request: DataRequest, kind: TextKind = "text") -> Iterator[Record]:
    """Return an iterator over all the samples of a text file or a table, in a random order.

    Rows that lack an input, or a label that is wanted, are left out with a warning.

    Args:
        request: The file, the seed, and the columns if the user has named them.
        kind: What the model reads, which decides each record's `values` and `label`.
            "text" gives a text, or two if two columns are named or plainly hold a pair.
            "pair" gives two texts. The first is the record's `group`.
            "question" gives a question and its context. The label is a list of answers, which is
            empty if the context has none.
            "words" gives a text or a list of words. The label is a list of tags.
            "chat" gives a text, or a list of dicts with a "role" and a "content".
            "source" gives a source, and its target if it has one.

    Raises:
        DataError: The file cannot be read, or it is unclear which of its columns to read.
    """
    table = open_table(request.path)
    reader = _READERS[kind](table, request, choose_text_columns(table, request, kind))
    return shuffle_records(reader.read_records(), request.seed)


class _TextReader:
    """Makes records of the texts in the columns `inputs`. Subclasses read the other kinds."""

    usual_labels = frozenset({*LABELS, "category", "sentiment", "intent", "score"})

    def __init__(self, table: Table, request: DataRequest, inputs: list[str]) -> None:
        self.table, self.request, self.inputs = table, request, inputs
        self.label = self.find_label()

    def find_label(self) -> str | None:
        """Return the column of labels, or None if none is wanted."""
        return self.table.columns.find_label(self.request, self.inputs, self.usual_labels)

    def read_records(self) -> Iterator[Record]:
        """Yield the records of all rows in the file's order, and warn of rows that give none."""
        total = skipped = 0
        for row in self.table.read_rows():
            records = self.make_records(row)
            total, skipped = total + 1, skipped + (not records)
            yield from records
        lacking = f"text in {list_names(self.inputs)}"
        if self.label is not None:
            lacking += f", or a label in {self.label!r}"
        if skipped == total:
            raise DataError(
                f"Every row of {self.table.path} lacks {lacking}. Choose other columns with "
                f"--column or --label-column. {self.table.columns.describe()}"
            )
        if skipped:
            warnings.warn(
                f"{skipped:,} of the {total:,} rows of {self.table.path} are left out, because "
                f"they lack {lacking}.",
                MTLassoWarning,
                stacklevel=2,
            )

    def make_records(self, row: Row) -> list[Record]:
        """Return the records of one row, which are none if it lacks an input or its label."""
        if not all(values := self.read_values(row)):
            return []
        if self.label is None:
            return [Record(values)]
        label = self.read_label(self.table.read_label(row, self.label), values)
        return [] if is_empty(label) else [Record(values, label)]

    def read_values(self, row: Row) -> tuple[Any, ...]:
        """Return a row's inputs, of which the missing ones are empty."""
        return tuple(self.read_text(row, name) for name in self.inputs)

    def read_text(self, row: Row, name: str | None) -> str:
        """Return the text in one cell. A number among texts, such as a year, is a text too."""
        cell = None if name is None else row.get(name)
        return str(cell) if type(cell) in (int, float) and not is_empty(cell) else to_text(cell)

    def read_label(self, cell: Any, values: tuple[Any, ...]) -> Any:
        """Return the label that a cell gives to the inputs `values`, or None."""
        return cell


class _PairReader(_TextReader):
    """Reads a pair from each row, or a query with lists of relevant and irrelevant texts."""

    usual_labels = frozenset(
        {*LABELS, "score", "relevance", "relevant", "similarity", "is_duplicate"}
    )

    def find_label(self) -> str | None:
        """Return the column of labels, which is none if the columns' names give the relevance."""
        self.relevance: dict[str, int] = {}
        negatives = self.table.columns.find_usual(*NEGATIVES)
        if normalize_name(self.inputs[1]) in POSITIVES and negatives and not self.request.columns:
            self.relevance = {self.inputs[1]: 1, negatives: 0}
        return (
            None if self.relevance and self.request.label_column is None else super().find_label()
        )

    def make_records(self, row: Row) -> list[Record]:
        """Return a record for each candidate of a row, with the query as its group."""
        query = self.read_text(row, self.inputs[0])
        if self.label is not None or not self.relevance:
            return [replace(record, group=query) for record in super().make_records(row)]
        records = []
        for name, relevance in self.relevance.items():
            cell = parse_nested(row.get(name))
            label = relevance if self.request.wants_labels else None
            for text in map(to_text, cell if isinstance(cell, list) else [cell]):
                if query and text:
                    records.append(Record((query, text), label, query))
        return records


class _QuestionReader(_TextReader):
    """Reads a question, its context, and its answers in any of SQuAD's forms."""

    usual_labels = frozenset({"answers", "answers_text", "answer", "answer_text", "label"})

    def read_label(self, cell: Any, values: tuple[Any, ...]) -> list[str] | None:
        """Return the texts of the answers. A blank cell means that there is no answer."""
        if cell is None:
            return None
        answers = parse_nested(cell)
        if isinstance(answers, dict):
            answers = answers.get("text")
        answers = answers if isinstance(answers, list) else [answers]
        texts = (str(x) if type(x) in (int, float) else to_text(x) for x in answers)
        return list(filter(None, texts))


class _WordReader(_TextReader):
    """Reads a text or a list of words, and a tag for each word."""

    usual_labels = frozenset({"ner_tags", "tags", "ner", "labels", "label"})

    def read_values(self, row: Row) -> tuple[Any, ...]:
        """Return a row's words. A text is split at its spaces only if it comes with tags."""
        if words := to_words(row.get(self.inputs[0])):
            return (words,)
        text = self.read_text(row, self.inputs[0])
        return (text if self.label is None else text.split(),)

    def read_label(self, cell: Any, values: tuple[Any, ...]) -> list[Any] | None:
        """Return the list of tags, or raise `DataError` if there is not one for each word."""
        if is_empty(cell):
            return None
        tags = parse_nested(cell)
        tags = tags.strip("[]").split() if isinstance(tags, str) else tags
        if not isinstance(tags, list) or len(tags) != len(values[0]):
            raise DataError(
                f"Column {self.label!r} of {self.table.path} must have a tag for each word, but "
                f"has {str(cell)[:40]!r} for {str(values[0])[:60]}. Check --label-column."
            )
        return tags


class _ChatReader(_TextReader):
    """Reads a text, a list of turns, or a prompt and its response."""

    def read_values(self, row: Row) -> tuple[Any, ...]:
        """Return a row's turns, or its text if it has one column of plain text."""
        if len(self.inputs) == 1:
            return (parse_chat(row.get(self.inputs[0])) or self.read_text(row, self.inputs[0]),)
        prompt, response = self.inputs
        asked = self._read_turns(row, prompt, "user")
        answered = self._read_turns(row, response, "assistant")
        if not asked:
            return ([],)
        if self.request.columns:
            return (asked + answered,)
        columns = self.table.columns
        # Alpaca's format puts the text that an instruction is about in a column of its own.
        if subject := self.read_text(row, columns.find_usual("input", "context")):
            asked[-1]["content"] += f"\n\n{subject}"
        system = self._read_turns(row, columns.find_usual("system", "system_prompt"), "system")
        return (system + asked + answered,)

    def _read_turns(self, row: Row, name: str | None, role: str) -> list[Turn]:
        """Return the turns in a cell. A plain text is one turn of `role`."""
        if name is None or not (text := self.read_text(row, name)):
            return []
        return parse_chat(row.get(name)) or [{"role": role, "content": text}]


class _SourceReader(_TextReader):
    """Reads a source, and its target where there is one."""

    def read_values(self, row: Row) -> tuple[Any, ...]:
        """Return a row's source, followed by its target unless that is missing."""
        source, *target = super().read_values(row)
        return source, *filter(None, target)


_READERS: dict[TextKind, type[_TextReader]] = {
    "text": _TextReader,
    "pair": _PairReader,
    "question": _QuestionReader,
    "words": _WordReader,
    "chat": _ChatReader,
    "source": _SourceReader,
}
