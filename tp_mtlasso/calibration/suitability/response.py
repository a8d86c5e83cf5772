"""What the dense model does with some samples: at its first BatchNorm, and at its end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.outputs import logits_of
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors

Ending = Literal["softmax", "sigmoid"] | None  # a tanh counts as a sigmoid

_MOST_POSITIONS = 256  # of each sample that are kept
_MOST_SAMPLES = 128  # of each batch that are kept


@dataclass(frozen=True)
class Response:
    """A small part of the model's activations, on the CPU."""

    norm: Any  # the first layer with running statistics that is called, or None
    norm_inputs: Tensor | None  # samples × channels × positions
    first_peak: float  # the largest magnitude that the first linear or convolutional layer reads
    scores: Tensor | None  # samples × columns, before any final softmax or sigmoid
    ending: Ending  # what turns the scores into the output

    @classmethod
    def of(cls, run: Runner, batches: list[Any]) -> Response:
        parts = [_observe(run, batch) for batch in batches]
        first = parts[0]
        return cls(
            first.norm,
            _join([part.norm_inputs for part in parts if part.norm is first.norm]),
            max(part.first_peak for part in parts),
            _join([part.scores for part in parts]),
            first.ending,
        )


def _observe(run: Runner, batch: Any) -> Response:
    seen: dict[str, Any] = {}

    def note_norm(norm: Any, args: Any, kwargs: Any) -> None:
        x = only_input(args, kwargs)
        if "norm" not in seen and isinstance(x, Tensor) and x.shape[1:2] == norm.running_var.shape:
            seen["norm"], seen["norm_inputs"] = norm, _some_positions(x)

    def note_layer(layer: nn.Module, args: Any, kwargs: Any, y: Any) -> None:
        if "peak" not in seen and isinstance(x := only_input(args, kwargs), Tensor) and x.numel():
            seen["peak"] = float(x.abs().max())
        is_row = isinstance(y, Tensor) and y.dim() > 1 and y.shape[2:].numel() == 1
        seen["last"] = y[:_MOST_SAMPLES].flatten(1).clone() if is_row else None

    with tentatively(run.model):
        for module in run.model.modules():
            if isinstance(getattr(module, "running_var", None), Tensor):
                module.register_forward_pre_hook(note_norm, with_kwargs=True)
            elif isinstance(module, nn.Linear | compat.Convolution):
                module.register_forward_hook(note_layer, with_kwargs=True)
        output = run(batch)
    scores, ending = _read_scores(output, seen.get("last"))
    peak = seen.get("peak", 0.0)
    return Response(seen.get("norm"), seen.get("norm_inputs"), peak, scores, ending)


def _read_scores(output: Any, last: Tensor | None) -> tuple[Tensor | None, Ending]:
    """Return the main output as rows, or the `last` layer's if the model only squashes that."""
    logits = logits_of(output)
    y = next(iter(tensors(output)), None) if logits is None else logits
    if y is None or not y.is_floating_point() or not y.numel() or y.dim() not in (1, 2):
        return None, None
    y = y[:_MOST_SAMPLES].reshape(min(len(y), _MOST_SAMPLES), -1).cpu().double()
    if last is not None and last.shape == y.shape:
        last = last.cpu().double()
        endings: list[tuple[Ending, Tensor]] = [
            ("sigmoid", last.sigmoid()),
            ("sigmoid", last.tanh()),
            ("softmax", last.softmax(1)),
            ("softmax", last.log_softmax(1)),
        ]
        for ending, squashed in endings:
            if torch.allclose(squashed, y, 1e-4, 1e-5) and not last.equal(y):
                return last, ending
    return y, None


def _some_positions(x: Tensor) -> Tensor:
    x = x[:_MOST_SAMPLES].reshape(min(len(x), _MOST_SAMPLES), x.shape[1], -1)
    if x.shape[2] > 1:  # a regular stride could stay in one column of an image
        random = torch.Generator().manual_seed(0)
        x = x[:, :, torch.randint(x.shape[2], (_MOST_POSITIONS,), generator=random, device="cpu")]
    return x.to("cpu", torch.float32, copy=True)


def _join(parts: list[Tensor | None]) -> Tensor | None:
    """Concatenate the parts that have the shape of the first."""
    found = [part for part in parts if part is not None]
    return torch.cat([p for p in found if p.shape[1:] == found[0].shape[1:]]) if found else None
