import copy

import pytest
import torch
import torch_pruning as tp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tp_mtlasso as mtl
from tests import stock
from tests.stock import error, has_state, noise, state, stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")


def cut(build, x, **options):
    dense, model = build(), build()
    pruner = stock_pruner(model, x, **{"pruning_ratio": 0.25} | options)
    pruner.step()
    return pruner, dense


@pytest.mark.parametrize("build", [stock.residual, stock.joined])
@pytest.mark.parametrize("global_pruning", [False, True])
def test_refit_repairs_residual_streams_and_concatenations(build, global_pruning):
    x, fresh = noise(256, 2, 6, 6), noise(128, 2, 6, 6, seed=1)
    pruner, dense = cut(build, x, global_pruning=global_pruning)
    before, untouched = error(pruner.model, dense, fresh), state(dense)
    shapes = [p.shape for p in pruner.model.parameters()]
    report = mtl.refit(pruner, dense, x)
    assert error(pruner.model, dense, fresh) < 0.6 * before
    assert report.output_error == pytest.approx(error(pruner.model, dense, fresh), rel=0.25)
    assert [p.shape for p in pruner.model.parameters()] == shapes
    assert has_state(dense, untouched)


def test_refit_of_the_last_layer_is_least_squares():
    x = noise(2048, 6)
    dense, model = stock.mlp(), stock.mlp()
    pruner = stock_pruner(model, x, ignored=[model[0]])
    pruner.step()
    with torch.no_grad():
        features = nn.functional.pad(model[:4](x), (0, 1), value=1).double()
        targets = dense(x).double()
    best = features @ torch.linalg.pinv(features) @ targets
    least = float((best - targets).norm() / targets.norm())
    mtl.refit(pruner, dense, x, max_cost_ratio=None, repair=False)  # in-weights stay
    assert error(model, dense, x) == pytest.approx(least, rel=0.05)


def test_cutting_duplicates_in_two_steps_is_repaired_in_full():
    dense, x = stock.mlp(), noise(2048, 6)
    for layer in (dense[0], dense[2]):
        layer.weight.data[1::2], layer.bias.data[1::2] = (
            layer.weight.data[::2],
            layer.bias.data[::2],
        )
    model = copy.deepcopy(dense)
    pruner = stock_pruner(model, x)
    for channels in ([1, 6, 9], [1, 3, 9]):  # the dense 1, 6, 9, then 2, 4, 12
        for layer in (model[0], model[2]):
            pruner.manual_prune_width(layer, tp.prune_linear_out_channels, channels)
    assert error(model, dense, x) > 0.1
    mtl.refit(pruner, dense, x)
    assert error(model, dense, noise(256, 6, seed=1)) < 2e-3


@pytest.mark.parametrize("latest", [False, True])
def test_dense_may_be_the_first_model_or_the_one_before_the_step(latest):
    x, model = noise(1024, 6), stock.mlp()
    pruner, dense = stock_pruner(model, x, iterative_steps=2), copy.deepcopy(model)
    for _ in range(2):
        dense = copy.deepcopy(model) if latest else dense
        pruner.step()
        before = error(model, dense, x)
        report = mtl.refit(pruner, dense, x)
        assert error(model, dense, x) < 0.6 * before
    widths = [(layer.name, layer.width_before, layer.width_after) for layer in report.layers]
    assert widths == [("0", 24 if latest else 32, 16), ("2", 18 if latest else 24, 12)]


def test_refit_repairs_a_transformers_residual_width_and_heads():
    x, dense, model = stock.tokens(512), stock.transformer(), stock.transformer()
    block = model.attention
    pruner = stock_pruner(
        model,
        x,
        pruning_ratio=0.25,
        num_heads={block.q: 4, block.k: 4, block.v: 4},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=0.25,
    )
    pruner.step()
    block.num_heads = pruner.num_heads[block.q]
    before = error(model, dense, x)
    report = mtl.refit(pruner, dense, x)
    assert (model.embed.embedding_dim, block.num_heads) == (12, 3)
    assert error(model, dense, stock.tokens(64, seed=1)) < 0.4 * before
    assert {(layer.width_before, layer.width_after) for layer in report.layers} == {
        (16, 12),
        (32, 24),
    }


def test_the_report_compares_with_the_dense_model():
    x = noise(512, 6)
    pruner, dense = cut(stock.mlp, x, pruning_ratio=0.5)
    report = mtl.refit(pruner, dense, x)
    assert (report.macs_before, report.macs_after) == (192 + 768 + 72, 96 + 192 + 36)
    assert report.params_before == sum(p.numel() for p in dense.parameters())
    assert report.cost_before == pytest.approx(mtl.weight_decay_cost(dense))
    assert report.cost_after == pytest.approx(mtl.weight_decay_cost(pruner.model))
    assert report.cost_balanced == pytest.approx(mtl.weight_decay_cost(mtl.rebalance(dense, x)))
    assert report.cost_after <= report.cost_before


def test_a_layer_that_cannot_be_refitted_is_named_and_those_after_it_are_refitted():
    x, dense, model = noise(256, 4, 6), stock.recurrent(), stock.recurrent()
    pruner = stock_pruner(model, x, ignored=[model.lstm])
    pruner.step()
    before, expected = error(model, dense, x), dense(x)
    with pytest.warns(mtl.MTLassoWarning, match="could not be refitted"):
        assert list(mtl.refit(pruner, dense, x).skipped) == ["lstm"]
    assert error(model, dense, x) < 0.8 * before
    assert torch.equal(dense(x), expected)


def test_modes_and_half_precision_stay():
    x = noise(512, 6).bfloat16()
    pruner, dense = cut(lambda: stock.mlp().bfloat16(), x)
    before, untouched = error(pruner.model, dense, x), state(dense)
    dense.train(), pruner.model.train()
    with torch.no_grad():
        mtl.refit(pruner, dense, x)
    assert dense.training and pruner.model.training and has_state(dense, untouched)
    assert all(p.dtype == torch.bfloat16 and p.requires_grad for p in pruner.model.parameters())
    assert error(pruner.model, dense, x) < 0.6 * before


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: x.double().numpy(),
        lambda x, y: (x, y),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), 32, shuffle=True),
        lambda x, y: (batch for batch in x.split(50)),
    ],
)
def test_calibration_needs_no_example_in_any_form(form):
    x = noise(128, 6)
    (ours, dense), (theirs, _) = cut(stock.mlp, x), cut(stock.mlp, x)
    mtl.refit(ours, dense, form(x, torch.zeros(128, dtype=torch.long)), validation=0)
    mtl.refit(theirs, dense, x, example_inputs=x[:1], validation=0)
    assert error(ours.model, theirs.model, x) < 1e-5


def test_of_a_dict_only_what_the_model_takes_is_used():
    x = noise(128, 6)
    (ours, dense), (theirs, _) = cut(stock.mlp, x), cut(stock.mlp, x)
    mtl.refit(ours, dense, [{"input": x, "labels": x.argmax(1), "id": x.argmin(1)}])
    mtl.refit(theirs, dense, {"input": x}, example_inputs={"input": x[:1]})
    assert error(ours.model, theirs.model, x) < 1e-5


def test_a_list_of_single_samples_asks_for_an_example_and_works_with_one():
    x = noise(32, 2, 6, 6)
    pruner, dense = cut(stock.residual, x)
    with pytest.raises(mtl.DataError, match="pass `example_inputs`"):
        mtl.refit(pruner, dense, list(x))
    before = error(pruner.model, dense, x)
    mtl.refit(pruner, dense, list(x), example_inputs=x[:1])
    assert error(pruner.model, dense, x) < before


def test_a_layer_that_the_pruner_spared_is_not_taken_for_cut():
    """Stock pruners spare grouped keys and values, which their history does not show."""

    class Summed(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.spared, self.head = nn.Linear(6, 24), nn.Linear(6, 24), nn.Linear(24, 3)

        def forward(self, x):
            return self.head(self.wide(x).relu() + self.spared(x).mean(1, keepdim=True))

    x, dense, model = noise(256, 6), stock.seeded(Summed)(), stock.seeded(Summed)()
    pruner = stock_pruner(model, x)
    group = pruner.DG.get_pruning_group(model.wide, tp.prune_linear_out_channels, [0, 1, 2, 3])
    spared = next(i for i, (dep, _) in enumerate(group) if dep.layer is model.spared)
    group[spared] = group[spared].dep, []
    group.prune()
    before = error(model, dense, x)
    mtl.refit(pruner, dense, x)
    assert model.spared.out_features == 24 and error(model, dense, x) < 0.6 * before


def test_refit_after_our_own_steps_aims_at_the_first_model():
    x, dense, model = noise(512, 6), stock.mlp(), stock.mlp()
    pruner = mtl.MultiTaskLassoPruner(
        model, x[:1], calibration=x, pruning_ratio=0.5, iterative_steps=2
    )
    pruner.step(), pruner.step()
    before = error(model, dense, x)
    report = mtl.refit(pruner, dense, x)
    assert [layer.width_before for layer in report.layers] == [32, 24]
    assert error(model, dense, x) < 1.1 * before


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda pruner: pruner.model, "is the pruner's model"),
        (lambda pruner: stock.mlp(width=40), "history does not lead"),
        (lambda pruner: stock.mlp(activation=nn.GELU), "GELU '1'"),
    ],
)
def test_a_wrong_dense_model_is_refused_and_nothing_changes(wrong, cause):
    x = noise(64, 6)
    pruner, _ = cut(stock.mlp, x)
    dense = wrong(pruner)
    before = state(pruner.model), state(dense)
    with pytest.raises(mtl.ArgumentError, match=cause):
        mtl.refit(pruner, dense, x)
    assert has_state(pruner.model, before[0]) and has_state(dense, before[1])


def test_a_step_that_cut_nothing_is_warned_of_but_does_not_end_a_loop():
    x = noise(64, 6)
    pruner, _ = cut(stock.mlp, x)
    same = copy.deepcopy(pruner.model)
    with pytest.warns(mtl.MTLassoWarning, match="copied after it"):
        report = mtl.refit(pruner, same, x)
    assert report.params_after == report.params_before and error(pruner.model, same, x) < 1e-5


def test_cut_outputs_and_a_broken_model_are_named():
    x, dense, model = noise(64, 6), stock.mlp(), stock.mlp()
    pruner = stock_pruner(model, x)
    pruner.manual_prune_width(model[4], tp.prune_linear_out_channels, [0])
    with pytest.raises(mtl.ModelError, match="cut the model's outputs"):
        mtl.refit(pruner, dense, x)
    tp.prune_linear_out_channels(model[0], [0])
    with pytest.raises(mtl.ModelError, match="no longer runs"):
        mtl.refit(pruner, dense, x)


def test_bad_arguments_are_named():
    x = noise(64, 6)
    pruner, dense = cut(stock.mlp, x)
    with pytest.raises(mtl.ArgumentError, match="must be a Torch-Pruning pruner"):
        mtl.refit(pruner.model, dense, x)
    with pytest.raises(mtl.ArgumentError, match="chooses no neurons"):
        mtl.refit(pruner, dense, x, selection="lasso")
    for empty in ([], iter([]), None):
        with pytest.raises(mtl.DataError, match="empty"):
            mtl.refit(pruner, dense, empty)
