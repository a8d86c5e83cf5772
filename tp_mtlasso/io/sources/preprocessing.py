"""A transformers model's tokenizer, image processor, feature extractor and processor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.sources.hub import fetch_model_file, read_settings
from tp_mtlasso.io.sources.trust import check_settings
from tp_mtlasso.utils.extras import import_optional

_TOKENIZER, _PART, _PROCESSOR = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_AUDIO_INPUTS = ("input_values", "input_features")


@dataclass(frozen=True)
class Preprocessing:
    """The objects that turn data into a model's inputs. Those that the model lacks are None.

    Attributes:
        processor: The object that bundles the others, if it has settings of its own.
    """

    tokenizer: Any
    image_processor: Any
    feature_extractor: Any
    processor: Any

    @classmethod
    def load(cls, name: str, config: Any, main_input: str, *, trusted: bool) -> Self:
        """Load all of a model's preprocessing with transformers' Auto classes.

        Those classes fail alike for a part that is absent and for one that is damaged or cannot be
        fetched, and they make up an empty tokenizer. So each is called only if there is a file for
        it to read, and any failure is then an error.

        Args:
            name: A folder, or a name on the Hugging Face Hub.
            config: The model's configuration.
            main_input: The name of the model's main argument, such as "pixel_values".
            trusted: Whether code that the model holds or names may run.
        """
        hf = import_optional("transformers", "transformers")
        settings = {file: read_settings(name, file) for file in (_TOKENIZER, _PART, _PROCESSOR)}
        if not trusted:
            check_settings(name, settings)

        def load_if(is_present: object, auto_class: str) -> Any:
            if not is_present:
                return None
            return getattr(hf, auto_class).from_pretrained(name, trust_remote_code=trusted)

        # A timm model keeps the settings for its images in its configuration.
        has_part = settings[_PART] or settings[_PROCESSOR] or config.model_type == "timm_wrapper"
        images = load_if(has_part and main_input == "pixel_values", "AutoImageProcessor")
        audio = load_if(has_part and main_input in _AUDIO_INPUTS, "AutoFeatureExtractor")
        has_other_part = has_part and images is None and audio is None
        processor = load_if(settings[_PROCESSOR] or has_other_part, "AutoProcessor")
        has_tokenizer = settings[_TOKENIZER] or _has_vocabulary(hf, name, config)
        tokenizer = load_if(has_tokenizer, "AutoTokenizer")
        if main_input == "input_ids" and tokenizer is not None and _is_empty(tokenizer):
            raise FileError(
                f"The tokenizer of {name} has no vocabulary. A file such as tokenizer.json is "
                "missing, or could not be fetched."
            )
        return cls(tokenizer, images, audio, processor)

    def save(self, folder: Path) -> None:
        """Write every part to `folder`, where the Auto classes and `pipeline` find it."""
        for part in (self.tokenizer, self.image_processor, self.feature_extractor, self.processor):
            if part is not None:
                part.save_pretrained(folder)


def _has_vocabulary(hf: Any, name: str, config: Any) -> bool:
    """Return whether the model has a file from which its kind of tokenizer reads a vocabulary."""
    kind = hf.TOKENIZER_MAPPING.get(type(config.get_text_config()), None)
    # The class is a placeholder without attributes if a package that it needs is missing.
    files = kind.vocab_files_names.values() if "vocab_files_names" in dir(kind) else ()
    return any(fetch_model_file(name, file) for file in ("tokenizer.json", *files))


def _is_empty(tokenizer: Any) -> bool:
    """Return whether a tokenizer knows only its special tokens, and at most a word separator."""
    return len(tokenizer) <= len(tokenizer.all_special_ids) + 1
