import copy

import pytest
import torch
import torch_pruning as tp
from torch import nn

import tp_mtlasso as mtl
from tests import stock
from tests.stock import error, has_state, noise, state, stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")


def scores_of(importance, x, layer, channels=None):
    graph = tp.DependencyGraph().build_dependency(importance.model, (x[:2],))
    channels = channels or list(range(layer.out_features))
    return importance(graph.get_pruning_group(layer, tp.prune_linear_out_channels, channels))


def test_dead_and_duplicate_neurons_score_lowest_however_large_and_scores_are_distinct():
    model, x = stock.mlp(), noise(2048, 6)
    model[0].bias.data[:3] = -100
    model[0].weight.data[5], model[0].bias.data[5] = 9 * model[0].weight[4], 9 * model[0].bias[4]
    scores = scores_of(mtl.MultiTaskLassoImportance(model, x), x, model[0])
    assert set(scores.argsort()[:4].tolist()) in ({0, 1, 2, 4}, {0, 1, 2, 5})
    assert len(scores.float().unique()) == 32


def test_scores_add_up_to_about_the_squared_error_after_a_refit():
    x, dense = noise(2048, 6), stock.mlp()
    for position in (0, 2):
        model = copy.deepcopy(dense)
        importance = mtl.MultiTaskLassoImportance(model, x)
        lowest = scores_of(importance, x, model[position]).sort().values[:12]
        pruner = stock_pruner(model, x)
        channels = scores_of(importance, x, model[position]).argsort()[:12].tolist()
        pruner.manual_prune_width(model[position], tp.prune_linear_out_channels, channels)
        mtl.refit(pruner, dense, x, repair=False)  # the scores foresee no repair downstream
        assert 1 / 3 < error(model, dense, x) ** 2 / lowest.sum() < 3


@pytest.mark.parametrize("build", [stock.residual, stock.joined])
@pytest.mark.parametrize("global_pruning", [False, True])
def test_a_stock_pruner_cuts_as_many_channels_as_with_its_own_criterion(build, global_pruning):
    x, counts = noise(64, 2, 6, 6), []
    for ours in (False, True):
        model = build()
        importance = mtl.MultiTaskLassoImportance(model, x) if ours else None
        pruner = stock_pruner(
            model, x, importance, pruning_ratio=0.25, global_pruning=global_pruning
        )
        pruner.step()
        assert model(x).shape == (64, 4)
        # A channel of a grouped convolution goes together with its twin in the other group.
        paired = ("mix.0", "grouped.0")
        counts.append(
            sum(len(cut) // (1 + (n in paired)) for n, _, cut in pruner.pruning_history())
        )
    assert counts[0] == counts[1] > 0


def test_with_refit_it_beats_magnitude_in_iterative_interactive_steps():
    x, dense, errors = noise(1024, 6), stock.mlp(), []
    for ours in (False, True):
        model = copy.deepcopy(dense)
        importance = mtl.MultiTaskLassoImportance(model, x) if ours else None
        pruner = stock_pruner(model, x, importance, iterative_steps=2)
        for _ in range(2):
            for group in pruner.step(interactive=True):
                group.prune()
            mtl.refit(pruner, dense, x)
        assert (model[0].out_features, model[2].out_features) == (16, 12)
        errors.append(error(model, dense, noise(512, 6, seed=1)))
    assert errors[1] < errors[0]


def test_scores_are_remembered_until_a_weight_changes_even_through_data():
    model, x, runs = stock.mlp(), noise(256, 6), []
    importance = mtl.MultiTaskLassoImportance(model, (batch for batch in x.split(64)))
    scores = scores_of(importance, x, model[0])
    model.register_forward_hook(lambda *_: runs.append(1))
    assert torch.equal(scores_of(importance, x, model[0], [7, 3]), scores[[7, 3]])
    assert len(runs) == 1  # for the graph
    model[2].weight.data[:, scores.argmax()] = 0
    assert scores_of(importance, x, model[0]).argmin() == scores.argmax()


def test_scoring_leaves_the_model_as_it_was():
    model, x = stock.residual(), noise(32, 2, 6, 6)
    pruner = stock_pruner(model, x, mtl.MultiTaskLassoImportance(model, x))
    before, parameters = state(model.train()), list(model.parameters())
    assert len(list(pruner.step(interactive=True))) == 2
    assert has_state(model, before) and model.training
    assert all(
        a is b and a.requires_grad for a, b in zip(parameters, model.parameters(), strict=True)
    )


def test_a_group_that_cannot_be_scored_is_left_alone_with_the_reason():
    model, x = stock.mlp(activation=lambda: nn.Softmax(1)), noise(128, 6)
    importance = mtl.MultiTaskLassoImportance(model, x)
    with pytest.warns(mtl.MTLassoWarning, match="'0' has no scores.*mixes"):
        stock_pruner(model, x, importance).step()
    assert (model[0].out_features, model[2].out_features) == (32, 12)
    with pytest.warns(mtl.MTLassoWarning, match="model's outputs"):
        assert scores_of(importance, x, model[4]) is None


@pytest.mark.filterwarnings("ignore:The group of")
def test_a_stock_pruner_drops_the_head_that_does_nothing():
    model, x = stock.transformer(), stock.tokens(128)
    block = model.attention
    block.o.weight.data[:, 8:12] = 0
    dense = copy.deepcopy(model)
    stock_pruner(
        model,
        x,
        mtl.MultiTaskLassoImportance(model, x, prune_num_heads=True),
        ignored=[model.up],
        num_heads={block.q: 4, block.k: 4, block.v: 4},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=0.25,
    ).step()
    block.num_heads = 3
    assert block.q.out_features == 12 and error(model, dense, x) < 1e-5


def test_a_group_of_another_model_and_a_keyword_for_the_refit_are_refused():
    model, x = stock.mlp(), noise(64, 6)
    with pytest.raises(mtl.ArgumentError, match="another model"):
        stock_pruner(stock.mlp(), x, mtl.MultiTaskLassoImportance(model, x)).step()
    with pytest.raises(mtl.ArgumentError, match="pass it to `refit`"):
        mtl.MultiTaskLassoImportance(model, x, repair=False)
