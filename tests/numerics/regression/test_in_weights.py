import pytest
import torch

from tp_mtlasso.numerics.regression.in_weights import Pair, refit_pair
from tp_mtlasso.numerics.regression.moments import RegressionRows


def outputs(pair, x):
    return (x @ pair.in_weights + pair.in_bias).relu() @ pair.out_weights + pair.out_bias


def rows(teacher, count):
    x = torch.randn(count, 10) + 1
    return RegressionRows(x[None], outputs(teacher, x)[None], torch.rand(count) + 0.5)


def loss(pair, data):
    return float(data.weights @ (outputs(pair, data.features[0]) - data.targets[0]).square().sum(1))


@pytest.fixture
def teacher():
    return Pair(torch.randn(10, 6), torch.randn(6), torch.randn(6, 4), torch.randn(4))


def test_neurons_that_point_astray_turn_back(teacher):
    astray = Pair(teacher.in_weights + 0.3 * torch.randn(10, 6), *list(vars(teacher).values())[1:])
    held_out, unseen = rows(teacher, 300), rows(teacher, 1000)
    refitted, share = refit_pair(astray, rows(teacher, 3000), held_out, torch.ones(4))
    assert share == pytest.approx(loss(refitted, held_out) / loss(astray, held_out), rel=1e-3)
    assert loss(refitted, unseen) < 0.1 * loss(astray, unseen)


def test_steps_that_only_fit_noise_are_not_taken(teacher):
    noisy = rows(teacher, 40)
    noisy.targets.add_(torch.randn(1, 40, 4))
    assert refit_pair(teacher, noisy, rows(teacher, 300), torch.ones(4))[0] is teacher
