"""The benchmarks measure what they say. Their timings are not tested."""

from dataclasses import replace

import numpy
import pytest
import torch
from matplotlib.image import imread
from transformers import BertConfig, BertModel

from examples.benchmarks import cases, growth, headline, memory, results, rivals, selection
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


def build_digit_model():
    return Named(*trained_mlp())


def make_digit_case():
    dense, (x, unseen) = build_digit_model(), digits()
    score = cases.score_classes([{"x": unseen}], dense(unseen).argmax(1))
    batches = [{"x": part} for part in x.split(64)]
    return cases.Case(dense, [], batches, {"x": x[:1]}, score, cases.own_class_loss, [dense[-1]])


@pytest.mark.slow
def test_every_method_is_scored_and_timed_as_its_file(tmp_path):
    numpy.save(data := tmp_path / "x.npy", digits()[0].numpy())
    factory = "tests.examples.test_benchmarks:build_digit_model"
    arguments = [factory, "--data", str(data), "--macs", "0.3", "--steps", "2"]
    case, path = replace(make_digit_case(), arguments=arguments), tmp_path / "results.json"
    headline.measure_case("flowers", case, ["command", "onnxruntime", "parts"], tmp_path, path)
    rows = results.read_results(path)["flowers"]
    assert rows["dense"].score == 100 and rows["ONNX Runtime"].score > 97
    assert 0.2 < rows["tp-mtlasso"].macs <= 0.3 and rows["tp-mtlasso"].verdict is not None
    assert rows["+ the refit"].score > rows["magnitude, at one ratio"].score


def test_the_published_tables_are_those_of_the_results_file(tmp_path):
    found = results.read_results(headline.ROOT / "examples" / "benchmarks" / "results.json")
    tables = results.format_tables(found).split("\n\n")
    page = (headline.ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    assert len(tables) > 1 and [table for table in tables if table not in page] == []
    assert tables[0] in (headline.ROOT / "README.md").read_text("utf-8")
    results.draw_picture(found, tmp_path / "headline.png")
    assert imread(tmp_path / "headline.png").std() > 0


def test_the_answer_is_the_best_span_inside_the_context():
    ids = torch.tensor([1, 10, 2, 20, 21, 22, 2, 0])
    start, end = torch.tensor([[0, 9, 0, 0, 5, 0, 0, 9], [0, 9, 0, 6, 0, 4, 0, 9]])
    assert cases.find_answer(ids, start, end, separator=2) == [21, 22]
    assert cases.overlap_f1([21, 22], [20, 21, 22]) == 0.8


@pytest.mark.parametrize("taylor", [False, True])
def test_the_stock_pruners_meet_the_budget_with_heads_too(taylor):
    config = BertConfig(
        vocab_size=50,
        hidden_size=128,
        num_hidden_layers=1,
        num_attention_heads=8,
        intermediate_size=256,
    )
    ids = torch.randint(50, (2, 16, 6))
    batches = [{"input_ids": x, "attention_mask": x >= 0, "token_type_ids": 0 * x} for x in ids]
    case = cases.embedding_case(BertModel(config, add_pooling_layer=False), [], batches, batches)
    slim = rivals.prune_with_stock_criterion(case, 0.5, taylor=taylor)
    assert 0.35 < rivals.measure_macs(slim, case) <= 0.5
    assert slim.encoder.encoder.layer[0].attention.self.query.out_features < 128
    assert case.score(lambda batch: [case.model(**batch)]).mean() == 1
