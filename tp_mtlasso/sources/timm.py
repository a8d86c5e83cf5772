"""`timm:NAME`: a name in timm's registry or on the Hugging Face Hub, or a folder."""

import json
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import ArgumentError, FileError, first_line
from tp_mtlasso.sources.hub import fetched
from tp_mtlasso.sources.source import Source, load_weights
from tp_mtlasso.sources.trust import check_timm_arguments
from tp_mtlasso.utils.extras import optional

_WEIGHTS = "model.safetensors"
_LOCATIONS = ("file", "url", "state_dict")  # of weights, in a `pretrained_cfg`


class TimmSource(Source):
    kind = "timm"

    def __init__(
        self, name: str, pretrained_cfg: dict[str, Any] | None = None, **model_args: Any
    ) -> None:
        """Build an architecture of timm's registry, with random weights.

        The arguments may come from someone else's folder, so none may name a file or a repository.
        """
        if ":" in name:
            raise FileError(f"{name!r} names a repository or a folder, and no timm architecture.")
        check_timm_arguments(name, model_args)
        self._model_args = model_args
        self._build(
            name, pretrained_cfg=_without_locations(pretrained_cfg or {}) or None, **model_args
        )

    def _build(self, name: str, **arguments: Any) -> None:
        timm = optional("timm", "timm")
        try:
            self.model = timm.create_model(name, **arguments)
        except (RuntimeError, OSError, ValueError, TypeError, AssertionError) as error:
            raise ArgumentError(f"timm cannot build {name} ({first_line(error)}).") from error
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))
        self.transform = lambda image: prepare(image)[None]

    @classmethod
    def pretrained(cls, name: str, weights: Path | None) -> "TimmSource":
        """Open the model that the user has named, with its own weights or with `weights`.

        timm itself would fall back on a pickle, so the file is fetched here.
        """
        place = name.removeprefix("hf-hub:").removeprefix("local-dir:")
        is_registered = place == name and not Path(place).is_dir() and "/" not in place
        source = cls(name) if is_registered else cls._from_config(place)
        if weights is not None:
            load_weights(source.model, weights)
            return source
        place = vars(source.model)["pretrained_cfg"].get("hf_hub_id") if is_registered else place
        if (file := fetched(place, _WEIGHTS) if place else None) is None:
            raise FileError(f"No {_WEIGHTS} was found for {name}. Pass --weights.")
        if is_registered:
            source._build(name, pretrained=True, pretrained_cfg_overlay={"file": str(file)})
        else:
            load_weights(source.model, file)
        return source

    @classmethod
    def _from_config(cls, place: str) -> "TimmSource":
        """Build the model that the config.json of a folder or a Hub repository describes."""
        if (file := fetched(place, "config.json")) is None:
            raise ArgumentError(f"timm cannot build {place}, since no config.json was found there.")
        try:
            model_args = dict(json.loads(file.read_bytes()).get("model_args") or {})
        except (ValueError, TypeError, AttributeError) as error:
            raise FileError(f"{file} is damaged ({first_line(error)}).") from error
        check_timm_arguments(place, model_args)
        source = cls.__new__(cls)
        source._model_args = model_args
        source._build(f"{'local-dir' if Path(place).is_dir() else 'hf-hub'}:{place}")
        return source

    def save(self, folder: Path) -> tuple[dict[str, Any], str | None]:
        model: Any = self.model
        config = _without_locations(model.pretrained_cfg)
        described = {"name": config["architecture"], "num_classes": model.num_classes}
        return self._model_args | described | {"pretrained_cfg": config}, None


def _without_locations(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _LOCATIONS}
