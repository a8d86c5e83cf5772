"""Which of a model's outputs are compared, and which of their entries are only masks."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import ModelError
from tp_mtlasso.utils.trees import named_tensors

_NOT_A_RESULT = re.compile(r"^logits$|loss|hidden_state|attention|past_|cache|router|feature")
_MIN_FILL = 100  # A value of smaller magnitude is never taken for a mask's fill value.
_MIN_ADDED_FILL = 9e3  # The same holds for a fill that was added to the values.
_SURE_FILL = 1e8  # Beside nothing but zeros, only a negative value this large is a fill.
_CACHE_ENTRIES = 1 << 19


def logits_of(output: Any) -> Tensor | None:
    """Return the tensor that a model's output has as its key or attribute `logits`, or None."""
    y = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return y if isinstance(y, Tensor) else None


def main_outputs(output: Any) -> dict[str, Tensor]:
    """Return the tensors on which the output error is measured, by name.

    They are the logits if the output has any, and otherwise all its floating-point tensors.

    Raises:
        ModelError: If there is no floating-point tensor.
    """
    named = dict(named_tensors(output)) if (y := logits_of(output)) is None else {"logits": y}
    if not (main := {name: y for name, y in named.items() if not is_discrete(y)}):
        raise ModelError(
            "The model returns no floating-point tensor to compare. Pass a `forward_fn` that "
            "returns its scores or features."
        )
    return main


def side_outputs(output: Any) -> dict[str, Tensor]:
    """Return the results beside the logits, such as a detector's boxes, by name.

    The output error leaves them out. Losses, caches and hidden states do not count as results, and
    an output without logits has no side outputs.
    """
    named = named_tensors(output) if logits_of(output) is not None else ()
    return {n: y for n, y in named if not is_discrete(y) and not _NOT_A_RESULT.search(n)}


def is_discrete(tensor: Tensor) -> bool:
    """Return whether `tensor` holds integers or Booleans."""
    return not tensor.is_floating_point() and not tensor.is_complex()


def masked_entries(values: Tensor) -> Tensor | None:
    """Return a mask of the entries that are infinite or hold a fill value such as −1e9.

    The result is None if there are no such entries.
    """
    if not values.numel() or all(end.abs() < _MIN_FILL for end in values.aminmax()):
        return None
    masked = values.isinf()
    while True:
        sizes = values.abs().masked_fill(masked, 0)
        peak = float(sizes.max())
        if not peak >= _MIN_FILL:
            break
        large = sizes > peak / 4
        # A column that is large in every row, and varies, is a quantity with an offset.
        offset = values.dim() > 1 and len(values) > 1 and bool(large.all(0).any())
        if not _is_fill(values[large], float(sizes.masked_fill_(large, 0).max()), offset):
            break
        masked |= large
    return masked if masked.any() else None


def zero_masked_entries(values: Tensor) -> Tensor:
    """Return `values` with zeros in place of infinities and of fill values such as −1e9."""
    masked = masked_entries(values.detach())
    return values if masked is None else values.masked_fill(masked, 0)


def _is_fill(large: Tensor, rest: float, offset: bool) -> bool:
    """Return whether an output's largest entries were written or added by a mask.

    Args:
        large: The entries of about the largest magnitude.
        rest: The largest magnitude among all other entries.
        offset: Whether some column is large in every row, as a quantity with an offset is.
    """
    peak = float(large.abs().max())
    if not rest:
        return peak >= _SURE_FILL and bool((large == -peak).all())
    if peak < 10 * rest:
        return False
    if len(large.unique()) < min(len(large), 3) or peak > 1e20 * rest:
        return True
    multiples = large.double() / -(10 ** math.floor(math.log10(peak) + 0.05))
    added = (multiples - multiples.round().clamp(min=1)).abs().max() * peak <= 2 * rest
    return peak > max(30 * rest, _MIN_ADDED_FILL) and bool(added) and not offset


def cache_sized(rows: Tensor) -> tuple[Tensor, ...]:
    """Split `rows` along its first axis into views that fit the processor's cache.

    A language model's logits are too large to copy cheaply in one piece.
    """
    return tuple(torch.split(rows, max(_CACHE_ENTRIES // max(rows.shape[1:].numel(), 1), 1)))


def centre_rows(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Subtract each row's mean, along the last axis.

    With the mask `counted`, only those entries are averaged. The others must be zero, and stay so.
    """
    if counted is None:
        return values - values.mean(-1, keepdim=True)
    mean = values.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1)
    return (values - mean) * counted
