"""`module:factory`: the user's own function that builds a model."""

import pkgutil
from pathlib import Path
from typing import Any

from torch import nn

from tp_mtlasso.errors import ArgumentError, first_line
from tp_mtlasso.sources.source import Source
from tp_mtlasso.utils.extras import optional

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FactorySource(Source):
    kind = "factory"

    def __init__(self, name: str, image_size: int | None = None) -> None:
        self._described = {"name": name, "image_size": image_size}
        try:
            self.model = pkgutil.resolve_name(name)()
        except Exception as error:
            raise ArgumentError(
                f"Cannot build a model with {name}() ({first_line(error)})."
            ) from error
        if not isinstance(self.model, nn.Module):
            raise ArgumentError(f"{name}() gives a {type(self.model).__name__}, and no nn.Module.")
        if image_size is not None:
            tv = optional("torchvision.transforms", "images")
            steps = [tv.Resize(image_size), tv.CenterCrop(image_size), tv.ToTensor()]
            prepare = tv.Compose([*steps, tv.Normalize(*_IMAGENET)])
            self.transform = lambda image: prepare(image)[None]

    def save(self, folder: Path) -> tuple[dict[str, Any], str | None]:
        return self._described, None
