"""Inputs that are images."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tp_mtlasso.io.readers.images import read_images
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.base import (
    DynamicAxes,
    Example,
    NamedTensors,
    has_input,
    name_bare_tensor,
)
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.utils.extras import import_optional

_PER_PIXEL = ("pixel_values", "pixel_mask")


class ImageInputs(ArrayInputs):
    """The images in a folder, each passed through a transform.

    Args:
        model: The model that takes the images.
        transform: A function from a PIL image to a batch of one.
    """

    def __init__(self, model: nn.Module, transform: Callable[[Any], Any]) -> None:
        super().__init__(model)
        self._transform = transform

    def _stream_raw(self, request: DataRequest) -> Iterator[Example]:
        """Yield the transformed images of a folder, labelled with their class folders' names."""
        for record in read_images(request):
            yield Example(self._transform(*record.values), record.label)

    def default_count(self, request: DataRequest) -> int:
        """Return the default number of images."""
        return TUNING.default_images

    def example(self) -> Any:
        """Return a transformed image of a grey gradient."""
        return self._transform(
            import_optional("PIL.Image", "images").linear_gradient("L").convert("RGB")
        )


class ProcessorImageInputs(ImageInputs):
    """The images in a folder, as a transformers image processor prepares them.

    Unlike a plain transform, a processor may give a `pixel_mask`, and images of varying sizes.
    """

    def __init__(self, model: nn.Module, processor: Any) -> None:
        super().__init__(model, self._process_image)
        self._processor = processor
        self._shapes: set[torch.Size] = set()  # of all the images that were read

    def _process_image(self, image: Any) -> NamedTensors:
        """Run the processor on a PIL image, and keep the outputs that the model takes."""
        arguments = inspect.signature(self._model.forward).parameters
        processed = self._processor(image, return_tensors="pt")
        return {name: value for name, value in processed.items() if name in arguments}

    def stream(self, request: DataRequest) -> Iterator[Example]:
        """Yield the user's images, and record their sizes."""
        for example in super().stream(request):
            if has_input(example.sample, "pixel_values"):
                self._shapes.add(example.sample["pixel_values"].shape)
            yield example

    def complete(self, sample: Any) -> Any:
        """Add a `pixel_mask` of ones to a sample that has none, if the processor gives masks."""
        named = name_bare_tensor(sample, "pixel_values")
        if has_input(named, "pixel_values") and self._gives_mask and "pixel_mask" not in named:
            mask = torch.ones_like(named["pixel_values"][:, 0], dtype=torch.long)
            return named | {"pixel_mask": mask}
        return sample

    @cached_property
    def _gives_mask(self) -> bool:
        """Whether the processor gives a `pixel_mask` that the model takes."""
        return "pixel_mask" in self.example()

    def vary(self, batches: list[Any]) -> list[Any]:
        """Return `batches`, and one of partly masked images if the model takes a `pixel_mask`."""
        return _append_masked_batch(batches)

    def dynamic_axes(self, example: Any) -> DynamicAxes | None:
        """Return the height and width axes if the images that were read vary in size, else None."""
        if len(self._shapes) < 2:
            return None
        return {name: {-2: "height", -1: "width"} for name in example if name in _PER_PIXEL}


class PixelArrayInputs(ArrayInputs):
    """Arrays for a transformers vision model that comes without an image processor."""

    def vary(self, batches: list[Any]) -> list[Any]:
        """Return `batches`, and one of partly masked images if the arrays have a `pixel_mask`."""
        return _append_masked_batch(batches)


def _append_masked_batch(batches: list[Any]) -> list[Any]:
    """Return `batches` and, if they have a `pixel_mask`, one more in which that mask matters.

    The new batch has three copies of the first image. The second copy has its lower half masked
    and the third its right half, as if they were smaller images that had been padded.
    """
    if not has_input(batches[0], "pixel_mask"):
        return batches
    padded = {name: x[:1].repeat_interleave(3, 0) for name, x in batches[0].items()}
    height, width = padded["pixel_mask"].shape[-2:]
    for name in _PER_PIXEL:
        padded[name][1, ..., height // 2 :, :] = 0
        padded[name][2, ..., width // 2 :] = 0
    return [*batches, padded]
