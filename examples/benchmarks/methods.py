"""The pruners that are compared, each at a given share of the MACs."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch_pruning as tp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tp_mtlasso as mtl
from examples.benchmarks.cases import Case

ROUND_TO = 8
BISECTIONS = 7
TAYLOR_BATCHES = 8


def flops(model: nn.Module, case: Case) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(**case.example)
    return counter.get_total_flops()


def lasso(case: Case, macs: float, **keywords: bool) -> nn.Module:
    slim = copy.deepcopy(case.model)
    mtl.MultiTaskLassoPruner(
        slim,
        case.example,
        calibration=case.calibration,
        target_macs=macs,
        round_to=ROUND_TO,
        prune_num_heads=bool(case.heads),
        **keywords,
    ).step()
    return slim


def stock(case: Case, macs: float, *, taylor: bool) -> nn.Module:
    """Torch-Pruning's own pruner, at the least uniform ratio that meets the budget."""
    low, high, budget = 0.0, 1.0, macs * flops(case.model, case)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        fits = flops(_cut(case, middle, taylor=False), case) <= budget
        low, high = (low, middle) if fits else (middle, high)
    return _cut(case, high, taylor=taylor)


def _cut(case: Case, ratio: float, *, taylor: bool) -> nn.Module:
    model, outputs, heads = copy.deepcopy((case.model, case.outputs, case.heads))
    criteria = tp.importance
    pruner = tp.pruner.BasePruner(
        model,
        case.example,
        criteria.GroupTaylorImportance() if taylor else criteria.GroupMagnitudeImportance(),
        pruning_ratio=ratio,
        ignored_layers=outputs,
        round_to=ROUND_TO,
        forward_fn=lambda model, batch: model(**batch),
        num_heads=heads,
        prune_num_heads=bool(heads),
        prune_head_dims=False,
        head_pruning_ratio=ratio,
    )
    for batch in case.calibration[:: -len(case.calibration) // TAYLOR_BATCHES] if taylor else ():
        case.loss(model(**batch)).backward()
    pruner.step()
    model.zero_grad()
    return model


METHODS: dict[str, Callable[[Case, float], nn.Module]] = {
    "magnitude": partial(stock, taylor=False),
    "Taylor": partial(stock, taylor=True),
    "tp-mtlasso": lasso,
    "tp-mtlasso, all cuts": partial(lasso, factorize=True, prune_blocks=True),
}
