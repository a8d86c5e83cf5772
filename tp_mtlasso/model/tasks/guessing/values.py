"""What the values of an output, as rows × columns, suggest about its task."""

from torch import Tensor

from tp_mtlasso.model.outputs.description import OutputRows, TaskName
from tp_mtlasso.model.outputs.tensors import zero_masked_entries
from tp_mtlasso.model.outputs.tuning import TUNING as COLUMNS
from tp_mtlasso.model.tasks.guessing.tuning import TUNING


def subsample_rows(rows: OutputRows) -> Tensor:
    """Return a few evenly spaced rows in double precision, with zeros for masked entries."""
    return zero_masked_entries(rows.values[:: len(rows.values) // TUNING.max_rows + 1].double())


def guess_task_from_values(rows: Tensor) -> TaskName | None:
    """Return "regression" or "classes" if the columns' statistics suggest one, or else None."""
    if len(rows) < TUNING.min_rows:
        return None
    stds = rows.std(0)
    has_offset = rows.shape[1] <= COLUMNS.few_columns and (rows.mean(0).abs() > 10 * stds).any()
    if has_offset or has_unlike_scales(rows, TUNING.likely_units_ratio):
        return "regression"
    # The gradient of a cross-entropy sums to zero over the classes, so training does not change
    # the sum of the logits.
    has_steady_sum = rows.sum(1).var() < 0.1 * stds.square().sum()
    return "classes" if has_steady_sum and stds.mean() > 1 else None


def has_unlike_scales(rows: Tensor, factor: float) -> bool:
    """Return whether there are few columns, whose standard deviations differ by over `factor`."""
    is_narrow = len(rows) > 2 and rows.shape[1] <= COLUMNS.few_columns
    return is_narrow and bool(rows.std(0).max() > factor * rows.std(0).min())


def is_near_one(values: Tensor) -> bool:
    """Return whether all `values` are within 0.01 of one."""
    return bool(((values - 1).abs() < 1e-2).all())
