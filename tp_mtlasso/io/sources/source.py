"""The interface to a model that the command loads and saves, wherever it comes from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.sources.inputs.base import Inputs
from tp_mtlasso.model.calling import ForwardFn

SLIM_WEIGHTS = "slim.safetensors"


@dataclass(frozen=True)
class SavedSource:
    """What is needed to open a model again after `Source.save`.

    Attributes:
        arguments: What the folder's manifest records, so that the dense model can be rebuilt.
        stock_loader: The name of the call that opens the folder without this package. None means
            that there is no such call, and that the weights have not been written yet.
    """

    arguments: dict[str, Any]
    stock_loader: str | None = None


class Source(ABC):
    """A model from one library. A subclass loads it, saves it, and chooses its kind of input.

    Attributes:
        kind: The name under which a saved folder's manifest records the subclass.
        model: The model, which is pruned in place.
        inputs: The object that turns the user's data into the model's inputs.
        export_fn: The `forward_fn` with which the model is exported, if its ONNX file has more
            outputs than the model has. Those are for other programs, and pruning ignores them.
    """

    kind: ClassVar[str]
    model: nn.Module
    inputs: Inputs
    export_fn: ForwardFn | None = None

    @abstractmethod
    def save(self, folder: Path) -> SavedSource:
        """Write the model's configuration and preprocessing to `folder`.

        The weights are written too if the model's own library can load them. Otherwise the caller
        writes them as a checkpoint of this package.
        """


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a safetensors file into `model`. Raise `FileError` for any other format, or a misfit."""
    if path.suffix.lower() != ".safetensors":
        raise FileError(
            f"{path} is not a safetensors file, and a pickle can run code. Convert it with "
            "`safetensors.torch.save_model(model, 'weights.safetensors')`."
        )
    try:
        load_model(model, path)
    except (RuntimeError, OSError, SafetensorError) as error:
        raise FileError(
            f"{path} does not fit the model: {' '.join(str(error).split())[:400]}"
        ) from error
