"""The user's data as batches that hold just what an ONNX file takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError
from tp_mtlasso.export.onnx.runtime import Port
from tp_mtlasso.utils.trees import map_tensors, tensors, with_tensors


def batches(
    inputs: Any, ports: list[Port], signature: Signature, batch_fn: BatchFn | None
) -> Iterator[tuple[Any, Any]]:
    """Yield each batch that the file takes, and the item of `inputs` that it was taken from."""
    ranks, latest = {port.name: len(port.shape) for port in ports}, None

    def example_for(item: Any) -> Any:
        """A file has no `example_inputs`, so its ports say which part of `item` is one."""
        nonlocal latest
        latest = item = map_tensors(Tensor.detach, item)
        example = item if batch_fn is not None else _trimmed(item, ports, signature)
        if len(given := signature.inputs(example)) < len(ports):
            return _for_plain_numbers(item, ports)
        if [tensor.dim() + 1 for tensor in given.values()] == list(ranks.values()):
            example = map_tensors(lambda sample: sample[None], example)
        example = _in_precision(example, ports, signature)
        return tuple(example) if isinstance(example, list) else example

    parser = Parser(signature, ranks, batch_fn, "inputs", for_file=True)
    for batch in parser.batches(
        DataLoader(inputs, 32) if is_indexed(inputs) else inputs, example_for
    ):
        for name, tensor in signature.inputs(batch).items():
            if tensor.isnan().any():
                raise DataError(f"`inputs` holds NaN in {name}. Remove those samples.")
        yield batch, latest


def _for_plain_numbers(item: Any, ports: list[Port]) -> Any:
    """The example for an item that has lists in place of tensors."""
    example = {
        port.name: torch.zeros([1] * len(port.shape), dtype=port.dtype, device="cpu")
        for port in ports
    }
    if isinstance(item, dict) and example.keys() <= item.keys():
        return example
    if isinstance(item, tuple | list) and not tensors(item):
        return tuple(example.values()) if len(ports) > 1 else example[ports[0].name]
    raise DataError(
        f"The file takes {list(example)}, which a batch of `inputs` does not hold. Check that it "
        "is the right file, or pass a `batch_fn` that picks the model's arguments."
    )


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
