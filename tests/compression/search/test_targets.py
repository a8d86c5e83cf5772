import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tp_mtlasso as mtl
from tests.networks import (
    by_magnitude,
    cost,
    digits,
    error,
    mlp,
    parameters,
    prune,
    same_state,
    trained_mlp,
    trained_resnet,
    widths,
)


def macs(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x[:1])
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("ratio", [0.0, 0.3, 0.9])
@pytest.mark.parametrize("round_to", [None, 4])
def test_a_ratio_gives_torch_prunings_widths(ratio, round_to):
    dense, (x, _) = trained_mlp(), digits()
    keywords = {"pruning_ratio": ratio, "round_to": round_to}
    assert widths(prune(dense, x, **keywords)[0]) == widths(by_magnitude(dense, x, **keywords))


def test_rounding_never_leaves_nothing():
    slim, _ = prune(trained_mlp(), digits()[0], pruning_ratio=0.95, round_to=8)
    assert widths(slim) == [8, 8]


def test_global_pruning_keeps_torch_prunings_total_and_is_no_worse_than_even_widths():
    dense, (x, _) = trained_mlp(), digits()
    slim, report = prune(dense, x, pruning_ratio=0.75, global_pruning=True)
    stock = by_magnitude(dense, x, pruning_ratio=0.75, global_pruning=True)
    assert sum(widths(slim)) == sum(widths(stock))
    assert report.output_error <= prune(dense, x, pruning_ratio=0.75)[1].output_error


@pytest.mark.slow
def test_a_looser_tolerance_gives_a_narrower_model_and_each_is_met():
    dense, (x, unseen) = trained_mlp(), digits()
    sizes = [parameters(dense)]
    for tolerance in (0.01, 0.03, 0.1):
        slim, report = prune(dense, x, tolerance=tolerance)
        assert report.output_error <= tolerance
        # The error jumps where the cap begins to bind, so only without it is all room used.
        uncapped = prune(dense, x, tolerance=tolerance, max_cost_ratio=None)[1]
        assert 0.8 * tolerance < uncapped.output_error <= tolerance
        assert error(slim, dense, unseen) < 1.3 * tolerance
        assert cost(slim) <= cost(dense)
        sizes.append(parameters(slim))
    assert sizes == sorted(set(sizes), reverse=True)


def test_the_default_target_is_a_tolerance_of_one_percent():
    dense, (x, _) = trained_mlp(), digits()
    assert same_state(prune(dense, x)[0], prune(dense, x, tolerance=0.01)[0])


def test_a_tolerance_below_rounding_leaves_the_outputs_exactly():
    dense, x = mlp(8, 6, 3, activation=nn.LeakyReLU), torch.randn(200, 8)
    slim, report = prune(dense, x, tolerance=1e-12)
    assert error(slim, dense, x) == report.output_error == 0


@pytest.mark.slow
def test_error_fn_replaces_the_output_error():
    def disagreement(slim, dense):
        return (slim.argmax(1) != dense.argmax(1)).float().mean()

    dense, (x, unseen) = trained_mlp(), digits()
    slim, report = prune(dense, x, tolerance=0.02, error_fn=disagreement, validation=unseen)
    assert report.output_error == pytest.approx(disagreement(slim(unseen), dense(unseen)).item())
    assert report.output_error <= 0.02 < error(slim, dense, unseen)


@pytest.mark.parametrize("target", ["target_macs", "target_params"])
def test_a_budget_is_met_closely_and_is_no_worse_than_even_widths(target):
    dense, x = trained_resnet(), digits(spatial=True)[0][:400]
    size = parameters if target == "target_params" else lambda model: macs(model, x)
    even, even_report = prune(dense, x, pruning_ratio=0.25)
    slim, report = prune(dense, x, **{target: size(even) / size(dense)})
    assert 0.9 * size(even) <= size(slim) <= size(even)
    assert report.output_error <= even_report.output_error
    assert (report.macs_before, report.macs_after) == (macs(dense, x), macs(slim, x))


def test_a_budget_goes_to_the_layer_that_needs_it():
    dense, x = mlp(16, 32, 32, 8), torch.randn(1000, 16)
    with torch.no_grad():  # the second layer is four neurons, eight times over
        dense[2].weight.copy_(dense[2].weight[:4].repeat(8, 1))
        dense[2].bias.copy_(dense[2].bias[:4].repeat(8))
    slim, _ = prune(dense, x, target_params=0.4)
    assert widths(slim)[0] == 32
    assert error(slim, dense, x) < 1e-3


@pytest.mark.parametrize("target", [{"tolerance": 0.05}, {"target_macs": 0.3}])
def test_pins_caps_and_rounding_hold_under_any_target(target):
    dense, (x, _) = trained_mlp(), digits()
    assert all(width % 8 == 0 for width in widths(prune(dense, x, round_to=8, **target)[0]))
    assert widths(prune(dense, x, ratios={"2": 0.25}, **target)[0])[1] == 48
    first, second = widths(prune(dense, x, max_pruning_ratio=0.7, **target)[0])
    assert 29 <= first < 96
    assert second >= 20


@pytest.mark.parametrize(
    "keywords",
    [
        {"target_macs": 0.1, "max_pruning_ratio": 0.5},
        {"target_params": 1e-4},
        {"pruning_ratio": 0.9, "global_pruning": True, "max_pruning_ratio": 0.5},
        {"pruning_ratio": 0.0, "max_cost_ratio": 0.1},
    ],
)
def test_a_target_out_of_reach_raises_and_changes_nothing(keywords):
    model, x = trained_mlp(), digits()[0][:300]
    with pytest.raises(mtl.InfeasibleError):
        mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, **keywords).step()
    assert same_state(model, trained_mlp())


def test_a_pin_that_breaks_the_tolerance_raises():
    with pytest.raises(mtl.InfeasibleError, match="ratios of their own"):
        prune(trained_mlp(), digits()[0], tolerance=0.01, ratios={"0": 0.95})


def test_iterative_steps_follow_the_schedule_and_keep_the_fine_tuning_in_between():
    model, (x, unseen) = trained_mlp(), digits()
    pruner = mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, pruning_ratio=0.5, iterative_steps=2
    )
    pruner.step()
    assert widths(model) == [72, 48]
    with torch.no_grad():
        model[4].weight.neg_()
    tuned = copy.deepcopy(model)
    pruner.step()
    assert widths(model) == [48, 32]
    assert error(model, tuned, unseen) < 0.05
    with pytest.warns(mtl.MTLassoWarning, match="nothing more"):
        pruner.step()
    assert widths(model) == [48, 32]


def test_iterative_budgets_are_shares_of_the_first_model():
    model, (x, _) = trained_mlp(), digits()
    dense = parameters(model)
    pruner = mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, target_params=0.4, iterative_steps=2
    )
    for share in (0.7, 0.4):
        assert (share - 0.02) * dense < pruner.step().params_after <= share * dense
