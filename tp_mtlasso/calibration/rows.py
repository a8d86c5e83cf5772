"""From one call of a site to rows of its regression."""

import torch
from torch import Tensor

from tp_mtlasso.calibration.sampling import SiteOutput
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.regression.moments import Rows
from tp_mtlasso.sequential.streams import SiteCall

_MUTED = 0.1  # a norm's gain, relative to its others, below which errors there are let be


def rows_of(
    slim: SiteCall, dense: SiteOutput, influence: Tensor | None, *, less_bias: bool
) -> Rows:
    """The slim site's features, and the targets that would bring the dense result back.

    `influence` is that of each position. This overwrites `dense`.
    """
    site, rows = slim.site, dense.rows.to(slim.x.device)
    features = site.adapter.features(site.module, slim.x, dense.positions, rows)
    weights, targets = _weights(dense, influence), dense.outputs

    def grouped(values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, (len(features), -1)).transpose(0, 1).to(features)

    skip: Tensor | float = 0.0
    if dense.skip is not None and slim.skip is not None:
        # The branch makes up for what the skip connection has lost.
        skip = site.adapter.outputs(site.module, slim.skip, rows)
        targets += (dense.skip - skip).mul_(_inverse_gain(site))
    slack = None
    if site.rectified and site.residual == isinstance(skip, Tensor):
        slack = grouped((site.normalised(targets) + skip).clamp_(max=0).mul_(-_inverse_gain(site)))
    if less_bias and (bias := site.adapter.bias(site.module)) is not None:
        targets -= bias
    return Rows(features, grouped(targets), weights.to(features), slack)


def channel_rows(call: SiteCall, inputs: SiteOutput, influence: Tensor | None) -> Rows:
    """The channels of a site's input as features, and for want of targets the first again."""
    groups = call.site.adapter.groups(call.site.module)
    features = inputs.outputs.view(len(inputs.rows), groups, -1).transpose(0, 1)
    return Rows(features, features[..., :1], _weights(inputs, influence).to(features))


def _weights(output: SiteOutput, influence: Tensor | None) -> Tensor:
    if influence is None or len(influence) != output.positions.numel():
        return output.weights
    return output.weights * influence[output.rows]


def _inverse_gain(site: Site) -> Tensor | float:
    if site.norm is None:
        return 1.0
    gain = site.gain()
    return (gain / (gain.square() + _MUTED**2 * gain.square().mean())).nan_to_num(0)
