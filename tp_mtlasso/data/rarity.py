"""What the rarely used columns of a table, such as rare indicators, may hide from a sample."""

from typing import Any, NamedTuple

import torch

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.utils.trees import tensors, with_tensors


class RareCombinations(NamedTuple):
    """A batch of made-up rows that use two rare columns, and the share of inputs it stands for."""

    batch: Any
    share: float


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


def combine_rare_columns(batches: list[Any], processes: Processes) -> RareCombinations | None:
    """Return rows that each join the rare values of two real rows.

    A table can show each rare column often, and still lack most of their combinations. The result
    is None if the batches are not a table, or if such rows would be common enough to be held out.
    """
    if not is_table(batches, processes):
        return None
    table = torch.cat([tensors(batch)[0] for batch in batches])
    is_rare = table != table.median(0).values
    is_rare &= is_rare.sum(0) < TUNING.sparse_column_share * len(table)
    count = processes.sum(len(table))
    uses = processes.sum(is_rare.sum(0).double())
    # This many rows would use two rare columns if the columns were independent.
    expected = float(uses.sum().square() - uses.square().sum()) / (2 * count)
    if not 0 < expected < TUNING.ample_combined_rows:
        return None
    rows, *others = tensors(batches[0])
    if len(donors := is_rare.any(1).nonzero()[:, 0]):
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randint(len(donors), (2, len(rows)), generator=generator, device="cpu")
        first, second = donors[drawn]
        rows = table[first].where(is_rare[first], table[second])
    # The columns may exclude each other, as those of a one-hot code do.
    plausible = processes.sum(int((is_rare.sum(1) > 1).sum())) + TUNING.max_unseen_rows
    batch = with_tensors(batches[0], [rows, *others])
    return RareCombinations(batch, min(expected, plausible) / count)
