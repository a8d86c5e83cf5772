"""Inputs of a model that finds the answer to a question in a context."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.base import AnswerKind, Example, NamedTensors
from tp_mtlasso.io.sources.inputs.texts import TextInputs
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.model.calling import Runner, inference_state
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.tasks.language.answers import find_best_spans
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Window:
    """A question with as much of its context as fits into one sample.

    Attributes:
        sample: The model's input.
        context: The whole context.
        first: The position in the sample of the context's first token.
        offsets: The start and end in `context` of each of its tokens that the sample has.
    """

    sample: NamedTensors
    context: str
    first: int
    offsets: list[tuple[int, int]]

    def find_best_span(self, output: Any) -> tuple[float, str]:
        """Return the score and the text of the span of the context that the model rates highest."""
        inside = slice(self.first, self.first + len(self.offsets))
        logits = (y[:, inside].detach().float() for y in tensors(output)[:2])
        score, start, length = find_best_spans(*logits)
        tokens = self.offsets[int(start) : int(start + length)]
        return float(score), self.context[tokens[0][0] : tokens[-1][1]].strip()


class QuestionInputs(TextInputs):
    """A question and its context in each sample. Questions on one context form a group.

    A context that is too long is cut into overlapping windows, and each question gets one of them.
    To score the model, that is the window with the best span, where a deployed model would find
    its answer. Otherwise it is a random one, since a deployed model reads them all.
    """

    task: TaskName | None = "answers"
    answer_kind: AnswerKind | None = "span"
    _may_abstain = False  # Whether some of the user's questions have no answer, as in SQuAD 2.

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield an example for each question whose context has any tokens."""
        self._require_offsets()
        draw = random.Random(request.seed)
        for record in read_texts(request, "question"):
            question, context = record.values
            if not (windows := self._cut_windows(question, context, self._length(request))):
                continue
            if record.label is not None:
                self._may_abstain |= not any(record.label)
                window = max(windows, key=self._rate) if len(windows) > 1 else windows[0]
            else:
                window = draw.choice(windows)
            yield Example(window.sample, record.label, context, window)

    def _cut_windows(self, question: str, context: str, length: int) -> list[Window]:
        """Return overlapping windows of the context, each with the whole question."""
        room = length - self._tokenizer.num_special_tokens_to_add(pair=True)
        asked = self._tokenizer(question, add_special_tokens=False, verbose=False)
        if (question_length := len(asked["input_ids"])) > room - 2:
            raise DataError(
                f"The question {question[:60]!r} has {question_length} tokens, which leave too few "
                f"of {length} for its context. Raise --length, or name the columns in the order "
                "--column QUESTION --column CONTEXT."
            )
        # Models that pad on the left, such as XLNet, are trained with the context first.
        place = 1 if self._padding_side == "right" else 0
        encoded = self._tokenizer(
            *((question, context) if place else (context, question)),
            truncation="only_second" if place else "only_first",
            max_length=length,
            stride=min(TUNING.context_overlap, (room - question_length) // 2),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        windows = []
        for row, offsets in enumerate(encoded["offset_mapping"]):
            if inside := [i for i, part in enumerate(encoded.sequence_ids(row)) if part == place]:
                sample = self._make_sample({name: rows[row] for name, rows in encoded.items()})
                windows.append(Window(sample, context, inside[0], [offsets[i] for i in inside]))
        return windows

    def _rate(self, window: Window) -> float:
        """Return the score that the model gives to its best span in a window."""
        with inference_state(self._model):
            return window.find_best_span(run_and_check(Runner(self._model), window.sample))[0]

    def answer(self, output: Any, example: Example) -> str:
        """Return the text of the best span in the context.

        If the data has questions without an answer, the text is empty where the model prefers its
        classification token, which is how it says that there is none.
        """
        window: Window = example.details
        score, text = window.find_best_span(output)
        ids = window.sample["input_ids"][0].tolist()
        if not self._may_abstain or (marker := self._tokenizer.cls_token_id) not in ids:
            return text
        no_answer = sum(logits[0, ids.index(marker)].item() for logits in tensors(output)[:2])
        return "" if no_answer > score else text
