"""Setting up one linear or convolutional layer's regression, and writing back its solution."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.statistics import Collector
from tp_mtlasso.model.state import assign
from tp_mtlasso.numerics.regression.least_squares import Regression
from tp_mtlasso.numerics.regression.refit import Refit
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Supports, complement
from tp_mtlasso.structure.graph.sites import Site

# The hidden layers that one module reads, each with its port: its channels in that module.
Inputs = list[tuple[HiddenLayer, Port]]


def find_layer_inputs(layers: Iterable[HiddenLayer]) -> dict[nn.Module, Inputs]:
    """Map each module that reads any of `layers` to those hidden layers and their ports.

    A module that follows a concatenation reads several hidden layers.
    """
    inputs = defaultdict(list)
    for layer in layers:
        for port in layer.consumers:
            inputs[port.module].append((layer, port))
    return inputs


def build_regression(
    collector: Collector, site: Site, frozen: Collection[Tensor], columns: Tensor | None = None
) -> Regression:
    """Gather the statistics of the layer `site`, and return the regression that refits it.

    Args:
        collector: Runs the calibration data up to the layer.
        site: The linear or convolutional layer.
        frozen: The parameters that must not change. A frozen bias is not fitted.
        columns: The indices of the input features to use, or None for all.
    """
    if collector.samplings[site].pointwise:
        return collector.collect_pointwise(site)
    fits_bias = moves_bias(site, frozen)
    has_intercept = fits_bias or site.norm is not None
    return collector.collect_regression(
        site, columns, has_intercept=has_intercept, subtract_bias=not fits_bias
    )


def columns_of(port: Port, regression: Regression) -> Tensor:
    """Return the indices of each neuron's features in `regression`, as neurons × features."""
    return port.index_in_group.to(regression.prior.device) if regression.taps > 1 else port.columns


def kept_columns(regression: Regression, inputs: Inputs, supports: Supports) -> Tensor:
    """Return the indices of the regression's features that do not belong to a dropped neuron.

    `inputs` lists the hidden layers that the regression reads. One that is not in `supports` has
    not been chosen yet, and keeps all its features.
    """
    dropped = [
        columns_of(port, regression)[layer.dropped(supports[layer])].flatten()
        for layer, port in inputs
        if layer in supports
    ]
    return columns_except(regression, dropped)


def columns_except(regression: Regression, dropped: list[Tensor]) -> Tensor:
    """Return the indices of the regression's features that are in none of the `dropped` lists."""
    empty = torch.zeros(0, dtype=torch.long, device=regression.prior.device)
    return complement(torch.cat([empty, *dropped]), regression.prior.shape[1])


def write_refit(site: Site, refit: Refit, frozen: Collection[Tensor]) -> None:
    """Write the refitted weights and intercept into the layer `site`.

    The intercept goes into the running mean of a following BatchNorm if there is one, and otherwise
    into the layer's bias unless that is frozen.
    """
    site.adapter.set_matrix(site.module, refit.weights)
    if site.norm is not None and site.norm.running_mean is not None:
        # The intercept must not go into the norm's bias. In train mode the norm subtracts the
        # batch's mean, so the correction in its bias would remain as an error.
        assign(site.norm.running_mean, site.norm.running_mean - refit.intercept.flatten())
    elif moves_bias(site, frozen):
        site.adapter.set_intercept(site.module, refit.intercept.flatten())


def moves_bias(site: Site, frozen: Collection[Tensor]) -> bool:
    """Return whether a refit changes the layer's bias: it has an unfrozen one, and no norm."""
    bias = site.adapter.bias(site.module)
    return site.norm is None and bias is not None and bias not in frozen
