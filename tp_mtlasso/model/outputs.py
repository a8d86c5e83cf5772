"""Which of a model's outputs are compared, and which of their entries are mere masks."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import ModelError
from tp_mtlasso.utils.trees import named_tensors

_NOT_A_RESULT = re.compile(r"^logits$|loss|hidden_state|attention|past_|cache|router|feature")
_LEAST_FILL = 100  # in magnitude
_LEAST_ADDED = 9e3
_SURE_FILL = 1e8


def logits_of(output: Any) -> Tensor | None:
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return found if isinstance(found, Tensor) else None


def main_outputs(output: Any) -> dict[str, Tensor]:
    """Those that the output error is about: the logits, or else all that are no integers."""
    found = dict(named_tensors(output)) if (y := logits_of(output)) is None else {"logits": y}
    if not (main := {name: y for name, y in found.items() if not is_discrete(y)}):
        raise ModelError(
            "The model returns no floating-point tensor to compare. Pass a `forward_fn` that "
            "returns its scores or features."
        )
    return main


def side_outputs(output: Any) -> dict[str, Tensor]:
    """Results beside `.logits`, such as a detector's boxes, which the output error leaves out."""
    found = named_tensors(output) if logits_of(output) is not None else ()
    return {n: y for n, y in found if not is_discrete(y) and not _NOT_A_RESULT.search(n)}


def is_discrete(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def masked_entries(values: Tensor) -> Tensor | None:
    """Those that are infinite, or hold a fill such as −1e9 that stands for infinity."""
    if not values.numel() or all(end.abs() < _LEAST_FILL for end in values.aminmax()):
        return None
    masked = values.isinf()
    while (peak := float((sizes := values.abs().masked_fill(masked, 0)).max())) >= _LEAST_FILL:
        large = sizes > peak / 4
        # A column that is large in every row, and varies, is a quantity with an offset.
        offset = values.dim() > 1 and len(values) > 1 and bool(large.all(0).any())
        if not _is_fill(values[large], float(sizes.masked_fill_(large, 0).max()), offset):
            break
        masked |= large
    return masked if masked.any() else None


def unmasked(values: Tensor) -> Tensor:
    """With zeros in place of the masked entries."""
    masked = masked_entries(values.detach())
    return values if masked is None else values.masked_fill(masked, 0)


def _is_fill(large: Tensor, rest: float, offset: bool) -> bool:
    """Whether `large` was written or added by a mask, given the magnitude of all other entries."""
    peak = float(large.abs().max())
    if not rest:
        return peak >= _SURE_FILL and bool((large == -peak).all())
    if peak < 10 * rest:
        return False
    if len(large.unique()) < min(len(large), 3) or peak > 1e20 * rest:
        return True
    multiples = large.double() / -(10 ** math.floor(math.log10(peak) + 0.05))
    added = (multiples - multiples.round().clamp(min=1)).abs().max() * peak <= 2 * rest
    return peak > max(30 * rest, _LEAST_ADDED) and bool(added) and not offset


def cache_sized(rows: Tensor) -> tuple[Tensor, ...]:
    """Parts that fit a cache, since a language model's logits are too large to copy cheaply."""
    return tuple(torch.split(rows, max((1 << 19) // max(rows.shape[1:].numel(), 1), 1)))
