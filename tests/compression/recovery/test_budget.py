"""Recovery earns its time or stops, and does no work twice."""

import copy
import math
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import by_magnitude, digits, error, mlp, prune, trained_mlp
from tests.stock import noise
from tp_mtlasso.compression.recovery.budget import Workload
from tp_mtlasso.compression.recovery.optimizer import WhitenedAdam

X, UNSEEN = digits()
TEXTS = Workload(
    samples=6000,
    fitted=600,
    steps_per_epoch=200,
    teacher_macs=1e9,
    student_macs=5e8,
    plain_epochs=4,
)
pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")


def cut():
    return by_magnitude(trained_mlp(), X[:1], pruning_ratio=0.7)


def test_repeats_of_plain_data_cost_only_the_students_passes():
    steps = TEXTS.count_steps(6000 * (1e9 + 3 * 5e8))
    assert steps == 3 * 200 and TEXTS.count_plain_epochs(steps) == math.inf
    assert replace(TEXTS, plain_epochs=math.inf).count_plain_epochs(10**6) == math.inf


def test_a_long_run_sees_new_samples_as_they_are_before_it_augments_them():
    steps = TEXTS.count_steps(6000 * 10 * 1.5e9)
    assert TEXTS.count_plain_epochs(steps) == 4
    assert replace(TEXTS, fitted=6000).count_plain_epochs(steps) == 0


@pytest.mark.parametrize(("count", "is_augmented"), [(64, True), (400, False)])
def test_images_are_not_augmented_if_they_outnumber_the_parameters(count, is_augmented):
    layers = nn.Conv2d(1, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(128, 2)
    model, x, seen = nn.Sequential(*layers), noise(count, 1, 16, 16), set()
    model.register_forward_pre_hook(lambda _, xs: seen.update(xs[0][:, 0, 8, 8].tolist()))
    prune(model, x, pruning_ratio=0.5, recover=30)
    assert (len(seen - set(x[:, 0, 8, 8].tolist())) > 100) == is_augmented


def test_more_data_gets_more_steps_up_to_a_bound():
    def steps(samples):
        return replace(TEXTS, samples=samples, steps_per_epoch=samples // 30).count_steps(9e12)

    assert steps(6000) == 200 and steps(12_000) == 400
    assert steps(60_000) == pytest.approx(600, abs=1) == steps(600_000)


def test_the_teacher_runs_once_on_each_sample_unless_they_are_augmented():
    def count_runs(steps, **keywords):
        dense, runs = trained_mlp(), Counter()
        dense.register_forward_pre_hook(lambda _, x: runs.update(map(tuple, x[0].tolist())))
        mtl.recover(cut(), dense, X, validation=UNSEEN, steps=steps, **keywords)
        return runs.total()

    one_epoch = len(X) // 64
    assert count_runs(3 * one_epoch) == count_runs(one_epoch)
    assert count_runs(3 * one_epoch, augment=torch.clone) >= count_runs(one_epoch) + 2 * len(X)


def test_training_that_gains_nothing_stops_early(monkeypatch):
    # A milder cut would soon be good enough, which also ends training.
    deeper = by_magnitude(trained_mlp(), X[:1], pruning_ratio=0.85)
    gaining = mtl.recover(deeper, trained_mlp(), X).recovery.steps
    monkeypatch.setattr(WhitenedAdam, "step", lambda *_: None)
    assert mtl.recover(cut(), trained_mlp(), X).recovery.steps <= 64 < gaining / 3


@pytest.mark.slow
def test_training_stops_once_it_could_not_change_the_verdict():
    mild, severe = (prune(trained_mlp(), X, pruning_ratio=r, recover=True)[1] for r in (0.5, 0.92))
    assert mild.verdict.grade == "close" and mild.recovery.steps <= 64 < severe.recovery.steps


def test_minutes_bound_the_time_and_more_of_them_give_more(monkeypatch):
    def error_after(minutes):
        clock[0], slim = 0, cut()
        report = mtl.recover(slim, trained_mlp(), X, minutes=minutes, augment=take_a_second)
        assert report.recovery.steps == pytest.approx(60 * minutes, abs=1)
        return error(slim, trained_mlp(), UNSEEN)

    def take_a_second(batch):
        clock[0] += 1
        return batch

    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    assert error_after(5) < 0.7 * error_after(0.5)


@pytest.mark.parametrize("keywords", [{"recover": 5}, {}, {"recover": True, "minutes": 0}])
def test_minutes_need_a_recovery_of_no_other_length(keywords):
    with pytest.raises(mtl.ArgumentError, match="`minutes`"):
        prune(mlp(64, 8, 2), X, **{"minutes": 1} | keywords)


@pytest.mark.parametrize(("damage", "dtype"), [(0.3, torch.bfloat16), (1e-4, torch.float32)])
def test_bfloat16_is_used_only_if_its_rounding_is_far_below_the_error(damage, dtype, monkeypatch):
    monkeypatch.setattr("tp_mtlasso.utils.compat.has_cpu_bfloat16", lambda: True)
    dense, x, dtypes = mlp(256, 256, 4, activation=nn.Tanh), noise(600, 256), []
    slim = copy.deepcopy(dense)
    slim[0].weight.data *= 1 + damage
    slim[0].register_forward_hook(
        lambda layer, _, y: (
            dtypes.append(y.dtype) if layer.weight.requires_grad and y.requires_grad else None
        )
    )
    report = mtl.recover(slim, dense, x, steps=100)
    # The first passes with gradients trace the model, and the last ones train it.
    assert (
        set(dtypes[-report.recovery.steps :]) == {dtype} and slim[0].weight.dtype == torch.float32
    )
    assert report.output_error < 0.8 * report.recovery.output_error_before or damage < 0.1
