"""Speech recognition: a score for each character in each frame, or a decoder that writes text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.libraries.transformers import configs_of
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.sequences import Tokens, measure_identical, measure_tokens_kept
from tp_mtlasso.model.metrics.tally import OutputPair, Tally, kl_divergences
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows
from tp_mtlasso.model.outputs.frames import FrameFormat
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.base import BaseTask, Clues
from tp_mtlasso.model.tasks.language.generation import SAME_TEXTS
from tp_mtlasso.model.tasks.language.next_token import NextToken
from tp_mtlasso.utils.trees import tensors

_NO_SPEECH = (
    "Neither model transcribes anything in these samples, so they cannot show whether the "
    "transcripts are kept. Pass recordings of speech, at the model's sampling rate."
)


class Transcripts(BaseTask):
    """A speech recogniser, which is judged by how much of each transcript it keeps.

    A CTC model, such as wav2vec2, is judged here by its characters. An encoder-decoder, such as
    Whisper, has a language model's logits. `compare_texts` measures the tokens that it generates,
    and only their limits and wording are here.
    """

    name = "transcripts"
    criteria = (
        # One wrong word in a hundred is about one wrong character in four hundred.
        Criterion("characters", 0.995, 0.97, "keeps {value} of the transcripts' characters", ".2%"),
        Criterion("tokens", 0.98, 0.9, "keeps {value} of the transcripts' tokens", ".1%"),
        replace(SAME_TEXTS, phrase="gives exactly the same transcript for {value}"),
        *NextToken.criteria,
    )
    graded_by_signal = False  # A character may move to the next frame, and most frames are blank.

    def __init__(self, info: OutputInfo) -> None:
        super().__init__(info)
        self._frames = info.frame_format or FrameFormat(blank=0)

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Return whether the model is one of transformers' CTC models, or holds a CTC loss."""
        kinds = (type(module).__name__ for module in clues.run.model.modules())
        is_ctc = any(kind.endswith(("ForCTC", "CTCLoss")) for kind in kinds)
        return is_ctc and clues.first_output.dim() == 3 and not _has_decoder(clues)

    @classmethod
    def describe_outputs(
        cls, clues: Clues, described: Mapping[str, OutputInfo]
    ) -> dict[str, OutputInfo]:
        """Describe the first output, as scores for each frame or as a decoder's logits."""
        (name, info), y = next(iter(described.items())), clues.first_output
        if y.dim() != 3:
            raise ArgumentError(
                "A model that transcribes must return scores of shape (samples, frames, "
                f"characters), but this one returns {clues.describe_shapes()}. Pass a "
                "`forward_fn` that returns those scores. Or choose another `task`."
            )
        info = replace(info, centred=not info.probabilities)
        if _has_decoder(clues):
            return {name: replace(info, task_name=NextToken.name)}
        return {name: replace(info, frame_format=_find_frame_format(clues, info.axis))}

    def to_rows(self, name: str, y: Tensor, batch: Any, padding: Padding) -> OutputRows:
        """Return a row for each frame that does not come from the input's padding."""
        y = y.movedim(self.info.axis, -1)
        y = y.transpose(0, 1) if self._frames.time_first else y
        masks = (real for _, real in padding.real_positions(batch) if len(real) == len(y))
        if (real := next(masks, None)) is not None:
            real = self._frames.find_real_frames(real, y.shape[1])[..., None].to(y.device)
        return OutputRows.of(y, -1, real, aligned=False)

    def make_tallies(self) -> list[Tally[Any]]:
        """Return an accumulator for both models' transcripts."""
        return [_TranscriptTally(self._frames)]

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a doubt if every transcript was empty."""
        is_silent = any(m.name in ("characters", "tokens") and m.is_vacuous for m in measures[:1])
        return [_NO_SPEECH] if is_silent else []

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the KL divergence between the distributions of characters, summed over frames."""
        softened = slim / temperature, dense / temperature
        return kl_divergences(*softened, probabilities=self.info.probabilities).sum()


class _TranscriptTally(Tally[tuple[Tokens, Tokens]]):
    """Measures the slim model's greedy transcripts, with the dense model's as the truth."""

    def __init__(self, frames: FrameFormat) -> None:
        super().__init__()
        self._frames = frames

    def add(self, pair: OutputPair) -> None:
        """Record both models' transcripts of each held-out sample."""
        if pair.fitted:
            return
        lengths = pair.dense.samples.bincount().tolist()
        slim, dense = (
            map(self._frames.decode, rows.values.argmax(1).cpu().split(lengths))
            for rows in (pair.slim, pair.dense)
        )
        self.records += zip(slim, dense, strict=True)

    def measure(self, records: list[tuple[Tokens, Tokens]]) -> list[Measure]:
        """Return the share of characters that are kept, and of transcripts that are the same."""
        return [measure_tokens_kept("characters", records), measure_identical("texts", records)]


def _has_decoder(clues: Clues) -> bool:
    """Return whether the model is or holds a transformers encoder-decoder."""
    return any(getattr(c, "is_encoder_decoder", False) for c in configs_of(clues.run.model))


def _find_frame_format(clues: Clues, axis: int) -> FrameFormat:
    """Return the format of a CTC model's first output, whose classes lie along `axis`.

    Unless a loss module or the configuration names the blank, it is the most frequent top class.
    """
    y, model = clues.first_output.movedim(axis, -1), clues.run.model
    configs = configs_of(model)
    named: list[Any] = [
        module.blank for module in model.modules() if isinstance(module, nn.CTCLoss)
    ]
    named += [getattr(config, "pad_token_id", None) for config in configs]
    most_frequent = int(y.argmax(-1).flatten().bincount().argmax())
    blank = next((n for n in named if n in range(y.shape[-1])), most_frequent)
    samples = len(tensors(clues.batch)[0])
    convolutions = (
        tuple(zip(config.conv_kernel, config.conv_stride, strict=True))
        for config in configs
        if hasattr(config, "conv_kernel") and hasattr(config, "conv_stride")
    )
    return FrameFormat(blank, len(y) != samples == y.shape[1], next(convolutions, ()))
