"""How much of a table lies in columns that hardly any sample uses, as rare indicators do."""

from typing import Any

import torch

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.utils.trees import tensors

_FEW = 4  # effective samples


def is_table(batches: list[Any], processes: Processes) -> bool:
    firsts = (tensors(batch)[0] for batch in batches)
    kinds = set(processes.chain([(x.is_floating_point(), x.dim(), x.shape[1:]) for x in firsts]))
    return len(kinds) == 1 and kinds.pop()[:2] == (True, 2)


def rare_share(batches: list[Any], processes: Processes) -> float:
    """Of the variance. As Good and Turing argue, about as much is in columns not seen at all."""
    if not is_table(batches, processes):
        return 0.0
    tables = [tensors(batch)[0] for batch in batches]
    mean = processes.sum(sum(x.double().sum(0) for x in tables))
    mean /= processes.sum(sum(map(len, tables)))
    second, fourth = (
        processes.sum(sum((x - mean).pow(power).sum(0) for x in tables)) for power in (2, 4)
    )
    rare = torch.where(second.square() < _FEW * fourth, second, 0)
    return float((rare.sum() / second.sum()).nan_to_num(0))
