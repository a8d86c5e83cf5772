"""Measure how far an ONNX file's outputs are from a model's, counting every output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.distance import SIGNAL_SLACK, Distance, ErrorFn, OutputError
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.outputs.tensors import is_discrete, logits_of
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.schema import OutputSchema
from tp_mtlasso.utils.trees import named_tensors

# The relative error that single precision causes when a whole network sums in another order.
_ROUNDING_TOLERANCE = 2e-6


class Difference:
    """The error between a file's outputs and a reference model's, accumulated batch by batch.

    If the model returns logits, its other floating-point outputs are measured separately, as
    auxiliary outputs. An `error_fn` replaces all other measures.
    """

    def __init__(
        self,
        run: Runner,
        first_batch: Any,
        task: TaskName | None = None,
        error_fn: ErrorFn | None = None,
    ) -> None:
        """Start with no batches, and infer what kind of outputs the reference has.

        Args:
            run: Calls the reference model.
            first_batch: A batch on which to infer the kind of outputs. It is not added.
            task: The kind of outputs, if the user has stated it.
            error_fn: The user's own measure of error, if any.
        """
        self._run, self._error_fn = run, error_fn
        self._schema = OutputSchema.of(run, first_batch, Padding(), task)
        self._main_error = OutputError(self._schema, error_fn, _main_outputs, _ROUNDING_TOLERANCE)
        self._auxiliary_error = OutputError(
            self._schema, None, _auxiliary_outputs, _ROUNDING_TOLERANCE
        )

    def add(self, actual: Any, expected: Any, batch: Any) -> None:
        """Add the error of the file's output `actual` against the reference's, on one batch."""
        self._schema = replace(
            self._schema, padding=self._schema.padding.with_masks_of(self._run, batch)
        )
        for error in (self._main_error, self._auxiliary_error):
            error.schema = self._schema
            error.add(actual, expected, batch)

    @property
    def distance(self) -> Distance:
        """The errors of the main outputs, over all batches that were added so far."""
        return self._main_error.distance()

    def faults(self, tolerance: float, *, signal: bool = True) -> Iterator[str]:
        """Yield a message for each way in which the accumulated errors exceed `tolerance`.

        With `signal=False`, the signal error of the main outputs is not checked.
        """
        main = self.distance
        if math.isnan(main.error):
            yield "The output error is NaN: the file or the reference returns NaN or infinity."
        elif main.error > tolerance:
            yield f"The output error, {main.error:.3g}, is above the tolerance of {tolerance:g}."
        elif signal and not main.bounded_error <= tolerance:
            yield (
                f"The signal error, {main.signal_error:.3g}, is above {SIGNAL_SLACK:g} times the "
                "tolerance: the outputs are close in size, but vary differently among the samples."
            )
        if self._error_fn is not None:
            return
        auxiliary = self._auxiliary_error.distance()
        if not auxiliary.bounded_error <= tolerance:
            yield (
                f"The outputs beside the logits are off by {auxiliary.bounded_error:.3g} "
                f"({auxiliary.worst_output})."
            )


def _main_outputs(output: Any) -> dict[str, Tensor]:
    """Return the tensors of a model's output by name, except for the auxiliary ones.

    Auxiliary outputs are the floating-point tensors that a model returns besides its logits.
    """
    auxiliary = _auxiliary_outputs(output)
    return {name: y for name, y in named_tensors(output) if name not in auxiliary}


def _auxiliary_outputs(output: Any) -> dict[str, Tensor]:
    """Return the floating-point outputs other than the logits, if the model returns logits."""
    named = named_tensors(output) if logits_of(output) is not None else ()
    return {name: y for name, y in named if name != "logits" and not is_discrete(y)}
