"""A second sweep, over the fully connected ReLU layers, that refits their in-weights."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.graph.layer import HiddenLayer, Supports, complement, removed_channels
from tp_mtlasso.graph.sites import Site, downstream
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.regression.in_weights import Pair, refit_pair
from tp_mtlasso.regression.least_squares import MOST_COLUMNS
from tp_mtlasso.regression.moments import Rows


def find_pairs(
    student: Student,
    calibration: Calibration,
    losing_inputs: Collection[nn.Module],
    refitted: list[Site],
    replaced: Collection[nn.Module],
) -> list[tuple[Site, Site]]:
    """The layers on either side of a narrowed ReLU, after which all refitted ones are such too.

    Any other has been fitted to make up for just those errors that new in-weights would change.
    """
    layers = student.layers if calibration.samples.validated else []
    plain = {
        layer: pair
        for layer in layers
        if (pair := _as_pair(layer, calibration, student.frozen)) is not None
        and pair[1].module in losing_inputs
        and not any(site.module in replaced for site in pair)
    }
    pairs: list[tuple[Site, Site]] = []
    unpaired = {site.module for site in refitted}
    for layer in reversed(_just_relu(plain, calibration.run, calibration.samples.probe)):
        first, second = (site.module for site in plain[layer])
        if not downstream(student.trace, [second]) & (unpaired - {second}):
            pairs.insert(0, plain[layer])
            unpaired -= {first, second}
    return pairs


def refit_pairs(
    pairs: list[tuple[Site, Site]], teacher: Teacher, calibration: Calibration, supports: Supports
) -> dict[str, float]:
    """Refit both layers of each pair, and return the share of the second's loss that is left."""
    # As one site, a pair has the first layer's inputs and the second's targets and weights.
    sites = [
        replace(first, name=second.name, rectified=second.rectified) for first, second in pairs
    ]
    targets = {site: second for site, (_, second) in zip(sites, pairs, strict=True)}
    removed, shares = removed_channels(supports), {}

    def kept(site: Site, *, inputs: bool) -> Tensor:
        count = site.adapter.matrix(site.module).shape[1 if inputs else 2]
        gone = (
            removed[site.name, inputs][1]
            if (site.name, inputs) in removed
            else torch.zeros(0, device="cpu")
        )
        return complement(gone.long(), count).to(site.adapter.weight(site.module).device)

    with collecting(calibration, sites, teacher, targets=targets) as collector:
        for site, (first, second) in zip(sites, pairs, strict=True):
            index = kept(first, inputs=True), kept(second, inputs=True), kept(second, inputs=False)
            if not all(rows := collector.all_rows(site)):
                continue
            fit, held_out = (
                Rows.joined([part.on_features(index[0]).on_outputs(index[2]) for part in parts])
                for parts in rows
            )
            pair, importance = _read(first, second, *index), collector.importance(second)[index[2]]
            pair, shares[second.name] = refit_pair(pair, fit, held_out, importance)
            _write(first, index[0], index[1], pair.in_weights, pair.in_bias)
            _write(second, index[1], index[2], pair.out_weights, pair.out_bias)
    return shares


def _as_pair(
    layer: HiddenLayer, calibration: Calibration, frozen: Collection[Tensor]
) -> tuple[Site, Site] | None:
    stops = [calibration.schedule.stops.get(port.module) for port in layer.ports]
    if len(stops) != 2 or stops[0] is None or stops[1] is None:
        return None
    first, second = stops[0].site, stops[1].site
    if not (first.rectified and _is_plain(first, frozen) and _is_plain(second, frozen)):
        return None
    shape = calibration.memory.shape(first)
    suits = shape.keeps_rows and shape.features <= min(MOST_COLUMNS, shape.rows / 2)
    return (first, second) if all(calibration.processes.gather(suits)) else None


def _is_plain(site: Site, frozen: Collection[Tensor]) -> bool:
    adapter = site.adapter
    bias = adapter.bias(site.module)
    free = bias is not None and bias not in frozen and adapter.weight(site.module) not in frozen
    alone = site.calls == 1 and site.norm is None and not site.residual and not site.routed
    return free and alone and adapter.channel_axis(site.module) == -1


def _just_relu(layers: Collection[HiddenLayer], run: Runner, probe: Any) -> list[HiddenLayer]:
    """Those whose consumer reads the producer's outputs through a ReLU and nothing else."""
    seen: dict[HiddenLayer, list[Tensor]] = {layer: [] for layer in layers}
    with tentatively(run.model):
        for layer, own in seen.items():
            made, read = (port.module for port in layer.ports)
            made.register_forward_hook(lambda _, __, y, own=own: own.append(y.relu()))
            read.register_forward_pre_hook(
                lambda _, *inputs, own=own: own.append(only_input(*inputs).clone()),
                with_kwargs=True,
            )
        if layers:
            run(probe)
    return [layer for layer, own in seen.items() if len(own) == 2 and torch.equal(*own)]


def _read(first: Site, second: Site, inputs: Tensor, neurons: Tensor, outputs: Tensor) -> Pair:
    parts = []
    for site, rows, columns in ((first, inputs, neurons), (second, neurons, outputs)):
        bias = site.adapter.bias(site.module)
        assert bias is not None
        parts += [site.matrix()[0][rows[:, None], columns], bias[columns]]
    return Pair(*parts)


def _write(site: Site, rows: Tensor, columns: Tensor, weights: Tensor, values: Tensor) -> None:
    matrix, bias = site.matrix().clone(), site.adapter.bias(site.module)
    assert bias is not None
    matrix[0][rows[:, None], columns] = weights
    site.adapter.set_matrix(site.module, matrix)
    assign(bias, bias.index_copy(0, columns, values))
