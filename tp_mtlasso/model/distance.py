"""The output error and the signal error: how far one model's outputs are from another's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.error_sums import ErrorSums, nan_last, ratio
from tp_mtlasso.model.outputs import is_discrete, main_outputs
from tp_mtlasso.model.task import Task
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.trees import shaped_like, tensors

ErrorFn = Callable[[Any, Any], float | Tensor]
Pick = Callable[[Any], dict[str, Tensor]]
Gather = Callable[[Any], list[Any]]

SIGNAL_SLACK = 3.0  # a tolerance holds the signal error to this multiple of itself
_ROUNDING = 1e-4
_NEARLY_ONE = 0.999
_SLICES = 64  # of a batch, on which an `error_fn` shows its spread


@dataclass(frozen=True)
class Distance:
    """Between two models, over some samples. A NaN in their outputs makes the errors NaN."""

    error: float = math.nan  # the output error, or the mean of an `error_fn`
    signal_error: float = math.nan
    held: float = math.nan  # what a tolerance bounds: the error, or the signal's share if larger
    ceiling: float = math.nan  # that the error is unlikely to exceed on new samples
    carriers: float = math.inf  # the effective number of samples that the error comes from
    worst: str = ""  # the output with the largest signal error


class OutputError:
    """Gathers a `Distance` batch by batch, for the outputs that `pick` names."""

    def __init__(
        self,
        task: Task | None = None,
        error_fn: ErrorFn | None = None,
        pick: Pick = main_outputs,
        rounding: float = 0.0,
        last_digits: float = 2.0,
    ) -> None:
        """The signal error forgives the share `rounding` of an output, or its `last_digits`."""
        self._rounding, self._last_digits = rounding, last_digits
        self.task, self._error_fn, self._pick = task or Task(), error_fn, pick
        self._sums: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self._own = ErrorSums()  # of the `error_fn`

    def add(self, slim: Any, dense: Any, batch: Any = None, *, spread: bool = False) -> None:
        """With `spread`, an `error_fn` is also called on parts of the batch."""
        if self._error_fn is not None:
            self._add_own(self._error_fn, slim, dense, spread=spread)
            if all(map(is_discrete, tensors(dense))):
                return
        ours = self._pick(slim)
        for name, y in self._pick(dense).items():
            if name not in ours or ours[name].shape != y.shape:
                self._sums[name].differing = math.inf
            elif y.numel():
                found, expected = (
                    self.task.rows(name, t.to(y.device), batch) for t in (ours[name], y)
                )
                digit = 0.0 if is_discrete(y) else torch.finfo(y.dtype).eps
                noise = max(self._rounding, self._last_digits * digit)
                self._sums[name].add(found.values, expected, self.task.head(name), noise)

    def _add_own(self, error_fn: ErrorFn, slim: Any, dense: Any, *, spread: bool) -> None:
        count = next((len(tensor) for tensor in tensors(dense) if tensor.dim()), 1)
        parts = [(count * _applied(error_fn, slim, dense), count)]
        total = parts[0]
        if spread:
            with suppress(Exception):  # it may need the whole batch
                sliced = torch.arange(count, device="cpu").tensor_split(min(count, _SLICES))
                parts = [
                    (
                        len(rows) * _applied(error_fn, _part(slim, rows), _part(dense, rows)),
                        len(rows),
                    )
                    for rows in sliced
                ]
        self._own.note(torch.tensor(parts, dtype=torch.float64, device="cpu"), total)

    def distance(self, gather: Gather = lambda part: [part]) -> Distance:
        """Over the batches of all processes, whose sums `gather` brings together."""
        parts = gather((dict(self._sums), self._own))
        names = sorted({name for sums, _ in parts for name in sums})
        outputs = {n: reduce(ErrorSums.merged, (s[n] for s, _ in parts if n in s)) for n in names}
        signals = {name: sums.signal_error(self.task.head(name)) for name, sums in outputs.items()}
        worst = max(signals, key=lambda name: nan_last(signals[name]), default="")
        signal = signals.get(worst, 0.0)
        if self._error_fn is not None:
            own = reduce(ErrorSums.merged, (own for _, own in parts))
            mean = ratio(own.apart, own.size)
            return Distance(mean, signal, mean, own.ceiling(), own.carriers(), worst)
        top = max(outputs.values(), key=lambda sums: nan_last(sums.error), default=ErrorSums())
        held = max(top.error, signal / SIGNAL_SLACK, key=nan_last)
        ceiling = max((math.sqrt(sums.ceiling()) for sums in outputs.values()), default=0.0)
        for name, sums in outputs.items():
            ceiling = max(ceiling, sums.signal_ceiling(self.task.head(name)) / SIGNAL_SLACK)
        carriers = top.carriers()
        if worst in outputs and outputs[worst].by_group:
            carriers = outputs[worst].carriers(self.task.head(worst))
        return Distance(top.error, signal, held, ceiling, carriers, worst)


def output_error(run: Runner, batch: Any, expected: Any) -> float:
    """How far the model's output on one batch is from `expected`."""
    error = OutputError()
    error.add(run(batch), expected)
    return error.distance().error


def check_error_fn(error_fn: ErrorFn, output: Any) -> None:
    """Try it on the dense model's `output`, so that it fails now and not after the work."""
    if _NEARLY_ONE < (error := _applied(error_fn, output, output)) < 2 - _NEARLY_ONE:
        raise ArgumentError(
            f"`error_fn` gives {error:.3g} for two equal outputs, as a similarity would. "
            "It must be a distance, which is least for those."
        )


def _part(output: Any, rows: Tensor) -> Any:
    return shaped_like(output, [y[rows] if y.dim() else y for y in tensors(output)])


def _applied(error_fn: ErrorFn, slim: Any, dense: Any) -> float:
    with Noise().supplied():
        value = error_fn(slim, dense)
    try:
        distance = float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ArgumentError(f"`error_fn` must return one number, not {found}.") from error
    if distance < -_ROUNDING:
        raise ArgumentError(
            f"`error_fn` returned {distance:.3g}. It must be a distance: 0 or more."
        )
    return distance
