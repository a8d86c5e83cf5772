"""What every reader takes, and what it yields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class DataRequest:
    """The data that the user has named, and how to read it.

    Attributes:
        path: A file, or a folder of images or recordings.
        samples: How many samples to draw. None means the default for the kind of input. Readers
            ignore it: they yield all the data lazily, and the caller stops when it has enough.
        seed: The seed of the order in which the data is read.
        columns: The name or number of each input column, in order. If there are none, the reader
            chooses.
        label_column: The name or number of the column of labels.
        needs_labels: Whether the reader must find labels even if no column of them is named.
        length: The maximum sequence length, in tokens.
    """

    path: Path
    samples: int | None = None
    seed: int = 0
    columns: tuple[str, ...] = ()
    label_column: str | None = None
    needs_labels: bool = False
    length: int = 256

    @property
    def wants_labels(self) -> bool:
        """Whether each record must come with its label."""
        return self.needs_labels or self.label_column is not None


@dataclass(frozen=True)
class Record:
    """One sample of the user's data, before any preprocessing for the model.

    Attributes:
        values: The inputs, such as one text, a pair of texts or an image.
        label: The label as the file has it, or None if the request wants no labels. In a file
            without types, such as a CSV file, a label is a string even if it spells a number.
        group: The query of a pair. The records of one group come out next to each other.
    """

    values: tuple[Any, ...]
    label: Any = None
    group: str | None = None
