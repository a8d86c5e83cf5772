"""The modules of a sentence-transformers model, as one module that takes a tokenizer's output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.utils.extras import import_optional


class StagedModel(nn.Module):
    """A transformers encoder and the stages after it, which sentence-transformers has loaded.

    Only the encoder and the stages that have weights are submodules. Their names, such as
    `encoder.…`, are in saved folders and in ONNX files, and must not change.

    Args:
        library_model: A `SentenceTransformer` or a `CrossEncoder`.
        constants: What the library's preprocessing gives besides tensors, such as the length of
            the default prompt.
    """

    def __init__(self, library_model: Any, constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder = library_model.transformers_model
        self._stages = tuple(library_model.eval().children())
        self._constants = dict(constants)
        for index, stage in enumerate(self._stages[1:], 1):
            if stage.state_dict():
                self.add_module(f"stage_{index}", stage)

    @property
    def stages(self) -> list[Any]:
        """The library's modules in order, of which the first calls the encoder."""
        return [getattr(self, f"stage_{i}", stage) for i, stage in enumerate(self._stages)]

    def _run_stages(self, **inputs: Tensor | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the library's features as they are after the first stage, and after the last."""
        first, *others = self.stages
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        encoded = first(self._constants | given)
        features = dict(encoded)
        for stage in others:
            features = stage(_mask_prompt(stage, features))
        return encoded, features


class SentenceEncoder(StagedModel):
    """A model that gives one embedding for each text, as `SentenceTransformer.encode` does."""

    def __init__(self, library_model: Any, constants: Mapping[str, Any]) -> None:
        super().__init__(library_model, constants)
        self._width: int | None = library_model.truncate_dim

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        """Return embeddings of shape (batch, width) for inputs of shape (batch, length)."""
        _, features = self._run_stages(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        return self._take_embeddings(features)

    def compute_all_outputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the embeddings, and the token states that the library's ONNX backend pools."""
        encoded, features = self._run_stages(**batch)
        outputs = {"output": self._take_embeddings(features)}
        if "token_embeddings" in encoded:
            outputs["last_hidden_state"] = encoded["token_embeddings"]
        return outputs

    def _take_embeddings(self, features: dict[str, Any]) -> Tensor:
        """Return the embeddings among the features, shortened if the model's settings say so."""
        embeddings: Tensor = features["sentence_embedding"]
        return embeddings if self._width is None else embeddings[:, : self._width]


class PairScorer(StagedModel):
    """A model that gives the logits of pairs of texts, as any sequence classifier does.

    It is pruned on its logits, since a saturated sigmoid would hide the order of the candidates.

    Attributes:
        activation: The function that turns the logits into the scores of `CrossEncoder.predict`.
    """

    def __init__(self, library_model: Any, constants: Mapping[str, Any]) -> None:
        super().__init__(library_model, constants)
        self.activation = library_model.activation_fn

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Any:
        """Return an output with `logits` of shape (batch, labels)."""
        _, features = self._run_stages(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        outputs = import_optional("transformers.modeling_outputs", "transformers")
        return outputs.SequenceClassifierOutput(logits=features["scores"])

    def compute_all_outputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the logits, which the library's ONNX backend reads, and the activated scores."""
        logits = self(**batch).logits
        return {"logits": logits, "scores": self.activation(logits)}


def run_for_export(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the outputs of a staged model's ONNX file, of which the first is the model's own."""
    outputs: dict[str, Tensor] = model.compute_all_outputs(batch)
    return outputs


def _mask_prompt(stage: Any, features: dict[str, Any]) -> dict[str, Any]:
    """Return the features with the prompt masked already, if `stage` is a pooling that skips it.

    The library would do that itself, but with a branch on the mask's values, which cannot be
    exported. A mean that is weighted by position needs the whole mask, and is left to the library.
    """
    if getattr(stage, "include_prompt", True) or "weightedmean" in stage.pooling_mode:
        return features
    if not {"prompt_length", "attention_mask"} <= features.keys():
        return features
    mask, length = features["attention_mask"], features["prompt_length"]
    return features | {"attention_mask": mask * (mask.cumsum(1) > length), "prompt_length": 0}
