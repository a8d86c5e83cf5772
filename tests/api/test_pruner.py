import copy
import json

import pytest
import torch
import torch_pruning as tp
from torch import nn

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


def pruner_for(model, **keywords):
    x = digits()[0]
    return mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, **keywords)


def test_it_is_a_torch_pruning_pruner():
    model = trained_mlp()
    pruner = pruner_for(model, pruning_ratio=0.5)
    assert isinstance(pruner, tp.pruner.BasePruner)
    assert len(list(pruner.DG.get_all_groups(ignored_layers=[model[4]]))) == 2
    assert same_state(model, trained_mlp())


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("norm", [False, True])
def test_duplicate_filters_go_for_free_through_pooling_dropout_and_flatten(dims, norm):
    conv, batch_norm, pool = (getattr(nn, f"{k}{dims}d") for k in ("Conv", "BatchNorm", "MaxPool"))
    after = (lambda: batch_norm(6)) if norm else nn.Identity
    first, second = (
        [conv(2, 6, 2), after(), nn.ReLU(), pool(2)],
        [conv(6, 6, 2), after(), nn.ReLU()],
    )
    dense = nn.Sequential(*first, *second, nn.Dropout(), nn.Flatten(), nn.Linear(6 * 2**dims, 3))
    with torch.no_grad():
        for parameter in (*dense[0].parameters(), *dense[4].parameters()):
            parameter[3:] = 2 * parameter[:3]
    x = torch.randn(300, 2, *[7] * dims)
    slim, report = prune(dense.eval(), x, pruning_ratio=0.5)
    assert [layer.width_after for layer in report.layers] == [3, 3]
    assert error(slim, dense, torch.randn_like(x)) < 5e-3


@pytest.mark.parametrize("samples", [32, 1400])
@pytest.mark.parametrize("spatial", [False, True])
def test_it_beats_magnitude_pruning_even_on_little_data(spatial, samples):
    dense, (x, unseen) = trained_resnet() if spatial else trained_mlp(), digits(spatial=spatial)
    slim, _ = prune(dense, x[:samples], pruning_ratio=0.5)
    stock = by_magnitude(dense, x[:2], pruning_ratio=0.5)
    assert widths(slim) == widths(stock)
    assert error(slim, dense, unseen) < 0.6 * error(stock, dense, unseen)
    assert cost(slim) <= cost(dense)


def test_it_says_when_the_fit_and_validation_errors_are_far_apart():
    dense, (x, _) = trained_mlp(), digits()
    with pytest.warns(mtl.MTLassoWarning, match="More calibration data"):
        prune(dense, x[:32], pruning_ratio=0.5)
    assert prune(dense, x, pruning_ratio=0.5)[1].warnings == ()


def test_the_lasso_chooses_and_both_solvers_choose_alike():
    dense, x = mlp(6, 24, 4), torch.randn(300, 6)
    slims = {}
    for solver in ("newton", "cvxpy"):
        slims[solver], report = prune(dense, x, pruning_ratio=0.5, solver=solver)
        assert report.layers[0].gap < 3e-3
    assert error(slims["newton"], slims["cvxpy"], x) < 1e-5
    assert prune(dense, x, pruning_ratio=0.5, selection="greedy")[1].layers[0].gap is None


def test_the_reports_figures_are_the_models():
    dense, (x, unseen) = trained_mlp(), digits()
    slim, report = prune(dense, x, pruning_ratio=0.5, validation=unseen)
    assert [(r.name, r.width_before, r.width_after) for r in report.layers] == [
        ("0", 96, 48),
        ("2", 64, 32),
    ]
    assert report.skipped == {}
    assert report.output_error == pytest.approx(error(slim, dense, unseen), rel=1e-4)
    assert (report.cost_before, report.cost_after) == pytest.approx((cost(dense), cost(slim)))
    assert report.cost_balanced == pytest.approx(cost(mtl.rebalance(dense, x[:2])))
    assert (report.params_before, report.params_after) == (parameters(dense), parameters(slim))
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert report.table().splitlines()[2].split() == ["0", "96", "48"]
    assert report._repr_html_().count("<tr>") == 3


def test_the_cap_brings_down_a_cost_that_a_free_refit_raises():
    dense, x = mlp(4, 16, 2, activation=nn.Tanh), torch.randn(500, 4)
    with torch.no_grad():  # eight near copies of two neurons: merging them adds their out-weights
        dense[0].weight.copy_(dense[0].weight[:2].repeat(8, 1) + 0.01 * torch.randn(16, 4))
        dense[0].bias.zero_()
        dense[2].weight.fill_(1)
    free, free_report = prune(dense, x, pruning_ratio=0.75, max_cost_ratio=None)
    capped, report = prune(dense, x, pruning_ratio=0.75)
    assert 0.5 * cost(dense) < cost(capped) <= cost(dense) < cost(free)
    assert (free_report.cap_bound, report.cap_bound) == (False, True)


def test_repair_refits_the_layers_downstream_unless_it_is_turned_off():
    dense, (x, unseen) = trained_mlp(), digits()
    repaired, _ = prune(dense, x, pruning_ratio=0.85, ignored=["2"])
    plain, _ = prune(dense, x, pruning_ratio=0.85, ignored=["2"], repair=False)
    assert widths(repaired) == widths(plain) == [14, 64]
    assert same_state(plain[4], dense[4])
    assert error(repaired, dense, unseen) < error(plain, dense, unseen)


def test_frozen_parameters_are_left_alone_where_their_shape_stays():
    dense, (x, _) = trained_mlp(), digits()
    dense[4].requires_grad_(False)
    dense[2].bias.requires_grad_(False)
    slim, _ = prune(dense, x, pruning_ratio=0.5, ignored=["2"])
    assert same_state(slim[4], dense[4])
    assert torch.equal(slim[2].bias, dense[2].bias)


def test_a_residual_branch_makes_up_for_its_skip_connection():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.skip = nn.Linear(6, 8), nn.Linear(8, 4)
            self.first, self.branch = nn.Linear(6, 8), nn.Linear(8, 4)

        def forward(self, x):
            skip = self.skip(self.hidden(x).relu()).tanh()
            return skip + self.branch(torch.cat([self.first(x).relu()], 1) + 0 * skip.sum(1, True))

    dense, x = Net().eval(), torch.randn(1000, 6)
    dense.first.load_state_dict(dense.hidden.state_dict())  # the branch sees all that the skip does
    with torch.no_grad():
        dense.skip.weight *= 0.3
    repaired, _ = prune(dense, x, pruning_ratio=0.75, ignored=["first"])
    plain, _ = prune(dense, x, pruning_ratio=0.75, ignored=["first"], repair=False)
    assert error(repaired, dense, x) < 0.1 * error(plain, dense, x)


def test_train_mode_stays_as_close_to_eval_mode_as_it_was():
    def drift(model):
        training = copy.deepcopy(model).train()
        training[6].eval()  # the dropout
        return error(training, model, x)

    dense, x = trained_resnet(), digits(spatial=True)[0]
    slim, _ = prune(dense, x, pruning_ratio=0.6)
    assert drift(slim) < 1.5 * drift(dense) + 0.01


def test_accepting_every_group_is_a_plain_step():
    model = trained_mlp()
    pruner = pruner_for(model, pruning_ratio=0.5)
    for group, name in zip(pruner.step(interactive=True), (0, 2), strict=True):
        assert isinstance(group, tp.Group)
        assert group[0].dep.target.module is model[name]
        group.prune()
        assert model[name].out_features == len(group[0].idxs)
    assert same_state(model, prune(trained_mlp(), digits()[0], pruning_ratio=0.5)[0])
    assert pruner.report.params_after == parameters(model)


def test_what_the_user_cuts_instead_is_refitted():
    dense, model, unseen = trained_mlp(), trained_mlp(), digits()[1]
    pruner = pruner_for(model, pruning_ratio=0.5)
    for group in pruner.step(interactive=True):
        group.prune(torch.arange(30))
        merely_cut = error(model, dense, unseen)
        break
    assert widths(model) == [66, 64]
    assert error(model, dense, unseen) < 0.2 * merely_cut
    assert pruner.pruning_history() == [["0", True, list(range(30))]]


def test_the_history_replays_in_this_pruner_and_in_a_stock_graph():
    model, x = trained_resnet(), digits(spatial=True)[0][:200]
    pruner = mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, pruning_ratio=0.4)
    pruner.step()
    history = json.loads(json.dumps(pruner.pruning_history()))
    ours, stock = trained_resnet(), trained_resnet()
    mtl.MultiTaskLassoPruner(ours, x[:2], calibration=x).load_pruning_history(history)
    tp.DependencyGraph().build_dependency(stock, (x[:2],)).load_pruning_history(history)
    for replayed in (ours, stock):
        replayed.load_state_dict(model.state_dict())
        assert error(replayed, model, x) == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(
    "target", [{"pruning_ratio": 0.5}, {"tolerance": 0.1}, {"lam_ratio": 0.01}]
)
def test_a_model_on_a_gpu_stays_there_and_does_as_well(target):
    dense, x = trained_resnet(), digits(spatial=True)[0]
    expected = prune(dense, x, **target)[1].output_error
    slim, report = prune(dense.cuda(), x, **target)
    assert all(tensor.is_cuda for tensor in slim.state_dict().values())
    assert report.output_error == pytest.approx(expected, rel=0.2)


def test_refitting_in_weights_beats_the_best_refit_of_their_out_weights():
    dense, x, unseen = mlp(8, 40, 5), torch.randn(4000, 8), torch.randn(2000, 8)
    refitted, _ = prune(dense, x, pruning_ratio=0.7)
    plain, _ = prune(dense, x, pruning_ratio=0.7, repair=False)
    assert error(refitted, dense, unseen) < 0.85 * error(plain, dense, unseen)


def test_an_offset_common_to_all_logits_changes_no_choice():
    def history(offset):
        model = trained_mlp()
        pruner = pruner_for(
            model, pruning_ratio=0.8, forward_fn=lambda m, x: {"logits": m(x) + offset}
        )
        pruner.step()
        return pruner.pruning_history()

    assert history(0.0) == history(-100.0)
