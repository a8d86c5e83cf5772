"""The oracles are autograd on a variation norm written out by hand, and `variation_norm`."""

import copy
from itertools import pairwise

import pytest
import torch
import torch_pruning as tp
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.structure.balance import regularizer


def mlp(*widths, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), activation()]
    return nn.Sequential(*layers[:-1]).double(), torch.randn(64, widths[0]).double()


def pruner_of(model, x, **keywords):
    return mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, **keywords)


def norms(producer, consumer):
    return torch.cat([producer.weight, producer.bias[:, None]], 1).norm(
        dim=1
    ), consumer.weight.norm(dim=0)


def products(producer, consumer):
    return torch.mul(*norms(producer, consumer))


def assert_gradients(model, penalty):
    expected = torch.autograd.grad(penalty, list(model.parameters()), materialize_grads=True)
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        found = torch.zeros_like(gradient) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(found, gradient)


class Tangle(nn.Module):
    """BatchNorm, a concatenation, grouped and transposed convolutions, and a flatten."""

    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.right = nn.Sequential(nn.Conv2d(2, 6, 1), nn.GELU())
        self.rest = nn.Sequential(
            *(nn.Conv2d(10, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1, groups=2), nn.LeakyReLU()),
            *(nn.ConvTranspose2d(8, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(45, 3)),
        )

    def forward(self, x):
        return self.rest(torch.cat([self.right(x), self.left(x)], 1))


class Stream(nn.Module):
    """A residual stream that feeds itself."""

    def __init__(self):
        super().__init__()
        self.first, self.loop, self.last = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.last((hidden + self.loop(hidden)).relu())


@pytest.fixture(params=[(Tangle, (2, 4, 4)), (Stream, (4,))], ids=["tangle", "stream"])
def intricate(request):
    torch.manual_seed(0)
    kind, shape = request.param
    return kind().double(), torch.randn(16, *shape).double()


def test_the_gradient_is_added_to_that_of_the_loss():
    model, x = mlp(4, 8, 6, 3)
    model(x).square().mean().backward()
    pruner_of(model, x, reg=0.3).regularize(model)
    penalty = products(model[0], model[2]).sum() + products(model[2], model[4]).sum()
    assert_gradients(model, model(x).square().mean() + 0.3 * penalty)


def test_ignored_layers_and_undecayed_biases_have_no_penalty():
    model, x = mlp(4, 8, 6, 3)
    pruner_of(model, x, ignored_layers=[model[0]], decayed="weights").regularize(model, reg=2.0)
    assert_gradients(model, 2 * model[2].weight.norm(dim=1) @ model[4].weight.norm(dim=0))


def test_the_gradient_is_the_slope_of_variation_norm(intricate):
    model, x = intricate
    pruner_of(model, x, reg=1.0).regularize(model)
    directions = [torch.randn_like(parameter) for parameter in model.parameters()]

    def moved(distance):
        other = copy.deepcopy(model)
        for parameter, direction in zip(other.parameters(), directions, strict=True):
            parameter.data += distance * direction
        return mtl.variation_norm(other, x)

    pairs = zip(model.parameters(), directions, strict=True)
    slope = sum(float((p.grad * d).sum()) for p, d in pairs if p.grad is not None)
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-6)


def test_a_dead_neuron_has_no_gradient():
    model, x = mlp(4, 8, 3)
    model[2].weight.data[:, 0] = 0
    pruner_of(model, x, reg=1.0).regularize(model)
    assert_gradients(model, products(model[0], model[2]).sum())
    assert not model[0].weight.grad[0].any()


def test_the_proximal_step_minimises_its_objective_by_brute_force():
    model, x = mlp(4, 12, 3)
    with torch.no_grad():
        inward, _ = norms(model[0], model[2])
        unit_features, out_weights = model[:2](x) / inward, model[2].weight * inward
        threshold = float(out_weights.norm(dim=0).quantile(0.4))
        shares, lengths = torch.linspace(0, 1, 100_001).double()[:, None], out_weights.norm(dim=0)
        objective = ((1 - shares) * lengths) ** 2 / 2 + threshold * shares * lengths
        kept = shares[objective.argmin(0), 0]
        expected = unit_features @ (out_weights * kept).T + model[2].bias

    pruner_of(model, x, reg=2 * threshold).proximal_step(0.5)

    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=0)
    inward, outward = norms(model[0], model[2])
    torch.testing.assert_close(inward, outward)
    assert 0 < (kept == 0).sum() < 12
    assert torch.equal(inward == 0, kept == 0) and torch.equal(outward == 0, kept == 0)


def test_proximal_steps_of_no_length_keep_the_outputs_and_arrive_at_balance(intricate):
    model, x = intricate
    before, balanced = model(x), mtl.rebalance(copy.deepcopy(model), x)
    pruner = pruner_of(model, x)
    for _ in range(60):
        pruner.proximal_step(0.0)
    torch.testing.assert_close(model(x), before)  # in train(), where BatchNorm uses the batch
    assert mtl.weight_decay_cost(model) == pytest.approx(mtl.weight_decay_cost(balanced), rel=1e-6)


def test_a_constant_neuron_with_an_undecayed_bias_costs_nothing_and_stays():
    model, x = mlp(4, 8, 3)
    model[0].weight.data[0], model[0].bias.data[0] = 0, 1
    before = model[2].weight[:, 0].clone()
    pruner_of(model, x, decayed="weights").proximal_step(1.0)
    assert model[0].bias[0] == 1 and torch.equal(model[2].weight[:, 0], before)


def test_training_state_is_kept(intricate):
    model, x = intricate
    pruner = pruner_of(model, x)
    model(x).sum().backward()
    held = [(p, p.data_ptr(), p.grad) for p in model.parameters()]
    buffers, random = copy.deepcopy(list(model.buffers())), torch.get_rng_state()
    pruner.regularize(model)
    pruner.proximal_step(0.1)
    for now, (parameter, address, grad) in zip(model.parameters(), held, strict=True):
        assert now is parameter and now.data_ptr() == address and now.grad is grad
        assert now.requires_grad
    assert all(module.training for module in model.modules())
    assert all(map(torch.equal, model.buffers(), buffers))
    assert torch.equal(torch.get_rng_state(), random)


def test_the_model_is_traced_once(monkeypatch):
    traces, find = [], regularizer.find_structure
    monkeypatch.setattr(regularizer, "find_structure", lambda *a: traces.append(a) or find(*a))
    model, x = mlp(4, 8, 3)
    pruner = pruner_of(model, x)
    for _ in range(3):
        pruner.update_regularizer()
        pruner.regularize(model)
        pruner.proximal_step(0.1)
    assert len(traces) == 1


@pytest.mark.parametrize("stock", [False, True])
def test_it_follows_the_model_after_a_cut(stock):
    model, x = mlp(4, 16, 3)
    pruner = pruner_of(model, x, pruning_ratio=0.5, reg=1.0)
    pruner.regularize(model)
    if stock:
        importance = tp.importance.MagnitudeImportance()
        tp.pruner.BasePruner(model, x, importance, ignored_layers=[model[2]]).step()
    else:
        pruner.step()
    model.zero_grad()
    pruner.regularize(model)
    assert model[0].out_features == 8
    assert_gradients(model, products(model[0], model[2]).sum())


def test_proximal_training_leaves_zeros_that_a_step_removes():
    model, x = mlp(4, 32, 3)
    targets = x[:, :1].relu() * torch.tensor([1.0, -1.0, 2.0])
    pruner = pruner_of(model, x, reg=0.02, tolerance=1e-3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        (model(x) - targets).square().mean().backward()
        optimizer.step()
        pruner.proximal_step(0.1)
    alive = int(model[2].weight.any(0).sum())
    pruner.step()
    assert model[0].out_features <= alive <= 4
    assert (model(x) - targets).norm() < 0.05 * targets.norm()


def test_frozen_parameters_are_left_alone():
    model, x = mlp(4, 8, 6, 3)
    before = copy.deepcopy(model[0].requires_grad_(False))
    pruner, last = pruner_of(model, x), products(model[2], model[4])
    pruner.regularize(model)
    pruner.proximal_step(1.0, reg=0.01)
    assert model[0].weight.grad is None and torch.equal(model[0].weight, before.weight)
    torch.testing.assert_close(products(model[2], model[4]), last - 0.01)
    model[4].requires_grad_(False)
    with pytest.raises(mtl.ModelError, match="frozen"):
        pruner.proximal_step(1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_follows_double_precision(dtype):
    exact, x = mlp(4, 8, 3)
    half = copy.deepcopy(exact).to(dtype)
    for model, inputs in ((exact, x), (half, x.to(dtype))):
        pruner = pruner_of(model, inputs, reg=0.1)
        pruner.regularize(model)
        pruner.proximal_step(1.0)
    for found, expected in (
        (half[0].weight, exact[0].weight),
        (half[2].weight.grad, exact[2].weight.grad),
    ):
        torch.testing.assert_close(found, expected.to(dtype), atol=2e-3, rtol=0.03)


def test_losing_a_whole_layer_warns():
    model, x = mlp(4, 8, 3)
    with pytest.warns(mtl.MTLassoWarning, match="no neuron in '0'"):
        pruner_of(model, x, reg=100.0).proximal_step(1.0)


def test_a_model_with_no_homogeneous_layer_raises():
    model, x = mlp(4, 8, 3, activation=nn.GELU)
    with pytest.raises(mtl.ModelError, match="no homogeneous"):
        pruner_of(model, x).regularize(model)


def test_weights_that_a_fresh_norm_will_undo_are_no_in_weights():
    model, x = mlp(4, 8, 3)
    model.insert(1, nn.BatchNorm1d(8, affine=False).double())
    with pytest.raises(mtl.ModelError, match="no homogeneous"):
        pruner_of(model, x).proximal_step(0.1)


def test_a_wrapper_and_a_loss_are_accepted():
    model, x = mlp(4, 8, 3)
    pruner_of(model, x, reg=1.0).regularize(nn.Sequential(model), model(x).sum())
    assert_gradients(model, products(model[0], model[2]).sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pruner: pruner.regularize(copy.deepcopy(pruner.model)), "`model`"),
        (lambda pruner: pruner.regularize(pruner.model, 1e-4), "reg="),
        (lambda pruner: pruner.regularize(pruner.model, reg=-1), "`reg`"),
        (lambda pruner: pruner.proximal_step(float("nan")), "`lr`"),
        (lambda pruner: pruner_of(*mlp(4, 8, 3), reg="strong"), "`reg`"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises(mtl.ArgumentError, match=message):
        call(pruner_of(*mlp(4, 8, 3)))
