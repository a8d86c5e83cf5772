"""Models named as `module:factory`, which a function of the user's builds."""

import pkgutil
from pathlib import Path

from torch import nn

from tp_mtlasso.errors import ArgumentError, first_line
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.images import ImageInputs
from tp_mtlasso.io.sources.source import SavedSource, Source
from tp_mtlasso.utils.extras import import_optional

_IMAGENET_MEAN_AND_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FactorySource(Source):
    """A model that the user's own function builds.

    Args:
        name: The function, as `module:factory`. It is called without arguments.
        image_size: The side in pixels to which images are resized and cropped, before they are
            normalised as for ImageNet. None means that the model takes arrays or tables.
    """

    kind = "factory"

    def __init__(self, name: str, image_size: int | None = None) -> None:
        self._arguments = {"name": name, "image_size": image_size}
        try:
            self.model = pkgutil.resolve_name(name)()
        except Exception as error:
            raise ArgumentError(
                f"Cannot build a model with {name}() ({first_line(error)})."
            ) from error
        if not isinstance(self.model, nn.Module):
            raise ArgumentError(
                f"{name}() returns a {type(self.model).__name__}, not an nn.Module."
            )
        if image_size is None:
            self.inputs = ArrayInputs(self.model)
        else:
            tv = import_optional("torchvision.transforms", "images")
            steps = [tv.Resize(image_size), tv.CenterCrop(image_size), tv.ToTensor()]
            prepare = tv.Compose([*steps, tv.Normalize(*_IMAGENET_MEAN_AND_STD)])
            self.inputs = ImageInputs(self.model, lambda image: prepare(image)[None])

    def save(self, folder: Path) -> SavedSource:
        """Return the factory's name and image size for the manifest. No file is needed."""
        return SavedSource(self._arguments)
