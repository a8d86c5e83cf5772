"""A transformers name or folder, with its tokenizer or image processor."""

import copy
import inspect
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from tp_mtlasso.calibration.generation import (
    MOST_NEW_TOKENS,
    generate_greedily,
    is_generator,
    start_token,
)
from tp_mtlasso.errors import FileError, MissingPackageError, ModelError, MTLassoError, first_line
from tp_mtlasso.export.pretrained import update_config
from tp_mtlasso.model.calling import evaluating
from tp_mtlasso.readers.arrays import holds_arrays
from tp_mtlasso.sources.hub import fetched
from tp_mtlasso.sources.sentences import Pooling
from tp_mtlasso.sources.source import Request, Source
from tp_mtlasso.sources.tokens import Inputs, TextInputs
from tp_mtlasso.sources.trust import check_settings, check_weights, drop_named_code
from tp_mtlasso.utils.extras import optional


class TransformersSource(Source):
    kind = "transformers"

    def __init__(self, name: str, *, trusted: bool, weights: bool = True) -> None:
        self._hf, self._options = (
            optional("transformers", "transformers"),
            {"trust_remote_code": trusted},
        )
        self._tokenizer: Any = None
        self._processor: Any = None
        self._texts: TextInputs | None = None
        self._sizes_vary = False  # of the images, as the processor gives them
        try:
            self._load(name, weights)
        except MTLassoError:
            raise
        except ImportError as error:
            raise MissingPackageError(
                f"{name} needs another package ({first_line(error)}). For images: "
                "`pip install 'tp-mtlasso[images]'`."
            ) from error
        except Exception as error:
            remedy = " Pass --trust-remote-code if you trust it." * ("trust_remote" in str(error))
            raise FileError(
                f"Cannot load the model {name} ({first_line(error)}).{remedy}"
            ) from error
        self.model = self._pooling.around(self._core) if self._pooling else self._core

    def _load(self, name: str, weights: bool) -> None:
        hf, options = self._hf, self._options
        trusted = options["trust_remote_code"]
        if not trusted:  # before the configuration is built, since that can fetch another
            check_settings(name, hf.PreTrainedConfig.get_config_dict(name)[0])
        config = hf.AutoConfig.from_pretrained(name, **options)
        if not trusted:
            drop_named_code(config)
        if {"text_config", "vision_config"} <= config.sub_configs.keys():
            raise ModelError(f"{name} takes both text and images. Prune it from Python.")
        modules = fetched(name, "modules.json")
        self._pooling = Pooling(name, modules) if modules else None
        self._dense_config, kind = copy.deepcopy(config), self._class_for(config)
        if weights:
            check_weights(name, config)
            self._core, found = kind.from_pretrained(
                name,
                config=config,
                use_safetensors=True,
                use_kernels=False,  # they are downloaded, and replace the layers' own code
                output_loading_info=True,
                **options,
            )
            if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
                raise FileError(f"{name} has no weights for {', '.join(missing[:3])}.")
        else:
            self._core = (
                kind.from_config(config, **options)
                if hasattr(kind, "from_config")
                else kind(config)
            )
            if fetched(name, "generation_config.json"):
                self._core.generation_config = hf.GenerationConfig.from_pretrained(name)
        self._load_preprocessing(name)

    def _load_preprocessing(self, name: str) -> None:
        hf, options, core = self._hf, self._options, self._core
        if core.main_input_name == "pixel_values" and (
            settings := fetched(name, "preprocessor_config.json")
        ):
            if not options["trust_remote_code"]:
                for file in filter(None, (settings, fetched(name, "processor_config.json"))):
                    check_settings(name, json.loads(file.read_bytes()))
            self._processor = hf.AutoImageProcessor.from_pretrained(name, **options)
            self.transform = self._process_image
        elif any(fetched(name, file) for file in ("tokenizer_config.json", "tokenizer.json")):
            self._tokenizer = hf.AutoTokenizer.from_pretrained(name, **options)
            if core.main_input_name == "input_ids":
                self._texts = TextInputs(
                    # A tokenizer saves the truncation and padding of its last call.
                    copy.deepcopy(self._tokenizer),
                    core,
                    self._pooling.longest if self._pooling else None,
                    single=bool(self._pooling) or "TokenClassification" in type(core).__name__,
                )

    def _process_image(self, image: Any) -> Inputs:
        read = inspect.signature(self._core.forward).parameters
        given = self._processor(image, return_tensors="pt")
        return {name: value for name, value in given.items() if name in read}

    def _class_for(self, config: Any) -> Any:
        stated = next(iter(config.architectures or ()), "AutoModel")
        own = getattr(config, "auto_map", {}) if self._options["trust_remote_code"] else {}
        stated = next(
            (auto for auto, code in own.items() if str(code).endswith(f".{stated}")), stated
        )
        kind = getattr(self._hf, stated, None)
        return (
            kind
            if hasattr(kind, "main_input_name") or stated.startswith("AutoModel")
            else self._hf.AutoModel
        )

    def samples(self, request: Request) -> list[Any]:
        if self._texts is not None and not holds_arrays(request.path):
            samples = self._texts.read(request)
        else:
            samples = list(map(self._complete, super().samples(request)))
        images = (s["pixel_values"] for s in samples if _has(s, "pixel_values"))
        self._sizes_vary = len({image.shape for image in images}) > 1
        return self._add_decoder_inputs(samples, min(request.length, MOST_NEW_TOKENS))

    def _complete(self, sample: Any) -> Any:
        """Add to the user's arrays the inputs that the tokenizer or the processor would give."""
        main = self._core.main_input_name
        named = {main: sample} if isinstance(sample, torch.Tensor) else sample
        if not _has(named, main):
            return sample
        if self._texts is not None:
            return sample if named[main].is_floating_point() else self._texts.complete(named)
        if self._processor is not None and self._gives_pixel_mask and "pixel_mask" not in named:
            return named | {"pixel_mask": torch.ones_like(named[main][:, 0], dtype=torch.long)}
        return named if is_generator(self._core) else sample

    @cached_property
    def _gives_pixel_mask(self) -> bool:
        return "pixel_mask" in super().example()

    def _add_decoder_inputs(self, samples: list[Any], new_tokens: int) -> list[Any]:
        """Give a decoder what generation feeds it: the start token, and the model's own output."""
        core = self._core
        if not samples or not isinstance(samples[0], dict) or "decoder_input_ids" in samples[0]:
            return samples
        if is_generator(core):
            try:
                texts = generate_greedily(core, samples, new_tokens)
            except Exception as error:
                raise ModelError(
                    f"The model cannot generate from these samples ({first_line(error)}). Check "
                    "the data and its generation_config.json."
                ) from error
            rows = [text[None, :-1] for text in texts]  # the last token is never fed back
        elif self._lacks_decoder_inputs(samples[0]):
            # Without a head there is no output to feed back, so it reads the text, as BART does.
            start = start_token(core) or 0
            rows = [F.pad(sample["input_ids"], (1, -1), value=start) for sample in samples]
        else:
            return samples
        return [
            sample | {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
            for sample, ids in zip(samples, rows, strict=True)
        ]

    def _lacks_decoder_inputs(self, sample: Inputs) -> bool:
        """Return whether the model needs some. A classifier makes its decoder's inputs itself."""
        read = inspect.signature(self.model.forward).parameters
        if "input_ids" not in sample or "decoder_input_ids" not in read:
            return False
        try:
            with evaluating(self._core):
                self._core(**sample)
        except (ValueError, TypeError):
            return True
        return False

    def shown(self, sample: Any) -> str:
        if self._texts is None or not _has(sample, "input_ids"):
            return super().shown(sample)
        return self._texts.describe(sample)

    def example(self) -> Any:
        if self._core.main_input_name != "input_ids":
            sample = super().example()
        else:
            ids = torch.arange(3, 11, device="cpu")[None]
            sample = self._complete({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        if not is_generator(self._core):
            return self._add_decoder_inputs([sample], 0)[0]
        # Any tokens show the structure, and generation could end after a single one.
        ids = F.pad(torch.arange(3, 9, device="cpu")[None], (1, 0), value=start_token(self._core))
        return sample | {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}

    def batches(self, samples: list[Any]) -> list[Any]:
        if self._texts is None or not _has(samples[0], "input_ids"):
            return samples
        return self._texts.batch(samples)

    def varied_batches(self, batches: list[Any]) -> list[Any]:
        if self._texts is not None and _has(batches[0], "input_ids"):
            return batches + self._texts.vary(batches)
        if _has(batches[0], "pixel_mask"):
            return [*batches, _pad_images(batches[0])]
        return batches

    def dynamic_shapes(self, example: Any) -> dict[str, Any] | None:
        main, shapes = self._core.main_input_name, {}
        for name in example if isinstance(example, dict) else [main]:
            if name.startswith("decoder_"):
                shapes[name] = {1: "decoder_length"}
            elif main == "input_ids":
                shapes[name] = {1: "length"}
            elif self._sizes_vary and name in ("pixel_values", "pixel_mask"):
                shapes[name] = {-2: "height", -1: "width"}
        return shapes or None

    def save(self, folder: Path) -> tuple[dict[str, Any], str | None]:
        for part in (self._tokenizer, self._processor):
            if part is not None:
                part.save_pretrained(folder)
        if self._pooling:
            self._pooling.save(folder)
        if update_config(self._core):
            self._core.save_pretrained(folder)
            return (
                {},
                "SentenceTransformer"
                if self._pooling
                else f"{type(self._core).__name__}.from_pretrained",
            )
        self._dense_config.architectures = [type(self._core).__name__]
        self._dense_config.save_pretrained(folder)
        if self._core.can_generate():
            self._core.generation_config.save_pretrained(folder)
        return {}, None


def _has(sample: Any, name: str) -> bool:
    return isinstance(sample, dict) and name in sample


def _pad_images(batch: Inputs) -> Inputs:
    """Return three copies of an image, of which two are masked as smaller ones would be padded."""
    padded = {name: x[:1].repeat_interleave(3, 0) for name, x in batch.items()}
    height, width = padded["pixel_mask"].shape[-2:]
    for name in ("pixel_values", "pixel_mask"):
        padded[name][1, ..., height // 2 :, :] = 0
        padded[name][2, ..., width // 2 :] = 0
    return padded
