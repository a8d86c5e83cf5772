"""Data that the dense model was not made for is noticed, and proper data never is."""

import functools

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, mlp, prune, trained_mlp, trained_resnet
from tp_mtlasso.calibration.suitability.mismatch import find_mismatch
from tp_mtlasso.calibration.suitability.response import Response
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import arrange_samples
from tp_mtlasso.model.calling import Runner, inference_state

NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


@functools.cache
def dataset(name):
    """Return the inputs and the labels, by a name such as "digits 255" or "wine raw"."""
    source, scale = name.split()
    load = {"digits": load_digits, "wine": load_wine, "cancer": load_breast_cancer}[source]
    x, y = map(torch.tensor, load(return_X_y=True))
    if source == "digits":
        x = x / 16
        scaled = {"1": x, "255": 255 * x, "tiny": x / 255, "normalised": (x - 0.3) / 0.225}
        return scaled[scale].float(), y
    return (x if scale == "raw" else (x - x.mean(0)) / x.std(0)).float(), y


@functools.cache
def train(kind, data):
    x, y = dataset(data)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mlp(x.shape[1], 64, 64, 1 if kind in ("value", "sigmoid") else int(y.max()) + 1)
        model = model.insert(1, NORMS[kind](64)) if kind in NORMS else model
        optimizer = torch.optim.Adam(model.train().parameters(), 3e-3)
        for rows in torch.randint(len(x), (250, 64)):
            scores = model(x[rows])
            if kind == "value":
                loss = F.mse_loss(scores[:, 0], y[rows].float())
            elif kind == "sigmoid":
                loss = F.binary_cross_entropy_with_logits(scores[:, 0], (y[rows] % 2).float())
            else:
                loss = F.cross_entropy(scores, y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    endings = {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(1)}
    return model.append(endings.get(kind, nn.Identity())).eval()


@functools.cache
def train_regressor(data, mean=0, deviation=1):
    """Return a model of a smooth function of the standardised columns, in any units."""
    x, standard = dataset(data)[0], dataset(f"{data.split()[0]} standard")[0]
    y = mean + deviation * (standard[:, :1] * standard[:, 1:2] + standard[:, 5:6])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mlp(x.shape[1], 64, 64, 1)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for rows in torch.randint(len(x), (400, 64)):
            optimizer.zero_grad()
            F.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


def mismatch(model, x, example=None):
    with inference_state(model):
        samples = arrange_samples(run := Runner(model), Data(None, [x], 0.0), 0, Processes())
        example = torch.randn_like(x[:1]) if example is None else example
        return find_mismatch(run, samples, example, None)


CASES = [
    ("plain", "digits 1", "digits 255", "top logit typically leads"),
    ("softmax", "digits 1", "digits 255", "top logit typically leads"),
    ("sigmoid", "digits 1", "digits 255", "saturated"),
    ("value", "digits 1", "digits 255", "unscaled pixels"),
    ("plain", "digits 255", "digits 1", "multiplied by 255"),
    ("value", "digits 1", "digits tiny", "never fire"),
    ("sigmoid", "digits 1", "digits tiny", "never fire"),
    ("plain", "digits 1", "digits tiny", "does not seem to be made for"),
    ("batch", "digits 1", "digits 255", "standard deviations"),
    ("batch", "digits 1", "digits normalised", "standard deviations"),
    ("batch", "digits 255", "digits 1", "vary only"),
    ("batch", "digits normalised", "digits 1", "vary only"),
    ("plain", "wine standard", "wine raw", "top logit typically leads"),
    ("layer", "wine standard", "wine raw", "the same class"),
    ("batch", "wine standard", "wine raw", "BatchNorm"),
    ("batch", "wine raw", "wine standard", "BatchNorm"),
]


@pytest.mark.parametrize(("kind", "proper", "wrong", "sign"), CASES)
def test_data_in_another_scale_is_noticed(kind, proper, wrong, sign):
    assert sign in mismatch(train(kind, proper), dataset(wrong)[0])


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        *sorted({case[:2] for case in CASES}),
        ("plain", "wine raw"),
        ("value", "digits 255"),
        ("plain", "digits tiny"),
        ("value", "digits tiny"),
    ],
)
def test_proper_data_raises_no_alarm_however_little_there_is(kind, data):
    x = dataset(data)[0]
    x = x[torch.randperm(len(x))]
    for count in (2, 8, 16, 150):
        assert mismatch(train(kind, data), x[:count]) is None
        assert mismatch(train(kind, data), x[:count], x[-1:]) is None


@pytest.mark.parametrize("table", ["cancer", "wine"])
def test_raw_columns_for_a_regressor_of_standardised_ones_are_never_graded_close(table):
    with pytest.warns(mtl.MTLassoWarning) as caught:
        _, report = prune(
            train_regressor(f"{table} standard"), dataset(f"{table} raw")[0], pruning_ratio=0.5
        )
    assert any("never fire" in str(warning.message) for warning in caught)
    assert report.verdict.grade != "close"


@pytest.mark.parametrize("data", ["cancer raw", "wine raw"])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (100, 30), (1e4, 3e3)])
def test_a_regressor_of_raw_columns_raises_no_alarm_in_any_units(data, mean, deviation):
    assert mismatch(train_regressor(data, mean, deviation), dataset(data)[0]) is None


def test_a_check_that_fails_keeps_the_slim_model_and_says_so(monkeypatch):
    def fail(*_):
        raise RuntimeError("boom")

    monkeypatch.setattr(Response, "of", fail)
    with pytest.warns(mtl.MTLassoWarning, match="failed .RuntimeError: boom"):
        slim, report = prune(trained_mlp(), digits()[0][:600], pruning_ratio=0.25)
    assert slim[0].out_features == 72 and report.verdict.grade == "changed"


@pytest.mark.parametrize("scale", [1e-3, 1, 255])
def test_an_untrained_model_takes_any_scale(scale):
    x = scale * digits()[0][:200]
    assert mismatch(mlp(64, 64, 10), x) is None
    assert mismatch(mlp(64, 64, 10).insert(1, nn.BatchNorm1d(64)).eval(), x) is None


def test_a_real_example_shows_the_scale_where_a_layer_norm_hides_it():
    x = dataset("digits 1")[0]
    assert "example_inputs" in mismatch(train("layer", "digits 1"), 255 * x[1:200], x[:1])
    for dummy in (torch.zeros(1, 64), torch.ones(1, 64), torch.rand(1, 64)):
        assert mismatch(train("layer", "digits 255"), 255 * x[1:200], dummy) is None


@pytest.mark.parametrize(("build", "spatial"), [(trained_mlp, False), (trained_resnet, True)])
def test_unscaled_pixels_are_never_graded_close(build, spatial):
    x = digits(spatial=spatial)[0][:400]
    with pytest.warns(mtl.MTLassoWarning, match="calibration data, which has values from 0 to 255"):
        _, report = prune(build(), 255 * x, pruning_ratio=0.1)
    assert report.verdict.grade != "close" and report.verdict.doubts[0] in str(report)


def test_unscaled_validation_data_is_named():
    x, unseen = digits()
    with pytest.warns(mtl.MTLassoWarning) as caught:
        prune(trained_mlp(), x[:400], validation=255 * unseen, pruning_ratio=0.1)
    assert any("made for the validation data" in str(warning.message) for warning in caught)
