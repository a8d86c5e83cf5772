"""Find inputs that the data contains and the model reads, but that an ONNX file does not take."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.model.outputs.tensors import zero_masked_entries
from tp_mtlasso.utils.trees import map_tensors, named_tensors

# Entries with these names are used only in training.
_LABEL_NAMES = re.compile(r"labels?$|^targets?$|^(start|end)_positions$")
# A smaller relative change is ignored: even a mask of ones may select another kernel, which rounds
# differently.
_ROUNDING_TOLERANCE = 1e-4


def find_omitted(
    signature: Signature, item: Any, batch: Any, known: Collection[str]
) -> Iterator[str]:
    """Yield the keys of `item` that are not in `batch` although they change the model's output.

    Args:
        signature: The reference model, and how to call it.
        item: A batch as the user gave it. Only a dict is examined, because only names can tell an
            input from a label.
        batch: The part of `item` that the ONNX file takes.
        known: Keys that were already reported, and need not be tried again.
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
            actual = signature(batch | {key: value})
        except Exception:
            continue  # An entry that makes the model fail is not one of its inputs.
        expected = signature(batch) if expected is None else expected
        if _outputs_differ(actual, expected):
            yield key


def _may_read(signature: Signature, key: Any) -> bool:
    """Return whether the model could take `key` as an input. Names of labels are ruled out."""
    if not isinstance(key, str) or _LABEL_NAMES.search(key):
        return False
    parameters = inspect.signature(signature.model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return key in parameters or takes_any or signature.forward_fn is not None


def _as_input(item: Mapping[str, Any], key: str, batch: dict[str, Any]) -> Tensor:
    """Return `item[key]` as a tensor, with the batch axis and the precision that `batch` has."""
    value = torch.as_tensor(map_tensors(Tensor.detach, item[key]), device="cpu")
    shared = {name: x for name, x in batch.items() if name in item and isinstance(x, Tensor)}
    if any(torch.as_tensor(item[name], device="cpu").dim() < x.dim() for name, x in shared.items()):
        value = value[None]
    if value.dtype == torch.float64 and all(x.dtype != torch.float64 for x in shared.values()):
        value = value.float()
    return value


def _outputs_differ(actual: Any, expected: Any) -> bool:
    """Return whether any output that two model results share differs by more than rounding.

    Passing labels can change which outputs there are. So results that are not mappings are compared
    only if they have the same structure.
    """
    actual_tensors, expected_tensors = dict(named_tensors(actual)), dict(named_tensors(expected))
    if not isinstance(expected, Mapping) and actual_tensors.keys() != expected_tensors.keys():
        return False
    for name, before in expected_tensors.items():
        if (after := actual_tensors.get(name)) is None or after.shape != before.shape:
            continue
        epsilon = torch.finfo(before.dtype).eps if before.is_floating_point() else 0
        before, after = (zero_masked_entries(y.real.double()) for y in (before, after))
        if (after - before).norm() > max(_ROUNDING_TOLERANCE, 4 * epsilon) * before.norm():
            return True
    return False
