"""Models named as `timm:NAME`: in timm's registry, on the Hugging Face Hub, or in a folder."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tp_mtlasso.errors import ArgumentError, FileError, first_line
from tp_mtlasso.io.sources.hub import fetch_model_file
from tp_mtlasso.io.sources.inputs.images import ImageInputs
from tp_mtlasso.io.sources.source import SavedSource, Source, load_weights
from tp_mtlasso.io.sources.trust import check_timm_arguments
from tp_mtlasso.utils.extras import import_optional

_WEIGHTS = "model.safetensors"
_LOCATIONS = ("file", "url", "state_dict")  # the keys of a `pretrained_cfg` that locate weights


class TimmSource(Source):
    """A timm model, which takes images through timm's own transform."""

    kind = "timm"

    def __init__(
        self, name: str, pretrained_cfg: dict[str, Any] | None = None, **model_args: Any
    ) -> None:
        """Build an architecture of timm's registry, with random weights.

        The arguments may come from someone else's folder, so none may name a file or a repository.
        """
        if ":" in name:
            raise FileError(f"{name!r} is a repository or a folder, not a timm architecture.")
        check_timm_arguments(name, model_args)
        self._model_args = model_args
        self._build(
            name, pretrained_cfg=_drop_weight_locations(pretrained_cfg or {}) or None, **model_args
        )

    def _build(self, name: str, **arguments: Any) -> None:
        """Set `model` to `timm.create_model(name, **arguments)`, and `inputs` to its images."""
        timm = import_optional("timm", "timm")
        self._name, self._arguments = name, arguments
        try:
            self.model = timm.create_model(name, **arguments)
        except (RuntimeError, OSError, ValueError, TypeError, AssertionError) as error:
            raise ArgumentError(f"timm cannot build {name} ({first_line(error)}).") from error
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))
        self.inputs = ImageInputs(self.model, lambda image: prepare(image)[None])

    @classmethod
    def from_pretrained(cls, name: str, weights: Path | None) -> "TimmSource":
        """Load the timm model `name`, with the file `weights`, or its own weights if that is None.

        timm itself would fall back on a pickle, so the safetensors file is fetched here.
        """
        location = name.removeprefix("hf-hub:").removeprefix("local-dir:")
        is_registered = location == name and not Path(location).is_dir() and "/" not in location
        source = cls(name) if is_registered else cls._from_config(location)
        if weights is not None:
            classes = _count_classes(source.model, weights)
            if classes not in (None, source.model.num_classes):
                source._build(source._name, **source._arguments | {"num_classes": classes})
            load_weights(source.model, weights)
            return source
        if is_registered:
            location = vars(source.model)["pretrained_cfg"].get("hf_hub_id")
        if (file := fetch_model_file(location, _WEIGHTS) if location else None) is None:
            raise FileError(f"No {_WEIGHTS} was found for {name}. Pass --weights.")
        if is_registered:
            source._build(name, pretrained=True, pretrained_cfg_overlay={"file": str(file)})
        else:
            load_weights(source.model, file)
        return source

    @classmethod
    def _from_config(cls, location: str) -> "TimmSource":
        """Build the model that the config.json of a folder or a Hub repository describes."""
        if (file := fetch_model_file(location, "config.json")) is None:
            raise ArgumentError(f"timm cannot build {location}: no config.json was found there.")
        try:
            model_args = dict(json.loads(file.read_bytes()).get("model_args") or {})
        except (ValueError, TypeError, AttributeError) as error:
            raise FileError(f"{file} is damaged ({first_line(error)}).") from error
        check_timm_arguments(location, model_args)
        source = cls.__new__(cls)
        source._model_args = model_args
        source._build(f"{'local-dir' if Path(location).is_dir() else 'hf-hub'}:{location}")
        return source

    def save(self, folder: Path) -> SavedSource:
        """Return the arguments that rebuild the architecture, for the manifest. Write no file."""
        model: Any = self.model
        config = _drop_weight_locations(model.pretrained_cfg)
        identity = {"name": config["architecture"], "num_classes": model.num_classes}
        return SavedSource(self._model_args | identity | {"pretrained_cfg": config})


def _count_classes(model: Any, weights: Path) -> int | None:
    """Return the number of classes in a file of weights for `model`, which is 0 without a head.

    The result is None if that cannot be told. If the file is at fault, loading it says why.
    """
    names = model.pretrained_cfg.get("classifier") or ()  # A distilled model has two heads.
    heads = [f"{name}.weight" for name in ([names] if isinstance(names, str) else names)]
    try:
        with safe_open(weights, "pt") as file:
            stored = file.keys()
            shapes = [file.get_slice(head).get_shape() for head in heads if head in stored]
    except (OSError, SafetensorError):
        return None
    if shapes:
        return int(shapes[0][0]) if shapes[0] else None
    return 0 if heads else None


def _drop_weight_locations(config: dict[str, Any]) -> dict[str, Any]:
    """Return a timm `pretrained_cfg` without the entries that say where to load weights from."""
    return {key: value for key, value in config.items() if key not in _LOCATIONS}
