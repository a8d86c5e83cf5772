"""The interface between the user's data and a model's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal, TypeVar

from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.outputs.tensors import logits_of
from tp_mtlasso.utils.trees import tensors

T = TypeVar("T")
NamedTensors = dict[str, Tensor]  # a sample or a batch, as keyword arguments of `forward`
DynamicAxes = dict[str, dict[int, str]]  # for each input, the name of each axis whose size varies
AnswerKind = Literal["class", "score", "tags", "span", "numbers"]


@dataclass(frozen=True)
class Example:
    """One sample of the user's data, with what is needed to score the model on it.

    Attributes:
        sample: The model's input, as a batch of one.
        label: The right answer as the user's file has it, or None if labels were not asked for.
        group: A key that related examples share, such as a reranker's query. A group is fitted or
            held out as a whole.
        details: Whatever `Inputs.answer` needs besides the model's output.
    """

    sample: Any
    label: Any = None
    group: str | None = None
    details: Any = None


class Inputs(ABC):
    """One kind of model input: how it is read, shown, batched, varied, exported and answered.

    A *sample* is a batch of one without padding: a tensor, or a dict of keyword arguments.

    To add a kind, subclass this or the nearest existing kind, and let a `Source` choose the new
    class. Only `stream` is required. The other defaults suit tensors of one fixed shape.

    The attributes may depend on the data, so look at them after reading it.

    Attributes:
        task: The pruner's `task` keyword. None lets the library find the task.
        answer_kind: What `answer` returns, or None if labels cannot score this model.
        class_names: The name of each of the model's classes or tags, if it states them.
        reading_cost: How many times as long as training on a sample it takes to read one, if that
            is more than 1.
    """

    task: TaskName | None = None
    answer_kind: AnswerKind | None = None
    class_names: Sequence[str] | None = None
    reading_cost = 1
    _class_threshold = 0.0  # A model with one output answers class 1 above this value.

    @abstractmethod
    def stream(self, request: DataRequest) -> Iterator[Example]:
        """Yield all of the user's data lazily, in a random order that the seed decides.

        Raises:
            DataError: The data is unreadable, or of a kind that the model does not take.
        """

    def read(self, request: DataRequest, stream: Iterator[Example] | None = None) -> list[Example]:
        """Return the first `request.samples` examples, or this kind's default number of them.

        They are taken from `stream`, if the caller has opened one in order to read on afterwards.
        """
        stream = stream or self.stream(request)
        return list(islice(stream, request.samples or self.default_count(request)))

    def default_count(self, request: DataRequest) -> int:
        """Return how many examples are read from this data unless the user passes --samples."""
        return TUNING.default_array_rows

    def answer(self, output: Any, example: Example) -> Any:
        """Return the model's `output` for `example.sample` in the terms of the user's labels.

        By `answer_kind`, that is the index of a "class", a float for a "score", a list of "tags"
        with a name for each word, the text of a "span", or a list of "numbers". The default
        handles the kinds that need no details of the example.
        """
        values = main_output(output).detach().flatten().float()
        if self.answer_kind == "class":
            return int(values.argmax() if len(values) > 1 else values > self._class_threshold)
        return float(values) if self.answer_kind == "score" else values.tolist()

    def describe(self, sample: Any) -> str:
        """Return a short description of a sample, so the user can see that it was read correctly.

        The default lists the shape of each tensor, without the batch axis.
        """
        return ", ".join(str(list(tensor.shape[1:])) for tensor in tensors(sample))

    def example(self) -> Any:
        """Return a synthetic sample, with which the model can be traced when there is no data.

        Raises:
            ArgumentError: The shape of the input is unknown, which is the default.
        """
        raise ArgumentError("The shape of this model's input is unknown. Pass --input-shape.")

    def batch(self, samples: list[Any]) -> list[Any]:
        """Group samples into the batches that the model is run on. By default each stays alone."""
        return samples

    def vary(self, batches: list[Any]) -> list[Any]:
        """Return `batches`, followed by synthetic ones in which masks and other inputs vary.

        An ONNX file is checked on these, because a file that ignores or lacks an input passes any
        check in which that input is constant. By default no batch is added.
        """
        return batches

    def dynamic_axes(self, example: Any) -> DynamicAxes | None:
        """Return the axes of `example` that the ONNX file must accept at any size.

        The result is `export_onnx`'s `dynamic_shapes`. None means that only the batch size varies.
        """
        return None


def has_input(sample: Any, name: str) -> bool:
    """Return whether a sample or a batch is a dict that has the input `name`."""
    return isinstance(sample, dict) and name in sample


def name_bare_tensor(sample: Any, name: str) -> Any:
    """Return `{name: sample}` if the sample is a bare tensor, and otherwise the sample itself."""
    return {name: sample} if isinstance(sample, Tensor) else sample


def peek(items: Iterator[T], count: int = 1) -> tuple[list[T], Iterator[T]]:
    """Return the first `count` items, and an iterator that still yields all of the items."""
    first = list(islice(items, count))
    return first, chain(first, items)


def main_output(output: Any) -> Tensor:
    """Return the logits in a model's output, or else its first tensor."""
    logits = logits_of(output)
    return tensors(output)[0] if logits is None else logits
