"""Repairing fully connected layers that lose no inputs, through the input that they share.

A ridge regression is linear in its targets and its prior. So if A best restores the dense input
from the slim one, damped towards the identity, then AW is the refit of any weight W that reads it.
One small regression then serves for attention's q, k and v, or for a head of 100,000 words.
"""

from collections.abc import Collection
from itertools import groupby

from torch import Tensor, nn

from tp_mtlasso.calibration.sequential.schedule import Schedule
from tp_mtlasso.calibration.statistics import Collector
from tp_mtlasso.compression.reconstruction.fitting import kept_columns, moves_bias, write_refit
from tp_mtlasso.compression.reconstruction.tuning import TUNING
from tp_mtlasso.numerics.regression.refit import Refit, refit
from tp_mtlasso.structure.graph.sites import Site


def group_by_shared_input(
    sites: list[Site],
    losing_inputs: Collection[nn.Module],
    schedule: Schedule,
    frozen: Collection[Tensor],
    *,
    penalised: bool,
) -> dict[Site, list[Site]]:
    """Map each layer that is cheaper to refit through its input to all layers with that input.

    Only fully connected layers that lose no inputs qualify. With `penalised`, only a vocabulary
    head does, because a ridge penalty works better in a layer's separate regression, which takes
    its bias into account.
    """

    def input_key(site: Site) -> object:
        """Return a key that is equal for layers that can share a regression, or None."""
        if site.module in losing_inputs or not _is_plain_linear(site):
            return None
        return schedule.stops[site.module].source, moves_bias(site, frozen)

    groups = [list(group) for shared, group in groupby(sites, input_key) if shared is not None]
    return {
        site: group for group in groups if _is_worth_sharing(group, penalised) for site in group
    }


def refit_through_input(
    collector: Collector, sites: list[Site], ridge: float, frozen: Collection[Tensor]
) -> float:
    """Refit `sites`, which all read one tensor, in place by a single regression on that tensor.

    The regression predicts the dense model's input from the slim model's, and is then folded into
    each layer's weights. The result is the relative error of that prediction.
    """
    regression = collector.collect_restoration(sites, has_intercept=moves_bias(sites[0], frozen))
    fitted = refit(regression, kept_columns(regression, [], {}), ridge)
    for site in sites:
        matrix, bias = site.matrix(), site.adapter.bias(site.module)
        intercept = fitted.intercept @ matrix + (0 if bias is None else bias)
        write_refit(site, Refit(fitted.weights @ matrix, intercept), frozen)
    return fitted.error


def _is_plain_linear(site: Site) -> bool:
    """Return whether `site` is a fully connected layer that is fitted to just its dense outputs.

    It must be called once, and have no norm, residual addition or ReLU after it.
    """
    is_standalone = (
        site.calls == 1 and site.norm is None and not site.residual and not site.rectified
    )
    return is_standalone and site.adapter.is_plain_product


def _is_worth_sharing(group: list[Site], penalised: bool) -> bool:
    """Return whether one regression on the layers' common input beats refitting each of them."""
    adapter, module = group[0].adapter, group[0].module
    widening = adapter.get_out_channels(module) / adapter.get_in_channels(module)
    return widening > TUNING.head_widening if penalised else widening > 1 or len(group) > 1
