"""A slim model that someone else has cut, beside a dense one of its own."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.balance.layers import balance
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.errors import ArgumentError, ModelError
from tp_mtlasso.graph.structure import Scope, find_structure
from tp_mtlasso.model.calling import Runner, device_of, result_or_error
from tp_mtlasso.model.checks import check_model, checked_run
from tp_mtlasso.model.cost import decayed_set, weight_decay_cost
from tp_mtlasso.model.outputs import main_outputs
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.report.warnings import NOTHING_TO_PRUNE
from tp_mtlasso.size.counts import Sizes


def check_pair(model: nn.Module, dense: nn.Module) -> None:
    check_model(model)
    check_model(dense)
    if set(model.parameters()) & set(dense.parameters()):
        raise ArgumentError(
            "`dense` is the pruner's model, or shares parameters with it. Take "
            "`dense = copy.deepcopy(model)` before `pruner.step()`."
        )
    if device_of(dense) != device_of(model):
        raise ArgumentError(
            f"`dense` is on {device_of(dense)} and the pruner's model on {device_of(model)}. "
            f"Pass `dense.to('{device_of(model)}')`."
        )


def check_outputs(slim: Runner, dense: Runner, example: Any) -> None:
    expected = checked_run(dense, example)
    if isinstance(found := result_or_error(lambda: slim(example)), Exception):
        raise ModelError(
            f"The model no longer runs after the cut ({type(found).__name__}: {found}). Update "
            "the attributes that hold a width, such as `num_heads`, first, or put the "
            "layer in the pruner's `ignored_layers`."
        ) from found
    ours, theirs = ([tuple(y.shape) for y in main_outputs(o).values()] for o in (found, expected))
    if ours != theirs:
        raise ModelError(
            f"The pruner has cut the model's outputs, from {theirs} to {ours}. Start again with "
            "the last layer in its `ignored_layers`."
        )


def about_dense(
    report: PruningReport,
    dense: Runner,
    frozen: Collection[Tensor],
    scope: Scope,
    example: Any,
    probe: Any,
) -> PruningReport:
    """This rebalances the dense model, which the caller undoes."""
    structure = find_structure(dense, example, probe, scope)
    macs = Sizes.of(structure.trace, [], count_of(example)).macs
    balance(structure.layers, decayed_set(dense.model, scope.decayed), frozen)
    return replace(
        report,
        cost_balanced=weight_decay_cost(dense.model, decayed=scope.decayed),
        macs_before=round(macs.total),
        params_before=sum(parameter.numel() for parameter in dense.model.parameters()),
    )


def without_nothing_to_prune(report: PruningReport) -> tuple[str, ...]:
    """Its warnings. A model without hidden layers that we would cut is no cause for one here."""
    return tuple(warning for warning in report.warnings if not warning.startswith(NOTHING_TO_PRUNE))
