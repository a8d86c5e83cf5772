"""A second pass that refits the weights going into narrowed, fully connected ReLU layers.

The first pass treats a hidden layer's activations as fixed. This one fits the layers before and
after the ReLU together.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.numerics.regression.in_weights import Pair, refit_pair
from tp_mtlasso.numerics.regression.moments import RegressionRows
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.structure.graph.layer import HiddenLayer, Supports, complement, removed_channels
from tp_mtlasso.structure.graph.sites import Site, find_downstream


def find_pairs(
    student: Student,
    calibration: Calibration,
    losing_inputs: Collection[nn.Module],
    refitted: list[Site],
    replaced: Collection[nn.Module],
) -> list[tuple[Site, Site]]:
    """Return the (first, second) layers of each Linear-ReLU-Linear whose joint refit is safe.

    The ReLU must have been narrowed, and every refitted layer after it must be in such a pair too.
    Any other later layer has been fitted to make up for the very errors that new in-weights would
    change. There are no pairs without held-out samples.

    Args:
        losing_inputs: The modules whose inputs are cut.
        refitted: The layers that the first pass refitted.
        replaced: The modules that will be factorised or removed.
    """
    layers = student.layers if calibration.samples.validated else []
    eligible = {
        layer: pair
        for layer in layers
        if (pair := _find_sites_around(layer, calibration, student.frozen)) is not None
        and pair[1].module in losing_inputs
        and not any(site.module in replaced for site in pair)
    }
    pairs: list[tuple[Site, Site]] = []
    unpaired = {site.module for site in refitted}
    for layer in reversed(_select_relu_only(eligible, calibration.run, calibration.samples.probe)):
        first, second = (site.module for site in eligible[layer])
        if not find_downstream(student.trace, [second]) & (unpaired - {second}):
            pairs.insert(0, eligible[layer])
            unpaired -= {first, second}
    return pairs


def refit_pairs(
    pairs: list[tuple[Site, Site]], teacher: Teacher, calibration: Calibration, supports: Supports
) -> dict[str, float]:
    """Refit both layers of each Linear-ReLU-Linear pair in place, on the kept neurons.

    Returns:
        The held-out loss after the refit as a fraction of that before, by the name of each pair's
        second layer.
    """
    # The collector sees each pair as one layer, with the first layer's inputs and with the second
    # layer's targets and sample weights.
    sites = [
        replace(first, name=second.name, rectified=second.rectified) for first, second in pairs
    ]
    targets = {site: second for site, (_, second) in zip(sites, pairs, strict=True)}
    removed = removed_channels(supports)
    loss_ratios = {}

    def kept_channels(site: Site, *, inputs: bool) -> Tensor:
        """Return the indices of the layer's kept input channels, or else output channels."""
        count = site.adapter.matrix(site.module).shape[1 if inputs else 2]
        dropped = (
            removed[site.name, inputs][1]
            if (site.name, inputs) in removed
            else torch.zeros(0, device="cpu")
        )
        return complement(dropped.long(), count).to(site.adapter.weight(site.module).device)

    with collecting(calibration, sites, teacher, targets=targets) as collector:
        for site, (first, second) in zip(sites, pairs, strict=True):
            index = (
                kept_channels(first, inputs=True),
                kept_channels(second, inputs=True),
                kept_channels(second, inputs=False),
            )
            if not all(rows := collector.all_rows(site)):
                continue
            fit, held_out = (
                RegressionRows.concatenate(
                    [part.on_features(index[0]).on_outputs(index[2]) for part in parts]
                )
                for parts in rows
            )
            pair, importance = (
                _read_pair(first, second, *index),
                collector.output_weights(second)[index[2]],
            )
            pair, loss_ratios[second.name] = refit_pair(pair, fit, held_out, importance)
            _write_submatrix(first, index[0], index[1], pair.in_weights, pair.in_bias)
            _write_submatrix(second, index[1], index[2], pair.out_weights, pair.out_bias)
    return loss_ratios


def _find_sites_around(
    layer: HiddenLayer, calibration: Calibration, frozen: Collection[Tensor]
) -> tuple[Site, Site] | None:
    """Return the two linear layers around the ReLU `layer`, or None if they cannot be a pair.

    Both must be plain linear layers, and the first needs few enough inputs and enough stored rows.
    """
    stops = [calibration.schedule.stops.get(port.module) for port in layer.ports]
    if len(stops) != 2 or stops[0] is None or stops[1] is None:
        return None
    first, second = stops[0].site, stops[1].site
    if not (
        first.rectified and _is_plain_linear(first, frozen) and _is_plain_linear(second, frozen)
    ):
        return None
    shape = calibration.memory.regression_shape(first)
    is_affordable = shape.keeps_rows and shape.features <= min(
        TUNING.max_selection_features, shape.rows / 2
    )
    return (first, second) if all(calibration.processes.gather(is_affordable)) else None


def _is_plain_linear(site: Site, frozen: Collection[Tensor]) -> bool:
    """Return whether `site` is an unfrozen, fully connected layer with a bias.

    It must also be called just once, have no norm or residual addition after it, and not be a
    routed expert.
    """
    adapter = site.adapter
    bias = adapter.bias(site.module)
    is_unfrozen = (
        bias is not None and bias not in frozen and adapter.weight(site.module) not in frozen
    )
    is_standalone = site.calls == 1 and site.norm is None and not site.residual and not site.routed
    return is_unfrozen and is_standalone and adapter.is_plain_product


def _select_relu_only(
    layers: Collection[HiddenLayer], run: Runner, probe: Any
) -> list[HiddenLayer]:
    """Return the `layers` whose consumer's input is exactly the ReLU of the producer's output.

    This is tested by running the model on `probe`.
    """
    seen: dict[HiddenLayer, list[Tensor]] = {layer: [] for layer in layers}
    with tentatively(run.model):
        for layer, activations in seen.items():
            producer, consumer = (port.module for port in layer.ports)
            producer.register_forward_hook(
                lambda _, __, y, activations=activations: activations.append(y.relu())
            )
            consumer.register_forward_pre_hook(
                lambda _, *inputs, activations=activations: activations.append(
                    only_input(*inputs).clone()
                ),
                with_kwargs=True,
            )
        if layers:
            run(probe)
    return [
        layer
        for layer, activations in seen.items()
        if len(activations) == 2 and torch.equal(*activations)
    ]


def _read_pair(first: Site, second: Site, inputs: Tensor, neurons: Tensor, outputs: Tensor) -> Pair:
    """Return both layers' weights and biases, indexed by the kept inputs, neurons and outputs."""
    parts = []
    for site, rows, columns in ((first, inputs, neurons), (second, neurons, outputs)):
        bias = site.adapter.bias(site.module)
        assert bias is not None
        parts += [site.matrix()[0][rows[:, None], columns], bias[columns]]
    return Pair(*parts)


def _write_submatrix(
    site: Site, rows: Tensor, columns: Tensor, weights: Tensor, bias_values: Tensor
) -> None:
    """Set the layer's weights from inputs `rows` to outputs `columns`, and those biases."""
    matrix, bias = site.matrix().clone(), site.adapter.bias(site.module)
    assert bias is not None
    matrix[0][rows[:, None], columns] = weights
    site.adapter.set_matrix(site.module, matrix)
    assign(bias, bias.index_copy(0, columns, bias_values))
