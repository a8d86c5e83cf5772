"""The package on a simulated accelerator, against the same work on the CPU."""

import copy
import multiprocessing
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tp_mtlasso as mtl
from tests import accelerator, stock
from tests.accelerator import DEVICE
from tp_mtlasso.compression.recovery.training import TrainingOptions, train
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import result_or_error

pytestmark = pytest.mark.skipif(not accelerator.IS_POSSIBLE, reason="needs a newer torch")


@pytest.fixture(scope="module")
def simulated():
    """Calls a function in a process that has the accelerator."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
        yield lambda function, *args: pool.submit(on_a_sound_device, function, *args).result()


def on_a_sound_device(function, *args):
    accelerator.tripped_asserts.clear()
    return function(*args)


def start():
    accelerator.install()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mtl.MTLassoWarning)


def pruner_of(model, x, **keywords):
    return mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, **keywords)


def step(model, x, **keywords):
    pruner_of(model, x, **keywords).step()


def cut_by_hand(model, x):
    for group in pruner_of(model, x, pruning_ratio=0.25).step(interactive=True):
        group.prune(group[0].idxs[:2])


def score_and_refit(model, x):
    dense, importance = copy.deepcopy(model), mtl.MultiTaskLassoImportance(model, x)
    pruner = stock.stock_pruner(model, x.to(model[0].weight), importance, pruning_ratio=0.25)
    pruner.step()
    mtl.refit(pruner, dense, x)


def regularize(model, x):
    pruner = pruner_of(model, x, reg=0.1)
    model(x.to(model.head.weight)).square().mean().backward()
    pruner.regularize(model)
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad
    pruner.proximal_step(0.1)


def sharing_the_work(model, x):
    """The other process is an echo of this one."""

    def echo(parts, part):
        parts[:] = [pickle.loads(pickle.dumps(part)) for _ in parts]

    with mock.patch.multiple(
        torch.distributed,
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        get_rank=lambda: 0,
        all_gather_object=echo,
        all_reduce=lambda part: part.mul_(2),
    ):
        step(model, x, pruning_ratio=0.25)


VECTORS, IMAGES = stock.noise(256, 6), stock.noise(64, 2, 6, 6)
JOBS = {
    "ratio": (stock.joined, IMAGES, partial(step, pruning_ratio=0.25)),
    "exact": (stock.mlp, VECTORS[:16], partial(step, exact=True)),
    "paper": (stock.mlp, VECTORS, partial(step, lam_ratio=0.1)),
    "budget": (stock.gated, VECTORS, partial(step, target_macs=0.7)),
    "heads": (
        stock.transformer,
        stock.tokens(64),
        partial(step, pruning_ratio=0.25, prune_num_heads=True),
    ),
    "regularizer": (stock.residual, IMAGES, regularize),
}
SLOW_JOBS = {
    "tolerance": (stock.residual, IMAGES, partial(step, tolerance=0.1)),
    "global": (stock.residual, IMAGES, partial(step, pruning_ratio=0.25, global_pruning=True)),
    "cap": (stock.mlp, VECTORS, partial(step, pruning_ratio=0.25, max_cost_ratio=0.5)),
    "stock": (stock.mlp, VECTORS, score_and_refit),
    "interactive": (stock.mlp, VECTORS, cut_by_hand),
    "processes": (stock.residual, IMAGES, sharing_the_work),
}


def on_both(name):
    build, x, job = (JOBS | SLOW_JOBS)[name]
    found, expected = build().to(DEVICE), build()
    job(found, x)
    job(expected, x)
    return {str(t.device) for t in found.state_dict().values()}, found.cpu(), expected


@pytest.mark.parametrize(
    "name", [*JOBS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_JOBS)]
)
def test_a_model_stays_on_its_device_and_ends_as_on_the_cpu(simulated, name):
    build, x, _ = (JOBS | SLOW_JOBS)[name]
    devices, found, expected = simulated(on_both, name)
    assert devices == {DEVICE}
    assert [p.shape for p in found.parameters()] == [p.shape for p in expected.parameters()]
    assert not stock.has_state(found, stock.state(build()))
    assert stock.error(found, expected, x) < 1e-3


def squared_error(student, teacher, batch):
    batch = batch.to(student[0].weight.device)
    return (student(batch) - teacher(batch).detach()).square().mean()


def train_on(device):
    student, teacher = stock.mlp(), stock.mlp()
    student[0].weight.data *= 0.7
    held_out, *fitted = VECTORS.split(32)
    train(
        student.to(device),
        teacher.to(device),
        (batch for _ in range(3) for batch in fitted),
        squared_error,
        held_out=[held_out],
        probe=fitted[:2],
        options=TrainingOptions(steps=20),
    )
    return {str(p.device) for p in student.parameters()}, student.cpu()


def test_the_training_loop_keeps_a_student_on_its_device_and_ends_as_on_the_cpu(simulated):
    devices, found = simulated(train_on, DEVICE)
    untrained = stock.mlp()
    untrained[0].weight.data *= 0.7
    assert devices == {DEVICE}
    assert stock.error(found, train_on("cpu")[1], VECTORS) < 1e-3
    assert stock.error(found, stock.mlp(), VECTORS) < stock.error(untrained, stock.mlp(), VECTORS)


MISTAKES = {
    "sum": lambda here, there: there + here,
    "sum into a scalar": lambda here, there: here[0].add_(there[0]),
    "concatenation": lambda here, there: torch.cat([there, here]),
    "index_select": lambda here, there: there.index_select(0, here),
    "index on the device": lambda here, there: here[there],
}


def make_mistake(name):
    MISTAKES[name](torch.arange(3), torch.arange(3).to(DEVICE))


@pytest.mark.parametrize("name", MISTAKES)
def test_the_simulator_refuses_mixed_devices(simulated, name):
    with pytest.raises(RuntimeError, match="same device"):
        simulated(make_mistake, name)


# Each takes a 4 × 4 matrix of probabilities and two indices, and fails if an index is 4.
LOOKUPS = {
    "index": lambda x, i: x[:, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "take": lambda x, i: x.take(4 * i),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding of integers": lambda x, i: F.embedding(i, (9 * x).long()),
    "assignment": lambda x, i: x.index_put_((i,), x[0] + 1, accumulate=True),
    "index_add_": lambda x, i: x.index_add_(0, i, x[:2] + 1),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2] + 1),
    "index_fill": lambda x, i: x.index_fill(0, i, 2),
    "scatter_": lambda x, i: x.scatter_(1, i[None], 2),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "multinomial": lambda x, i: torch.multinomial((3 - i).float(), 1),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i / 3, x[0, :2]),
}


def look_up(name, last, device):
    x = torch.linspace(0, 1, 16).view(4, 4).to(device)
    return LOOKUPS[name](x, torch.tensor([0, last]).to(device)).cpu()


def fail_in_an_experiment_and_go_on(name):
    failure = result_or_error(partial(look_up, name, 4, DEVICE))
    return isinstance(failure, Exception), result_or_error(partial(look_up, name, 3, DEVICE))


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_experiment_that_indexes_out_of_range_leaves_the_device_usable(simulated, name):
    failed, found = simulated(fail_in_an_experiment_and_go_on, name)
    assert failed
    torch.testing.assert_close(found, look_up(name, 3, "cpu"))


def fail_and_go_on(name):
    with pytest.raises((IndexError, RuntimeError)):
        look_up(name, 4, DEVICE)
    torch.ones(1).to(DEVICE)


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_simulator_is_unusable_after_an_index_out_of_range(simulated, name):
    with pytest.raises(RuntimeError, match="device-side assert"):
        simulated(fail_and_go_on, name)


class FixedChannels(torch.nn.Module):
    """Reorders the channels of its first layer by a table, in one of the two modes."""

    def __init__(self, in_training):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(6, 8), torch.nn.Linear(8, 16)
        self.head, self.in_training = torch.nn.Linear(16, 3), in_training
        self.register_buffer("order", torch.arange(8).flip(0))

    def forward(self, x):
        x = self.first(x).relu()
        if self.training == self.in_training:
            x = x[:, self.order]
        return self.head(self.second(x).relu())


def prune_fixed_channels(in_training):
    model = FixedChannels(in_training).eval().to(DEVICE)
    step(model, VECTORS, pruning_ratio=0.25)
    return model.first.out_features, model.second.out_features


@pytest.mark.parametrize("in_training", [False, True])
def test_a_layer_whose_trial_cut_indexes_out_of_range_stays_and_the_next_is_cut(
    simulated, in_training
):
    assert simulated(prune_fixed_channels, in_training) == (8, 12)


def refit_to_a_model_on_the_cpu():
    pruner = stock.stock_pruner(stock.mlp().to(DEVICE), VECTORS.to(DEVICE), pruning_ratio=0.25)
    pruner.step()
    mtl.refit(pruner, stock.mlp(), VECTORS)


def test_refit_names_a_dense_model_on_another_device(simulated):
    with pytest.raises(mtl.ArgumentError, match=f"`dense` is on cpu .* on {DEVICE}"):
        simulated(refit_to_a_model_on_the_cpu)


def prune_a_model_on_two_devices():
    model = stock.mlp()
    model[-1].to(DEVICE)
    step(model, VECTORS)


def test_a_model_on_two_devices_is_refused(simulated):
    with pytest.raises(mtl.ModelError, match=f"spread over cpu and {DEVICE}"):
        simulated(prune_a_model_on_two_devices)


def sum_with_a_process_on_the_device():
    sent = []

    def exchange(parts, part):
        sent.append(pickle.dumps(part))
        parts[:] = map(pickle.loads, sent)

    with mock.patch.object(torch.distributed, "all_gather_object", exchange):
        Processes(2, torch.device(DEVICE)).gather(torch.tensor([1, 2]).to(DEVICE))
        return Processes(2, torch.device("cpu")).sum(torch.tensor([10, 20]))


def test_what_another_process_sends_arrives_on_the_device_of_this_one(simulated):
    assert simulated(sum_with_a_process_on_the_device).tolist() == [11, 22]


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
def test_no_backward_pass_goes_through_a_recurrent_layer_of_cudnn():
    def refuse(gradient):
        raise RuntimeError("cuDNN has no backward pass in eval mode")

    def like_cudnn(layer, inputs, outputs):
        if not layer.training and outputs[0].requires_grad:
            outputs[0].register_hook(refuse)

    x = stock.noise(128, 3, 6)
    expected = torch.nn.Sequential(stock.mlp(outputs=6), stock.recurrent())
    found = copy.deepcopy(expected)
    found[1].lstm.register_forward_hook(like_cudnn)
    expected[1].lstm.register_forward_hook(lambda *_: None)  # so that neither is unrolled
    for model in (found, expected):
        step(model, x, pruning_ratio=0.25)
    assert stock.has_state(found, stock.state(expected))
    assert not found[1].lstm.training
