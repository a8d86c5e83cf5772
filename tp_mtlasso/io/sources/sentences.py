"""A sentence-transformers model: an encoder, and the pooling that its files describe."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.io.sources.hub import fetch_model_file

_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "lasttoken": "lasttoken"}
_SETTINGS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


class SentenceEncoder(nn.Module):
    """A transformers encoder whose token states are pooled into one embedding for each text.

    Args:
        encoder: The transformers model.
        mode: The pooling: "cls", "max", "mean" or "lasttoken".
        normalised: Whether the embeddings are scaled to unit length.
    """

    def __init__(self, encoder: nn.Module, mode: str, normalised: bool) -> None:
        super().__init__()
        self.encoder, self.mode, self.normalised = encoder, mode, normalised

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Return embeddings of shape (batch, hidden) for inputs of shape (batch, length)."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:  # Not every encoder has that argument.
            inputs["token_type_ids"] = token_type_ids
        states = self.encoder(**inputs).last_hidden_state
        weights = attention_mask[..., None].to(states.dtype)
        if self.mode == "max":
            pooled = states.masked_fill(weights == 0, -torch.inf).amax(1)
        else:
            if self.mode != "mean":
                # Only the first or the last unpadded token counts, whichever side is padded.
                position = 1 if self.mode == "cls" else weights.sum(1, True)
                weights = weights * (weights.cumsum(1) == position)
            pooled = (states * weights).sum(1) / weights.sum(1)
        return F.normalize(pooled) if self.normalised else pooled


class Pooling:
    """The pooling of a sentence-transformers model, read from the files beside the encoder's.

    Args:
        name: The model's folder, or its name on the Hub.
        modules: The local path of its modules.json.

    Raises:
        ModelError: The model is more than an encoder, one known pooling and a normalisation.
    """

    def __init__(self, name: str, modules: Path) -> None:
        stages = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(modules.read_bytes())}
        pooling = f"{stages.get('Pooling')}/config.json"
        paths = {file: fetch_model_file(name, file) for file in (*_SETTINGS, pooling)}
        self._files = {file: path.read_bytes() for file, path in paths.items() if path}
        self._stages = stages
        config = json.loads(self._files.get(pooling, "{}"))
        flags = [
            key.removeprefix("pooling_mode_")
            for key, value in config.items()
            if value is True and "mode" in key
        ]
        self._modes = [
            m for m, flag in _MODES.items() if flag in flags or config.get("pooling_mode") == m
        ]
        other_stages = stages.keys() - {"Transformer", "Pooling", "Normalize"}
        leaves_folder = any(Path(path).name != path or path == ".." for path in stages.values())
        encoder_is_in_subfolder = bool(stages.get("Transformer"))
        has_one_mode = len(self._modes) == 1 and len(flags) <= 1
        if other_stages or leaves_folder or encoder_is_in_subfolder or not has_one_mode:
            raise ModelError(
                f"{name} has the stages {list(stages)}. The command takes an encoder with one of "
                f"the poolings {list(_MODES)}. Prune other models from Python."
            )

    @property
    def max_length(self) -> Any:
        """The maximum sequence length that the model's settings state, or None."""
        return json.loads(self._files.get(_SETTINGS[1], "{}")).get("max_seq_length")

    def wrap(self, encoder: nn.Module) -> SentenceEncoder:
        """Return a module that runs `encoder` and then applies this pooling."""
        return SentenceEncoder(encoder, self._modes[0], "Normalize" in self._stages)

    def save(self, folder: Path) -> None:
        """Write the sentence-transformers files to `folder`, exactly as they were read."""
        for stage in self._stages.values():
            (folder / stage).mkdir(exist_ok=True)
        for file, content in self._files.items():
            (folder / file).write_bytes(content)
