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
from tp_mtlasso.model.comparison.error_sums import ErrorSums, nan_last, safe_ratio
from tp_mtlasso.model.outputs.tensors import is_discrete, main_outputs
from tp_mtlasso.model.tasks.schema import OutputSchema
from tp_mtlasso.utils.dispatch.noise import Noise
from tp_mtlasso.utils.trees import shaped_like, tensors

ErrorFn = Callable[[Any, Any], float | Tensor]  # the user's distance of slim from dense outputs
Pick = Callable[[Any], dict[str, Tensor]]  # selects the tensors to compare from a model's output
Gather = Callable[[Any], list[Any]]  # returns every process's value of its argument

SIGNAL_SLACK = 3.0  # A tolerance holds the signal error to this multiple of itself.
_ROUNDING = 1e-4  # An `error_fn` may be this far below zero.
_NEARLY_ONE = 0.999
_SLICES = 64  # A batch is cut into at most this many, to estimate the variance of an `error_fn`.


@dataclass(frozen=True)
class Distance:
    """The errors of a slim model's outputs against the dense model's, over some samples.

    A NaN in the outputs makes the errors NaN.

    Attributes:
        error: The output error ‖slim − dense‖ / ‖dense‖ of the worst output, or the mean of the
            user's `error_fn`.
        signal_error: The largest error relative to how much the dense output varies over samples.
        bounded_error: What a tolerance bounds: `error`, or the signal error over `SIGNAL_SLACK` if
            that is larger and there is no `error_fn`.
        upper_bound: A confidence bound that the error is unlikely to exceed on new samples.
        effective_samples: The effective number of samples that the error comes from.
        worst_output: The name of the output with the largest signal error.
        graded_signal_error: The largest signal error that counts in the verdict. Some tasks are
            graded by their own measure alone, unless the error is not finite.
    """

    error: float = math.nan
    signal_error: float = math.nan
    bounded_error: float = math.nan
    upper_bound: float = math.nan
    effective_samples: float = math.inf
    worst_output: str = ""
    graded_signal_error: float = math.nan


class OutputError:
    """Accumulates the `Distance` between two models' outputs, batch by batch."""

    def __init__(
        self,
        schema: OutputSchema | None = None,
        error_fn: ErrorFn | None = None,
        pick: Pick = main_outputs,
        rounding: float = 0.0,
        last_digits: float = 2.0,
    ) -> None:
        """Start with no batches.

        Args:
            schema: The description of the outputs. Without one, they are of unknown meaning.
            error_fn: The user's distance, which replaces the output error.
            pick: Selects the tensors to compare from a model's output.
            rounding: A relative error that the signal error forgives.
            last_digits: The same as a multiple of the output dtype's epsilon. The larger counts.
        """
        self._rounding, self._last_digits = rounding, last_digits
        self.schema, self._error_fn, self._pick = schema or OutputSchema(), error_fn, pick
        self._sums: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self._error_fn_sums = ErrorSums()

    def add(self, slim: Any, dense: Any, batch: Any = None, *, by_slices: bool = False) -> None:
        """Take in all that the slim and the dense model return for one batch.

        `batch` supplies the padding masks. With `by_slices`, an `error_fn` is also called on slices
        of the batch, which shows its variance.
        """
        if self._error_fn is not None:
            self._add_error_fn(self._error_fn, slim, dense, by_slices=by_slices)
            if all(map(is_discrete, tensors(dense))):
                return
        slim_outputs = self._pick(slim)
        for name, y in self._pick(dense).items():
            if name not in slim_outputs or slim_outputs[name].shape != y.shape:
                self._sums[name].differing = math.inf
            elif y.numel():
                slim_rows, dense_rows = (
                    self.schema.to_rows(name, t.to(y.device), batch)
                    for t in (slim_outputs[name], y)
                )
                epsilon = 0.0 if is_discrete(y) else torch.finfo(y.dtype).eps
                noise = max(self._rounding, self._last_digits * epsilon)
                self._sums[name].add(
                    slim_rows.values, dense_rows, self.schema.describe(name), noise
                )

    def _add_error_fn(self, error_fn: ErrorFn, slim: Any, dense: Any, *, by_slices: bool) -> None:
        """Add the value of `error_fn` on one batch, weighted by its number of samples."""
        count = next((len(tensor) for tensor in tensors(dense) if tensor.dim()), 1)
        total = (count * _call_error_fn(error_fn, slim, dense), count)
        parts = [total]

        def weigh_slice(rows: Tensor) -> tuple[float, int]:
            outputs = _select_samples(slim, rows), _select_samples(dense, rows)
            return len(rows) * _call_error_fn(error_fn, *outputs), len(rows)

        if by_slices:
            with suppress(Exception):  # The function may need the whole batch.
                slices = torch.arange(count, device="cpu").tensor_split(min(count, _SLICES))
                parts = [weigh_slice(rows) for rows in slices]
        self._error_fn_sums.add_samples(
            torch.tensor(parts, dtype=torch.float64, device="cpu"), total
        )

    def distance(self, gather: Gather = lambda part: [part]) -> Distance:
        """Return the errors over all batches, of all the processes that `gather` reaches."""
        parts = gather((dict(self._sums), self._error_fn_sums))
        names = sorted({name for sums, _ in parts for name in sums})
        outputs = {n: reduce(ErrorSums.merge, (s[n] for s, _ in parts if n in s)) for n in names}
        signals = {
            name: sums.signal_error(self.schema.describe(name)) for name, sums in outputs.items()
        }
        worst = max(signals, key=lambda name: nan_last(signals[name]), default="")
        signal = signals.get(worst, 0.0)
        counted = (
            error
            for name, error in signals.items()
            if self.schema.task_of(name).graded_by_signal or not math.isfinite(error)
        )
        graded = max(counted, key=nan_last, default=0.0)
        if self._error_fn is not None:
            custom = reduce(ErrorSums.merge, (sums for _, sums in parts))
            mean = safe_ratio(custom.squared_error, custom.squared_norm)
            bound, samples = custom.upper_bound(), custom.effective_samples()
            return Distance(mean, signal, mean, bound, samples, worst, graded)
        top = max(outputs.values(), key=lambda sums: nan_last(sums.error), default=ErrorSums())
        bounded = max(top.error, signal / SIGNAL_SLACK, key=nan_last)
        ceiling = max((math.sqrt(sums.upper_bound()) for sums in outputs.values()), default=0.0)
        for name, sums in outputs.items():
            ceiling = max(
                ceiling, sums.signal_upper_bound(self.schema.describe(name)) / SIGNAL_SLACK
            )
        samples = top.effective_samples()
        if worst in outputs and outputs[worst].by_group:
            samples = outputs[worst].effective_samples(self.schema.describe(worst))
        return Distance(top.error, signal, bounded, ceiling, samples, worst, graded)


def output_error(run: Runner, batch: Any, expected: Any) -> float:
    """Run the model on `batch`, and return the relative error of its output from `expected`."""
    error = OutputError()
    error.add(run(batch), expected)
    return error.distance().error


def check_error_fn(error_fn: ErrorFn, output: Any) -> None:
    """Raise an `ArgumentError` if `error_fn` does not behave as a distance.

    It is tried on the dense model's `output` against itself, so that it fails before any work.
    """
    if _NEARLY_ONE < (error := _call_error_fn(error_fn, output, output)) < 2 - _NEARLY_ONE:
        raise ArgumentError(
            f"`error_fn` gives {error:.3g} for two equal outputs, as a similarity would. "
            "It must be a distance, which is smallest for equal outputs. Return one minus the "
            "similarity instead."
        )


def _select_samples(output: Any, rows: Tensor) -> Any:
    """Return a model's output with only the samples at the indices `rows` in each tensor."""
    return shaped_like(output, [y[rows] if y.dim() else y for y in tensors(output)])


def _call_error_fn(error_fn: ErrorFn, slim: Any, dense: Any) -> float:
    """Return the value of `error_fn`, and raise unless it is one non-negative number."""
    with Noise().active():
        value = error_fn(slim, dense)
    try:
        distance = float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        returned = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ArgumentError(f"`error_fn` must return one number, not {returned}.") from error
    if distance < -_ROUNDING:
        raise ArgumentError(
            f"`error_fn` returned {distance:.3g}. It must be a distance: 0 or more."
        )
    return distance
