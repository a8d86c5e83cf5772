"""The tuned constants by which the readers guess the layout of a table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReaderTuning:
    """The thresholds for finding a table's separator, its header and its column of text."""

    # How many rows at the top of a file are inspected to make these guesses.
    inspected_rows: int = 200
    # How many lines of titles may stand above the header.
    max_title_rows: int = 5
    # The most words in a column heading, in a table without numbers to tell the header by.
    max_heading_words: int = 3
    # A separator is accepted if this share of the rows, titles aside, gets the same width.
    min_regular_share: float = 0.8
    # A column is taken for labels, not texts, if it has at most this share of the distinct values
    # of the most varied column of text.
    max_label_variety: float = 0.2


TUNING = ReaderTuning()
