"""With `int8=True`, whatever a step reports or promises is true of the file that it writes."""

import copy
import re
from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

import tp_mtlasso as mtl
from tests.io.onnx.int8.oracles import check_portable, relative_error, run_file
from tests.networks import measure_of
from tests.stock import joined, mlp, noise, seeded
from tests.trust.witness import are_equal
from tp_mtlasso.compression.int8 import quantizer
from tp_mtlasso.compression.int8.tuning import TUNING
from tp_mtlasso.compression.int8.units import Precision
from tp_mtlasso.compression.timing import clocks
from tp_mtlasso.io.onnx.export import write_graph

X, ASIDE = noise(256, 6), noise(128, 6, seed=1)
IMAGES, OTHER_IMAGES = noise(128, 2, 6, 6), noise(64, 2, 6, 6, seed=1)


@pytest.fixture(scope="module", autouse=True)
def _brief_timing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clocks, "_MIN_TIMING_SECONDS", 0.0)
        yield


def make_pruner(model, x=X, aside=ASIDE, **options):
    return mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, validation=aside, int8=True, **options
    )


@torch.no_grad()
def check_file(pruner, dense, folder, aside=ASIDE):
    """Assert that the report's error is the written file's, and return that file's output."""
    path = pruner.export_onnx(folder / "slim.onnx")
    rounded = sum(precision != "float32" for precision in pruner.report.precisions.values())
    assert check_portable(path) == rounded > 0
    [output] = run_file(path, aside)
    error = relative_error(output, dense(aside))
    assert pruner.report.output_error == pytest.approx(error, rel=1e-3)
    return output


def negative_error(model):
    with torch.no_grad():
        return -relative_error(model(ASIDE), mlp(64)(ASIDE))


@pytest.fixture(scope="module")
def uncut():
    pruner = make_pruner(
        joined(),
        IMAGES,
        OTHER_IMAGES,
        pruning_ratio=0,
        task="classes",
        evaluate=lambda model: model(OTHER_IMAGES).sum(),
        latency_fn=lambda _: 1.0,
    )
    pruner.step()
    return pruner


def test_the_error_verdict_and_score_are_those_of_the_written_file(uncut, tmp_path):
    report, exact = uncut.report, joined()(OTHER_IMAGES).detach()
    output = check_file(uncut, joined(), tmp_path, OTHER_IMAGES)
    assert 1e-4 < report.output_error < 0.02
    assert report.score_after == float(output.sum()) != report.score_before
    agreement = (output.argmax(1) == exact.argmax(1)).float().mean()
    assert measure_of(report.verdict, "agreement").value == pytest.approx(float(agreement))
    assert relative_error(uncut.model(OTHER_IMAGES).detach(), exact) < 1e-5


def test_the_report_says_when_int8_is_no_faster(uncut):
    assert [file.model for file in uncut.report.int8] == ["dense", "slim", "slim int8"]
    assert "int8 is no faster here" in str(uncut.report)


def test_other_dynamic_axes_give_the_same_answers_and_take_other_sizes(uncut, tmp_path):
    before = copy.deepcopy(uncut.model)
    path = uncut.export_onnx(tmp_path / "any.onnx", dynamic_shapes=[{2: "height", 3: "width"}])
    judged = uncut.export_onnx(tmp_path / "judged.onnx")
    assert relative_error(*(run_file(x, OTHER_IMAGES)[0] for x in (path, judged))) < 1e-4
    larger = noise(3, 2, 9, 7)
    assert relative_error(run_file(path, larger)[0], joined()(larger).detach()) < 0.02
    assert are_equal(uncut.model, before)


@pytest.mark.parametrize("name", ["head.bias", "mix.1.running_mean"])
def test_the_file_of_a_model_that_has_changed_is_refused(uncut, name, tmp_path):
    state = copy.deepcopy(uncut.model.state_dict())
    uncut.model.load_state_dict(state | {name: state[name] + 1})
    try:
        with pytest.raises(mtl.ArgumentError, match="changed since the step"):
            uncut.export_onnx(tmp_path / "slim.onnx")
    finally:
        uncut.model.load_state_dict(state)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_file_meets_a_tolerance_at_the_kernels_widths(tmp_path):
    pruner = make_pruner(model := mlp(64), tolerance=0.1)
    pruner.step()
    assert relative_error(check_file(pruner, mlp(64), tmp_path), mlp(64)(ASIDE).detach()) <= 0.1
    assert model[0].out_features in (16, 32, 48)


@pytest.mark.slow
def test_the_file_meets_a_largest_drop(tmp_path):
    pruner = make_pruner(mlp(64), max_drop=0.1, evaluate=negative_error)
    report = pruner.step()
    error = relative_error(check_file(pruner, mlp(64), tmp_path), mlp(64)(ASIDE).detach())
    assert -report.score_after == pytest.approx(error, rel=1e-3)
    assert error <= 0.1 and report.macs_after < report.macs_before


@pytest.mark.slow
def test_the_file_meets_a_speedup_by_the_users_clock(tmp_path, monkeypatch):
    def count_bytes(graph):
        return sum(x.ByteSize() for x in graph.initializer if len(x.dims) == 2)

    opened, open_graph = [], clocks.open_graph

    def record(graph):
        opened.append(onnx.load(write_graph(graph, tmp_path / "timed.onnx")).graph)
        return open_graph(graph)

    def latency(module):
        assert module(X[:3]).shape == (3, 3)
        return count_bytes(opened[-1])

    monkeypatch.setattr(clocks, "open_graph", record)
    pruner = make_pruner(mlp(64), speedup=5, latency_fn=latency)
    report = pruner.step()
    check_file(pruner, mlp(64), tmp_path)
    measured = count_bytes(opened[0]) / count_bytes(onnx.load(tmp_path / "slim.onnx").graph)
    assert measured >= 5 and report.speedup == pytest.approx(measured, rel=0.02)
    assert report.macs_after < report.macs_before


@pytest.mark.slow
def test_a_candidate_of_the_frontier_brings_its_own_file(tmp_path):
    pruner = make_pruner(mlp(48))
    frontier = pruner.frontier()
    assert len(frontier) > 1 and all(report.int8 and report.speedup for report in frontier)
    frontier.apply(0)
    check_file(pruner, mlp(48), tmp_path)


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@seeded
def redundant():
    """A network with a block that does almost nothing, and a layer of low rank."""
    block = Block(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32, bias=False))
    block[2].weight.data *= 1e-3
    wide = nn.Linear(32, 96)
    wide.weight.data = noise(96, 3) @ noise(3, 32) / 8
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), block, wide)


@pytest.mark.slow
def test_factors_removed_blocks_and_recovery_reach_the_file(tmp_path):
    cuts = {"factorize": True, "prune_blocks": True, "recover": 4}
    pruner = make_pruner(redundant(), target_macs=0.11, **cuts)
    report = pruner.step()
    assert report.ranks and report.blocks and report.recovery
    assert "3.first_factor" in report.precisions
    output = check_file(pruner, redundant(), tmp_path)
    assert relative_error(output, pruner.model(ASIDE).detach()) < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_gets_a_file_with_float32_inputs(dtype, tmp_path):
    pruner = make_pruner(mlp().to(dtype), X.to(dtype), ASIDE.to(dtype), pruning_ratio=0)
    pruner.step()
    check_file(pruner, mlp().to(dtype).float(), tmp_path, ASIDE.to(dtype).float())
    assert pruner.model[0].weight.dtype == dtype


def test_a_double_precision_model_is_refused():
    with pytest.raises(mtl.ModelError, match=r"model\.float\(\)"):
        make_pruner(mlp().double(), X.double(), ASIDE.double(), pruning_ratio=0).step()


def test_a_memory_limit_that_is_too_low_names_one_that_is_enough(tmp_path):
    model, limit, messages = mlp(512), 1000, []
    for _ in range(6):
        pruner = make_pruner(model, pruning_ratio=0, memory_limit=limit)
        try:
            pruner.step()
            break
        except mtl.MemoryLimitError as error:
            messages.append(str(error))
            limit = re.search(r"about ([\d.]+ \w+)", messages[-1])[1]
    assert "Making the int8 file" in messages[-1]
    check_file(pruner, mlp(512), tmp_path)


@pytest.mark.slow
def test_an_encoder_decoder_is_judged_along_the_decoders_given_inputs(tmp_path, monkeypatch):
    # With no price on error, every layer is rounded, whatever its measured time.
    monkeypatch.setattr(quantizer, "TUNING", replace(TUNING, prices={}, default_price=0.0))
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=20, decoder_start_token_id=0, use_cache=False, **sizes)
    model = T5ForConditionalGeneration(config).eval()
    # Pairs of almost equal logits make the file choose other tokens than the torch model does.
    model.lm_head.weight.data[1::2] = model.lm_head.weight.data[::2] + 0.003 * noise(10, 16)
    fit, aside = (
        {"input_ids": ids[:, :6], "decoder_input_ids": ids[:, 6:]}
        for ids in torch.randint(2, 20, (2, 32, 10))
    )
    pruner = mtl.MultiTaskLassoPruner(
        model, fit, calibration=[fit], validation=[aside], pruning_ratio=0, int8=True
    )
    report = pruner.step()
    logits = run_file(pruner.export_onnx(tmp_path / "slim.onnx"), *aside.values())[0]
    same = logits.argmax(2) == model(**aside).logits.argmax(2)
    measures = {measure.name: measure.value for measure in report.verdict.measures}
    assert 0 < measures["texts"] == pytest.approx(float(same.all(1).float().mean()))
    assert measures["texts"] < 1


def test_a_layer_left_in_float32_has_the_weights_that_the_others_were_rounded_for(monkeypatch):
    precisions = {"0": Precision.INT8, "2": Precision.INT8, "4": Precision.FLOAT32}
    monkeypatch.setattr(quantizer.Conversion, "choose_precisions", lambda *_: precisions)
    model = mlp(64)
    model[4].weight.data *= 100  # Rebalancing then moves the torch model far from the dense one.
    model[4].bias.data.zero_()
    assert make_pruner(model, pruning_ratio=0).step().output_error < 0.03


def test_onnx_runtime_does_not_fuse_a_sum_into_its_slow_kernel_for_layer_norms(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x, aside = noise(64, 5, 16), noise(32, 5, 16, seed=1)
    pruner = make_pruner(copy.deepcopy(layer), x, aside, pruning_ratio=0)
    pruner.step()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path := pruner.export_onnx(tmp_path / "slim.onnx"), options)
    kinds = {node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node}
    assert "LayerNormalization" in kinds and "SkipLayerNormalization" not in kinds
    assert relative_error(run_file(path, aside)[0], layer(aside).detach()) < 0.03
