"""`example_inputs`: as the user gives them, or guessed from the data."""

import inspect
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.parsing import BatchFn, Parser, is_indexed
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.half import widened
from tp_mtlasso.utils.trees import map_tensors, tensors

_SAMPLES = 2  # some models squeeze a batch of one away


def read_example(example_inputs: Any) -> Any:
    """A private copy of `example_inputs`, in the precision in which the model is worked on."""
    with torch.inference_mode(False):
        example = map_tensors(lambda tensor: widened(tensor.detach().clone()), example_inputs)
    if not tensors(example):
        raise DataError(
            "`example_inputs` holds no tensor. Pass what the model is called with: a tensor, a "
            "tuple of arguments or a dict of keyword arguments."
        )
    if any(tensor.is_meta for tensor in tensors(example)):
        raise DataError("`example_inputs` is on the meta device and has no values. Pass real data.")
    return tuple(example) if isinstance(example, list) else example


def guess_example(data: Any, signature: Signature, batch_fn: BatchFn | None) -> tuple[Any, Any]:
    """What `forward` requires of the first samples, and the data with those still in it."""
    model, required = signature.model, _required(signature.model)
    items = Parser(signature, dict.fromkeys(required), batch_fn, "calibration").items(data)
    item, single = next(items, None), is_indexed(data)
    if not isinstance(data, Tensor | Mapping | tuple | list) and not single:
        data = chain([item], items)  # it may not give that item again
    if item is not None and batch_fn is not None:
        item = batch_fn(item)
    elif signature.forward_fn is None:
        item = _arguments_in(item, model, len(required))
    elif item is data and isinstance(data, tuple | list) and len(required) == 1:
        item = data[0]  # of inputs and labels
    example = _first_samples(map_tensors(lambda t: t[None] if single else t, item), model)
    trial = partial(checked_run, Runner(model, signature.forward_fn), example)
    try:
        with tentatively(model), transaction(model, trial):
            trial()
    except DataError as error:
        raise DataError(
            f"{error}\nThese were guessed from the first item of `calibration`. If that is not a "
            "batch of the model's inputs, pass `example_inputs`."
        ) from error
    return example, data


def _required(model: nn.Module) -> list[str]:
    """The positional arguments that the model needs: at least one."""
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [p.name for p in positional if p.default is p.empty] or [p.name for p in positional[:1]]
    return names or ["input_0"]


def _arguments_in(item: Any, model: nn.Module, count: int) -> Any:
    if isinstance(item, tuple | list) and item:
        item = item[0] if count == 1 else tuple(item[:count])
    if isinstance(item, Mapping):
        names = inspect.signature(model.forward).parameters
        return {key: value for key, value in item.items() if key in names and key != "labels"}
    return item


def _first_samples(batch: Any, model: nn.Module) -> Any:
    if not tensors(batch):
        raise DataError(
            "`calibration` is empty, or its first batch holds no tensor that the model takes. Pass "
            "inputs like those that the model will see, and if need be `example_inputs`."
        )
    count = count_of(batch)
    like = next(
        (widened(p.new_empty(0)) for p in model.parameters() if p.is_floating_point()), None
    )

    def shortened(tensor: Tensor) -> Tensor:
        if tensor.dim() and len(tensor) == count:
            tensor = tensor[:_SAMPLES]
        floating = like is not None and tensor.is_floating_point()
        return tensor.to(like) if floating else tensor.to(device_of(model))

    return map_tensors(shortened, batch)
