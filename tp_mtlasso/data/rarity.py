"""Measuring how much of a table's variance lies in rarely used columns, such as rare indicators."""

from typing import Any

import torch

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.utils.trees import tensors


def is_table(batches: list[Any], processes: Processes) -> bool:
    """Return whether every batch starts with a float matrix of one width, in all processes."""
    first_tensors = (tensors(batch)[0] for batch in batches)
    kinds = set(
        processes.gather_lists(
            [(x.is_floating_point(), x.dim(), x.shape[1:]) for x in first_tensors]
        )
    )
    return len(kinds) == 1 and kinds.pop()[:2] == (True, 2)


def rare_share(batches: list[Any], processes: Processes) -> float:
    """Return the share of a table's variance that is in columns which only a few samples use.

    By the Good-Turing argument, about as much again is in columns that the data does not show at
    all. The result is zero if the batches are not a table.
    """
    if not is_table(batches, processes):
        return 0.0
    tables = [tensors(batch)[0] for batch in batches]
    mean = processes.sum(sum(x.double().sum(0) for x in tables))
    mean /= processes.sum(sum(map(len, tables)))
    second, fourth = (
        processes.sum(sum((x - mean).pow(power).sum(0) for x in tables)) for power in (2, 4)
    )
    # The ratio second² / fourth is the effective number of samples behind a column's variance.
    rare_variances = torch.where(second.square() < TUNING.rare_column_samples * fourth, second, 0)
    return float((rare_variances.sum() / second.sum()).nan_to_num(0))
