"""Inputs of a model that gives each token a class, such as a recogniser of named entities."""

from collections.abc import Iterator, Sequence
from typing import Any

from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.base import AnswerKind, Example, main_output
from tp_mtlasso.io.sources.inputs.texts import TextInputs


class TagInputs(TextInputs):
    """Texts, or lists of words that may have a tag each.

    A word's tag is that of its first token, as in training. An example's `details` are the
    positions of those tokens. Words that are truncated or have no token are left out of its label.
    """

    answer_kind: AnswerKind | None = "tags"

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield the user's sentences as tokenised samples, except those without tokens."""
        if request.wants_labels:
            self._require_offsets()
        for record in read_texts(request, "words"):
            example = self._make_tagged_example(record, request)
            if example.sample["input_ids"].numel():
                yield example

    def _make_tagged_example(self, record: Record, request: DataRequest) -> Example:
        """Tokenise one sentence, and find the first token of each of its words."""
        (sentence,) = record.values
        is_text = isinstance(sentence, str)
        text, words = (sentence, sentence.split()) if is_text else (" ".join(sentence), sentence)
        # The words are tokenised as one text, since that is what the deployed model is given.
        encoded = self._tokenizer(text, truncation=True, max_length=self._length(request))
        if not self._tokenizer.is_fast:
            return Example(self._make_sample(encoded))
        positions = _find_first_tokens(encoded, text, words)
        label = None if record.label is None else [record.label[word] for word in positions]
        return Example(self._make_sample(encoded), label, details=list(positions.values()))

    def answer(self, output: Any, example: Example) -> list[str]:
        """Return the name of the tag that the model gives each word."""
        assert self.class_names is not None  # Every transformers configuration names its classes.
        classes = main_output(output)[0, example.details].argmax(-1)
        return [self.class_names[index] for index in classes.tolist()]


def _find_first_tokens(encoded: Any, text: str, words: Sequence[str]) -> dict[int, int]:
    """Return the position of each word's first token by the word's index, if it has a token."""
    positions, end = {}, 0
    for index, word in enumerate(words):
        start = text.index(word, end)
        end = start + len(word)
        tokens = map(encoded.char_to_token, range(start, end))
        if (first := next((token for token in tokens if token is not None), None)) is not None:
            positions[index] = first
    return positions
