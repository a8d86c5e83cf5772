"""Repairing fully connected layers that lose no inputs, through the input that they share.

A ridge regression is linear in its targets and its prior. So if A best restores the dense input
from the slim one, damped towards the identity, then AW is the refit of any weight W that reads it.
One small regression then serves for attention's q, k and v, or for a head of 100,000 words.
"""

from collections.abc import Collection
from itertools import groupby

from torch import Tensor, nn

from tp_mtlasso.calibration.statistics import Collector
from tp_mtlasso.graph.adapters import Adapter
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.reconstruction.fitting import kept_columns, moves_bias, write
from tp_mtlasso.reconstruction.tuning import TUNING
from tp_mtlasso.regression.refit import Refit, refit
from tp_mtlasso.sequential.schedule import Schedule


def restorable(
    sites: list[Site],
    losing_inputs: Collection[nn.Module],
    schedule: Schedule,
    frozen: Collection[Tensor],
    *,
    penalised: bool,
) -> dict[Site, list[Site]]:
    """For each site that is cheaper to repair in this way, all that share its input.

    A penalty on the weights works better on each site's own regression, which heeds its bias.
    """

    def key(site: Site) -> object:
        if site.module in losing_inputs or not _is_plain(site):
            return None
        return schedule.stops[site.module].source, moves_bias(site, frozen)

    groups = [list(group) for shared, group in groupby(sites, key) if shared is not None]
    return {site: group for group in groups if _pays(group, penalised) for site in group}


def restore(
    collector: Collector, sites: list[Site], ridge: float, frozen: Collection[Tensor]
) -> float:
    """Refit `sites`, and return the relative error that is left in their input."""
    regression = collector.restoration(sites, has_intercept=moves_bias(sites[0], frozen))
    fitted = refit(regression, kept_columns(regression, [], {}), ridge)
    for site in sites:
        matrix, bias = site.matrix(), site.adapter.bias(site.module)
        intercept = fitted.intercept @ matrix + (0 if bias is None else bias)
        write(site, Refit(fitted.weights @ matrix, intercept), frozen)
    return fitted.error


def _is_plain(site: Site) -> bool:
    """Whether its features are its input, and its targets no more than its dense outputs."""
    alone = site.calls == 1 and site.norm is None and not site.residual and not site.rectified
    return alone and type(site.adapter).features is Adapter.features


def _pays(group: list[Site], penalised: bool) -> bool:
    adapter, module = group[0].adapter, group[0].module
    widening = adapter.get_out_channels(module) / adapter.get_in_channels(module)
    return widening > TUNING.head_widening if penalised else widening > 1 or len(group) > 1
