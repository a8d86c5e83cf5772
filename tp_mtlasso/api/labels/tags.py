"""Matching the user's tags to a tagger's, and writing both in the one scheme that is scored."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tp_mtlasso.api.labels.classes import abbreviate, normalise
from tp_mtlasso.errors import DataError

OUTSIDE = "O"
_SPAN_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?")  # BIO, BIOES, BILOU and BMES tags
_BEGINNINGS, _ENDINGS = "BSU", "ESLU"


class TagSet:
    """The tags of one model, to which the user's tags are matched by index or by entity type."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [name.upper() for name in names]
        inside = [name for name in self._names if name != OUTSIDE]
        self._has_prefixes = all(map(_SPAN_TAG.fullmatch, inside))
        self.types = sorted({self._split(name)[1] for name in inside})

    def check(self, labels: Iterable[Any]) -> None:
        """Raise `DataError` unless each label is a list of tags whose types the model knows."""
        unknown = set()
        for tags in labels:
            if not isinstance(tags, list | tuple):
                raise DataError(
                    f"A tagger's label is a list with a tag for each word, not {tags!r:.60}. Name "
                    "the column of tags with --label-column."
                )
            for tag in tags:
                if (name := self._name(tag)) != OUTSIDE and self._split(name)[1] not in self.types:
                    unknown.add(str(tag))
        if unknown:
            raise DataError(
                f"{len(unknown)} tag(s) match no tag of the model: {abbreviate(sorted(unknown))}. "
                f"Its tags are {abbreviate(self._names)}. Use those names, or the numbers 0 to "
                f"{len(self._names) - 1}."
            )

    def to_bio(self, tags: Sequence[Any]) -> list[str]:
        """Return a sentence's tags as "B-TYPE", "I-TYPE" and "O", whatever scheme they are in."""
        converted, has_ended = [], False
        for name in map(self._name, tags):
            prefix, kind = self._split(name)
            begins = has_ended or prefix in _BEGINNINGS
            converted.append(OUTSIDE if name == OUTSIDE else f"{'B' if begins else 'I'}-{kind}")
            has_ended = prefix in _ENDINGS
        return converted

    def _name(self, tag: Any) -> str:
        """Return the name, in capitals, of a tag that is given by name or by index."""
        name = str(tag).strip().upper()
        if name in self._names or not (index := normalise(tag)).isdecimal():
            return name
        return self._names[int(index)] if int(index) < len(self._names) else name

    def _split(self, name: str) -> tuple[str, str]:
        """Return a tag's prefix and its entity type."""
        match = _SPAN_TAG.fullmatch(name)
        if match and (self._has_prefixes or (match[2] and name not in self._names)):
            return match[1], match[2] or "ENTITY"
        # Without prefixes, a run of one tag is an entity. Without an outside tag either, as with
        # parts of speech, each word is one.
        return "I" if OUTSIDE in self._names else "S", name
