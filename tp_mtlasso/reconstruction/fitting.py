"""Posing one site's regression, and writing the answer back into the model."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.statistics import Collector
from tp_mtlasso.graph.layer import HiddenLayer, Port, Supports, complement
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.state import assign
from tp_mtlasso.regression.least_squares import Regression
from tp_mtlasso.regression.refit import Refit

Inputs = list[tuple[HiddenLayer, Port]]


def inputs_of(layers: Iterable[HiddenLayer]) -> dict[nn.Module, Inputs]:
    """The hidden layers that each consumer reads. After a concatenation there are several."""
    found = defaultdict(list)
    for layer in layers:
        for port in layer.consumers:
            found[port.module].append((layer, port))
    return found


def pose(
    collector: Collector, site: Site, frozen: Collection[Tensor], columns: Tensor | None = None
) -> Regression:
    """On the features `columns`, or on all."""
    if collector.samplings[site].pointwise:
        return collector.pointwise(site)
    moves = moves_bias(site, frozen)
    has_intercept = moves or site.norm is not None
    return collector.regression(site, columns, has_intercept=has_intercept, less_bias=not moves)


def columns_of(port: Port, regression: Regression) -> Tensor:
    """The features that each neuron owns."""
    return port.index_in_group.to(regression.prior.device) if regression.taps > 1 else port.columns


def kept_columns(regression: Regression, read: Inputs, supports: Supports) -> Tensor:
    """The features that are left once the layers with a known support have lost the rest."""
    gone = [
        columns_of(port, regression)[layer.dropped(supports[layer])].flatten()
        for layer, port in read
        if layer in supports
    ]
    none = torch.zeros(0, dtype=torch.long, device=regression.prior.device)
    return complement(torch.cat([none, *gone]), regression.prior.shape[1])


def write(site: Site, refit: Refit, frozen: Collection[Tensor]) -> None:
    site.adapter.set_matrix(site.module, refit.weights)
    if site.norm is not None and site.norm.running_mean is not None:
        # Not in β: in train mode the norm takes off the batch's mean, and β would be left over.
        assign(site.norm.running_mean, site.norm.running_mean - refit.intercept.flatten())
    elif moves_bias(site, frozen) and (bias := site.adapter.bias(site.module)) is not None:
        assign(bias, refit.intercept.flatten())


def moves_bias(site: Site, frozen: Collection[Tensor]) -> bool:
    bias = site.adapter.bias(site.module)
    return site.norm is None and bias is not None and bias not in frozen
