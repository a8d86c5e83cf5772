"""Recording the dense model's activations at its first BatchNorm, first layer and output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.suitability.tuning import TUNING
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.outputs.tensors import logits_of
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors

Ending = Literal["softmax", "sigmoid"] | None  # A tanh counts as a sigmoid.


@dataclass(frozen=True)
class Response:
    """A small part of the model's activations on some batches, on the CPU.

    Attributes:
        norm: The first layer with running statistics that is called, or None.
        norm_inputs: That layer's inputs, as samples × channels × positions, or None.
        first_peak: The largest magnitude that the first linear or convolutional layer reads.
        scores: The main output before any final softmax or sigmoid, as samples × columns. It is
            None if that output is not a floating-point vector or matrix.
        ending: The function that turns the scores into the output, or None if there is none.
    """

    norm: Any
    norm_inputs: Tensor | None
    first_peak: float
    scores: Tensor | None
    ending: Ending

    @classmethod
    def of(cls, run: Runner, batches: list[Any]) -> Response:
        """Run the model on each of `batches`, and return its combined response."""
        parts = [_observe(run, batch) for batch in batches]
        first = parts[0]
        return cls(
            first.norm,
            _concatenate_matching([part.norm_inputs for part in parts if part.norm is first.norm]),
            max(part.first_peak for part in parts),
            _concatenate_matching([part.scores for part in parts]),
            first.ending,
        )


def _observe(run: Runner, batch: Any) -> Response:
    """Run the model on one batch with temporary hooks, and return what they record."""
    seen: dict[str, Any] = {}

    def record_norm(norm: Any, args: Any, kwargs: Any) -> None:
        x = only_input(args, kwargs)
        if "norm" not in seen and isinstance(x, Tensor) and x.shape[1:2] == norm.running_var.shape:
            seen["norm"], seen["norm_inputs"] = norm, _sample_positions(x)

    def record_layer(layer: nn.Module, args: Any, kwargs: Any, y: Any) -> None:
        if "peak" not in seen and isinstance(x := only_input(args, kwargs), Tensor) and x.numel():
            seen["peak"] = float(x.abs().max())
        is_row = isinstance(y, Tensor) and y.dim() > 1 and y.shape[2:].numel() == 1
        seen["last"] = y[: TUNING.max_batch_samples].flatten(1).clone() if is_row else None

    with tentatively(run.model):
        for module in run.model.modules():
            if isinstance(getattr(module, "running_var", None), Tensor):
                module.register_forward_pre_hook(record_norm, with_kwargs=True)
            elif isinstance(module, nn.Linear | compat.Convolution):
                module.register_forward_hook(record_layer, with_kwargs=True)
        output = run(batch)
    scores, ending = _read_scores(output, seen.get("last"))
    peak = seen.get("peak", 0.0)
    return Response(seen.get("norm"), seen.get("norm_inputs"), peak, scores, ending)


def _read_scores(output: Any, last: Tensor | None) -> tuple[Tensor | None, Ending]:
    """Return the main output as samples × columns before any final squashing, and that function.

    Args:
        last: The output of the last linear or convolutional layer, as rows. It is returned as the
            scores if the model's output is its softmax, log-softmax, sigmoid or tanh.

    Returns:
        The scores and the ending, or two Nones if the output is no float vector or matrix.
    """
    logits = logits_of(output)
    y = next(iter(tensors(output)), None) if logits is None else logits
    if y is None or not y.is_floating_point() or not y.numel() or y.dim() not in (1, 2):
        return None, None
    y = (
        y[: TUNING.max_batch_samples]
        .reshape(min(len(y), TUNING.max_batch_samples), -1)
        .cpu()
        .double()
    )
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


def _sample_positions(x: Tensor) -> Tensor:
    """Return a CPU copy of `x` at a few random positions, as samples × channels × positions."""
    x = x[: TUNING.max_batch_samples].reshape(min(len(x), TUNING.max_batch_samples), x.shape[1], -1)
    if x.shape[2] > 1:  # A regular stride could stay in one column of an image.
        random = torch.Generator().manual_seed(0)
        x = x[
            :, :, torch.randint(x.shape[2], (TUNING.max_positions,), generator=random, device="cpu")
        ]
    return x.to("cpu", torch.float32, copy=True)


def _concatenate_matching(parts: list[Tensor | None]) -> Tensor | None:
    """Concatenate the parts whose rows have the shape of the first one's, skipping any None.

    The result is None if all parts are.
    """
    present = [part for part in parts if part is not None]
    return (
        torch.cat([p for p in present if p.shape[1:] == present[0].shape[1:]]) if present else None
    )
