import copy
import gc

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import cost, digits, error, mlp, same_state, trained_resnet
from tp_mtlasso.structure.balance.scales import SquaredWeights
from tp_mtlasso.structure.balance.tuning import BalanceTuning


def lopsided(*widths, **keywords):
    model = mlp(*widths, **keywords)
    with torch.no_grad():
        for layer in model[:-1:2]:
            layer.weight *= torch.logspace(-1, 1, len(layer.weight))[:, None]
    return model


def norms(producer, consumer, *, bias=True):
    inward = producer.weight.reshape(len(producer.weight), -1).square().sum(1)
    outward = consumer.weight.transpose(0, 1).flatten(1).square().sum(1)
    return (inward + bias * producer.bias.square()).sqrt(), outward.sqrt()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.Identity])
@pytest.mark.parametrize("depth", [1, 3, 12])
def test_rebalancing_keeps_outputs_and_balances_every_layer_at_once(activation, depth):
    dense, x = lopsided(6, *[9] * depth, 4, activation=activation), torch.randn(64, 6)
    model = mtl.rebalance(copy.deepcopy(dense), x[:2])
    assert error(model, dense, x) < 1e-5
    assert cost(model) < cost(dense)
    for producer, consumer in zip(model[::2], model[2::2], strict=False):
        torch.testing.assert_close(*norms(producer, consumer), rtol=1e-5, atol=0)


def test_a_balanced_layer_costs_twice_its_variation_norm():
    model, x = lopsided(6, 9, 4), torch.zeros(1, 6)
    expected = torch.dot(*norms(model[0], model[2])).item()
    assert mtl.variation_norm(model, x) == pytest.approx(expected, rel=1e-6)
    mtl.rebalance(model, x)
    assert mtl.variation_norm(model, x) == pytest.approx(expected, rel=1e-6)
    last_bias = model[2].bias.square().sum().item()
    assert mtl.weight_decay_cost(model) == pytest.approx(2 * expected + last_bias, rel=1e-6)


def test_undecayed_biases_are_rescaled_but_not_counted():
    dense, x = lopsided(6, 9, 4), torch.randn(64, 6)
    model = mtl.rebalance(copy.deepcopy(dense), x, decayed="weights")
    assert error(model, dense, x) < 1e-5
    torch.testing.assert_close(*norms(model[0], model[2], bias=False))


def test_after_a_batch_norm_the_in_weights_are_gamma_and_beta():
    dense, x = trained_resnet(), digits(spatial=True)[1]
    model = mtl.rebalance(copy.deepcopy(dense), x[:2])
    assert error(model, dense, x) < 1e-5
    torch.testing.assert_close(*norms(model[3].bn1, model[3].conv2))
    assert torch.equal(model[0].weight, dense[0].weight)


def test_a_layer_with_one_side_free_of_decay_is_left_alone():
    dense = trained_resnet()
    model = mtl.rebalance(copy.deepcopy(dense), torch.zeros(2, 1, 8, 8), decayed="weights")
    assert same_state(model, dense)


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU6, nn.Tanh])
def test_other_activations_are_not_rescaled(activation):
    dense = lopsided(6, 9, 4, activation=activation)
    assert same_state(mtl.rebalance(copy.deepcopy(dense), torch.zeros(1, 6)), dense)
    assert mtl.variation_norm(dense, torch.zeros(1, 6)) == 0


def test_rebalancing_keeps_the_parameters_that_an_optimizer_holds():
    model = lopsided(6, 9, 4)
    before = list(model.parameters())
    mtl.rebalance(model, torch.zeros(1, 6))
    assert all(a is b and b.requires_grad for a, b in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("depth", [10, 100])
@pytest.mark.slow
def test_a_chain_is_balanced_in_few_sweeps_at_any_depth(depth, monkeypatch):
    monkeypatch.setattr("tp_mtlasso.structure.balance.scales.TUNING", BalanceTuning(max_passes=40))
    model = mlp(6, *[16] * depth, 4)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    mtl.rebalance(model, torch.randn(2, 6))
    for producer, consumer in zip(model[::2], model[2::2], strict=False):
        torch.testing.assert_close(*norms(producer, consumer), rtol=1e-5, atol=0)


def test_the_squared_weights_are_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        mtl.rebalance(mlp(4, 8, 8, 8, 2), torch.randn(2, 4))
        assert not any(type(x) is SquaredWeights for x in gc.get_objects())
    finally:
        gc.enable()
