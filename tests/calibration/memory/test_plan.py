"""`memory_limit` against the real peak of a process, at the least limit that is accepted."""

import copy
import ctypes
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_pruning as tp
from torch import nn

import tp_mtlasso as mtl
from tests.networks import mlp, same_state
from tp_mtlasso.calibration.memory import limit as limits
from tp_mtlasso.calibration.memory import plan
from tp_mtlasso.utils.units import parse_limit

HALF = {"pruning_ratio": 0.5}


def llama(count, length, dtype=torch.float32, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 100}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=8, **sizes | config)
    return LlamaForCausalLM(config).to(dtype), torch.randint(100, (count, length)), HALF


def resnet(count, size, target):
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 1, 1, 1])
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 10)
    return model, torch.randn(count, 3, size, size), target


def flattening():
    model = nn.Sequential(nn.Conv2d(3, 256, 8, 8), nn.ReLU(), nn.Flatten(), *mlp(256 * 49, 1024))
    return model, torch.randn(100, 3, 56, 56), HALF


def large_images():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 3, 3))
    return model, torch.randn(6, 3, 640, 640), HALF


class Attention(nn.Sequential):
    """Its scores, which grow with the square of the length, pass through no module."""

    def forward(self, x):
        return super().forward((x @ x.mT).softmax(-1) @ x)


CASES = {
    "wide": lambda: (mlp(64, 2000, 2000, 10), torch.randn(4000, 64), HALF),
    "deep": lambda: (mlp(*[700] * 20, activation=nn.LeakyReLU), torch.randn(200, 700), HALF),
    "flatten": flattening,
    "residual": lambda: resnet(120, 128, HALF),
    "waiting images": lambda: resnet(800, 128, HALF),
    "waiting text": lambda: llama(640, 256),
    "large images": large_images,
    "large vocabulary": lambda: llama(8, 512, vocab_size=32_000),
    "eager attention": lambda: llama(12, 768, attn_implementation="eager"),
    "half precision": lambda: llama(16, 16, torch.bfloat16, vocab_size=200_000),
    "budget": lambda: resnet(48, 96, {"target_macs": 0.5}),
    "tolerance": lambda: (mlp(*[1000] * 5), torch.randn(300, 1000), {"tolerance": 0.3}),
    "exact": lambda: (mlp(64, 1200, 10), torch.randn(60, 64), {"exact": True}),
    "lam_ratio": lambda: (mlp(64, 1200, 1200), torch.randn(3000, 64), {"lam_ratio": 0.01}),
}


def step(model, x, target, limit, examples=None):
    keywords = {"calibration": x, "memory_limit": limit, **target}
    mtl.MultiTaskLassoPruner(model, x[:2] if examples is None else examples, **keywords).step()


def least_limit(model, x, target, examples=None):
    """What a user finds who does as the refusals say."""
    limit, check = "1 KB", plan.MemoryPlan.check

    def checking(self, sites, *rest, exact=False):
        check(self, sites, *rest, exact=exact)
        if exact or not target.keys() & {"exact", "lam_ratio"}:
            raise StopIteration

    with mock.patch.object(plan.MemoryPlan, "check", checking):
        for _ in range(4):  # for the data, for the trials, for the largest layer, and to succeed
            try:
                step(model, x, target, limit, examples)
            except mtl.MemoryLimitError as refusal:
                limit = re.search(r"about ([\d.e+]+ .B)", str(refusal))[1]
            except StopIteration:
                return parse_limit(limit)
    raise AssertionError(f"{limit} was asked for, and then refused")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def share_of_the_limit_used(case):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    step(mlp(8, 600, 4), torch.randn(700, 8), HALF, None)  # the libraries load their own buffers
    limit = least_limit(*(job := CASES[case]()))
    if case.startswith("waiting"):  # room for some of the passes, which then fill it
        limit += 10**9
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = resident("VmRSS")
    step(*job, limit)
    return (resident("VmHWM") - before) / limit


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_within_the_limit_and_not_far_below(case):
    command = [sys.executable, "-m", "tests.calibration.memory.test_plan", case]
    # The limit leaves out the libraries' own memory. That includes oneDNN's cache of compiled
    # kernels, which grows to about 170 MB on the processors where torch multiplies with it.
    env = os.environ | {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
    share = float(subprocess.check_output(command, cwd=Path(__file__).parents[3], env=env))
    assert 0.25 < share < 1


def test_the_trace_of_a_large_example_counts():
    model, x = mlp(8, *[64] * 8, 4), torch.randn(4000, 8)
    activations = 4000 * 64 * 4 * 8
    assert least_limit(model, x, HALF, examples=x) > least_limit(model, x, HALF) + activations


def test_what_passes_through_no_module_counts_for_the_longest_sample():
    model, short, long = Attention(*mlp(4, 8, 2)), torch.randn(40, 4, 4), torch.randn(2, 1000, 4)
    assert least_limit(model, [short, long], HALF, short[:2]) > 2 * 2 * 1000**2 * 4


def test_the_size_of_every_input_counts():
    def needed(length):
        batches = [(torch.rand(8), torch.randn(8, size, 4)) for size in (2, 2, length)]
        target = HALF | {"forward_fn": lambda model, batch: model(batch[1])}
        return least_limit(mlp(4, 64, 2), batches, target, examples=batches[0])

    assert needed(2000) > needed(2) + 8 * 2000 * 64 * 4


def test_a_refit_counts_the_activations_of_the_dense_model():
    dense, x = (
        nn.Sequential(nn.Conv1d(1, 256, 1), nn.ReLU(), nn.Conv1d(256, 1, 1)),
        torch.randn(4, 1, 8000),
    )
    slim, importance = copy.deepcopy(dense), tp.importance.GroupMagnitudeImportance()
    pruner = tp.pruner.BasePruner(
        slim, (x[:1],), importance, pruning_ratio=0.99, ignored_layers=[slim[-1]]
    )
    pruner.step()
    with pytest.raises(mtl.MemoryLimitError):
        mtl.refit(pruner, dense, x, memory_limit=2 * 256 * 8000 * 4)


def test_the_default_limit_heeds_a_container_and_the_ranks_on_this_machine(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 900\nfile 500\nshmem 100\n")
    (tmp_path / "memberships").write_text("0::/job/step\n")  # the limit is a parent's
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert limits.default_limit(torch.device("cpu"), processes=8) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert limits.default_limit(torch.device("cpu"), processes=8) > 10**6
    (tmp_path / "memberships").write_text("5:cpu:/\n4:memory:/job\n")
    (version_1 := tmp_path / "memory" / "job").mkdir(parents=True)
    (version_1 / "memory.limit_in_bytes").write_text("2000\n")
    (version_1 / "memory.stat").write_text("total_rss 900\ntotal_shmem 100\n")
    assert limits.default_limit(torch.device("cpu"), processes=1) == 600


def test_what_cudas_allocator_merely_caches_is_free(monkeypatch):
    for name, value in (
        ("mem_get_info", (100, 0)),
        ("memory_reserved", 1000),
        ("memory_allocated", 100),
    ):
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert limits.default_limit(torch.device("cuda"), processes=1) == 600


def test_weights_that_are_widened_count():
    def net():
        return nn.Sequential(nn.Embedding(100_000, 8), *mlp(8, 16, 4))

    ids = torch.randint(100, (64,))
    assert least_limit(net().half(), ids, HALF) > least_limit(net(), ids, HALF) + 0.9 * 800_000 * 4


def test_a_model_too_large_to_try_cuts_on_is_refused_before_it_is_traced(monkeypatch):
    monkeypatch.setattr("tp_mtlasso.compression.reconstruction.preparation.find_structure", None)
    model, dense = mlp(8, 1000, 1000, 4), mlp(8, 1000, 1000, 4)
    dense.load_state_dict(model.state_dict())
    with pytest.raises(mtl.MemoryLimitError, match=r"needs about [\d.]+ MB.*Raise"):
        step(model, torch.randn(16, 8), HALF, "5 MB")
    assert same_state(model, dense)


if __name__ == "__main__":
    print(share_of_the_limit_used(sys.argv[1]))
