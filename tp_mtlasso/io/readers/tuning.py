"""The readers' limits, and the tuned constants by which they tell what a row or a column is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReaderTuning:
    """The limits on a file's shape, and the thresholds for finding its header and its columns."""

    # A line or a cell may hold a whole book. A longer line means a file of some other kind.
    max_line_characters: int = 16_000_000
    # A .json file is parsed in one piece, which takes several times its size in memory.
    max_json_bytes: int = 500_000_000
    # Chats with tool calls nest about 10 deep, and Python's own parser gives up near 1,000.
    max_nesting: int = 32
    # DuckDB needs about 0.1 ms and 10 kB for each column, whatever the number of rows.
    max_columns: int = 50_000
    # Pillow refuses a PNG with over 1 MB of metadata in a chunk, which photo editors exceed.
    max_png_metadata_bytes: int = 64 << 20

    # Rows that wait to be shuffled stay in memory up to this size, and then go to a scratch file.
    shuffle_memory_bytes: int = 64 << 20
    # How many rows at the top of a file are inspected to find its header and its columns.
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
    # Fewer rows than this may count upwards, or all differ from the first row, by chance.
    min_pattern_rows: int = 8
    # In a table of one column, more cells than this that span lines are taken to be meant so.
    max_stray_quote_pairs: int = 3


TUNING = ReaderTuning()
