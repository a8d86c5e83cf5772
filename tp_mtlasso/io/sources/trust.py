"""Checks that keep transformers and timm from acting on what someone else's model names.

Both libraries take more than sizes from a configuration: it can name a kernel to download and
run, another repository, or a pickle to open.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.sources.hub import fetch_model_file

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_TIMM_LOADING = ("pretrained", "checkpoint_path", "cache_dir", "model_name")  # as prefixes
_TIMM_ARGUMENTS = ("model_args", "timm_kwargs", "backbone_kwargs")
_BUILT_IN = ("eager", "sdpa", "batched_mm", "grouped_mm")  # attention and experts in plain torch


def check_weights(name: str, config: Any) -> None:
    """Raise `FileError` unless transformers would read nothing but the model's own safetensors.

    Asked for safetensors that a Hub model lacks, transformers has a service convert the model and
    open a pull request on its repository. So the file is looked for here first.
    """
    if fetch_model_file(name, "adapter_config.json"):
        raise FileError(
            f"{name} holds an adapter, which names another model and may be a pickle. If you trust "
            "it, save the result of peft's `merge_and_unload()` to a new folder, and pass that."
        )
    stated = getattr(config, "transformers_weights", None)
    files = [stated] if stated else _WEIGHTS
    paths = (fetch_model_file(name, file) for file in files if _stays_in_folder(file))
    path = next(filter(None, paths), None)
    shards = [path.name] if path else []
    if path and path.name.endswith(".index.json"):
        shards = list(json.loads(path.read_bytes())["weight_map"].values())
    if not shards or not all(_stays_in_folder(s) and s.endswith(".safetensors") for s in shards):
        raise FileError(
            f"No safetensors weights were found in {name}, and a pickle such as pytorch_model.bin "
            "can run code. If you trust the model, download it, open that folder with "
            "`from_pretrained`, write it to a new one with `save_pretrained`, and pass that."
        )


def _stays_in_folder(file: str) -> bool:
    """Return whether the path `file` is relative and has no `..`, so it cannot leave a folder."""
    return not Path(file).anchor and ".." not in Path(file).parts


def check_settings(name: str, settings: Mapping[str, Any]) -> None:
    """Raise `FileError` if the raw settings of a model or a processor name something to fetch."""
    for key, value in _walk_settings(settings):
        is_location = isinstance(value, str) and bool({":", "/", "\\"} & set(value))
        if (
            (key in ("backbone", "architecture") and is_location)
            or (key in _TIMM_ARGUMENTS and isinstance(value, Mapping) and _find_loading_keys(value))
            # Quantisers download kernels, and OneFormer's processor a file from any repository.
            or (key in ("quantization_config", "class_info_file") and value)
        ):
            raise FileError(
                f"{name} sets {key} to {str(value)[:80]}, by which other files would be fetched or "
                "run. Pass --trust-remote-code if you trust it."
            )


def _walk_settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield every key and value in `settings`, including those in nested mappings and lists."""
    for key, value in settings.items():
        yield key, value
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, Mapping):
                yield from _walk_settings(child)


def drop_named_code(config: Any) -> None:
    """Edit a configuration and its parts so that only transformers' built-in code runs.

    An attention such as "owner/name" is a kernel on the Hub, and "flash_attention_2" falls back on
    one. The built-in code computes the same. For a part with an `auto_map`, transformers would
    offer to run the code that it names, so that entry is removed.
    """
    for key, value in list(vars(config).items()):
        if key.endswith("_implementation_internal") and value not in _BUILT_IN:
            setattr(config, key, None)
        elif hasattr(value, "sub_configs"):
            vars(value).pop("auto_map", None)
            drop_named_code(value)


def check_timm_arguments(name: str, arguments: Mapping[str, Any]) -> None:
    """Raise `FileError` if arguments that a model states would have timm open other files."""
    if keys := _find_loading_keys(arguments):
        raise FileError(
            f"{name} gives timm the argument {keys[0]!r}, by which it would open other files. "
            "Remove that from the model's settings."
        )


def _find_loading_keys(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the timm arguments that are set and would make timm open other files."""
    # Swin's `pretrained_window_sizes` is a size like any other.
    keys = (key for key, value in arguments.items() if value and not key.endswith("_sizes"))
    return [key for key in keys if key.startswith(_TIMM_LOADING)]
