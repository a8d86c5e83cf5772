"""Degenerate and badly scaled networks."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.stock import noise, seeded
from tests.trust.witness import cost_of, error_between, prune

WIDTH = 16
TARGETS = [
    pytest.param({"target_macs": 0.6}, id="budget"),
    pytest.param({"exact": True}, id="exact"),
    pytest.param({"tolerance": 1e-3}, id="tolerance", marks=pytest.mark.slow),
    pytest.param({"pruning_ratio": 0.5}, id="ratio", marks=pytest.mark.slow),
    pytest.param({"lam_ratio": 0.01}, id="lasso", marks=pytest.mark.slow),
]


@seeded
def network(activation=nn.ReLU, norm=nn.Identity, width=WIDTH):
    return nn.Sequential(
        *(nn.Linear(6, width), norm(width), activation()),
        *(nn.Linear(width, 12), nn.ReLU(), nn.Linear(12, 3)),
    )


def edited(edit, **options):
    model = network(**options)
    with torch.no_grad():
        edit(*(model[i] for i in (0, 1, 3, 5)))
    return model


def dead(first, norm, second, head):
    first.bias[::2] = -100


def constant(first, norm, second, head):
    first.weight[::2], first.bias[::2] = 0, 3


def duplicate(first, norm, second, head):
    first.weight[::2], first.bias[::2] = 2 * first.weight[1::2], 2 * first.bias[1::2]


def zero_in_weights(first, norm, second, head):
    first.weight[::2], first.bias[::2] = 0, 0


def zero_out_weights(first, norm, second, head):
    second.weight[:, ::2] = 0


def zero_and_negative_gamma(first, norm, second, head):
    norm.weight[::2], norm.weight[1::4] = 0, -1
    norm.bias.copy_(noise(WIDTH))


def zero_variance(first, norm, second, head):
    first.weight[::2] = 0
    norm.running_mean[::2], norm.running_var[::2] = first.bias[::2], 0


def all_dead(first, norm, second, head):
    first.bias[:] = -100


def all_alike(first, norm, second, head):
    first.weight[:], first.bias[:] = first.weight[0].clone(), 0.1


def zero_targets(first, norm, second, head):
    second.weight[:], second.bias[:] = 0, 0


def zero_outputs(first, norm, second, head):
    head.weight[:], head.bias[:] = 0, 0


def all_zero(*layers):
    for parameter in nn.ModuleList(layers).parameters():
        parameter.zero_()


def spread(first, norm, second, head):
    scales = torch.logspace(-6, 6, WIDTH)
    first.weight *= scales[:, None]
    first.bias *= scales
    second.weight /= scales


def spread_effects(first, norm, second, head):
    second.weight *= torch.logspace(-6, 6, WIDTH)


def faint(first, norm, second, head):
    """SiLU's outputs there are so small that their squares are subnormal or zero."""
    first.weight[4:] *= 0.1
    first.bias[4:] = -50


def far_from_zero(first, norm, second, head):
    first.bias[::2] = 300
    second.bias -= 300 * second.weight[:, ::2].sum(1)


# Half of the first layer's neurons, or more, add nothing in each of these.
REDUNDANT = {
    "dead": (dead, {}),
    "constant": (constant, {}),
    "constant, GELU": (constant, {"activation": nn.GELU}),
    "duplicate": (duplicate, {}),
    "zero in-weights": (zero_in_weights, {}),
    "zero in-weights, sigmoid": (zero_in_weights, {"activation": nn.Sigmoid}),
    "zero out-weights": (zero_out_weights, {}),
    "zero and negative gamma": (zero_and_negative_gamma, {"norm": nn.BatchNorm1d}),
    "zero variance": (zero_variance, {"norm": nn.BatchNorm1d}),
    "faint": (faint, {"activation": nn.SiLU}),
    "all dead": (all_dead, {}),
    "all alike": (all_alike, {}),
    "zero targets": (zero_targets, {}),
    "zero outputs": (zero_outputs, {}),
    "all zero": (all_zero, {}),
}
HARD = REDUNDANT | {
    "spread": (spread, {}),
    "spread, GELU": (spread, {"activation": nn.GELU}),
    "spread effects": (spread_effects, {}),
    "far from zero": (far_from_zero, {}),
    "one neuron": (lambda *_: None, {"width": 1}),
}


def built(case):
    edit, options = HARD[case]
    return edited(edit, **options)


def check_honest(dense, x, target):
    model, aside = copy.deepcopy(dense), noise(32, 6, seed=1) * x.std()
    homogeneous_only = bool(target.keys() & {"exact", "lam_ratio"})
    report = prune(model, x, validation=aside, homogeneous_only=homogeneous_only, **target)
    error = error_between(model, dense, aside)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert report.output_error == pytest.approx(error, rel=1e-3, abs=1e-6)
    assert error <= target.get("tolerance", torch.inf)
    assert cost_of(model) <= cost_of(dense) * (1 + 1e-6)
    if target.get("exact"):
        assert error_between(model, dense, x) <= 1e-4
    return report


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", HARD)
def test_every_target_gives_a_sound_model_and_a_true_report(case, target):
    check_honest(built(case), noise(128, 6), target)


@pytest.mark.parametrize("case", REDUNDANT)
def test_redundant_neurons_go_without_loss(case):
    dense, model = built(case), built(case)
    prune(model, noise(512, 6), pruning_ratio=0, pruning_ratio_dict={model[0]: 0.5})
    assert model[0].out_features == WIDTH // 2
    assert error_between(model, dense, noise(256, 6, seed=1)) <= 1e-3


@pytest.mark.parametrize("case", HARD)
def test_rebalancing_keeps_outputs_and_is_idempotent(case):
    dense, x = built(case), noise(64, 6)
    model = mtl.rebalance(built(case), x[:1])
    assert error_between(model, dense, x) <= 1e-4
    assert cost_of(model) <= cost_of(dense)
    again = mtl.rebalance(copy.deepcopy(model), x[:1])
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=1e-5, atol=0)


def test_twelve_orders_of_magnitude_of_rescaling_change_nothing():
    plain, rescaled, x = network(), built("spread"), noise(256, 6)
    for model in (plain, rescaled):
        prune(model, x, pruning_ratio=0.5)
    torch.testing.assert_close(rescaled.state_dict(), plain.state_dict(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12, 1e20])
def test_the_outputs_unit_does_not_matter(scale):
    def rescale(first, norm, second, head):
        head.weight *= scale
        head.bias *= scale

    x, target = noise(256, 6), {"pruning_ratio": 0.5}
    expected = check_honest(network(), x, target).output_error
    assert check_honest(edited(rescale), x, target).output_error <= 1.5 * expected


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("target", TARGETS)
def test_tiny_and_huge_inputs_are_handled(scale, target):
    check_honest(network(), scale * noise(128, 6), target)


@pytest.mark.parametrize("scale", [1e-18, 1e-20, 1e-25])
def test_activations_too_small_to_square_are_handled(scale):
    model = network()
    model[0].bias.data.zero_()
    check_honest(model, scale * noise(128, 6), {"pruning_ratio": 0.5})


def test_activations_too_large_to_square_are_refused():
    with pytest.raises(mtl.ModelError, match="too large"):
        prune(network(), 1e20 * noise(128, 6), pruning_ratio=0.5)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("target", TARGETS)
def test_fewer_samples_than_neurons_are_handled(count, target):
    check_honest(network(), noise(count, 6), target)


def test_too_few_samples_for_exact_are_warned_of():
    x = noise(8, 6)
    with pytest.warns(mtl.MTLassoWarning, match="fitted samples only"):
        mtl.MultiTaskLassoPruner(network(), x, calibration=x, exact=True).step()


def test_a_layer_keeps_one_neuron_at_least():
    model = network()
    prune(model, noise(64, 6), pruning_ratio=0.999)
    assert (model[0].out_features, model[3].out_features) == (1, 1)


@pytest.mark.parametrize("count", [300, 1200])
def test_hundreds_of_collinear_neurons_come_down_to_their_rank(count):
    dense = network(nn.Identity, width=400)
    model = copy.deepcopy(dense)
    prune(model, noise(count, 6), pruning_ratio=0, pruning_ratio_dict={model[0]: 0.98})
    assert model[0].out_features == 8
    assert error_between(model, dense, noise(64, 6, seed=1)) <= 0.01


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize(("activation", "bias"), [(nn.ReLU6, -4), (nn.ELU, 4)])
def test_a_layer_that_looks_homogeneous_on_the_example_is_not_rescaled(activation, bias, width):
    def idle(first, norm, second, head):
        first.bias[:] = bias
        second.weight *= 30

    dense, x = edited(idle, activation=activation, width=width), 10 * noise(256, 6)
    model = mtl.rebalance(copy.deepcopy(dense), torch.zeros(1, 6))
    assert error_between(model, dense, x) <= 1e-5


def test_a_deep_chain_reaches_its_balance():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4, bias=False) for _ in range(24)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.LeakyReLU(0.5))))
    layers[0].weight.data *= 1e12
    mtl.rebalance(model, torch.zeros(1, 4))
    for before, after in pairwise(layers):
        inward, outward = before.weight.norm(dim=1), after.weight.norm(dim=0)
        torch.testing.assert_close(inward, outward, rtol=1e-4, atol=0)
