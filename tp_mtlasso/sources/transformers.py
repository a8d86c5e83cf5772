"""A transformers name or folder, with its tokenizer or image processor."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tp_mtlasso.errors import FileError, MissingPackageError, ModelError, MTLassoError, first_line
from tp_mtlasso.export.pretrained import update_config
from tp_mtlasso.readers.arrays import holds_arrays
from tp_mtlasso.readers.texts import read_texts
from tp_mtlasso.sources.hub import fetched
from tp_mtlasso.sources.sentences import Pooling
from tp_mtlasso.sources.source import FEWEST_SAMPLES, Request, Source
from tp_mtlasso.utils.extras import optional

_TEXTS, _WINDOWS = 2048, 64
_TEXTS_PER_WINDOW = 32  # enough even of short lines
_BATCH = 32


class TransformersSource(Source):
    kind = "transformers"

    def __init__(self, name: str, *, trusted: bool, weights: bool = True) -> None:
        self._hf, self._options = (
            optional("transformers", "transformers"),
            {"trust_remote_code": trusted},
        )
        self._tokenizer: Any = None
        self._processor: Any = None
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
        config = hf.AutoConfig.from_pretrained(name, **options)
        if {"text_config", "vision_config"} <= config.sub_configs.keys():
            raise ModelError(f"{name} takes both text and images. Prune it from Python.")
        modules = fetched(name, "modules.json")
        self._pooling = Pooling(name, modules) if modules else None
        self._dense_config, kind = copy.deepcopy(config), self._class_for(config)
        if weights:
            self._core, found = kind.from_pretrained(
                name, use_safetensors=True, output_loading_info=True, **options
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
        if self._core.main_input_name == "pixel_values" and fetched(
            name, "preprocessor_config.json"
        ):
            self._processor = processor = hf.AutoImageProcessor.from_pretrained(name, **options)
            self.transform = lambda image: dict(processor(image, return_tensors="pt"))
        elif any(fetched(name, file) for file in ("tokenizer_config.json", "tokenizer.json")):
            self._tokenizer = hf.AutoTokenizer.from_pretrained(name, **options)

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
        if self._tokenizer is None or holds_arrays(request.path):
            return super().samples(request)
        limits: tuple[Any, ...] = (
            self._pooling and self._pooling.longest,
            self._tokenizer.model_max_length,
            getattr(self._core.config, "max_position_embeddings", None),
        )
        length = min(request.length, *filter(None, limits))
        if self._core.can_generate() and not self._core.config.is_encoder_decoder:
            return self._windows(request, length)
        texts = read_texts(request.path, request.samples or _TEXTS, request.seed, request.column)
        ids = (
            self._tokenizer(texts, truncation=True, max_length=length)["input_ids"] if texts else []
        )
        return [self._inputs(torch.tensor([row], device="cpu")) for row in ids if row]

    def _windows(self, request: Request, length: int) -> list[Any]:
        """A language model reads running text, so lines are joined and cut to one length."""
        count, ids = request.samples or _WINDOWS, list[int]()
        for text in read_texts(
            request.path, count * _TEXTS_PER_WINDOW, request.seed, request.column
        ):
            if len(ids) < count * length:
                ids += self._tokenizer(text + "\n", verbose=False)["input_ids"]
        length = max(min(length, len(ids) // min(count, FEWEST_SAMPLES)), 2)
        rows = torch.tensor(ids, device="cpu")[: len(ids) // length * length].view(-1, 1, length)
        return [self._inputs(row) for row in rows[:count]]

    def _inputs(
        self, ids: torch.Tensor, mask: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids) if mask is None else mask,
        }
        if self._core.config.is_encoder_decoder:  # the decoder reads the same text
            inputs |= {f"decoder_{key}": value for key, value in inputs.items()}
        return inputs

    def shown(self, sample: Any) -> str:
        if self._tokenizer is None or not isinstance(sample, dict) or "input_ids" not in sample:
            return super().shown(sample)
        return ascii(self._tokenizer.decode(sample["input_ids"][0], skip_special_tokens=True)[:70])

    def example(self) -> Any:
        if self._core.main_input_name != "input_ids":
            return super().example()
        return self._inputs(torch.arange(3, 11, device="cpu")[None])

    def batches(self, samples: list[Any]) -> list[Any]:
        """Texts of like lengths are padded together."""
        if (
            self._tokenizer is None
            or self._tokenizer.pad_token_id is None
            or not isinstance(samples[0], dict)
            or samples[0].keys() != self.example().keys()
        ):
            return samples
        rows = sorted((sample["input_ids"][0] for sample in samples), key=len)
        groups = (rows[first : first + _BATCH] for first in range(0, len(rows), _BATCH))
        return [
            self._inputs(
                pad_sequence(own, True, self._tokenizer.pad_token_id),
                pad_sequence(list(map(torch.ones_like, own)), True),
            )
            for own in groups
        ]

    def dynamic_shapes(self, example: Any) -> dict[str, Any] | None:
        if self._core.main_input_name != "input_ids":
            return None
        names = list(example) if isinstance(example, dict) else ["input_ids"]
        return {name: {1: "decoder_length" if "decoder" in name else "length"} for name in names}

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
