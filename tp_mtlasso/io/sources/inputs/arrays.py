"""Inputs that are numbers already: NumPy arrays and tables."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.arrays import is_array_file, read_arrays, read_numbers
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.sources.inputs.base import AnswerKind, Example, Inputs, peek
from tp_mtlasso.io.sources.inputs.labels import match_labels, read_class_names
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.model.calling import Runner, inference_state, result_or_error
from tp_mtlasso.utils.trees import map_tensors, tensors


class ArrayInputs(Inputs):
    """The rows of a .npy or .npz file, or of a table of numbers, given to the model unchanged.

    Every model also accepts arrays that the user has preprocessed. So the classes for images and
    texts extend this one, and override `_stream_raw` and `complete`.

    The model is taken for a classifier until labels are read. Its outputs and those labels then
    decide whether it answers with a class or with numbers.

    Args:
        model: The model that is pruned.
        shape: The shape of one sample without the batch axis, if the model's settings state it.
    """

    answer_kind: AnswerKind | None = "class"

    def __init__(self, model: nn.Module, shape: Sequence[int] | None = None) -> None:
        self._model = model
        self._shape = shape
        self.class_names = read_class_names(model)
        if _generates(model):
            self.answer_kind = None

    def stream(self, request: DataRequest) -> Iterator[Example]:
        """Yield examples from a NumPy file, or else from raw data such as a table or images."""
        is_arrays = is_array_file(request.path)
        examples = self._stream_arrays(request) if is_arrays else self._stream_raw(request)
        first, examples = peek(examples, TUNING.inspected_examples if request.wants_labels else 0)
        labelled = [example for example in first if example.label is not None]
        if labelled and self.answer_kind in ("class", "numbers"):
            match = match_labels(self._model, labelled)
            self.answer_kind, self._class_threshold = match.kind, match.threshold
            examples = map(match.convert_label, examples)
        yield from examples

    def _stream_arrays(self, request: DataRequest) -> Iterator[Example]:
        """Yield an example for each row of a NumPy file."""
        if request.wants_labels and self.answer_kind in ("tags", "span"):
            raise DataError(
                f"This model's answers are parts of a text, and {request.path} holds only numbers. "
                "To score it, pass the texts and their labels."
            )
        records = read_arrays(request, inspect.signature(self._model.forward).parameters)
        return map(self._make_example, records)

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield examples from data that is not a NumPy file, which here is a table of numbers."""
        if request.path.is_dir():
            raise DataError(
                f"{request.path} is a folder, and this model has no way to read images or audio. "
                "Name a file, or for a factory pass --image-size."
            )
        return map(self._make_example, read_numbers(request, _count_features(self._model)))

    def _make_example(self, record: Record) -> Example:
        """Return the example for one row of numbers, which has no batch axis yet."""
        sample = map_tensors(lambda tensor: tensor[None], record.values[0])
        return Example(self.complete(sample), record.label)

    def complete(self, sample: Any) -> Any:
        """Return a sample with the inputs added that preprocessing would give, such as a mask.

        Plain arrays have no preprocessing, so this class adds nothing.
        """
        return sample

    def default_count(self, request: DataRequest) -> int:
        """Return many rows for a table, in whatever format, and fewer for larger samples."""
        if is_array_file(request.path):
            first, _ = peek(self._stream_arrays(request))
            inputs = tensors([example.sample for example in first])
            if any(x.dim() > 2 or x.numel() > TUNING.max_table_columns for x in inputs):
                return TUNING.default_array_rows
        return TUNING.default_table_rows

    def example(self) -> Any:
        """Return a random sample of the stated shape, or a row that fits the first layer."""
        if (shape := self._shape or _find_row_shape(self._model)) is None:
            return super().example()
        return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _generates(model: Any) -> bool:
    """Return whether `model` is a transformers model that generates, which no label scores."""
    return hasattr(model, "can_generate") and bool(model.can_generate())


def _find_row_shape(model: nn.Module) -> tuple[int] | None:
    """Return the shape of a row if the first layer is linear and the model runs on such rows."""
    layers = (m for m in model.modules() if any(p.dim() > 1 for p in m.parameters(recurse=False)))
    first = next(layers, None)
    if isinstance(first, nn.Linear) and _takes_rows(model, first.in_features):
        return (first.in_features,)
    return None


def _count_features(model: nn.Module) -> int | None:
    """Return how many numbers a row must have, or None unless that is certain.

    A model that slices, pools or reshapes its input also runs on rows that are wider than its
    first layer, so those are tried too.
    """
    if (shape := _find_row_shape(model)) is None:
        return None
    (width,) = shape
    return None if _takes_rows(model, width + 1) or _takes_rows(model, 2 * width) else width


def _takes_rows(model: nn.Module, width: int) -> bool:
    """Return whether the model runs on a row of `width` numbers."""
    row = torch.zeros(1, width, device="cpu")
    with inference_state(model):
        return not isinstance(result_or_error(lambda: Runner(model)(row)), Exception)
