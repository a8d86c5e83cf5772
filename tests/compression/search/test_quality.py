"""`quality` gives the fastest model that is good enough, and a verdict on samples it never used."""

import copy
import re
from dataclasses import replace

import onnxruntime
import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import _digits, digits, mlp, parameters, same_state, trained_mlp
from tests.stock import noise
from tp_mtlasso.compression.judging import Judge
from tp_mtlasso.compression.shipping import Shipper

X, UNSEEN = digits()
LABELS = _digits()[1][len(X) :]


def by_parameters(model):
    return 1e-6 * (500 + parameters(model))


def search(model, x=X, **keywords):
    keywords = {"quality": "close", "latency_fn": by_parameters} | keywords
    return mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, **keywords)


@torch.no_grad()
def accuracy(model):
    return 100 * float((model(UNSEEN).argmax(1) == LABELS).float().mean())


@pytest.fixture(scope="module")
def close():
    return (model := trained_mlp()), search(model).step()


def test_a_close_model_is_much_faster_and_has_truly_lost_about_a_point_at_most(close):
    model, report = close
    assert report.speedup == pytest.approx(by_parameters(trained_mlp()) / by_parameters(model))
    assert report.speedup > 2 and accuracy(model) > accuracy(trained_mlp()) - 1.5
    assert (report.verdict.grade, report.verdict.measures[0].name) == ("close", "loss")


def test_no_model_that_was_tried_is_both_faster_and_safely_close(close):
    _, report = close
    assert report.speedup in [trial.speedup for trial in report.trials]
    faster = [trial.measure for trial in report.trials if trial.speedup > report.speedup]
    assert all(measure.high > 1 for measure in faster)


def test_a_lower_grade_buys_more_speed(close):
    report = search(trained_mlp(), quality="changed").step()
    assert report.speedup > 1.1 * close[1].speedup and report.verdict.grade == "changed"


def test_the_verdict_is_on_samples_that_neither_the_search_nor_recovery_saw(monkeypatch):
    model, seen, try_out = trained_mlp(), set(), Judge.try_out
    model.register_forward_pre_hook(lambda _, x: seen.update(map(tuple, x[0].tolist())))
    counts = []

    def counting(*arguments):
        result = try_out(*arguments)
        counts.append(len(seen))
        return result

    monkeypatch.setattr(Judge, "try_out", counting)
    report = search(model, recover=10).step()
    assert report.verdict.unseen and "unseen samples" in str(report)
    # The first few samples of the data are run once, to find out how they can be batched.
    assert len(seen) - counts[-1] >= report.verdict.samples - 3 > 300


def test_a_model_that_cannot_lose_anything_stays_as_it_is_and_says_so():
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).eval()
    for layer in dense[::2]:
        nn.init.orthogonal_(layer.weight)
    with pytest.warns(mtl.MTLassoWarning, match="Nothing that was tried is both faster and close"):
        report = search(model := copy.deepcopy(dense), noise(512, 16), task="regression").step()
    assert same_state(model, dense) and report.speedup == 1 and report.trials


def times_files(int8_seconds):
    def seconds(file):
        return next(times, int8_seconds)

    times = iter([1.0])  # The dense file is timed first.
    return seconds


def test_int8_alone_is_returned_where_no_cut_pays(tmp_path):
    pruner = search(model := trained_mlp(), int8=True, latency_fn=times_files(0.4), round_to=64)
    report = pruner.step()
    assert report.trials[0].kind == "int8 alone" and report.speedup == pytest.approx(2.5)
    assert parameters(model) == parameters(trained_mlp()) and report.verdict.grade == "close"
    session = onnxruntime.InferenceSession(pruner.export_onnx(tmp_path / "slim.onnx"))
    [logits] = session.run(None, {"input": UNSEEN.numpy()})
    assert 100 * (logits.argmax(1) == LABELS.numpy()).mean() > accuracy(trained_mlp()) - 1


def test_automatic_int8_is_left_out_where_it_is_slower():
    pruner = search(trained_mlp(), int8="auto", latency_fn=times_files(1.2), round_to=64)
    with pytest.warns(mtl.MTLassoWarning, match="Nothing that was tried"):
        report = pruner.step()
    assert not report.int8 and report.speedup == 1


def test_a_target_that_ends_badly_names_a_speed_up_that_is_close_or_nearly(close):
    with pytest.warns(mtl.MTLassoWarning, match="badly damaged"):
        report = search(trained_mlp(), quality=None, speedup=12).step()
    advised = float(re.search(r"speed-up of about ([\d.]+) would", str(report))[1])
    assert 0.3 * close[1].speedup < advised < 1.3 * close[1].speedup


def test_few_samples_are_said_not_to_resolve_a_point():
    report = search(trained_mlp(), X[:400], quality=None, pruning_ratio=0.1).step()
    assert not report.verdict.unseen and "also guided the search" in str(report)
    assert "too few to resolve a point" in str(report)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"quality": "damaged"}, "`quality` must be"),
        ({"speedup": 2}, "one target"),
        ({"quality": None, "int8": "auto"}, "only with `quality`"),
        ({"threads": 0}, "`threads` must be"),
    ],
)
def test_bad_arguments_are_named(keywords, cause):
    with pytest.raises(mtl.ArgumentError, match=cause):
        search(mlp(64, 8, 2), **keywords)


def test_int8_alone_is_made_again_with_fewer_errors_after_a_near_miss(monkeypatch):
    strains, limits, quantize = iter([1.1, 0.8]), [], Shipper.quantize

    def noting(shipper, candidate, max_error=None):
        limits.append(max_error)
        rounded = quantize(shipper, candidate, max_error=max_error)
        return replace(rounded, distance=replace(rounded.distance, signal_error=0.2))

    try_out = Judge.try_out
    monkeypatch.setattr(Shipper, "quantize", noting)
    monkeypatch.setattr(
        Judge, "try_out", lambda *a: replace(try_out(*a), strain=next(strains), has_grade=False)
    )
    report = search(trained_mlp(), int8=True, latency_fn=times_files(0.4)).step()
    assert len(report.trials) == 2 and 0.1 < limits[1] < 0.2 < limits[0]


def test_the_verdict_is_on_all_of_the_users_test_data():
    report = search(trained_mlp(), test=UNSEEN).step()
    assert report.verdict.unseen and 0.95 * len(UNSEEN) < report.verdict.samples <= len(UNSEEN)


def test_int8_alone_ships_and_no_cut_is_tried_if_the_samples_leave_no_margin(monkeypatch):
    try_out = Judge.try_out
    monkeypatch.setattr(Judge, "try_out", lambda *a: replace(try_out(*a), strain=1.5))
    report = search(trained_mlp(), int8=True, latency_fn=times_files(0.4)).step()
    assert [trial.kind for trial in report.trials] == ["int8 alone"] and report.int8


def test_steps_of_recovery_that_were_asked_for_and_never_taken_are_reported(monkeypatch):
    try_out = Judge.try_out
    monkeypatch.setattr(Judge, "try_out", lambda *a: replace(try_out(*a), strain=1.5))
    pruner = search(trained_mlp(), int8=True, latency_fn=times_files(0.4), recover=20)
    with pytest.warns(mtl.MTLassoWarning, match="Recovery was not run"):
        assert pruner.step().recovery is None


def test_recovery_starts_from_the_cut_that_only_just_missed(monkeypatch):
    try_out = Judge.try_out

    def judge_by_size(*arguments):
        judgement = try_out(*arguments)
        strain = 1.3 if judgement.trial.macs < 0.5 and judgement.trial.kind == "cut" else 0.6
        return replace(judgement, strain=strain)

    monkeypatch.setattr(Judge, "try_out", judge_by_size)
    trials = search(trained_mlp(), recover=4).step().trials
    missed = [trial.macs for trial in trials if trial.kind == "cut" and trial.macs < 0.5]
    assert next(trial.macs for trial in trials if trial.kind == "recovered") in missed
