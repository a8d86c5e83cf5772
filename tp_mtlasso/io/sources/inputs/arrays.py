"""Inputs that are numbers already: NumPy arrays and tables."""

import inspect
from typing import Any

from torch import nn

from tp_mtlasso.data.pieces import Stack
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.arrays import is_array_file, read_arrays, read_numbers
from tp_mtlasso.io.sources.inputs.base import DataRequest, Inputs
from tp_mtlasso.io.sources.tuning import TUNING


class ArrayInputs(Inputs):
    """The rows of a .npy or .npz file, or of a table of numbers, given to the model unchanged.

    Every model also accepts arrays that the user has preprocessed. So the classes for images and
    texts extend this one, and override `_read_raw` and `complete`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def read(self, request: DataRequest) -> list[Any]:
        """Return samples from a NumPy file, or else from raw data such as a table or images."""
        if not is_array_file(request.path):
            return self._read_raw(request)
        arguments = inspect.signature(self._model.forward).parameters
        count = request.samples or TUNING.default_array_rows
        arrays = read_arrays(request.path, count, request.seed, request.column, arguments)
        return [self.complete(sample) for sample in Stack(arrays).singles()]

    def _read_raw(self, request: DataRequest) -> list[Any]:
        """Return samples from data that is not a NumPy file, which here is a table of numbers."""
        if request.path.is_dir():
            raise DataError(
                f"{request.path} is a folder, and this model has no way to read images. Name a "
                "file, or for a factory pass --image-size."
            )
        count = request.samples or TUNING.default_table_rows
        return list(Stack(read_numbers(request.path, count, request.seed)).singles())

    def complete(self, sample: Any) -> Any:
        """Return a sample with the inputs added that preprocessing would give, such as a mask.

        Plain arrays have no preprocessing, so this class adds nothing.
        """
        return sample
