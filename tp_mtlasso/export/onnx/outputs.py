"""A model's nested outputs as the flat, named ones of an ONNX graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tp_mtlasso.utils.trees import named_tensors, with_tensors


def named_outputs(output: Any) -> dict[str, Tensor]:
    """The output's tensors, named after its keys, or `output`, `output_0`, `output_1`, …"""
    if isinstance(output, Tensor):
        return {"output": output}
    prefix = "output_" if isinstance(output, tuple | list) else ""
    return {prefix + name: tensor for name, tensor in named_tensors(output)}


def shaped_like(output: Any, flat: list[Tensor]) -> Any:
    """`flat` in the structure of `output`, so that an `error_fn` sees two of a kind."""
    shaped = with_tensors(output, flat)
    if isinstance(output, Mapping) and dataclasses.is_dataclass(output):  # as in transformers
        kind: Any = type(output)
        return kind(**shaped)
    return shaped
