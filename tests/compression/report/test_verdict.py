"""The verdict's figures are those that a user would measure, and damage is never silent."""

import io
import json
import re
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, measure_of, mlp, prune, trained_mlp
from tests.stock import noise
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.model.metrics.intervals import Measure


@torch.no_grad()
def outputs(dense, x, unseen, **keywords):
    slim, report = prune(dense, x, validation=unseen, **keywords)
    return slim(unseen), dense(unseen), report


def test_a_classifier_is_judged_by_its_top_classes():
    ours, theirs, report = outputs(trained_mlp(), *digits(), pruning_ratio=0.9)
    agreeing = int((ours.argmax(1) == theirs.argmax(1)).sum())
    measure = measure_of(report.verdict, "agreement")
    interval = binomtest(agreeing, len(ours)).proportion_ci(method="wilson")
    assert measure.value == pytest.approx(agreeing / len(ours))
    assert (measure.low, measure.high) == pytest.approx(tuple(interval), rel=1e-4)
    signal = (ours - theirs).norm() / (theirs - theirs.mean(0)).norm()
    assert report.signal_error == pytest.approx(float(signal), rel=1e-4)
    assert "On 397 held-out samples it is expected to lose" in str(report)
    assert f"It also agrees on the top-1 class for {measure.value:.1%}" in str(report)


def test_a_language_model_is_judged_by_its_divergence():
    dense = nn.Sequential(nn.Embedding(50, 16), mlp(16, 64, 50))
    x, unseen = torch.randint(50, (2, 40, 12))
    ours, theirs, report = outputs(dense, x, unseen, pruning_ratio=0.8)
    ours, theirs = (y.flatten(0, 1).log_softmax(1) for y in (ours, theirs))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert report.verdict.measures[0].value == pytest.approx(float(divergence), rel=1e-3)
    assert "KL divergence" in str(report)


def test_embeddings_are_judged_by_their_neighbours():
    x, unseen = noise(320, 8), noise(320, 8, seed=1)
    slim, report = prune(
        dense := mlp(8, 64, 16), x, validation=unseen, pruning_ratio=0.8, task="embeddings"
    )
    ours, theirs = (
        (e[:320] @ e.T).fill_diagonal_(-2).topk(10).indices
        for e in (F.normalize(model(torch.cat([unseen, x]))).detach() for model in (slim, dense))
    )
    kept = (ours[:, :, None] == theirs[:, None]).any(2).float().mean()
    assert report.verdict.measures[0].value == pytest.approx(float(kept), abs=2e-3)


def test_a_regression_keeps_its_signal_under_a_tolerance_whatever_its_units():
    dense = mlp(4, 96, 2)
    dense[2].weight.data *= torch.tensor([[1e3], [1e-2]])
    dense[2].bias.data += torch.tensor([2.9e5, 0])
    ours, theirs, report = outputs(dense, noise(1024, 4), noise(512, 4, seed=1), tolerance=0.02)
    worst = float(((ours - theirs).norm(dim=0) / (theirs - theirs.mean(0)).norm(dim=0)).max())
    assert report.signal_error == pytest.approx(worst, rel=0.03)
    assert 0.03 < report.signal_error <= 0.06 and report.layers[0].width_after < 80
    assert report.verdict.measures[0].value == pytest.approx(1 - worst**2, abs=1e-3)


@pytest.mark.parametrize(
    "target",
    [{"pruning_ratio": 0.97}, {"target_macs": 0.025}, {"tolerance": 0.9}, {"lam_ratio": 0.9}],
    ids=lambda target: next(iter(target)),
)
def test_a_ruined_model_warns_under_any_target(target):
    with pytest.warns(mtl.MTLassoWarning, match="badly damaged"):
        _, report = prune(trained_mlp(), digits()[0], **target)
    assert "Do not ship" in str(report)


def test_each_keyword_in_the_advice_is_in_backticks_in_a_sentence_of_its_own():
    measures, untried = (Measure("r2", 0.5, 0.4, 0.6),), ("factorize", "recover")
    verdict = Verdict.of(None, measures, 0.7, 99, held_out=True, untried=untried)
    sentences = re.split(r"(?<=\.) ", " ".join(verdict.lines()))
    keywords = [found for sentence in sentences if (found := re.findall("`(.+?)`", sentence))]
    assert keywords == [["task"], ["factorize=True"], ["recover=True"]]
    assert not any("prune less" in sentence and "`" in sentence for sentence in sentences)


def test_a_sound_model_is_called_close_and_the_details_wait_in_the_table():
    _, report = prune(trained_mlp(), digits()[0], pruning_ratio=0.3)
    assert report.verdict.grade == "close" and not report.warnings
    assert "bound" in report.table(details=True) and "bound" not in str(report) + report.table()
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    print(report, report.table(details=True), file=io.TextIOWrapper(io.BytesIO(), "cp1252"))


def test_names_stay_text(tmp_path):
    name = r"<b>$\nothing_$"
    model = nn.Sequential(OrderedDict({name: nn.Linear(4, 8), "head": nn.Linear(8, 2)}))
    _, report = prune(model, noise(64, 4), pruning_ratio=0.5)
    assert "<b>" not in report._repr_html_()
    labels = report.plot(tmp_path / "plot.PNG").axes[1].get_yticklabels()
    assert [(label.get_text(), label.get_parse_math()) for label in labels] == [(name, False)]
    with pytest.raises(mtl.ArgumentError, match="suffix"):
        report.plot(tmp_path / "ratio_0.5")


@pytest.mark.parametrize("finish", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("labels", [1, 4])
def test_labels_are_judged_at_even_odds(finish, labels):
    dense, x = nn.Sequential(mlp(8, 48, labels), finish), noise(600, 8)
    dense[0][2].bias.data -= dense[0](x).mean(0).detach()
    ours, theirs, report = outputs(dense, x[:300], x[300:], pruning_ratio=0.8, task="multilabel")
    agree = ((ours > finish(torch.zeros(1))) == (theirs > finish(torch.zeros(1)))).all(1)
    loss, kept = report.verdict.measures
    assert kept.value == pytest.approx(float(agree.float().mean())) and kept.value < 0.95
    assert loss.name == "loss" and 0 < loss.value < 100 * (1 - kept.value)


def test_damage_shows_on_an_offset_that_leaves_the_signal_few_digits():
    dense = mlp(8, 64, 64, 1)
    dense[-1].bias.data += 1e5
    ours, theirs, report = outputs(dense, noise(2048, 8), noise(512, 8, seed=1), pruning_ratio=0.9)
    true = float((ours - theirs).norm() / (theirs - theirs.mean()).norm())
    assert true > 0.2 and report.signal_error == pytest.approx(true, rel=0.15)
