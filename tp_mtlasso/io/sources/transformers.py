"""Models from transformers, by name or folder, with their preprocessing."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import FileError, MissingPackageError, ModelError, MTLassoError, first_line
from tp_mtlasso.io.sources.hub import fetch_model_file
from tp_mtlasso.io.sources.inputs.choosing import choose_inputs
from tp_mtlasso.io.sources.preprocessing import Preprocessing
from tp_mtlasso.io.sources.source import SavedSource, Source
from tp_mtlasso.io.sources.trust import check_settings, check_weights, drop_named_code
from tp_mtlasso.model.pretrained import update_config
from tp_mtlasso.utils.extras import import_optional

# Kernels are downloaded, and replace the layers' own code.
SAFE_LOADING = {"use_safetensors": True, "use_kernels": False}


class TransformersSource(Source):
    """A transformers model of the class that its configuration names.

    Args:
        name: A folder, or a name on the Hugging Face Hub.
        trusted: Whether code that the model holds or names may run.
        with_weights: Whether to load the weights. If not, only the architecture is built.
    """

    kind = "transformers"
    _core: Any  # the transformers model, which a subclass may wrap to make `model`
    _preprocessing: Preprocessing

    def __init__(self, name: str, *, trusted: bool, with_weights: bool = True) -> None:
        self._hf = import_optional("transformers", "transformers")
        self._trusted = trusted
        with _explaining_errors(name), self._hiding_bars_in_logs():
            config = self._load_config(name)
            self._dense_config = copy.deepcopy(config)
            self._load(name, config, with_weights)

    def _load(self, name: str, config: Any, with_weights: bool) -> None:
        """Set the model, its preprocessing and its kind of input."""
        model_class = self._find_model_class(config)
        make_core = self._load_core if with_weights else self._build_core
        self.model = self._core = core = make_core(model_class, name, config)
        parts = Preprocessing.load(name, config, core.main_input_name, trusted=self._trusted)
        self._preprocessing = parts
        self.inputs = choose_inputs(
            core,
            core,
            tokenizer=parts.tokenizer,
            image_processor=parts.image_processor,
            feature_extractor=parts.feature_extractor,
        )

    def _load_config(self, name: str) -> Any:
        """Return the model's configuration, which names no code to run unless it is trusted."""
        if not self._trusted:  # This comes first, since building a configuration can fetch another.
            check_settings(name, self._hf.PreTrainedConfig.get_config_dict(name)[0])
        config = self._hf.AutoConfig.from_pretrained(name, trust_remote_code=self._trusted)
        if not self._trusted:
            drop_named_code(config)
        if {"text_config", "vision_config"} <= config.sub_configs.keys():
            raise ModelError(f"{name} takes both text and images. Prune it from Python.")
        return config

    def _load_core(self, model_class: Any, name: str, config: Any) -> Any:
        """Return the transformers model with its weights, read from safetensors only."""
        check_weights(name, config)
        core, loading_info = model_class.from_pretrained(
            name,
            config=config,
            output_loading_info=True,
            trust_remote_code=self._trusted,
            **SAFE_LOADING,
        )
        # Only training uses the poolers that are left out, and wav2vec2's embedding of a mask.
        missing = (key for key in loading_info["missing_keys"] if "pooler" not in key)
        if needed := sorted(key for key in missing if not key.endswith("masked_spec_embed")):
            raise FileError(f"{name} has no weights for {', '.join(needed[:3])}.")
        for key, parameter in core.named_parameters():
            if key in loading_info["missing_keys"] and key.endswith("masked_spec_embed"):
                parameter.detach().zero_()  # It is left uninitialised, and so may hold NaN.
        return core

    def _build_core(self, model_class: Any, name: str, config: Any) -> Any:
        """Return the transformers model with random weights and its saved generation settings."""
        if hasattr(model_class, "from_config"):
            core = model_class.from_config(config, trust_remote_code=self._trusted)
        else:
            core = model_class(config)
        if fetch_model_file(name, "generation_config.json"):
            core.generation_config = self._hf.GenerationConfig.from_pretrained(name)
        return core

    def _find_model_class(self, config: Any) -> Any:
        """Return the transformers class that `config` names as its architecture, or `AutoModel`.

        If the architecture is the model's own trusted code, this is the auto class that loads it.
        """
        stated = next(iter(config.architectures or ()), "AutoModel")
        auto_map = getattr(config, "auto_map", {}) if self._trusted else {}
        auto_names = (auto for auto, code in auto_map.items() if str(code).endswith(f".{stated}"))
        class_name = next(auto_names, stated)
        model_class = getattr(self._hf, class_name, None)
        if hasattr(model_class, "main_input_name") or class_name.startswith("AutoModel"):
            return model_class
        return self._hf.AutoModel

    def save(self, folder: Path) -> SavedSource:
        """Write the preprocessing and the configuration, and the weights if transformers can.

        If no configuration describes the slim shapes, the dense one is written without weights.
        """
        if not update_config(self._core):
            return self._save_without_weights(folder)
        self._save_with_weights(folder)
        return SavedSource({}, f"{type(self._core).__name__}.from_pretrained")

    def _save_with_weights(self, folder: Path) -> None:
        """Write the preprocessing, and the slim model that its configuration now describes."""
        self._preprocessing.save(folder)
        with self._hiding_bars_in_logs():
            self._core.save_pretrained(folder)

    def _save_without_weights(self, folder: Path) -> SavedSource:
        """Write the preprocessing, and the settings from which the dense model can be built."""
        self._preprocessing.save(folder)
        self._dense_config.architectures = [type(self._core).__name__]
        self._dense_config.save_pretrained(folder)
        if self._core.can_generate():
            self._core.generation_config.save_pretrained(folder)
        return SavedSource({})

    @contextmanager
    def _hiding_bars_in_logs(self) -> Iterator[None]:
        """Turn transformers' progress bars off inside the block, unless a terminal shows them."""
        logging = self._hf.utils.logging
        if sys.stderr.isatty() or not logging.is_progress_bar_enabled():
            yield
            return
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.enable_progress_bar()


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turn whatever a library raises while it loads the model `name` into one of our errors."""
    try:
        yield
    except MTLassoError:
        raise
    except ImportError as error:
        raise MissingPackageError(
            f"{name} needs another package ({first_line(error)}). For images: "
            "`pip install 'tp-mtlasso[images]'`."
        ) from error
    except Exception as error:
        needs_trust = "trust_remote" in str(error)
        remedy = " Pass --trust-remote-code if you trust it." if needs_trust else ""
        raise FileError(f"Cannot load the model {name} ({first_line(error)}).{remedy}") from error
