"""The interface between the user's data and a model's inputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.trees import tensors

NamedTensors = dict[str, Tensor]  # a sample or a batch, as keyword arguments of `forward`
DynamicAxes = dict[str, dict[int, str]]  # for each input, the name of each axis whose size varies


@dataclass(frozen=True)
class DataRequest:
    """The data that the user has named, and how much of it to read.

    Attributes:
        path: A file, or a folder of images.
        samples: How many samples to draw. None means the default for the kind of input.
        seed: The seed of the draw.
        column: The name or number of the column or array to read. None lets the reader choose.
        length: The maximum sequence length, in tokens.
    """

    path: Path
    samples: int | None = None
    seed: int = 0
    column: str | None = None
    length: int = 256


class Inputs(ABC):
    """One kind of model input: how it is read, shown, batched, varied and exported.

    A *sample* is a batch of one without padding: a tensor, or a dict of keyword arguments.

    To add a kind, subclass this or the nearest existing kind, and let a `Source` choose the new
    class. Only `read` is required. The other defaults suit tensors of one fixed shape.
    """

    @abstractmethod
    def read(self, request: DataRequest) -> list[Any]:
        """Return samples of the user's data, in a random order that the seed decides.

        Raises:
            DataError: The data is unreadable, or of a kind that the model does not take.
        """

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
