"""How far an ONNX file's outputs are from a model's. Every output counts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.distance import SIGNAL_SLACK, Distance, ErrorFn, OutputError
from tp_mtlasso.model.outputs import is_discrete, logits_of
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.task import Task, TaskName
from tp_mtlasso.utils.trees import named_tensors

_ROUNDING = 2e-6  # single precision, after a network's worth of sums in another order


class Difference:
    """Gathered batch by batch. An `error_fn` takes the place of all other measures."""

    def __init__(
        self, run: Runner, first: Any, task: TaskName | None = None, error_fn: ErrorFn | None = None
    ) -> None:
        """`first` is a batch that shows what the outputs are."""
        self._run, self._error_fn = run, error_fn
        self._task = Task.of(run, first, Padding(), task)
        self._main = OutputError(self._task, error_fn, _main, _ROUNDING)
        self._beside = OutputError(self._task, None, _beside, _ROUNDING)

    def add(self, found: Any, expected: Any, batch: Any) -> None:
        self._task = replace(self._task, padding=self._task.padding.extended(self._run, batch))
        for error in (self._main, self._beside):
            error.task = self._task
            error.add(found, expected, batch)

    @property
    def distance(self) -> Distance:
        return self._main.distance()

    def faults(self, tolerance: float, *, signal: bool = True) -> Iterator[str]:
        main = self.distance
        if math.isnan(main.error):
            yield "The output error is NaN: the file or the reference returns NaN or infinity."
        elif main.error > tolerance:
            yield f"The output error, {main.error:.3g}, is above the tolerance of {tolerance:g}."
        elif signal and not main.held <= tolerance:
            yield (
                f"The signal error, {main.signal_error:.3g}, is above {SIGNAL_SLACK:g} times the "
                "tolerance: the outputs are near in size, but vary differently among the samples."
            )
        if self._error_fn is None and not (beside := self._beside.distance()).held <= tolerance:
            yield f"The outputs beside the logits are off by {beside.held:.3g} ({beside.worst})."


def _main(output: Any) -> dict[str, Tensor]:
    beside = _beside(output)
    return {name: y for name, y in named_tensors(output) if name not in beside}


def _beside(output: Any) -> dict[str, Tensor]:
    found = named_tensors(output) if logits_of(output) is not None else ()
    return {name: y for name, y in found if name != "logits" and not is_discrete(y)}
