"""Ctrl-C, or an exception from the user's code, leaves the model untouched at any stage."""

import gc
import itertools
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import tp_mtlasso as mtl
from tests.stock import noise
from tests.trust.networks import convnet
from tests.trust.witness import are_equal, everything_about, random_states

X = noise(24, 2, 3, 3)
PACKAGE = str(Path(mtl.__file__).parent)


class UsersError(Exception):
    pass


def in_training(dtype=torch.float32):
    """In mixed modes, with gradients and a frozen parameter."""
    model = convnet().to(dtype).train()
    model.stem[1].eval()
    model.head.bias.requires_grad_(False)
    model(X.to(dtype)).sum().backward()
    return model


def step(model, **options):
    options = {"calibration": X, "pruning_ratio": 0.5} | options
    return mtl.MultiTaskLassoPruner(model, X[:1], **options).step()


JOBS = {
    "ratio": step,
    "budget": lambda model: step(model, pruning_ratio=None, target_macs=0.5),
    "exact": lambda model: step(model, pruning_ratio=None, exact=True),
    "rebalance": lambda model: mtl.rebalance(model, X[:1]),
}


@contextmanager
def unharmed(model, error):
    before = everything_about(model), random_states()
    with pytest.raises(error):
        yield
    gc.collect(1)  # whatever was left suspended now runs its clean-up
    assert (everything_about(model), random_states()) == before


@contextmanager
def watching(on_call):
    """Call `on_call` with the code of each of the package's functions, as it is entered."""

    def trace(frame, *_):
        code = frame.f_code
        if code.co_filename.startswith(PACKAGE) and frame.f_lineno == code.co_firstlineno:
            on_call(code)

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def functions_by_file(job):
    """Those that the job calls, in order, but for the few that undo it."""
    found = defaultdict(dict)
    with watching(lambda code: found[code.co_filename].setdefault(code)):
        job(in_training())
    return [[code for code in codes if "<" not in code.co_name] for codes in found.values()]


def interrupt_in(function, job):
    def press(code):
        if code is function:
            raise KeyboardInterrupt  # which also switches tracing off

    model = in_training()
    with unharmed(model, KeyboardInterrupt), watching(press):
        job(model)


@pytest.mark.parametrize("job", ["ratio", "rebalance"])
def test_ctrl_c_at_stages_from_the_last_back_to_the_first_changes_nothing(job):
    JOBS[job](in_training())  # fills the caches, so that every run makes the same calls
    stages = [functions[-1] for functions in functions_by_file(JOBS[job]) if functions]
    assert len(stages) > 10
    for function in stages[::-4]:
        interrupt_in(function, JOBS[job])


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_ctrl_c_in_any_function_changes_nothing(job):
    JOBS[job](in_training())
    for function in itertools.chain(*functions_by_file(JOBS[job])):
        interrupt_in(function, JOBS[job])


def failing(model, at, error):
    """Make the model raise halfway through its call number `at`. Returns the count of calls."""
    calls = itertools.count()

    def fail(*_):
        if next(calls) == at:
            raise error

    model.branch[1].register_forward_hook(fail)
    return calls


def check_failing_calls(job, error, stride, dtype=torch.float32):
    calls = failing(model := in_training(dtype), -1, error)
    job(model)
    for at in reversed(range(next(calls))[::-stride]):
        failing(model := in_training(dtype), at, error)
        with unharmed(model, error):
            job(model)


@pytest.mark.parametrize(
    ("job", "error", "stride", "dtype"),
    [("ratio", UsersError, 4, torch.bfloat16), ("exact", RuntimeError, 1, torch.float32)],
)
def test_an_exception_from_forward_goes_up_and_changes_nothing(job, error, stride, dtype):
    check_failing_calls(JOBS[job], error, stride, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("error", [UsersError, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("job", ["ratio", "exact", "rebalance"])
def test_an_exception_from_any_call_of_forward_goes_up_and_changes_nothing(job, error):
    check_failing_calls(JOBS[job], error, 1)


@pytest.mark.parametrize("error", [UsersError, KeyboardInterrupt])
@pytest.mark.parametrize("keyword", ["calibration", "validation", "batch_fn", "error_fn"])
def test_an_exception_from_a_loader_or_a_callback_changes_nothing(keyword, error):
    def fail(*_):
        torch.rand(1)
        raise error

    def loader():
        yield X
        fail()

    with unharmed(model := in_training(), error):
        step(model, **{keyword: fail if keyword.endswith("fn") else loader()})


def test_a_warning_that_is_made_an_error_undoes_the_step():
    with unharmed(model := in_training(), mtl.MTLassoWarning), warnings.catch_warnings():
        warnings.simplefilter("error", mtl.MTLassoWarning)
        step(model, calibration=X[:3], pruning_ratio=None, exact=True)


def test_an_interrupted_step_can_be_taken_again():
    model, expected = in_training(), in_training()
    step(expected)
    failing(model, 20, KeyboardInterrupt)
    pruner = mtl.MultiTaskLassoPruner(model, X[:1], calibration=X, pruning_ratio=0.5)
    with pytest.raises(KeyboardInterrupt):
        pruner.step()
    assert (pruner.report, pruner.pruning_history()) == (None, [])
    pruner.step()
    assert are_equal(model, expected)
