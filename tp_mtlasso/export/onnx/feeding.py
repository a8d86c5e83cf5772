"""The user's data as batches that hold just what an ONNX file takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tp_mtlasso.data.reading import BatchFn
from tp_mtlasso.errors import DataError
from tp_mtlasso.export.onnx.runtime import Port
from tp_mtlasso.export.onnx.signature import Signature
from tp_mtlasso.utils.trees import are_views_of_one, map_tensors, tensors, with_tensors


def batches(
    inputs: Any, ports: list[Port], signature: Signature, batch_fn: BatchFn | None
) -> Iterator[Any]:
    """Each batch of `inputs` that has samples, as the model takes it."""
    for raw in _split(inputs, ports):
        batch = map_tensors(Tensor.detach, raw if batch_fn is None else batch_fn(raw))
        if batch_fn is None:
            batch = _trimmed(batch, ports, signature)
        given = signature.inputs(batch)
        if len(given) < len(ports):
            raise DataError(
                f"The file takes {[port.name for port in ports]}, but a batch of `inputs` gives "
                f"{list(given)}. Check that it is the right file, or pass a `batch_fn` that "
                "picks the model's arguments."
            )
        for name, tensor in given.items():
            if tensor.isnan().any():
                raise DataError(f"`inputs` holds NaN in {name}. Remove those samples.")
        if all(tensor.numel() for tensor in given.values()):
            yield _in_precision(batch, ports, signature)


def _split(inputs: Any, ports: list[Port]) -> Iterable[Any]:
    if isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        return DataLoader(inputs, batch_size=32)
    if isinstance(inputs, tuple | list):
        return [inputs] if _is_one_batch(inputs, ports) else inputs
    single = isinstance(inputs, Tensor | np.ndarray | Mapping) or not isinstance(inputs, Iterable)
    return [inputs] if single else inputs


def _is_one_batch(items: tuple[Any, ...] | list[Any], ports: list[Port]) -> bool:
    """A tuple is a batch and a list holds batches, unless their items show otherwise."""
    if not items:
        return False
    if not isinstance(items[0], Tensor | np.ndarray):
        return isinstance(items, tuple)
    if len(ports) == 1 and len(items) == 2 and are_views_of_one(*items):
        return False
    if len(ports) != 1 or (isinstance(items, tuple) and len(items) <= 2):
        return True
    found = tensors(map_tensors(Tensor.detach, items))
    alike = len({(tensor.dim(), tensor.dtype) for tensor in found}) == 1
    return not (alike and len(found) == len(items))


def _trimmed(batch: Any, ports: list[Port], signature: Signature) -> Any:
    """`batch` without labels and other extras. Options such as flags stay, for the model."""
    keys = {port.name for port in ports} | {port.name.split(".")[0] for port in ports}
    if isinstance(batch, tuple | list) and batch and _holds(batch[0], ports):
        batch = batch[0]
    if isinstance(batch, dict):
        names = signature.argument_names
        return {
            key: value
            for key, value in batch.items()
            if key in keys or (_is_option(value) and (key in names or signature.forward_fn))
        }
    items = _leading(batch if isinstance(batch, tuple | list) else [batch], len(ports))
    names = [port.name for port in ports]
    if len(items) == len(names) and set(names) <= set(signature.argument_names):
        in_place = set(names) == set(signature.inputs(items))
        if not in_place and all(isinstance(item, Tensor) for item in items):
            return dict(zip(names, items, strict=True))  # it was exported with keywords
    bare = len(items) == 1 and isinstance(items[0], Tensor) and names != ["input_0"]
    return items[0] if bare else items


def _holds(item: Any, ports: list[Port]) -> bool:
    return isinstance(item, dict) and all(port.name in item for port in ports)


def _leading(items: Iterable[Any], count: int) -> tuple[Any, ...]:
    """The first items, which hold `count` tensors between them, and the options that follow."""
    kept: list[Any] = []
    for item in items:
        if len(tensors(kept)) >= count and not _is_option(item):
            break
        kept.append(item)
    return tuple(kept)


def _is_option(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _in_precision(batch: Any, ports: list[Port], signature: Signature) -> Any:
    """Floating-point inputs in a precision of the model's: numpy's float64 is seldom that."""
    own = [p.dtype for p in signature.model.parameters() if p.is_floating_point()]
    declared = {port.name: port.dtype for port in ports if port.dtype in own}

    def precision(name: str, tensor: Tensor) -> torch.dtype:
        if not own or not tensor.is_floating_point() or tensor.dtype in own:
            return tensor.dtype
        return declared.get(name, own[0])

    return with_tensors(batch, [t.to(precision(n, t)) for n, t in signature.inputs(batch).items()])
