"""The benchmarks measure what they say. Their timings are not tested."""

import pytest
import torch

from tests.networks import digits, error, trained_mlp, widths

pytestmark = pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")


def test_the_ablation_compares_different_choices_at_equal_widths(example):
    benchmark, dense, (x, unseen) = example("benchmark_selection"), trained_mlp(), digits()
    methods = (benchmark.MAGNITUDE, "plain lasso", "reweighted and polished")
    slims = [benchmark.pruned(dense, x, 0.75, method) for method in methods]
    assert all(widths(slim) == [24, 16] for slim in slims)
    *others, polished = (error(slim, dense, unseen) for slim in slims)
    assert polished < min(others)


def test_the_time_benchmark_finds_every_part_of_the_work(example):
    shares = example("benchmark_time").measure(1, 16, 8).shares
    assert len(shares) == 7
    assert all(share > 0 for share in shares.values())


def test_the_memory_benchmark_sees_a_passing_peak(example):
    def work():
        block = torch.ones(50_000_000)
        for _ in range(10):
            block.mul_(2)

    assert example("benchmark_memory").peak_bytes(work) == pytest.approx(2e8, rel=0.25)
