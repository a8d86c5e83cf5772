import pytest
import torch
import torch.nn.functional as F


@pytest.fixture(scope="module")
def results(quick):
    return quick("neuron_sharing")


def test_the_numpy_training_is_torchs_adam(example):
    script = example("neuron_sharing")
    torch.manual_seed(0)
    x, y = torch.randn(50, 2).double(), torch.randn(50, 3).double()
    start, plan = script.network(script.WIDTH).double(), script.Plan(steps=20, decay=0.1, l1=0.01)
    *_, weights = script.train(start, x, y, plan)
    for rows, (decay, l1) in zip(weights, [(plan.decay, 0), (0, plan.l1), (0, 0)], strict=True):
        model = script.network(script.WIDTH).double()
        model.load_state_dict(start.state_dict())
        optimizer = torch.optim.Adam(model.parameters(), 2e-3, weight_decay=decay)
        for _ in range(plan.steps):
            optimizer.zero_grad()
            penalty = l1 * sum(parameter.abs().sum() for parameter in model.parameters())
            (F.mse_loss(model(x), y) + penalty).backward()
            optimizer.step()
        torch.testing.assert_close(script.as_network(rows)(x.float()), model(x).float())


@pytest.mark.slow
def test_weight_decay_leaves_far_fewer_neurons_than_the_others(results):
    decay, l1, free = (results[name, 20_000] for name in ("weight decay", "ℓ1", "no penalty"))
    assert 2 * decay.active < l1.active < free.active
    assert decay.variation_norm < l1.variation_norm < free.variation_norm
    assert max(decay.error, l1.error, free.error) < 0.03


@pytest.mark.slow
def test_the_lasso_narrows_a_short_run(results):
    before, after = results["weight decay", 2000], results["weight decay + lasso", 2000]
    assert after.active < before.active / 3
    assert after.variation_norm < before.variation_norm
    assert after.error < before.error + 0.01
