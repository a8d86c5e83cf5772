"""Turning any form of the user's data, such as a tensor, a Dataset or an iterable, into batches."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from tp_mtlasso.data.conforming import loses_mask, to_model_inputs
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.model.padding import mask_names
from tp_mtlasso.utils.trees import are_views_of_one, tensors

BatchFn = Callable[[Any], Any]


@dataclass(frozen=True)
class Parser:
    """The reader that turns the user's data into batches of one model's inputs.

    Attributes:
        ranks: The number of dimensions of each tensor that the model takes, by name. A value is
            None where that is unknown.
        batch_fn: The user's function from an item of the data to the model's inputs, or None.
        what: The name of the argument that holds the data, for messages.
        for_file: Whether the batches are for an ONNX file. Its inputs are fixed, so no padding mask
            is added to them, and a tuple holds one batch.
    """

    signature: Signature
    ranks: Mapping[str, int | None]
    batch_fn: BatchFn | None
    what: str
    for_file: bool = False

    def batches(self, data: Any, example_for: Callable[[Any], Any]) -> Iterator[Any]:
        """Yield the non-empty batches of `data` as checked CPU copies of the model's inputs.

        This warns if a pair of arrays is ambiguous, or if a padding mask seems to be dropped.

        Args:
            example_for: Returns, for an item, the example whose structure and dtypes it must take.

        Raises:
            DataError: An item cannot be made to match its example.
        """
        model = self.signature.model
        has_lost_mask = False
        masks = [] if self.for_file else mask_names(model)
        if self._may_hold_targets(data):
            self._warn(
                "is a pair that could be (inputs, targets), and is read as two batches of inputs. "
                "Pass the inputs alone, or a list of batches."
            )
        for number, raw in enumerate(self.items(data)):
            item = raw if self.batch_fn is None else self.batch_fn(raw)
            where = f"Batch {number} of `{self.what}`"
            batch = to_model_inputs(item, example_for(item), model, masks, where)
            if tensors(batch)[0].numel():
                has_lost_mask = has_lost_mask or (
                    bool(masks) and loses_mask(item, batch, model, masks)
                )
                yield batch
        if has_lost_mask:
            self._warn(
                "seems to hold a padding mask that is not passed to the model, so padding would "
                f"count as data. Give its batches as dicts with {masks[0]!r}, or without that "
                "tensor if it is no mask."
            )

    def items(self, data: Any) -> Iterator[Any]:
        """Yield the raw items of `data`, which may be batches or samples, without converting them.

        Raises:
            DataError: `data` is neither a batch nor a collection of batches.
        """
        if isinstance(data, Tensor | np.ndarray | Mapping) or self._is_one_batch(data):
            yield data
        elif is_indexed(data):
            yield from (data[index] for index in range(len(data)))
        elif hasattr(data, "__array__"):
            yield np.asarray(data)
        elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
            yield from data
        elif self.for_file or tensors(data):  # A dataclass, for example, is one batch.
            yield data
        elif data is not None:
            raise DataError(
                f"`{self.what}` must be a tensor, an array, a Dataset or an iterable of batches, "
                f"not a {type(data).__name__}."
            )

    def _is_one_batch(self, data: Any) -> bool:
        """Return whether `data` is a tuple or list that is one batch, and not a list of batches.

        `(images, labels)` is one batch, whereas `images.split(64)` is several.
        """
        if not isinstance(data, tuple | list) or not data:
            return False
        if self.for_file:
            return self._are_file_arguments(data)
        if self.batch_fn is not None:
            return False
        if all(map(_is_array, data)):
            return len(self.ranks) > 1 or self._are_inputs_and_labels(data)
        if _is_array(data[0]) or isinstance(data[0], Mapping):
            return not all(map(self._could_be_inputs, data[1:]))
        return isinstance(data, tuple) and self.ranks.keys() <= self.signature.inputs(data).keys()

    def _are_file_arguments(self, items: Sequence[Any]) -> bool:
        """Return whether `items` are one batch's arguments for an ONNX file, not several batches.

        A tuple is taken for one batch and a list for several, unless their contents show otherwise.
        """
        if not _is_array(items[0]):
            return isinstance(items, tuple)
        if (
            len(self.ranks) != 1
            or len(items) == 1
            or (isinstance(items, tuple) and _is_pair(items))
        ):
            return True
        kinds = {(item.ndim, item.dtype) if _is_array(item) else None for item in items}
        return len(kinds) > 1

    def _could_be_inputs(self, item: Any) -> bool:
        """Return whether `item` has the keys, dimensions or length of a batch of model inputs."""
        if isinstance(item, Mapping):
            return self.ranks.keys() <= item.keys()
        if _is_array(item):
            return next(iter(self.ranks.values())) in (None, item.ndim)
        return isinstance(item, tuple | list) and len(item) >= len(self.ranks)

    def _are_inputs_and_labels(self, arrays: Sequence[Any]) -> bool:
        """Return whether `arrays` look like inputs followed by labels, not like several batches.

        They must be equally long, and the last must differ from the first in its number of
        dimensions, in being floating-point, or, for two tables, in its width.
        """
        first, last = arrays[0], arrays[-1]
        if not self._have_the_same_samples(arrays):
            return False
        floating = ["float" in str(item.dtype) for item in (first, last)]
        if first.ndim != last.ndim or floating[0] != floating[1]:
            return True
        return len(arrays) == 2 and first.ndim == 2 and floating[0] and first.shape != last.shape

    def _have_the_same_samples(self, arrays: Sequence[Any]) -> bool:
        """Return whether all `arrays` are equally long and the first has a batch axis."""
        batched = next(iter(self.ranks.values()), None) in (None, arrays[0].ndim)
        return batched and all(item.shape[:1] == arrays[0].shape[:1] for item in arrays)

    def _may_hold_targets(self, data: Any) -> bool:
        """Return whether `data` is read as two batches but could also be `(inputs, targets)`."""
        if self.batch_fn is not None or self.for_file or not _is_pair(data):
            return False
        return self._have_the_same_samples(data) and not self._is_one_batch(data)

    def _warn(self, message: str) -> None:
        """Issue an `MTLassoWarning` that starts with the name of the data's argument."""
        warnings.warn(f"`{self.what}` {message}", MTLassoWarning, stacklevel=7)


def is_indexed(data: Any) -> bool:
    """Return whether `data` is a map-style `Dataset`, whose samples are read by index."""
    return isinstance(data, Dataset) and not isinstance(data, IterableDataset)


def _is_array(item: Any) -> bool:
    """Return whether `item` is a tensor or a NumPy array."""
    return isinstance(item, Tensor | np.ndarray)


def _is_pair(data: Any) -> bool:
    """Return whether `data` is a tuple or list of two arrays that are not slices of one array."""
    is_two_arrays = isinstance(data, tuple | list) and len(data) == 2 and all(map(_is_array, data))
    return is_two_arrays and not are_views_of_one(*data)
