"""Small values beside large ones in one output are weighed, held and judged in their own unit."""

import copy

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import mlp, prune
from tests.stock import noise
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.schema import OutputSchema


def branch(outputs):
    return nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, outputs, 1))


class Detector(nn.Module):
    """Returns boxes in pixels and scores that are mostly near zero, joined along `axis`."""

    def __init__(self, classes, axis, pixels=640):
        super().__init__()
        self.boxes, self.scores, self.axis, self.pixels = branch(4), branch(classes), axis, pixels

    def forward(self, x):
        logits = self.scores(x)
        logits = 12 * (logits - logits.mean((2, 3), keepdim=True)) - 9  # so that no class is common
        parts = self.pixels * (4 * self.boxes(x)).sigmoid(), logits.sigmoid()
        return torch.cat(parts, 1).flatten(2).movedim(1, self.axis)

    def scores_of(self, x):
        return self(x).movedim(self.axis, 1)[:, 4:]


def table(scales):
    model = mlp(4, 96, len(scales))
    model[-1].weight.data *= scales[:, None]
    return model


@torch.no_grad()
def signal(slim, dense):
    return float((slim - dense).norm() / (dense - dense.mean(0)).norm())


@torch.no_grad()
def measure(model, x, damage, finish=lambda y: y, first=None):
    """Return the library's distance between the model's output and a damaged copy of it."""
    run = Runner(model, lambda m, x: finish(m(x)))
    error = OutputError(OutputSchema.of(run, x[:first], Padding(), None))
    error.add(finish(damage(model(x))), run(x), x)
    return error.distance()


@pytest.mark.parametrize("pixels", [640, 1])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("classes", [3, 80])
def test_the_signal_error_of_a_detector_is_that_of_its_scores(classes, axis, pixels):
    model, x = Detector(classes, axis, pixels), noise(32, 3, 7, 7)
    factors = torch.tensor([1] * 4 + [0.5] * classes).view(1, -1, 1).movedim(1, axis)
    expected = signal(model.scores_of(x) / 2, model.scores_of(x))
    assert measure(model, x, lambda y: y * factors).signal_error == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("classes", [3, 80])
def test_a_class_that_never_shows_is_not_held_to_its_own_variation(classes):
    model, x = Detector(classes, 1), noise(32, 3, 7, 7)
    model.scores[-1].weight.data[-1] *= 0.01
    factors = torch.tensor([1] * (3 + classes) + [2])[:, None]
    assert measure(model, x, lambda y: y * factors).signal_error < 0.05


@pytest.mark.parametrize(("classes", "axis"), [(3, 1), (80, 2)])
def test_a_tolerance_holds_a_detectors_scores(classes, axis):
    dense, unseen = Detector(classes, axis), noise(256, 3, 7, 7, seed=1)
    slim, report = prune(dense, noise(256, 3, 7, 7), tolerance=0.03)
    assert signal(slim.scores_of(unseen), dense.scores_of(unseen)) < 3 * 0.03
    assert report.params_after < report.params_before


@pytest.mark.parametrize("first", [None, 1], ids=["a full first batch", "one row first"])
def test_one_huge_column_of_a_wide_table_does_not_hide_the_others(first):
    model, x = table(torch.tensor([1e4] + [1] * 63)), noise(256, 4)
    errors = 0.1 * noise(256, 64, seed=1)
    found = measure(model, x, lambda y: y + errors, first=first).signal_error
    expected = signal((model(x) + errors)[:, 1:], model(x)[:, 1:])
    assert 0.99 * expected < found < 4 * expected


def test_each_unit_of_an_image_with_many_channels_is_judged():
    model, x = branch(40), noise(16, 3, 6, 6)
    model[-1].weight.data[:30] *= 1000
    found = measure(model, x, lambda y: y + 0.1).signal_error
    assert found == pytest.approx(signal(model(x)[:, 30:] + 0.1, model(x)[:, 30:]), rel=1e-3)


@pytest.mark.parametrize("columns", [8, 64])
def test_a_huge_column_does_not_draw_the_fit_away_from_the_others(columns):
    even = table(torch.ones(columns))
    uneven, x, errors = copy.deepcopy(even), noise(1024, 4), []
    uneven[-1].weight.data[0] *= 1e4
    for dense in (even, uneven):
        slim, _ = prune(dense, x, pruning_ratio=0.3)
        errors.append(signal(slim(x)[:, 1:], dense(x)[:, 1:]))
    assert errors[1] < 1.3 * errors[0]


@pytest.mark.parametrize(
    "finish",
    [lambda y: y, lambda y: {"logits": y}, lambda y: {"embeddings": y}, lambda y: 2 * y],
    ids=["a layer's output", "logits", "embeddings", "unnamed features"],
)
def test_a_nearly_constant_column_of_logits_or_embeddings_does_not_dominate(finish):
    model, x = table(torch.tensor([1e-4] * 2 + [1] * 62)), noise(256, 4)
    errors = 0.01 * noise(256, 64, seed=1)
    found = measure(model, x, lambda y: y + errors, finish).signal_error
    assert found == pytest.approx(signal(model(x) + errors, model(x)), rel=0.03)


def test_features_from_a_norm_are_one_unit_despite_an_outlier():
    model, x = nn.Sequential(mlp(4, 96, 64), nn.LayerNorm(64)), noise(256, 4)
    model[1].weight.data[0] = 200
    found = measure(model, x, lambda y: y + 0.1).signal_error
    assert found == pytest.approx(signal(model(x) + 0.1, model(x)), rel=1e-3)


@pytest.mark.parametrize(("classes", "axis"), [(3, 1), (80, 2)])
def test_a_file_with_ruined_scores_is_not_verified(classes, axis, tmp_path):
    dense, x = Detector(classes, axis).eval(), noise(16, 3, 7, 7)
    ruined = copy.deepcopy(dense)
    ruined.scores[-1].weight.data *= 0.5
    mtl.export_onnx(ruined, x, tmp_path / "model.onnx")
    result = mtl.verify_onnx(tmp_path / "model.onnx", dense, x, tolerance=0.01, cost=None)
    assert not result.passed and result.output_error < 0.01
    expected = signal(ruined.scores_of(x), dense.scores_of(x))
    assert result.signal_error == pytest.approx(expected, rel=1e-3)
