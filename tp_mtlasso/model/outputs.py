"""The output error: how far one model's outputs are from another's."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import ArgumentError, ModelError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import named_tensors, tensors

ErrorFn = Callable[[Any, Any], float | Tensor]

_ROUNDING = 1e-4
_NEARLY_ONE = 0.999
_NOT_A_RESULT = re.compile(r"^logits$|loss|hidden_state|attention|past_|cache|router|feature")


def logits_of(output: Any) -> Tensor | None:
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return found if isinstance(found, Tensor) else None


def side_outputs(output: Any) -> dict[str, Tensor]:
    """Results beside `.logits`, such as a detector's boxes, which the output error leaves out."""
    found = named_tensors(output) if logits_of(output) is not None else ()
    return {n: t for n, t in found if t.is_floating_point() and not _NOT_A_RESULT.search(n)}


def compared_outputs(output: Any, padding: Padding) -> dict[str, Tensor]:
    """The tensors that the output error is about, by name and without padded positions.

    Logits have their classes last, and are yet to be `centred`.
    """
    logits = logits_of(output)
    found = dict(named_tensors(output)) if logits is None else {"logits": logits}
    compared = {}
    for name, tensor in found.items():
        if not tensor.is_floating_point():
            continue
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        if logits is not None and tensor.dim() > 3:
            tensor = tensor.movedim(1, -1)  # segmentation maps are channels-first
        if tensor.dim() == 3 or name in ("start_logits", "end_logits"):
            real = padding.real(tensor.shape[:2], decoded=not name.startswith("encoder"))
            if real is not None and not real.all():
                tensor = tensor[real.to(tensor.device)]
        compared[name] = tensor
    if not compared:
        raise ModelError(
            "The model returns no floating-point tensor to compare. Pass a `forward_fn` that "
            "returns its scores or features."
        )
    return compared


def centred(values: Tensor, output: Any) -> Tensor:
    """Part of `output`, less its mean over the classes if it is logits: softmax ignores a shift."""
    if logits_of(output) is None or values.dim() < 2 or values.shape[-1] < 2:
        return values
    return values - values.mean(-1, keepdim=True)


class OutputError:
    """The largest ‖slim − dense‖ / ‖dense‖ among the outputs, gathered batch by batch.

    With `error_fn(slim_output, dense_output)` it is the mean of that instead, each batch weighed
    by its size. A NaN anywhere makes the value NaN.
    """

    def __init__(self, error_fn: ErrorFn | None = None) -> None:
        self._error_fn = error_fn
        self._apart: dict[str, float] = defaultdict(float)
        self._size: dict[str, float] = defaultdict(float)

    def add(self, slim: Any, dense: Any, padding: Padding) -> None:
        if self._error_fn is not None:
            count = next((len(tensor) for tensor in tensors(dense) if tensor.dim()), 1)
            self._apart[""] += count * _distance(self._error_fn(slim, dense))
            self._size[""] += count
            return
        ours, theirs = compared_outputs(slim, padding), compared_outputs(dense, padding)
        for name, reference in theirs.items():
            if name not in ours or ours[name].shape != reference.shape:
                self._apart[name] = math.inf
                continue
            for found, expected in zip(
                cache_sized(ours[name]), cache_sized(reference), strict=True
            ):
                self._apart[name] += _energy(centred(found.to(expected.device) - expected, dense))
                self._size[name] += _energy(centred(expected, dense))

    @property
    def value(self) -> float:
        return self.together_with(lambda sums: [sums])

    def together_with(self, gather: Callable[[Any], list[Any]]) -> float:
        """The value over the batches of all processes, whose sums `gather` brings together."""
        parts = gather((self._apart, self._size))
        ratios = [
            _ratio(sum(apart[name] for apart, _ in parts), sum(size[name] for _, size in parts))
            for name in {name for apart, _ in parts for name in apart}
        ]
        worst = math.nan if any(map(math.isnan, ratios)) else max(ratios)
        return worst if self._error_fn is not None else math.sqrt(worst)


def check_error_fn(error_fn: ErrorFn, output: Any) -> None:
    """Try it on the dense model's `output`, so that it fails now and not after the work."""
    if _NEARLY_ONE < (error := _distance(error_fn(output, output))) < 2 - _NEARLY_ONE:
        raise ArgumentError(
            f"`error_fn` gives {error:.3g} for two equal outputs, as a similarity would. "
            "It must be a distance, which is least for those."
        )


def cache_sized(tensor: Tensor) -> tuple[Tensor, ...]:
    """Rows that fit a cache, since a language model's logits are too large to copy cheaply."""
    if tensor.dim() < 2:
        return (tensor,)
    return tuple(tensor.flatten(0, -2).split(max((1 << 19) // max(tensor.shape[-1], 1), 1)))


def _distance(value: Any) -> float:
    try:
        distance = float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ArgumentError(f"`error_fn` must return one number, not {found}.") from error
    if distance < -_ROUNDING:
        raise ArgumentError(
            f"`error_fn` returned {distance:.3g}. It must be a distance: 0 or more."
        )
    return distance


def _energy(tensor: Tensor) -> float:
    rows = torch.linalg.vector_norm(torch.atleast_1d(tensor), dim=-1)
    energy = float(rows.double().square().sum())
    # Beyond these, squares vanish or overflow in single precision.
    return energy if 1e-24 < energy < math.inf else float(tensor.double().square().sum())


def _ratio(apart: float, size: float) -> float:
    if apart == 0:
        return 0.0
    return apart / size if size else apart * math.inf


def output_error(run: Runner, batch: Any, expected: Any) -> float:
    """How far the model's output on one batch is from `expected`."""
    error = OutputError()
    error.add(run(batch), expected, Padding.of(run.model, batch))
    return error.value
