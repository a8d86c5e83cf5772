"""`timm:NAME`: a name in timm's registry or on the Hugging Face Hub, or a folder."""

import json
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import ArgumentError, FileError, first_line
from tp_mtlasso.sources.hub import fetched
from tp_mtlasso.sources.source import Source, load_weights
from tp_mtlasso.utils.extras import optional

_WEIGHTS = "model.safetensors"


class TimmSource(Source):
    kind = "timm"

    def __init__(self, name: str, **arguments: Any) -> None:
        """With random weights, unless `arguments` ask for others."""
        timm = optional("timm", "timm")
        try:
            self.model = timm.create_model(name, **arguments)
        except (RuntimeError, OSError, ValueError, AssertionError) as error:
            raise ArgumentError(f"timm cannot build {name} ({first_line(error)}).") from error
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))
        self.transform = lambda image: prepare(image)[None]
        self._name = name

    @classmethod
    def pretrained(cls, name: str, weights: Path | None) -> "TimmSource":
        """timm itself would fall back on a pickle, so the file is fetched here."""
        place = name.removeprefix("hf-hub:").removeprefix("local-dir:")
        if Path(place).is_dir():
            name = f"local-dir:{place}"
        elif "/" in place:
            name = f"hf-hub:{place}"
        source = cls(name)
        if weights is not None:
            load_weights(source.model, weights)
            return source
        place = place if ":" in name else vars(source.model)["pretrained_cfg"].get("hf_hub_id")
        if (file := fetched(place, _WEIGHTS) if place else None) is None:
            raise FileError(f"No {_WEIGHTS} was found for {name}. Pass --weights.")
        if ":" in name:
            load_weights(source.model, file)
            return source
        return cls(name, pretrained=True, pretrained_cfg_overlay={"file": str(file)})

    def save(self, folder: Path) -> tuple[dict[str, Any], str | None]:
        model: Any = self.model
        config = {key: v for key, v in model.pretrained_cfg.items() if key != "file"}
        described = {"name": config["architecture"], "num_classes": model.num_classes}
        if ":" in self._name and (file := fetched(self._name.partition(":")[2], "config.json")):
            described |= json.loads(file.read_text("utf-8")).get("model_args", {})
        return described | {"pretrained_cfg": config}, None
