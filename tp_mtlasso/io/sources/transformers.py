"""Models from transformers, by name or folder, with their tokenizer or image processor."""

import copy
import json
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import FileError, MissingPackageError, ModelError, MTLassoError, first_line
from tp_mtlasso.io.sources.hub import fetch_model_file
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.base import Inputs
from tp_mtlasso.io.sources.inputs.encoder_decoder import EncoderDecoderInputs
from tp_mtlasso.io.sources.inputs.images import PixelArrayInputs, ProcessorImageInputs
from tp_mtlasso.io.sources.inputs.texts import TextInputs, TokenArrayInputs
from tp_mtlasso.io.sources.inputs.windows import WindowInputs
from tp_mtlasso.io.sources.sentences import Pooling
from tp_mtlasso.io.sources.source import SavedSource, Source
from tp_mtlasso.io.sources.trust import check_settings, check_weights, drop_named_code
from tp_mtlasso.model.pretrained import update_config
from tp_mtlasso.utils.extras import import_optional


class TransformersSource(Source):
    """A transformers model, wrapped in its pooling if it is a sentence-transformers model.

    Args:
        name: A folder, or a name on the Hugging Face Hub.
        trusted: Whether code that the model holds or names may run.
        with_weights: Whether to load the weights. If not, only the architecture is built.
    """

    kind = "transformers"

    def __init__(self, name: str, *, trusted: bool, with_weights: bool = True) -> None:
        self._hf = import_optional("transformers", "transformers")
        self._trusted = trusted
        try:
            config = self._load_config(name)
            modules = fetch_model_file(name, "modules.json")
            self._pooling = Pooling(name, modules) if modules else None
            self._dense_config = copy.deepcopy(config)
            make_core = self._load_core if with_weights else self._build_core
            self._core = make_core(name, config)
            self.model = self._pooling.wrap(self._core) if self._pooling else self._core
            self._processor = self._load_image_processor(name)
            self._tokenizer = self._load_tokenizer(name) if self._processor is None else None
            self.inputs = self._choose_inputs()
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
            raise FileError(
                f"Cannot load the model {name} ({first_line(error)}).{remedy}"
            ) from error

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

    def _load_core(self, name: str, config: Any) -> Any:
        """Return the transformers model with its weights, read from safetensors only."""
        model_class = self._find_model_class(config)
        check_weights(name, config)
        core, loading_info = model_class.from_pretrained(
            name,
            config=config,
            use_safetensors=True,
            use_kernels=False,  # Kernels are downloaded, and replace the layers' own code.
            output_loading_info=True,
            trust_remote_code=self._trusted,
        )
        if missing := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise FileError(f"{name} has no weights for {', '.join(missing[:3])}.")
        return core

    def _build_core(self, name: str, config: Any) -> Any:
        """Return the transformers model with random weights and its saved generation settings."""
        model_class = self._find_model_class(config)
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

    def _load_image_processor(self, name: str) -> Any:
        """Return the model's image processor, or None if it has none or takes no images."""
        if self._core.main_input_name != "pixel_values":
            return None
        if (settings := fetch_model_file(name, "preprocessor_config.json")) is None:
            return None
        if not self._trusted:
            for file in filter(None, (settings, fetch_model_file(name, "processor_config.json"))):
                check_settings(name, json.loads(file.read_bytes()))
        return self._hf.AutoImageProcessor.from_pretrained(name, trust_remote_code=self._trusted)

    def _load_tokenizer(self, name: str) -> Any:
        """Return the model's tokenizer, or None if it has none."""
        if not any(
            fetch_model_file(name, file) for file in ("tokenizer_config.json", "tokenizer.json")
        ):
            return None
        return self._hf.AutoTokenizer.from_pretrained(name, trust_remote_code=self._trusted)

    def _choose_inputs(self) -> Inputs:
        """Return the kind of input that the model takes, including its decoder's if it has one."""
        inputs = self._choose_main_inputs()
        if EncoderDecoderInputs.applies_to(self.model, self._core):
            return EncoderDecoderInputs(self.model, self._core, inputs)
        return inputs

    def _choose_main_inputs(self) -> Inputs:
        """Return the kind of input that suits the model's main argument and its preprocessing."""
        core = self._core
        if self._processor is not None:
            return ProcessorImageInputs(core, self._processor)
        if core.main_input_name == "pixel_values":
            return PixelArrayInputs(self.model)
        if core.main_input_name != "input_ids":
            return ArrayInputs(self.model)
        if self._tokenizer is None:
            return TokenArrayInputs(self.model)
        is_causal = core.can_generate() and not core.config.is_encoder_decoder
        return (WindowInputs if is_causal else TextInputs)(
            self.model,
            core,
            # A tokenizer saves the truncation and padding of its last call, so a copy is called.
            copy.deepcopy(self._tokenizer),
            max_length=self._pooling.max_length if self._pooling else None,
            single_texts=bool(self._pooling) or "TokenClassification" in type(core).__name__,
        )

    def save(self, folder: Path) -> SavedSource:
        """Write the preprocessing and the configuration, and the weights if transformers can.

        If no configuration describes the slim shapes, the dense one is written without weights.
        """
        for part in (self._tokenizer, self._processor):
            if part is not None:
                part.save_pretrained(folder)
        if self._pooling:
            self._pooling.save(folder)
        class_name = type(self._core).__name__
        if update_config(self._core):
            self._core.save_pretrained(folder)
            loader = "SentenceTransformer" if self._pooling else f"{class_name}.from_pretrained"
            return SavedSource({}, loader)
        self._dense_config.architectures = [class_name]
        self._dense_config.save_pretrained(folder)
        if self._core.can_generate():
            self._core.generation_config.save_pretrained(folder)
        return SavedSource({})
