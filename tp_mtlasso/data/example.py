"""Copying the user's `example_inputs`, or guessing them from the calibration data."""

import inspect
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.half import to_float32
from tp_mtlasso.utils.trees import map_tensors, tensors

_EXAMPLE_SAMPLES = (
    2  # A guessed example has two samples, since some models squeeze a batch of one away.
)


def read_example(example_inputs: Any) -> Any:
    """Return a private copy of `example_inputs`, with half-precision tensors cast to float32.

    A list becomes a tuple of positional arguments.

    Raises:
        DataError: The example holds no tensor, or one on the meta device.
    """
    with torch.inference_mode(False):
        example = map_tensors(lambda tensor: to_float32(tensor.detach().clone()), example_inputs)
    if not tensors(example):
        raise DataError(
            "`example_inputs` holds no tensor. Pass what the model is called with: a tensor, a "
            "tuple of arguments or a dict of keyword arguments."
        )
    if any(tensor.is_meta for tensor in tensors(example)):
        raise DataError("`example_inputs` is on the meta device and has no values. Pass real data.")
    return tuple(example) if isinstance(example, list) else example


def guess_example(data: Any, signature: Signature, batch_fn: BatchFn | None) -> tuple[Any, Any]:
    """Build example inputs from the first item of `data`, and check that the model runs on them.

    Returns:
        The example, and the data to read from now on. That still includes the first item, even if
        `data` was an iterator.

    Raises:
        DataError: The data is empty, or the model fails on the guess.
    """
    model = signature.model
    required = _required_arguments(model)
    items = Parser(signature, dict.fromkeys(required), batch_fn, "calibration").items(data)
    item = next(items, None)
    is_single_sample = is_indexed(data)
    if not isinstance(data, Tensor | Mapping | tuple | list) and not is_single_sample:
        data = chain([item], items)  # An iterator will not give its first item again.
    if item is not None and batch_fn is not None:
        item = batch_fn(item)
    elif signature.forward_fn is None:
        item = _select_arguments(item, model, len(required))
    elif item is data and isinstance(data, tuple | list) and len(required) == 1:
        item = data[0]  # The data is a pair of inputs and labels.
    example = _take_first_samples(
        map_tensors(lambda t: t[None] if is_single_sample else t, item), model
    )
    trial = partial(run_and_check, Runner(model, signature.forward_fn), example)
    try:
        with tentatively(model), transaction(model, trial):
            trial()
    except DataError as error:
        raise DataError(
            f"{error}\nThese were guessed from the first item of `calibration`. If that is not a "
            "batch of the model's inputs, pass `example_inputs`."
        ) from error
    return example, data


def _required_arguments(model: nn.Module) -> list[str]:
    """Return the names of the positional arguments that `model.forward` needs, at least one."""
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [p.name for p in positional if p.default is p.empty] or [p.name for p in positional[:1]]
    return names or ["input_0"]


def _select_arguments(item: Any, model: nn.Module, count: int) -> Any:
    """Return the part of a data item that `model.forward` takes, without the labels.

    That is the first `count` entries of a tuple or list, and the keys of a dict that `forward`
    names.
    """
    if isinstance(item, tuple | list) and item:
        item = item[0] if count == 1 else tuple(item[:count])
    if isinstance(item, Mapping):
        names = inspect.signature(model.forward).parameters
        return {key: value for key, value in item.items() if key in names and key != "labels"}
    return item


def _take_first_samples(batch: Any, model: nn.Module) -> Any:
    """Return the first two samples of `batch`, on the model's device and in its working dtype.

    Raises:
        DataError: The batch holds no tensor.
    """
    if not tensors(batch):
        raise DataError(
            "`calibration` is empty, or its first batch holds no tensor that the model takes. Pass "
            "inputs like those that the model will see, and `example_inputs` if needed."
        )
    count = count_samples(batch)
    like = next(
        (to_float32(p.new_empty(0)) for p in model.parameters() if p.is_floating_point()), None
    )

    def trim_and_move(tensor: Tensor) -> Tensor:
        if tensor.dim() and len(tensor) == count:
            tensor = tensor[:_EXAMPLE_SAMPLES]
        floating = like is not None and tensor.is_floating_point()
        return tensor.to(like) if floating else tensor.to(device_of(model))

    return map_tensors(trim_and_move, batch)
