"""Checking an ONNX file against a model: outputs from ONNX Runtime, cost from the file."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn

from tp_mtlasso.data.parsing import BatchFn
from tp_mtlasso.data.reading import own_randomness
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError, DataError, FileError, first_line
from tp_mtlasso.export.onnx.difference import Difference
from tp_mtlasso.export.onnx.initializers import account, read_graph
from tp_mtlasso.export.onnx.inputs import batches
from tp_mtlasso.export.onnx.omitted import find_omitted
from tp_mtlasso.export.onnx.runtime import Runtime
from tp_mtlasso.export.onnx.usage import unused
from tp_mtlasso.model.calling import ForwardFn, device_of, evaluating
from tp_mtlasso.model.cost import Decayed, decayed_parameters, sum_of_squares
from tp_mtlasso.model.distance import ErrorFn
from tp_mtlasso.model.task import TaskName
from tp_mtlasso.utils.arguments import check_choice, check_functions
from tp_mtlasso.utils.files import PathLike, as_path
from tp_mtlasso.utils.process import full_precision

CostCheck = Literal["not_higher", "same"] | None


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify_onnx` found. It is true if the file passed."""

    path: Path
    output_error: float
    tolerance: float
    cost_before: float  # the reference's
    cost_after: float  # the file's; NaN if its weights cannot be accounted for
    unused: tuple[str, ...]  # parameters that reach no output, and count in neither cost
    reasons: tuple[str, ...]  # why it failed
    signal_error: float = math.nan

    @property
    def passed(self) -> bool:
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
            lines.append(f"  unused        {_some(self.unused)}")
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
    """Check that the file at `path` stands in for `reference`, in outputs and in cost.

    Args:
        reference: The exported model, or the dense one that it was pruned from.
        inputs: One batch (a tensor, an array, a tuple of arguments or a dict) or an iterable of
            batches. Labels and whatever else the file does not take are left out. The file fails
            if it lacks an entry of a dict that changes the reference's output, such as a mask.
        tolerance: The largest output error that passes. The signal error may be three times that.
        cost: The file's weight-decay cost must be `"not_higher"` than the reference's or the
            `"same"`, in both cases to within `cost_rtol`. `None` checks outputs alone.
        decayed: Which parameters count, as in `weight_decay_cost`.
        batch_fn: Picks the model's arguments from a batch.
        forward_fn: `forward_fn(model, batch)`, as it was given to `export_onnx`.
        error_fn: `error_fn(file_output, reference_output)`, in place of the output error.
        task: What the outputs are, if the reference does not show it.

    Raises:
        FileError: The file is missing, damaged or plainly that of another model.
        DataError: `inputs` is empty, holds NaN or is not what the reference takes.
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
    held = account(graph, model)
    with evaluating(model), full_precision(device_of(model)):
        data = batches(inputs, runtime.inputs, signature, batch_fn)
        with own_randomness("inputs", inputs, batch_fn):
            difference, batch, omitted = _compared(runtime, signature, data, task, error_fn)
        absent = {name: model.get_parameter(name).data for name in held.missing}
        idle = unused(absent, lambda: signature(batch))

    error, signal_error = difference.distance.error, difference.distance.signal_error
    lost = [name for name in held.missing if name not in idle]
    if lost and not held.squares and error > max(tolerance, 0.5):
        raise FileError(
            f"{path} is of another model: it has none of this {type(model).__name__}'s parameters, "
            f"and the output error is {error:.2g}. Check the path and the reference."
        )
    before = math.fsum(sum_of_squares(p) for name, p in counted.items() if name not in idle)
    after = math.fsum(squares for name, squares in held.squares.items() if name in counted)
    reasons = list(difference.faults(tolerance))
    if omitted:
        reasons.append(
            f"The file does not take {_some(omitted)}, which `inputs` holds and which changes the "
            "reference's output. Export it with an example that has every input."
        )
    if held.not_finite:
        reasons.insert(0, f"The file holds NaN or infinity in {_some(held.not_finite)}.")
    if unaccounted := list(_accounting_faults(lost, held.unknown)):
        after = math.nan
    if cost is not None:
        reasons += unaccounted or _cost_faults(before, after, cost, cost_rtol)
    return Verification(
        path, error, float(tolerance), before, after, tuple(idle), tuple(reasons), signal_error
    )


def _check_arguments(cost: CostCheck, **bounds: Any) -> None:
    if cost not in ("not_higher", "same", None):
        raise ArgumentError(f"`cost` must be 'not_higher', 'same' or None, not {cost!r}.")
    for name, bound in bounds.items():
        if not isinstance(bound, Real) or not 0 <= float(bound) < math.inf:
            raise ArgumentError(f"`{name}` must be a finite number, 0 or more, not {bound!r}.")


def _compared(
    runtime: Runtime,
    signature: Signature,
    data: Iterable[tuple[Any, Any]],
    task: TaskName | None,
    error_fn: ErrorFn | None,
) -> tuple[Difference, Any, list[str]]:
    """Return the difference over `data`, the last batch, and the inputs that the file lacks."""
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
        found = runtime.run(signature.inputs(batch), like=expected)
        difference = difference or Difference(signature.run, batch, task, error_fn)
        difference.add(found, expected, batch)
        omitted += list(find_omitted(signature, item, batch, omitted))
    if difference is None:
        raise DataError("`inputs` holds no samples. A generator can be read only once.")
    return difference, batch, omitted


def _accounting_faults(lost: list[str], unknown: list[str]) -> Iterator[str]:
    if lost:
        yield (
            f"The cost cannot be accounted for: the file lacks {_some(lost)}. Optimisers fold, "
            "merge and rename weights; use a file from `export_onnx`, or pass `cost=None`."
        )
    if unknown:
        yield (
            f"The cost cannot be accounted for: the reference has no parameter or buffer for the "
            f"file's {_some(unknown)}."
        )


def _cost_faults(before: float, after: float, cost: CostCheck, rtol: float) -> Iterator[str]:
    if not math.isfinite(before + after):
        yield "The cost of the file or of the reference is not finite."
    elif after > before * (1 + rtol) or (cost == "same" and after < before * (1 - rtol)):
        side = "above" if after > before else "below"
        yield f"The file's cost, {after:.7g}, is {side} the reference's, {before:.7g}."


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
