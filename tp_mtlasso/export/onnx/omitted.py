"""Inputs that the data holds and the model reads, but an ONNX file does not take."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.model.outputs import unmasked
from tp_mtlasso.utils.trees import map_tensors, named_tensors

_LABELS = re.compile(r"labels?$|^targets?$|^(start|end)_positions$")  # which serve training alone
_ROUNDING = 1e-4  # a mask of ones may choose another kernel, which rounds differently


def find_omitted(
    signature: Signature, item: Any, batch: Any, known: Collection[str]
) -> Iterator[str]:
    """Yield the keys of `item` that are left out of `batch`, and change the model's output.

    Args:
        item: A batch as the user gave it. Only a dict names its entries, so that they can be told
            from labels.
        batch: The part of it that the file takes.
        known: Keys that need not be tried again.
    """
    if isinstance(item, tuple | list) and item:
        item = item[0]
    if not isinstance(item, Mapping) or not isinstance(batch, dict):
        return
    expected = None
    for key in item:
        if key in batch or key in known or not _may_read(signature, key):
            continue
        try:
            value = _as_input(item, key, batch)
            found = signature(batch | {key: value})
        except Exception:
            continue  # what the model cannot take is none of its inputs
        expected = signature(batch) if expected is None else expected
        if _differs(found, expected):
            yield key


def _may_read(signature: Signature, key: Any) -> bool:
    if not isinstance(key, str) or _LABELS.search(key):
        return False
    parameters = inspect.signature(signature.model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return key in parameters or takes_any or signature.forward_fn is not None


def _as_input(item: Mapping[str, Any], key: str, batch: dict[str, Any]) -> Tensor:
    """Return an entry of `item` as a tensor, with the batch axis and the precision of `batch`."""
    value = torch.as_tensor(map_tensors(Tensor.detach, item[key]), device="cpu")
    shared = {name: x for name, x in batch.items() if name in item and isinstance(x, Tensor)}
    if any(torch.as_tensor(item[name], device="cpu").dim() < x.dim() for name, x in shared.items()):
        value = value[None]
    if value.dtype == torch.float64 and all(x.dtype != torch.float64 for x in shared.values()):
        value = value.float()
    return value


def _differs(found: Any, expected: Any) -> bool:
    """Return whether the same outputs have other values. Labels change which outputs there are."""
    ours, theirs = dict(named_tensors(found)), dict(named_tensors(expected))
    if not isinstance(expected, Mapping) and ours.keys() != theirs.keys():
        return False
    for name, before in theirs.items():
        if (after := ours.get(name)) is None or after.shape != before.shape:
            continue
        epsilon = torch.finfo(before.dtype).eps if before.is_floating_point() else 0
        before, after = (unmasked(y.real.double()) for y in (before, after))
        if (after - before).norm() > max(_ROUNDING, 4 * epsilon) * before.norm():
            return True
    return False
