"""Wide convolutions are estimated as pointwise layers."""

import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, error, prune, trained_resnet
from tp_mtlasso.calibration.statistics import Collector
from tp_mtlasso.compression.search import sensitivity

POINTWISE = Collector.collect_pointwise


def set_max_exact_features(monkeypatch, count):
    tuning = replace(sensitivity.TUNING, max_exact_features=count)
    monkeypatch.setattr(sensitivity, "TUNING", tuning)


@pytest.mark.slow
def test_the_estimate_costs_little_accuracy(monkeypatch):
    dense, (x, unseen), errors = trained_resnet(), digits(spatial=True), []
    for most in (10**9, 0):
        set_max_exact_features(monkeypatch, most)
        with patch.object(
            Collector, "collect_pointwise", autospec=True, side_effect=POINTWISE
        ) as spy:
            errors.append(error(prune(dense, x, target_macs=0.4)[0], dense, unseen))
        assert spy.called == (most == 0)
    assert errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"stride": 2, "bias": False}])
def test_the_budget_goes_to_the_layer_whose_channels_are_copies(options, monkeypatch):
    set_max_exact_features(monkeypatch, 0)
    layers = [nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3, **options), nn.Conv2d(16, 16, 3)]
    with torch.no_grad():
        for parameter in layers[0].parameters():
            parameter.copy_(parameter[torch.arange(16) // 2])
    dense = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).eval()
    model, x = copy.deepcopy(dense), torch.randn(96, 8, 16, 16)
    mtl.MultiTaskLassoPruner(model, x[:1], calibration=x, target_macs=0.75).step()
    assert model[2].out_channels == 16 > model[0].out_channels
    assert error(model, dense, torch.randn(8, 8, 16, 16)) < 0.01


@pytest.mark.parametrize(
    "wide",
    [lambda: nn.Conv2d(128, 16, 3, padding=1), lambda: nn.ConvTranspose2d(128, 16, 3, stride=2)],
)
@pytest.mark.slow
def test_taps_that_padding_or_a_stride_skips_do_not_mislead_it(wide, monkeypatch):
    dense = nn.Sequential(nn.Conv2d(3, 128, 1), nn.ReLU(), wide(), nn.ReLU(), nn.Conv2d(16, 4, 1))
    x = torch.randn(512, 3, 3, 3)
    estimated = prune(dense.eval(), x, target_macs=0.3)[1]
    set_max_exact_features(monkeypatch, 10**9)
    assert estimated.signal_error < 1.2 * prune(dense, x, target_macs=0.3)[1].signal_error
    assert estimated.layers[0].rank_targets == 16
