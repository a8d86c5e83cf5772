"""Inputs of a causal language model: prose or chats."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice, takewhile
from typing import Any

from tp_mtlasso.errors import DataError, MTLassoWarning, first_line
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.base import Example, peek
from tp_mtlasso.io.sources.inputs.texts import TextInputs
from tp_mtlasso.io.sources.tuning import TUNING

Chat = list[dict[str, Any]]  # messages, each with a "role" and a "content"


class LanguageInputs(TextInputs):
    """Windows of running text, or chats in the model's own template.

    Each sample begins as a prompt does. A window has the BOS token if the tokenizer adds one, and a
    chat is read from its first message up to the maximum length.
    """

    def default_count(self, request: DataRequest) -> int:
        """Return the default number of windows or chats."""
        return TUNING.default_windows

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield a sample for each of the user's chats, or for each window of their texts."""
        length = self._length(request)
        items = (record.values[0] for record in read_texts(request, "chat"))
        for is_prose, run in groupby(items, lambda item: isinstance(item, str)):
            encode = self._cut_windows if is_prose else self._encode_chats
            for ids in encode(run, length):
                yield Example(self._make_sample({"input_ids": ids}))

    def _cut_windows(self, texts: Iterable[str], length: int) -> Iterator[list[int]]:
        """Join texts with line breaks, and yield windows of `length` tokens that start with BOS.

        If there is too little text, the windows are shortened so that there are enough of them.
        """
        tokens = (
            token
            for text in texts
            for token in self._tokenize(text + "\n")
            if token not in self._start  # A text may spell out the BOS token.
        )
        size = max(length - len(self._start), 2)
        first, tokens_again = peek(tokens, size * TUNING.min_samples)
        size = max(len(first) // TUNING.min_samples, 2)
        while len(window := list(islice(tokens_again, size))) == size:
            yield [*self._start, *window]

    @cached_property
    def _start(self) -> list[int]:
        """The tokens that the tokenizer puts before every text: BOS, or none."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        count = len(list(takewhile(bool, encoded["special_tokens_mask"])))
        return list(encoded["input_ids"][:count])

    def _tokenize(self, text: str) -> list[int]:
        """Return the tokens of a text of any length, without adding special ones."""
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _encode_chats(self, chats: Iterator[Chat], length: int) -> Iterator[list[int]]:
        """Yield the first `length` tokens of each chat. Warn if those seldom reach a reply."""
        if not self._tokenizer.chat_template:
            raise DataError(
                "The data holds chats, but this model's tokenizer has no chat template. Save one "
                "with the tokenizer, or pass the texts as the model reads them, in one --column."
            )
        first, chats = peek(chats, TUNING.inspected_examples)
        prompts = (list(takewhile(lambda turn: turn["role"] != "assistant", c)) for c in first)
        too_long = sum(len(self._apply_template(prompt)) >= length for prompt in prompts if prompt)
        if 2 * too_long > len(first):
            warnings.warn(
                f"Most chats have no reply within their first {length} tokens, so the model is "
                "fitted and judged on prompts alone. Raise --length.",
                MTLassoWarning,
                stacklevel=1,
            )
        return (ids for chat in chats if (ids := self._apply_template(chat)[:length]))

    def _apply_template(self, chat: Chat) -> list[int]:
        """Return the tokens of a chat. The template writes any BOS token, so none is added."""
        awaits_reply = chat[-1]["role"] != "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=awaits_reply
            )
        except Exception as error:  # A template may fail in any way, or raise an error of its own.
            raise DataError(
                f"The model's chat template refuses a chat with the roles "
                f"{[turn['role'] for turn in chat[:6]]} ({first_line(error)}). Pass chats in the "
                "form that the model was trained on."
            ) from error
        return self._tokenize(text)

    @property
    def _padding_side(self) -> str:
        """The right side, where padding changes nothing that a causal model computes before it."""
        return "right"

    @property
    def _varied_padding_side(self) -> str:
        """The left side, since only padding there shows whether a causal model reads its mask."""
        return "left"
