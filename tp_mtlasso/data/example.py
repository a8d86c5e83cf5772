"""`example_inputs` for what works beside a stock pruner, which does not keep its own."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from tp_mtlasso.config import Data, Settings
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.reading import own_randomness
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import editing, tentatively, widened
from tp_mtlasso.utils.trees import map_tensors, tensors

_SAMPLES = 2  # some models squeeze a batch of one away


def read_data(model: nn.Module, example_inputs: Any, calibration: Any, settings: Settings) -> Data:
    """With `example_inputs` None, they are what `model.forward` takes of the first samples."""
    if example_inputs is None:
        with own_randomness(f"example {settings.seed}"):
            first, calibration = _peek(calibration, _required(model))
            single = _is_indexed(calibration)
            example_inputs = _example(model, first, settings, single=single)
            _check_guess(Runner(model, settings.forward_fn), example_inputs)
            return Data.read(model, example_inputs, calibration, settings)
    return Data.read(model, example_inputs, calibration, settings)


def _check_guess(run: Runner, example: Any) -> None:
    try:
        with tentatively(run.model), editing(run.model):
            checked_run(run, example)
    except DataError as error:
        raise DataError(
            f"{error}\nThese were guessed from the first item of `calibration`. If that is not a "
            "batch of the model's inputs, pass `example_inputs`."
        ) from error


def _is_indexed(data: Any) -> bool:
    return isinstance(data, Dataset) and not isinstance(data, IterableDataset)


def _peek(data: Any, required: int) -> tuple[Any, Any]:
    """The first batch, and the data with that batch still in it."""
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return data, data
    if _is_indexed(data):
        return (data[0] if len(data) else None), data
    if isinstance(data, tuple | list) and data:
        together = required > 1 and isinstance(data[0], Tensor | np.ndarray)
        return (data if together else data[0]), data
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        rest = iter(data)
        first = next(rest, None)
        return first, chain([first], rest)
    return None, data


def _required(model: nn.Module) -> int:
    """How many positional arguments the model needs."""
    parameters = inspect.signature(model.forward).parameters.values()
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return max(sum(p.default is p.empty for p in positional), 1)


def _example(model: nn.Module, item: Any, settings: Settings, *, single: bool) -> Any:
    if item is not None and settings.batch_fn is not None:
        item = settings.batch_fn(item)
    elif isinstance(item, tuple | list) and item and settings.forward_fn is None:
        item = item[0] if (count := _required(model)) == 1 else tuple(item[:count])
    if isinstance(item, Mapping) and settings.batch_fn is None and settings.forward_fn is None:
        names = inspect.signature(model.forward).parameters
        item = {key: value for key, value in item.items() if key in names and key != "labels"}
    item = map_tensors(lambda tensor: tensor[None] if single else tensor, item)
    if not tensors(item):
        raise DataError(
            "`calibration` is empty, or its first batch holds no tensor that the model takes. Pass "
            "inputs like those that the model will see, and if need be `example_inputs`."
        )
    count = count_of(item)
    like = next((widened(p) for p in model.parameters() if p.is_floating_point()), None)

    def shortened(tensor: Tensor) -> Tensor:
        if tensor.dim() and len(tensor) == count:
            tensor = tensor[:_SAMPLES]
        floating = like is not None and tensor.is_floating_point()
        return tensor.to(like) if floating else tensor.to(device_of(model))

    return map_tensors(shortened, item)
