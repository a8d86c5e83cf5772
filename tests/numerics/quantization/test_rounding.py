"""Rounding with compensation, against nearest rounding and a plain reference."""

import pytest
import torch

from tp_mtlasso.numerics.quantization.rounding import (
    MAX_BIAS,
    MAX_FEATURES,
    MAX_WEIGHT,
    find_weight_steps,
    round_to_nearest,
    round_with_compensation,
)
from tp_mtlasso.numerics.quantization.tuning import TUNING

ROWS = 2000


def correlated_problem(groups, features):
    mixing = torch.randn(groups, features, features) * 0.9 ** torch.arange(features)[:, None]
    x = (torch.randn(groups, ROWS, features) @ mixing).double()
    return x, torch.randn(groups, features, 7).double(), x.mT @ x / ROWS


def round_by_least_squares(weights, steps, covariance, order):
    """Round one input at a time, and solve anew for the best weights of all that remain."""
    integers, best = torch.zeros_like(weights), weights.clone()
    for count, i in enumerate(order, 1):
        integers[i] = (best[i] / steps[0]).round().clamp(-MAX_WEIGHT, MAX_WEIGHT)
        done, rest = order[:count], order[count:]
        missing = covariance[rest][:, done] @ (weights - integers * steps)[done]
        best[rest] = weights[rest] + torch.linalg.solve(covariance[rest][:, rest], missing)
    return integers


@pytest.mark.parametrize(("groups", "features"), [(1, 150), (3, 9), (1, 1)])
def test_it_matches_least_squares_solved_after_each_input(groups, features):
    _, weights, covariance = correlated_problem(groups, features)
    steps = find_weight_steps(weights)
    rounded = round_with_compensation(weights, steps, covariance, ROWS)
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True)
    share = TUNING.min_damping + TUNING.damping_per_feature * features / ROWS
    for group, own in enumerate(covariance):
        damped = own + torch.diag(share * own.diag() + TUNING.min_damping * own.diag().median())
        expected = round_by_least_squares(weights[group], steps[group], damped, order)
        assert rounded.integers[group].tolist() == expected.tolist()


def test_it_leaves_less_error_than_nearest_rounding():
    x, weights, covariance = correlated_problem(2, 100)
    steps = find_weight_steps(weights)
    compensated = round_with_compensation(weights, steps, covariance, ROWS).to_float()
    nearest = round_to_nearest(weights, steps).to_float()
    assert (nearest - weights).abs().le(steps / 2).all()
    assert (x @ (compensated - weights)).norm() < 0.5 * (x @ (nearest - weights)).norm()


@pytest.mark.parametrize("fill", [0.0, float("nan")])
def test_a_useless_covariance_gives_nearest_rounding(fill):
    weights = torch.randn(1, 5, 3) * torch.tensor([1.0, 0.0, 1e-6])
    steps = find_weight_steps(weights)
    rounded = round_with_compensation(weights, steps, torch.full((1, 5, 5), fill), ROWS)
    assert rounded.integers.equal(round_to_nearest(weights, steps).integers)


def test_the_limits_keep_every_sum_within_its_register():
    assert torch.iinfo(torch.int16).max >= 2 * 255 * MAX_WEIGHT
    assert torch.iinfo(torch.int32).max >= MAX_FEATURES * 255 * MAX_WEIGHT + MAX_BIAS
