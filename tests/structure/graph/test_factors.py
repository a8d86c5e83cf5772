"""Layers of low rank become two, at no loss; the others say why they stay whole."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import tp_mtlasso as mtl
from tests.networks import cost, digits, error, parameters, prune, trained_resnet
from tests.stock import noise
from tests.trust.witness import everything_about, macs_of
from tests.zoo.catalogue import ZOO, text
from tp_mtlasso.model.replacement.factors import is_factorised


def of_rank_two(layer):
    """Two neurons, that read along the first axis with any extent and write along the rest."""
    weight = layer.weight
    extended = [axis for axis in range(2, weight.dim()) if weight.shape[axis] > 1]
    split = extended[0] + 1 if len(extended) > 1 else weight.dim()
    first = [1, *weight.shape[1:split]] + [1] * (weight.dim() - split)
    second = [len(weight)] + [1] * (split - 1) + [*weight.shape[split:]]
    weight.data = (torch.randn(2, *first) * torch.randn(2, *second)).sum(0)
    return layer


LAYERS = {
    "linear": (lambda: nn.Linear(12, 16), (12,)),
    "no bias": (lambda: nn.Linear(12, 16, bias=False), (5, 12)),
    "GPT-2's": (lambda: Conv1D(16, 12), (5, 12)),
    "1d": (lambda: nn.Conv1d(6, 16, 3, stride=2, padding=1), (6, 9)),
    "strided": (lambda: nn.Conv2d(6, 8, 3, stride=2, padding=1), (6, 7, 8)),
    "dilated": (lambda: nn.Conv2d(6, 8, (3, 2), dilation=(2, 3), padding=(2, 1)), (6, 7, 8)),
    "pointwise": (lambda: nn.Conv2d(12, 16, 1, stride=2), (12, 4, 4)),
    "same": (lambda: nn.Conv2d(6, 8, 4, padding="same"), (6, 6, 6)),
    "reflect": (lambda: nn.Conv2d(6, 8, 3, padding=1, padding_mode="reflect"), (6, 5, 5)),
    "circular": (lambda: nn.Conv2d(6, 8, 3, padding=2, padding_mode="circular"), (6, 5, 5)),
    "replicate": (lambda: nn.Conv2d(6, 8, 3, 2, 1, padding_mode="replicate"), (6, 5, 5)),
    "3d": (lambda: nn.Conv3d(4, 6, 3, (1, 2, 1), 1), (4, 4, 5, 4)),
    "flat 3d": (lambda: nn.Conv3d(4, 6, (1, 3, 3), padding=(0, 1, 1)), (4, 2, 4, 4)),
}


def factorised(dense, x, **keywords):
    return prune(dense, x, **{"tolerance": 0.01, "factorize": True} | keywords)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_rank_two_becomes_two_stock_layers(name, tmp_path):
    build, shape = LAYERS[name]
    dense = nn.Sequential(of_rank_two(build())).eval()
    slim = copy.deepcopy(dense)
    x, unseen = noise(256, *shape), noise(8, *shape, seed=1)
    pruner = mtl.MultiTaskLassoPruner(slim, x[:2], calibration=x, factorize=True)
    report = pruner.step()
    assert report.ranks == {"0": 2} and "0 (rank)" in str(report)
    assert all(type(module).__module__.startswith("torch.nn") for module in slim.modules())
    assert error(slim, dense, unseen) < 0.01
    assert report.params_after == parameters(slim) and cost(slim) <= cost(dense)
    if name in ("linear", "strided", "dilated", "pointwise", "same"):
        assert report.macs_after == macs_of(slim, x[:1])
    loaded = mtl.load(nn.Sequential(build()), mtl.save(pruner, tmp_path / "slim"), x[:2])
    assert loaded(unseen).equal(slim(unseen))


def test_a_layer_that_gains_nothing_stays_in_one_piece():
    slim, report = factorised(nn.Sequential(nn.Linear(12, 12)), noise(256, 12))
    assert not report.ranks and isinstance(slim[0], nn.Linear)


class Parent(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.other, self.use = of_rank_two(nn.Linear(12, 12)), nn.Linear(12, 12), use

    def forward(self, x):
        return self.other(self.use(self, x).tanh()) + x


class Peeking(Parent):
    def generate(self, x):
        return x.to(self.layer.weight.dtype)


def tied():
    model = Parent(lambda m, x: m.layer(x))
    model.other.weight = model.layer.weight
    return model


def changed(change):
    change((model := Parent(lambda m, x: m.layer(x))).layer)
    return model


WHOLE = {
    "tied": tied,
    "outside its forward": lambda: Parent(lambda m, x: m.layer(x) + F.linear(x, m.layer.weight)),
    "parametrised": lambda: changed(nn.utils.parametrizations.weight_norm),
    "hooked": lambda: changed(lambda layer: layer.register_forward_hook(lambda *_: None)),
    "frozen": lambda: changed(lambda layer: layer.requires_grad_(False)),
    "reads its attributes": lambda: Peeking(lambda m, x: m.layer(x)),
    "more with it": lambda: Parent(lambda m, x: m.layer(x.view(-1, m.layer.in_features))),
}


@pytest.mark.parametrize("reason", WHOLE)
def test_what_cannot_be_replaced_says_why(reason):
    model, x = WHOLE[reason]().eval(), noise(128, 12)
    report = mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, factorize=True).step()
    assert "layer" not in report.ranks and reason in report.skipped["layer"]


def test_a_grouped_convolution_says_why():
    _, report = factorised(nn.Sequential(nn.Conv1d(8, 8, 3, groups=2)), noise(32, 8, 9))
    assert "grouped" in report.skipped["0"]


def test_torchs_encoder_layer_keeps_the_weights_that_its_fused_path_reads():
    dense = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True).eval()
    of_rank_two(dense.linear1)
    slim, report = factorised(dense, x := noise(64, 5, 8))
    assert not report.ranks and error(slim, dense, x) < 0.02


@pytest.mark.slow
def test_ranks_and_channels_share_a_budget_and_beat_channels_alone(tmp_path):
    dense, (x, unseen) = trained_resnet(), digits(spatial=True)
    plain, _ = prune(dense, x[:300], target_macs=0.3)
    slim, report = prune(dense, x[:300], target_macs=0.3, factorize=True)
    assert report.ranks and any(layer.width_after < layer.width_before for layer in report.layers)
    assert report.macs_after == macs_of(slim, x[:1]) <= 0.3 * report.macs_before
    assert error(slim, dense, unseen) < 0.95 * error(plain, dense, unseen)
    assert cost(mtl.rebalance(copy.deepcopy(slim), x[:2])) == pytest.approx(cost(slim), rel=1e-3)
    path = mtl.export_onnx(slim, x[:2], tmp_path / "slim.onnx")
    assert mtl.verify_onnx(path, slim, unseen, tolerance=1e-4, cost="same")
    assert mtl.verify_onnx(path, dense, unseen, tolerance=0.5, cost="not_higher")


def test_factors_take_the_dtype_mode_and_trainability_of_their_layer():
    dense = nn.Sequential(of_rank_two(nn.Linear(12, 16))).bfloat16().train()
    slim, _ = factorised(dense, noise(128, 12).bfloat16(), tolerance=0.05)
    assert is_factorised(slim[0]) and all(module.training for module in slim.modules())
    assert {(p.dtype, p.requires_grad) for p in slim.parameters()} == {(torch.bfloat16, True)}


@pytest.mark.slow
def test_later_steps_narrow_the_factors_and_the_result_loads(tmp_path):
    model, x = trained_resnet(), digits(spatial=True)[0][:128]
    pruner = mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, target_macs=0.2, factorize=True, iterative_steps=2
    )
    first, second = pruner.step(), pruner.step()
    assert first.ranks and second.macs_after <= 0.2 * first.macs_before
    loaded = mtl.load(trained_resnet(), mtl.save(pruner, tmp_path / "slim"), x[:2])
    assert loaded(x).equal(model(x))


def test_a_file_with_factors_is_refused_by_another_model_which_stays_as_it_was(tmp_path):
    model, x = nn.Sequential(of_rank_two(nn.Linear(12, 16))), noise(128, 12)
    (pruner := mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, factorize=True)).step()
    path = mtl.save(pruner, tmp_path / "slim")
    for other in (nn.Linear(12, 20), nn.Conv1d(12, 16, 1), nn.ReLU()):
        before = everything_about(other := nn.Sequential(other))
        with pytest.raises(mtl.FileError, match="another architecture"):
            mtl.load(other, path, x[:2])
        assert everything_about(other) == before


@pytest.mark.parametrize("target", [{"pruning_ratio": 0.5}, {"exact": True}])
def test_a_target_that_cuts_only_channels_refuses_it(target):
    with pytest.raises(mtl.ArgumentError, match="`factorize` cannot be honoured"):
        prune(nn.Linear(2, 2), noise(8, 2), factorize=True, **target)


def test_a_language_model_keeps_its_head_and_generates():
    model = ZOO["llama"].model()
    for layer in (model.lm_head, model.model.layers[0].mlp.down_proj):
        of_rank_two(layer)
    ids = text(64)["input_ids"]
    slim, report = factorised(model, ids)
    assert (
        "model.layers.0.mlp.down_proj" in report.ranks and "vocabulary" in report.skipped["lm_head"]
    )
    assert not any("did not run" in warning for warning in report.warnings)
    assert slim.generate(ids[:1], max_new_tokens=3, min_new_tokens=3).shape == (1, 13)
