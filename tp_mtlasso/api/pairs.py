"""Checks and reporting for `refit` and `recover`, which take separate slim and dense models."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.report.warnings import NOTHING_TO_PRUNE
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.errors import ArgumentError, ModelError
from tp_mtlasso.model.calling import Runner, device_of, result_or_error
from tp_mtlasso.model.checks import check_model, run_and_check
from tp_mtlasso.model.cost import decayed_set, weight_decay_cost
from tp_mtlasso.model.outputs.tensors import main_outputs
from tp_mtlasso.structure.balance.layers import balance
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.graph.structure import Scope, find_structure


def check_pair(model: nn.Module, dense: nn.Module) -> None:
    """Raise unless both models are supported, share no parameters and are on the same device."""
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
    """Raise `ModelError` unless `slim` runs on `example` and gives `dense`'s output shapes."""
    expected = run_and_check(dense, example)
    if isinstance(actual := result_or_error(lambda: slim(example)), Exception):
        raise ModelError(
            f"The model no longer runs after the cut ({type(actual).__name__}: {actual}). "
            "First update the attributes that hold a width, such as `num_heads`, or put the "
            "layer in the pruner's `ignored_layers`."
        ) from actual
    slim_shapes, dense_shapes = (
        [tuple(y.shape) for y in main_outputs(o).values()] for o in (actual, expected)
    )
    if slim_shapes != dense_shapes:
        raise ModelError(
            f"The pruner has cut the model's outputs, from {dense_shapes} to {slim_shapes}. "
            "Start again with the last layer in its `ignored_layers`."
        )


def add_dense_figures(
    report: PruningReport,
    dense: Runner,
    frozen: Collection[Tensor],
    scope: Scope,
    example: Any,
    probe: Any,
) -> PruningReport:
    """Return `report` with the dense model's MACs, parameter count and rebalanced cost.

    The pipeline has analysed only the slim model, so its "before" figures describe that one. This
    function rebalances the dense model in place, and the caller must undo that.

    Args:
        frozen: The dense model's parameters that must not be rescaled.
        example: The example inputs, on which the model is traced.
        probe: A few samples for the experiments that find the model's hidden layers.
    """
    structure = find_structure(dense, example, probe, scope)
    macs = Sizes.of(structure.trace, [], count_samples(example)).macs
    balance(structure.layers, decayed_set(dense.model, scope.decayed), frozen)
    return replace(
        report,
        cost_balanced=weight_decay_cost(dense.model, decayed=scope.decayed),
        macs_before=round(macs.total),
        params_before=sum(parameter.numel() for parameter in dense.model.parameters()),
    )


def drop_nothing_to_prune_warning(report: PruningReport) -> tuple[str, ...]:
    """Return the report's warnings, except the one that the model has nothing to prune.

    That warning does not apply to `refit` and `recover`, which cut nothing themselves.
    """
    return tuple(warning for warning in report.warnings if not warning.startswith(NOTHING_TO_PRUNE))
