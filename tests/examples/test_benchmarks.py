"""The benchmarks measure what they say. Their timings are not tested."""

import pytest
import torch
from matplotlib.image import imread
from transformers import BertConfig, BertModel

from examples.benchmarks import cases, growth, headline, memory, methods, selection
from tests.networks import digits, error, trained_mlp, widths


def test_the_ablation_compares_different_choices_at_equal_widths():
    dense, (x, unseen) = trained_mlp(), digits()
    methods = (selection.MAGNITUDE, "plain lasso", "reweighted and polished")
    slims = [selection.pruned(dense, x, 0.75, method) for method in methods]
    assert all(widths(slim) == [24, 16] for slim in slims)
    *others, polished = (error(slim, dense, unseen) for slim in slims)
    assert polished < min(others)


def test_the_time_benchmark_finds_every_part_of_the_work():
    shares = growth.measure(1, 16, 8).shares
    assert len(shares) == 7
    assert all(share > 0 for share in shares.values())


def test_the_memory_benchmark_sees_a_passing_peak():
    def work():
        block = torch.ones(50_000_000)
        for _ in range(10):
            block.mul_(2)

    assert memory.peak_bytes(work) == pytest.approx(2e8, rel=0.25)


class Named(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.slow
def test_the_headline_scores_the_files_that_it_times(tmp_path):
    dense, x = trained_mlp(), torch.cat(digits())
    case = cases.classifier("digits", Named(*dense), x, dense(x).argmax(1))
    rows = headline.measure(case, sizes=[0.3], steps=2)
    scores = {row.method: row.score for row in rows}
    assert len(scores) == 11
    assert scores["dense"] == 100
    assert all(0.2 < row.macs < 0.3 for row in rows[2:])
    assert scores["tp-mtlasso"] > max(scores["magnitude"], scores["Taylor"])
    assert "| dense | 100% | 100.0 | 1.00 | 0 |" in headline.table("digits", rows)
    headline.plot({"digits": rows}, tmp_path / "headline.png")
    assert imread(tmp_path / "headline.png").std() > 0


@pytest.mark.parametrize("method", ["magnitude", "Taylor"])
def test_the_stock_pruners_meet_the_budget_with_heads_too(method):
    config = BertConfig(
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=8,
        intermediate_size=128,
    )
    ids = torch.randint(50, (4, 16, 6))
    batches = [{"input_ids": some, "attention_mask": torch.ones_like(some)} for some in ids]
    case = cases.embedder("", BertModel(config, add_pooling_layer=False), batches, batches)
    slim = methods.METHODS[method](case, 0.5)
    assert 0.4 < methods.flops(slim, case) / methods.flops(case.model, case) <= 0.5
    assert slim.encoder.encoder.layer[0].attention.self.query.out_features < 64
    assert case.score(lambda batch: case.model(**batch)) == 100
