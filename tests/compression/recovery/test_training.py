"""The training loop alone, on plain modules and generators of batches."""

import copy
import itertools
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.networks import same_state
from tp_mtlasso.compression.recovery.stopping import Ending
from tp_mtlasso.compression.recovery.training import TrainingOptions, train
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD


def stream(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield torch.randn(32, 6, generator=generator)


def take(count, seed):
    return list(itertools.islice(stream(seed), count))


def squared_error(student, teacher, batch):
    return (student(batch) - teacher(batch).detach()).square().mean()


def unseen_error(student, teacher):
    return squared_error(student, teacher, torch.cat(take(16, seed=3))).item()


def run(student, teacher, batches, steps, loss=squared_error, **options):
    return train(
        student,
        teacher,
        batches,
        loss,
        held_out=take(4, seed=1),
        probe=take(4, seed=2),
        options=TrainingOptions(steps, **options),
    )


@pytest.fixture
def teacher():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3))


@pytest.fixture
def student(teacher):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def test_a_student_learns_from_an_endless_generator(student, teacher):
    before, original = unseen_error(student, teacher), copy.deepcopy(teacher)
    result = run(student, teacher, batches := stream(0), steps=200)
    assert (result.steps, result.ending) == (200, Ending.COMPLETED)
    assert unseen_error(student, teacher) < 0.1 * before
    assert same_state(teacher, original)
    assert next(batches).equal(take(201, seed=0)[-1])  # Nothing was read ahead.


def test_a_linear_student_reaches_the_weights_of_a_linear_teacher():
    torch.manual_seed(0)
    student, teacher = nn.Linear(6, 3), nn.Linear(6, 3)
    run(student, teacher, stream(0), steps=2000)
    torch.testing.assert_close(student.weight, teacher.weight, atol=0.01, rtol=0)


def test_a_generator_that_runs_out_keeps_the_steps_since_the_last_check(student, teacher):
    before = unseen_error(student, teacher)
    result = run(student, teacher, itertools.islice(stream(0), 9), steps=1000)
    assert (result.steps, result.ending) == (9, Ending.OUT_OF_BATCHES)
    assert unseen_error(student, teacher) < before


def test_no_batches_leave_the_student_as_it_was(student, teacher):
    before = copy.deepcopy(student)
    assert run(student, teacher, iter(()), steps=10).steps == 0
    assert same_state(student, before)


def test_a_stop_request_ends_training_and_keeps_what_was_learnt(student, teacher, monkeypatch):
    def signalling():
        yield from take(29, seed=0)
        monkeypatch.setattr(SAFEGUARD, "received", signal.SIGINT)
        yield from stream(4)

    monkeypatch.setattr(SAFEGUARD, "is_protecting", True)
    monkeypatch.setattr(SAFEGUARD, "received", None)
    before = unseen_error(student, teacher)
    result = run(student, teacher, signalling(), steps=1000)
    assert (result.steps, result.ending) == (30, Ending.INTERRUPTED)
    assert unseen_error(student, teacher) < before


def test_an_error_in_the_stream_leaves_the_student_as_it_was(student, teacher):
    def failing():
        yield from take(20, seed=0)
        raise OSError("The disk is gone.")

    before = copy.deepcopy(student)
    with pytest.raises(OSError, match="disk"):
        run(student, teacher, failing(), steps=40)
    assert same_state(student, before)


def test_nan_batches_leave_the_student_as_it_was(student, teacher):
    before = copy.deepcopy(student)
    result = run(student, teacher, (batch * torch.nan for batch in stream(0)), steps=40)
    assert result.ending is Ending.NAN_GRADIENTS and same_state(student, before)


def test_a_loss_without_a_derivative_is_reported(student, teacher):
    result = run(student, teacher, stream(0), 10, lambda *args: squared_error(*args).detach())
    assert (result.steps, result.ending) == (0, Ending.BACKWARD_FAILS)


def test_frozen_layers_and_modes_stay(student, teacher):
    student[0].requires_grad_(False)
    before = copy.deepcopy(student)
    run(student, teacher, stream(0), steps=20)
    assert same_state(student[0], before[0]) and not same_state(student[2], before[2])
    assert [p.requires_grad for p in student.parameters()] == [False, False, True, True]
    assert student.training and all(p.grad is None for p in student.parameters())


def test_splitting_batches_changes_only_the_rounding(student, teacher):
    in_parts = copy.deepcopy(student)
    run(student, teacher, stream(0), steps=20)
    run(in_parts, teacher, stream(0), steps=20, split_batch=lambda batch: batch.split(16))
    assert unseen_error(in_parts, teacher) == pytest.approx(unseen_error(student, teacher), 0.05)


@pytest.mark.slow
def test_the_loop_imports_nothing_of_the_search():
    script = "import sys, tp_mtlasso.compression.recovery.training; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    folders = {part for name in loaded if name.startswith("tp_mtl") for part in name.split(".")}
    assert "training" in folders
    assert not folders & {"calibration", "reconstruction", "search", "config"}


def test_training_gives_up_early_on_a_loss_that_it_cannot_reach(student, teacher, monkeypatch):
    # At so low a learning rate the loss keeps falling, but by far less than is needed.
    monkeypatch.setattr(
        "tp_mtlasso.compression.recovery.training.estimate_learning_rate", lambda *_: 1e-5
    )
    hopeless = run(copy.deepcopy(student), teacher, stream(0), 200, trial_steps=16, needed=0.01)
    assert (hopeless.steps, hopeless.ending) == (50, Ending.NO_GAIN)
    assert run(student, teacher, stream(0), 200, trial_steps=16).steps > 50
