"""Turn one call of a linear or convolutional layer into rows of its regression."""

import torch
from torch import Tensor

from tp_mtlasso.calibration.sampling import SiteOutput
from tp_mtlasso.calibration.sequential.streams import SiteCall
from tp_mtlasso.numerics.regression.moments import RegressionRows
from tp_mtlasso.structure.graph.sites import Site

# Where a BatchNorm's gain is below this share of its root mean square over the channels, errors
# after the norm are mostly left uncorrected.
_GAIN_DAMPING = 0.1


def make_regression_rows(
    slim: SiteCall, dense: SiteOutput, influence: Tensor | None, *, subtract_bias: bool
) -> RegressionRows:
    """Return regression rows with the slim layer's inputs as features and dense outputs as targets.

    For a residual layer, the targets also make up for the error in the skip connection. If a ReLU
    follows, the rows record how much error it would hide.

    Args:
        slim: The call of the layer in the slim model.
        dense: The dense layer's outputs at the sampled positions. They are overwritten.
        influence: A weight for each output position, or None to weigh all positions equally.
        subtract_bias: Whether to subtract the layer's bias from the targets.
    """
    site, rows = slim.site, dense.rows.to(slim.x.device)
    features = site.adapter.features(site.module, slim.x, dense.positions, rows)
    weights, targets = _row_weights(dense, influence), dense.outputs

    def split_groups(values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, (len(features), -1)).transpose(0, 1).to(features)

    skip: Tensor | float = 0.0
    if dense.skip is not None and slim.skip is not None:
        # The branch makes up for the difference between the dense and the slim skip connection.
        skip = site.adapter.outputs(site.module, slim.skip, rows)
        targets += (dense.skip - skip).mul_(_inverse_gain(site))
    slack = None
    if site.rectified and site.residual == isinstance(skip, Tensor):
        slack = split_groups(
            (site.apply_norm(targets) + skip).clamp_(max=0).mul_(-_inverse_gain(site))
        )
    if subtract_bias and (bias := site.adapter.intercept(site.module)) is not None:
        targets -= bias
    return RegressionRows(features, split_groups(targets), weights.to(features), slack)


def channel_rows(call: SiteCall, inputs: SiteOutput, influence: Tensor | None) -> RegressionRows:
    """Return regression rows whose features are a layer's input channels at the sampled positions.

    Only the features' moments are needed, so the first channel serves as a dummy target.
    """
    groups = call.site.adapter.groups(call.site.module)
    features = inputs.outputs.view(len(inputs.rows), groups, -1).transpose(0, 1)
    return RegressionRows(features, features[..., :1], _row_weights(inputs, influence).to(features))


def _row_weights(output: SiteOutput, influence: Tensor | None) -> Tensor:
    """Return the weight of each sampled row: its sampling weight times its position's influence.

    `influence` is ignored if it is None or does not have one entry for each position.
    """
    if influence is None or len(influence) != output.positions.numel():
        return output.weights
    return output.weights * influence[output.rows]


def _inverse_gain(site: Site) -> Tensor | float:
    """Return a damped reciprocal of the per-channel scale of the BatchNorm that follows the layer.

    It converts a difference after the norm into one at the layer's outputs. Without a norm it is 1.
    """
    if site.norm is None:
        return 1.0
    gain = site.gain()
    return (gain / (gain.square() + _GAIN_DAMPING**2 * gain.square().mean())).nan_to_num(0)
