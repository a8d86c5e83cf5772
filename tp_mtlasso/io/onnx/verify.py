"""Check an ONNX file against a model, in its outputs and in its weight-decay cost.

The outputs come from running the file in ONNX Runtime, and the cost from the weights in the file.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn

from tp_mtlasso.data.parsing import BatchFn
from tp_mtlasso.data.reading import private_random_state
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError, DataError, FileError, first_line
from tp_mtlasso.io.onnx.difference import Difference
from tp_mtlasso.io.onnx.initializers import match_initializers, read_graph
from tp_mtlasso.io.onnx.inputs import read_check_batches
from tp_mtlasso.io.onnx.omitted import find_omitted
from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.io.onnx.usage import find_unused_parameters
from tp_mtlasso.model.calling import ForwardFn, device_of, inference_state
from tp_mtlasso.model.comparison.distance import ErrorFn
from tp_mtlasso.model.cost import Decayed, decayed_parameters, sum_of_squares
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.utils.arguments import check_choice, check_functions
from tp_mtlasso.utils.files import PathLike, as_path
from tp_mtlasso.utils.process import full_precision

CostCheck = Literal["not_higher", "same"] | None

# A file that has none of the reference's parameters, and a larger output error than this, is taken
# to belong to another model.
_OTHER_MODEL_ERROR = 0.5
_NAMES_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify_onnx`, which is true in a condition if the file passed.

    Printing it shows the errors, the costs and the reasons for any failure.

    Attributes:
        path: The file that was checked.
        output_error: The error of the file's outputs relative to the reference's, or the mean of
            `error_fn` if one was given.
        tolerance: The largest output error that passes.
        cost_before: The weight-decay cost of the reference.
        cost_after: The weight-decay cost of the file. It is NaN if the file's weights cannot be
            matched with the reference's parameters.
        unused: The names of the reference's parameters that affect no output. They are not in the
            file, and count in neither cost.
        reasons: One message for each check that failed. It is empty if the file passed.
        signal_error: The error relative to how much the reference's outputs vary among the samples.
    """

    path: Path
    output_error: float
    tolerance: float
    cost_before: float
    cost_after: float
    unused: tuple[str, ...]
    reasons: tuple[str, ...]
    signal_error: float = math.nan

    @property
    def passed(self) -> bool:
        """Whether the file passed every check."""
        return not self.reasons

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [
            f"{self.path}: {'passed' if self.passed else 'FAILED'}",
            f"  output error  {self.output_error:.3g} (tolerance {self.tolerance:g})",
            f"  signal error  {self.signal_error:.3g}",
            f"  cost          {self.cost_before:.7g} in the reference, "
            + ("unknown" if math.isnan(self.cost_after) else f"{self.cost_after:.7g}")
            + " in the file",
        ]
        if self.unused:
            lines.append(f"  unused        {_abbreviate(self.unused)}")
        return "\n".join([*lines, *(f"  - {reason}" for reason in self.reasons)])


def verify_onnx(
    path: PathLike,
    reference: nn.Module,
    inputs: Any,
    *,
    tolerance: float,
    cost: CostCheck = "not_higher",
    cost_rtol: float = 1e-6,
    decayed: Decayed = "all",
    batch_fn: BatchFn | None = None,
    forward_fn: ForwardFn | None = None,
    error_fn: ErrorFn | None = None,
    task: TaskName | None = None,
) -> Verification:
    """Check that an ONNX file matches a model in its outputs and in its weight-decay cost.

    The file runs in ONNX Runtime on the CPU, and the reference runs in eval mode. A check that
    fails does not raise an error: test the result, as in `assert verify_onnx(...)`.

    Args:
        path: The ONNX file.
        reference: The model that was exported, or the dense model that it was pruned from.
        inputs: One batch (a tensor, an array, a tuple of arguments or a dict) or an iterable of
            batches. Labels and anything else that the file does not take are left out. The file
            fails if a batch is a dict with an entry, such as a mask, that changes the reference's
            output and that the file does not take.
        tolerance: The largest output error that passes. The signal error may be three times as
            large.
        cost: `"not_higher"` requires that the file's weight-decay cost is not above the
            reference's, and `"same"` that the two are equal. `None` checks only the outputs, which
            suits a file from another exporter.
        cost_rtol: The relative tolerance of the comparison of costs.
        decayed: Which parameters count in the cost, as in `weight_decay_cost`.
        batch_fn: `batch_fn(batch)` returns the model's arguments from a batch of `inputs`.
        forward_fn: `forward_fn(model, batch)` calls the model. Pass the one that `export_onnx` was
            given.
        error_fn: `error_fn(file_output, reference_output)` returns an error to use in place of the
            output error.
        task: What kind of outputs the model has. By default this is inferred from the reference.

    Returns:
        A `Verification` with the errors, the costs and the reasons for any failure. It is true if
            the file passed.

    Raises:
        ArgumentError: An argument has the wrong type or an invalid value.
        FileError: The file is missing, is damaged, or clearly belongs to another model.
        DataError: `inputs` is empty, contains NaN, or is not what the reference takes.
    """
    path = as_path(path)
    signature = Signature.of(reference, forward_fn, "reference")
    _check_arguments(cost, tolerance=tolerance, cost_rtol=cost_rtol)
    check_choice("task", task, (*get_args(TaskName), None))
    check_functions(batch_fn=batch_fn, forward_fn=forward_fn, error_fn=error_fn)
    model = signature.model
    counted = decayed_parameters(model, decayed)
    graph = read_graph(path)
    runtime = Runtime(path)
    weights = match_initializers(graph, model)
    with inference_state(model), full_precision(device_of(model)):
        data = read_check_batches(inputs, runtime.inputs, signature, batch_fn)
        with private_random_state("inputs", inputs, batch_fn):
            difference, batch, omitted = _compare_outputs(runtime, signature, data, task, error_fn)
        absent = {name: model.get_parameter(name).data for name in weights.missing}
        unused_names = find_unused_parameters(absent, lambda: signature(batch))

    error, signal_error = difference.distance.error, difference.distance.signal_error
    needed_but_missing = [name for name in weights.missing if name not in unused_names]
    if needed_but_missing and not weights.squares and error > max(tolerance, _OTHER_MODEL_ERROR):
        raise FileError(
            f"{path} is of another model: it has none of this {type(model).__name__}'s parameters, "
            f"and the output error is {error:.2g}. Check the path and the reference."
        )
    before = math.fsum(sum_of_squares(p) for name, p in counted.items() if name not in unused_names)
    after = math.fsum(squares for name, squares in weights.squares.items() if name in counted)
    reasons = list(difference.faults(tolerance))
    if omitted:
        reasons.append(
            f"The file does not take {_abbreviate(omitted)}, which `inputs` holds and which "
            "changes the reference's output. Export it with an example that has every input."
        )
    if weights.not_finite:
        reasons.insert(0, f"The file holds NaN or infinity in {_abbreviate(weights.not_finite)}.")
    if unaccounted := list(_find_accounting_failures(needed_but_missing, weights.unknown)):
        after = math.nan
    if cost is not None:
        reasons += unaccounted or _find_cost_failures(before, after, cost, cost_rtol)
    return Verification(
        path,
        error,
        float(tolerance),
        before,
        after,
        tuple(unused_names),
        tuple(reasons),
        signal_error,
    )


def _check_arguments(cost: CostCheck, **bounds: Any) -> None:
    """Raise `ArgumentError` unless `cost` is valid and each of `bounds` is a finite number ≥ 0."""
    if cost not in ("not_higher", "same", None):
        raise ArgumentError(f"`cost` must be 'not_higher', 'same' or None, not {cost!r}.")
    for name, bound in bounds.items():
        if not isinstance(bound, Real) or not 0 <= float(bound) < math.inf:
            raise ArgumentError(f"`{name}` must be a finite number, 0 or more, not {bound!r}.")


def _compare_outputs(
    runtime: Runtime,
    signature: Signature,
    data: Iterable[tuple[Any, Any]],
    task: TaskName | None,
    error_fn: ErrorFn | None,
) -> tuple[Difference, Any, list[str]]:
    """Run the file and the reference model on every batch, and compare their outputs.

    Args:
        data: Pairs of a batch as the file takes it and the user's item that it came from.

    Returns:
        The difference over all batches, the last batch, and the names of the inputs that change the
            reference's output but that the file does not take.
    """
    difference = batch = None
    omitted: list[str] = []
    for index, (batch, item) in enumerate(data):
        try:
            expected = signature(batch)
        except Exception as cause:
            raise DataError(
                f"The reference fails on batch {index} of `inputs` ({first_line(cause)}). The "
                f"file takes ({', '.join(map(str, runtime.inputs))}): check that the data fits "
                "and that the file is this model's, or pass a `batch_fn` or `forward_fn`."
            ) from cause
        actual = runtime.run(signature.inputs(batch), like=expected)
        difference = difference or Difference(signature.run, batch, task, error_fn)
        difference.add(actual, expected, batch)
        omitted += list(find_omitted(signature, item, batch, omitted))
    if difference is None:
        raise DataError("`inputs` holds no samples. A generator can be read only once.")
    return difference, batch, omitted


def _find_accounting_failures(missing: list[str], unknown: list[str]) -> Iterator[str]:
    """Yield a message for each reason why the file's weight-decay cost cannot be computed.

    Args:
        missing: The parameters that the reference needs and the file lacks.
        unknown: The weights in the file that the reference lacks.
    """
    if missing:
        yield (
            f"The cost cannot be accounted for: the file lacks {_abbreviate(missing)}. "
            "Optimisers fold, merge and rename weights; use a file from `export_onnx`, or pass "
            "`cost=None`."
        )
    if unknown:
        yield (
            f"The cost cannot be accounted for: the reference has no parameter or buffer for the "
            f"file's {_abbreviate(unknown)}."
        )


def _find_cost_failures(before: float, after: float, cost: CostCheck, rtol: float) -> Iterator[str]:
    """Yield a message if the file's weight-decay cost fails the check that `cost` names.

    `before` is the reference's cost, and `after` is the file's.
    """
    if not math.isfinite(before + after):
        yield "The cost of the file or of the reference is not finite."
    elif after > before * (1 + rtol) or (cost == "same" and after < before * (1 - rtol)):
        side = "above" if after > before else "below"
        yield f"The file's cost, {after:.7g}, is {side} the reference's, {before:.7g}."


def _abbreviate(names: Sequence[str]) -> str:
    """Return the first few names, joined by commas for a message, and a count of the others."""
    hidden = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
