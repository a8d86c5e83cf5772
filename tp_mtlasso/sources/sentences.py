"""A sentence-transformers model: an encoder, and the pooling that its files describe."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.sources.hub import fetched

_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "lasttoken": "lasttoken"}
_SETTINGS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


class SentenceEncoder(nn.Module):
    def __init__(self, encoder: nn.Module, mode: str, normalised: bool) -> None:
        super().__init__()
        self.encoder, self.mode, self.normalised = encoder, mode, normalised

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:  # not every encoder has that argument
            inputs["token_type_ids"] = token_type_ids
        states = self.encoder(**inputs).last_hidden_state
        real = attention_mask[..., None].to(states.dtype)
        if self.mode == "max":
            pooled = states.masked_fill(real == 0, -torch.inf).amax(1)
        else:
            if self.mode != "mean":
                real = real * (real.cumsum(1) == (1 if self.mode == "cls" else real.sum(1, True)))
            pooled = (states * real).sum(1) / real.sum(1)
        return F.normalize(pooled) if self.normalised else pooled


class Pooling:
    """The files beside the encoder's own."""

    def __init__(self, name: str, modules: Path) -> None:
        stages = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(modules.read_bytes())}
        pooling = f"{stages.get('Pooling')}/config.json"
        found = {file: fetched(name, file) for file in (*_SETTINGS, pooling)}
        self._files = {file: path.read_bytes() for file, path in found.items() if path}
        self._stages, config = stages, json.loads(self._files.get(pooling, "{}"))
        flags = [
            k.removeprefix("pooling_mode_")
            for k, on in config.items()
            if on is True and "mode" in k
        ]
        self._modes = [
            m for m, flag in _MODES.items() if flag in flags or config.get("pooling_mode") == m
        ]
        others = stages.keys() - {"Transformer", "Pooling", "Normalize"}
        outside = any(Path(path).name != path or path == ".." for path in stages.values())
        if (
            others
            or outside
            or stages.get("Transformer")
            or len(self._modes) != 1
            or len(flags) > 1
        ):
            raise ModelError(
                f"{name} has the stages {list(stages)}. The command takes an encoder with one of "
                f"the poolings {list(_MODES)}; prune others from Python."
            )

    @property
    def longest(self) -> Any:
        return json.loads(self._files.get(_SETTINGS[1], "{}")).get("max_seq_length")

    def around(self, encoder: nn.Module) -> SentenceEncoder:
        return SentenceEncoder(encoder, self._modes[0], "Normalize" in self._stages)

    def save(self, folder: Path) -> None:
        for stage in self._stages.values():
            (folder / stage).mkdir(exist_ok=True)
        for file, content in self._files.items():
            (folder / file).write_bytes(content)
