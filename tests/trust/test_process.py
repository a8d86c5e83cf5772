"""The work leaves the rest of the process alone, and heeds the caller's context."""

import contextvars
import itertools
import logging
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tp_mtlasso as mtl
from tests.networks import mlp, prune, same_state
from tests.stock import noise, residual
from tp_mtlasso.utils.process import full_precision

X = noise(256, 4)
GAIN = contextvars.ContextVar("gain", default=1.0)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shared_state():
    fused = torch.backends.mha.get_fastpath_enabled()
    return sys.stdout, logging.root.manager.disable, fused


@pytest.mark.parametrize("noisy", [False, True])
def test_another_thread_draws_what_it_would_have_drawn(noisy):
    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    jitter = Applying(lambda x: x + torch.randn_like(x) / 100 if noisy else x)
    model = nn.Sequential(jitter, mlp(4, 32, 8), nn.Dropout(), nn.Linear(8, 2))
    loader, drawn = DataLoader(TensorDataset(X), 32, shuffle=True), []
    seed()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            lambda: mtl.MultiTaskLassoPruner(
                model, X[:2], calibration=loader, pruning_ratio=0.5
            ).step()
        )
        while not job.done():
            drawn.append(draw())
            time.sleep(0.001)
    assert job.result().params_after < job.result().params_before
    seed()
    assert drawn == [draw() for _ in drawn]


def test_exports_in_two_threads_change_nothing_that_a_third_can_see(tmp_path):
    before, filters, stderr, seen = shared_state(), list(warnings.filters), sys.stderr, set()
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(mtl.export_onnx, mlp(4, 8, 2), X[:2], tmp_path / name) for name in "ab"]
        while not all(job.done() for job in jobs):
            seen.add(shared_state())
            time.sleep(0.002)
    assert all(job.result().exists() for job in jobs)
    assert seen == {before}
    assert warnings.filters == filters and sys.stderr is stderr


def test_a_forward_pass_sees_the_callers_context_variables():
    def pruned(gain):
        torch.manual_seed(0)
        model = nn.Sequential(Applying(lambda x: gain() * x + gain()), mlp(4, 32, 2))
        return prune(model, X, pruning_ratio=0.5)[0]

    def in_context():
        GAIN.set(-4.0)
        return pruned(GAIN.get)

    assert same_state(contextvars.copy_context().run(in_context), pruned(lambda: -4.0))


@pytest.mark.parametrize("target", [{"target_macs": 0.5}, {"lam_ratio": 0.1}])
def test_the_default_device_has_no_say(target):
    x, dense = noise(32, 2, 6, 6), residual()
    expected, _ = prune(dense, x, **target)
    with torch.device("meta"):
        found, _ = prune(dense, x, **target)
    assert same_state(found, expected)


def test_tensorfloat_is_off_for_a_reference_and_comes_back():
    before = torch.backends.cudnn.conv.fp32_precision
    with full_precision(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee" != before
    assert torch.backends.cudnn.conv.fp32_precision == before
    assert torch.backends.cudnn.allow_tf32  # which raises if the switches were left mixed


def half_only(*args, **keywords):
    raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


def test_a_half_only_kernel_is_set_aside_for_the_step():
    transformers.AttentionInterface.register("half", half_only)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    dense = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="half", dtype=torch.bfloat16
    )
    slim, report = prune(dense, torch.randint(32, (16, 8)), pruning_ratio=0.5)
    assert [layer.width_after for layer in report.layers] == [12]
    assert slim.config._attn_implementation == "half"


def test_a_half_only_kernel_of_the_users_own_is_named_as_the_cause():
    with pytest.raises(mtl.ModelError, match="half precision only"):
        prune(nn.Sequential(mlp(4, 8, 2), Applying(half_only)).half(), X.half())


class Vast(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return X[0]


@pytest.mark.parametrize(
    "data",
    [itertools.repeat(X.repeat(64, 1)), Vast(), X[:1].expand(10**10, 4)],
    ids=["endless", "a vast data set", "a vast tensor"],
)
def test_too_much_data_is_refused_at_once(data):
    with pytest.raises(mtl.MemoryLimitError, match="pass a slice"):
        mtl.MultiTaskLassoPruner(mlp(4, 8, 2), X[:2], calibration=data, memory_limit="100MB")


def test_thousands_of_single_rows_give_the_model_that_one_tensor_gives():
    x, dense = noise(3000, 4), mlp(4, 16, 2)
    expected, _ = prune(dense, x, pruning_ratio=0.5)
    mtl.MultiTaskLassoPruner(dense, x[:2], calibration=TensorDataset(x), pruning_ratio=0.5).step()
    assert same_state(dense, expected)
