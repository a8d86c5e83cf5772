"""What the command needs to know of a model, wherever it comes from."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from tp_mtlasso.data.pieces import Stack
from tp_mtlasso.errors import ArgumentError, DataError, FileError
from tp_mtlasso.readers.arrays import holds_arrays, read_arrays, read_numbers
from tp_mtlasso.readers.images import read_images
from tp_mtlasso.utils.extras import optional
from tp_mtlasso.utils.trees import tensors

SLIM_WEIGHTS = "slim.safetensors"
FEWEST_SAMPLES = 8
_IMAGES, _ROWS = 512, 4096


@dataclass(frozen=True)
class Request:
    """The data that the user has named, and how much of it is wanted."""

    path: Path
    samples: int | None = None
    seed: int = 0
    column: str | None = None
    length: int = 256  # in tokens


class Source(ABC):
    kind: ClassVar[str]
    model: nn.Module
    transform: Callable[[Any], Any] | None = None  # from a PIL image to a batch of one

    def samples(self, request: Request) -> list[Any]:
        """Each as a batch of one, in a random order."""
        path, seed = request.path, request.seed
        if holds_arrays(path):
            arguments = inspect.signature(self.model.forward).parameters
            arrays = read_arrays(path, request.samples or _IMAGES, seed, request.column, arguments)
        elif self.transform is not None:
            return list(map(self.transform, read_images(path, request.samples or _IMAGES, seed)))
        elif path.is_dir():
            raise DataError(
                f"{path} is a folder, and this model has no way to read images. Name a file, or "
                "for a factory pass --image-size."
            )
        else:
            arrays = read_numbers(path, request.samples or _ROWS, seed)
        return list(Stack(arrays).singles())

    def shown(self, sample: Any) -> str:
        """For the user to see that the data was read as they meant."""
        return ", ".join(str(list(tensor.shape[1:])) for tensor in tensors(sample))

    def example(self) -> Any:
        """An input that is made up, to show the model's structure."""
        if self.transform is None:
            raise ArgumentError("The shape of this model's input is unknown. Pass --input-shape.")
        return self.transform(optional("PIL.Image", "images").linear_gradient("L").convert("RGB"))

    def batches(self, samples: list[Any]) -> list[Any]:
        return samples

    def varied_batches(self, batches: list[Any]) -> list[Any]:
        """Return batches on which to check an ONNX file, in which every input really varies.

        A file that ignores or lacks an input passes any check in which that input is constant.
        """
        return batches

    def dynamic_shapes(self, example: Any) -> dict[str, Any] | None:
        return None

    @abstractmethod
    def save(self, folder: Path) -> tuple[dict[str, Any], str | None]:
        """Write all that it takes to open the model, but for weights that only `load` could read.

        Returns what `reopen` is to be told, and the call that opens it without us, if one does.
        """


def load_weights(model: nn.Module, path: Path) -> None:
    if path.suffix.lower() != ".safetensors":
        raise FileError(
            f"{path} is no safetensors file, and a pickle can run code. Convert it with "
            "`safetensors.torch.save_model(model, 'weights.safetensors')`."
        )
    try:
        load_model(model, path)
    except (RuntimeError, OSError, SafetensorError) as error:
        raise FileError(
            f"{path} does not fit the model: {' '.join(str(error).split())[:400]}"
        ) from error
