"""Checks that keep the libraries from acting on what someone else's model names.

transformers, sentence-transformers and timm take more than sizes from a configuration: it can name
a class or a kernel to run, another repository, or a pickle to open.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.sources.hub import fetch_model_file

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_TIMM_LOADING = ("pretrained", "checkpoint_path", "cache_dir", "model_name")  # as prefixes
_TIMM_ARGUMENTS = ("model_args", "timm_kwargs", "backbone_kwargs")
_BUILT_IN = ("eager", "sdpa", "batched_mm", "grouped_mm")  # attention and experts in plain torch
# Quantisers download kernels, and some processors a file or a model from any repository.
_FETCHING_KEYS = ("quantization_config", "class_info_file", "audio_tokenizer")

# The sentence-transformers modules that read nothing but their own settings and safetensors.
_STAGES_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling")
_OTHER_STAGES = ("Transformer", "Pooling", "Normalize", "Dropout", "LogitScore")
# The library imports and calls whatever these keys name.
_ACTIVATION_KEYS = ("activation_function", "activation_fn", "sbert_ce_default_activation_function")
_TORCH_MODULE = re.compile(r"torch\.nn\.(modules\.[a-z]+\.)?[A-Z]\w*")
# The encoder's settings can hold any argument of `from_pretrained`. These are the harmless ones.
_PLAIN_ARGUMENTS = (
    *("model_max_length", "padding_side", "truncation_side", "do_lower_case", "add_pooling_layer"),
    *("dtype", "torch_dtype", "trust_remote_code"),  # The library itself ignores the last.
)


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
            or (key in _FETCHING_KEYS and value)
            # transformers calls `from_pretrained` on any class of its own that is named here.
            or (key == "processor_class" and value and "Processor" not in str(value))
        ):
            _refuse_setting(name, key, value)


def _refuse_setting(name: str, key: str, value: Any) -> NoReturn:
    """Raise the `FileError` for a setting that only a trusted model may have."""
    raise FileError(
        f"{name} sets {key} to {str(value)[:80]}, by which other files would be fetched or "
        "run. Pass --trust-remote-code if you trust it."
    )


def is_library_stage(module: Mapping[str, Any]) -> bool:
    """Return whether an entry of a modules.json names a class of sentence-transformers itself."""
    return str(module["type"]).startswith("sentence_transformers.")


def check_stages(name: str, modules: Sequence[Mapping[str, Any]], *, trusted: bool) -> None:
    """Raise `FileError` if a modules.json names untrusted code, another folder, or a pickle."""
    for index, module in enumerate(modules):
        kind, path = str(module["type"]).rpartition(".")[2], module["path"]
        if index and (not path or Path(path).name != path or path == ".."):
            raise FileError(f"{name} keeps its {kind} in {path!r}, which is not a subfolder of it.")
        if not is_library_stage(module):
            if not trusted:
                _refuse_setting(name, "a module in modules.json", module["type"])
        elif kind not in _STAGES_WITH_WEIGHTS + _OTHER_STAGES or (index and kind == "Transformer"):
            raise FileError(
                f"{name} has a {kind} module, which may load other code or a pickle, so the "
                "command does not open it. Prune this model from Python."
            )
        elif kind in _STAGES_WITH_WEIGHTS and not fetch_model_file(name, f"{path}/{_WEIGHTS[0]}"):
            raise FileError(
                f"No safetensors weights were found in {path} of {name}, and a pickle such as "
                "pytorch_model.bin can run code. If you trust the model, open it with "
                "sentence-transformers, write it to a new folder with `save`, and pass that."
            )


def check_sentence_settings(
    name: str, *, config: Mapping[str, Any], encoder: Mapping[str, Any], others: Mapping[str, Any]
) -> None:
    """Raise `FileError` if sentence-transformers would run or fetch what a model's settings name.

    Args:
        name: The model's folder, or its name on the Hub.
        config: The transformers configuration, which the library reads for itself.
        encoder: The contents of sentence_bert_config.json.
        others: The contents of the library's other files of settings, by name.
    """
    # In the configuration, "activation_function" is transformers' own key, and names no class.
    stated = {key: config.get(key) for key in ("sentence_transformers", _ACTIVATION_KEYS[-1])}
    for key, value in _walk_settings({**stated, **others}):
        if key in _ACTIVATION_KEYS and value and not _TORCH_MODULE.fullmatch(str(value)):
            _refuse_setting(name, key, value)
    for key, value in _walk_settings({k: v for k, v in config.items() if k != "auto_map"}):
        if key == "auto_map" and value:  # transformers would offer to run the code of a part.
            _refuse_setting(name, key, value)
    for key, value in _walk_settings(encoder):
        is_arguments = re.fullmatch(r"(model|tokenizer|processor|config)_(kw)?args", key)
        if (
            (is_arguments and not set(value or ()) <= set(_PLAIN_ARGUMENTS))
            or (key == "tokenizer_name_or_path" and value)
            or (key == "method" and value != "forward")  # It may name any method of the model.
        ):
            _refuse_setting(name, key, value)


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
