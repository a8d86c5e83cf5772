"""What holds for the int8 file of any architecture."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import tp_mtlasso as mtl
from tests.io.onnx.int8.oracles import check_portable, relative_error, run_file
from tests.trust.architectures import Architecture, Block, architectures
from tests.trust.test_properties import examples

ARCHITECTURES = architectures().map(lambda architecture: replace(architecture, double=False))
TARGETS = st.sampled_from(
    [
        {"pruning_ratio": 0.5},
        {"pruning_ratio": 0},
        {"tolerance": 0.3},
        {"target_macs": 0.5, "factorize": True, "prune_blocks": True, "recover": 4},
    ]
)


def check_int8(architecture, target, folder):
    dense, model = architecture.build(), architecture.build()
    x, aside = architecture.data(128), architecture.data(32, seed=1)
    pruner = mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, validation=aside, int8=True, latency_fn=lambda _: 1.0, **target
    )
    try:
        report = pruner.step()
    except mtl.InfeasibleError:
        assert "target_macs" in target
        return
    path = pruner.export_onnx(folder / "slim.onnx")
    rounded = sum(precision != "float32" for precision in report.precisions.values())
    is_shared = any(block.join == "shared" for block in architecture.blocks)
    assert check_portable(path) == rounded or is_shared  # A shared layer has two nodes.

    def error_against(reference, inputs):
        with torch.no_grad():
            pairs = zip(run_file(path, inputs), reference(inputs), strict=True)
        return max(0.0 if a.equal(b) else relative_error(a, b) for a, b in pairs)

    # The pruner shuffles the samples, and a sample's place in its batch can tip one rounding.
    errors = (error_against(dense, aside.roll(places, 0)) for places in range(len(aside)))
    assert any(report.output_error == pytest.approx(x, rel=1e-3, abs=1e-5) for x in errors)
    assert report.output_error <= target.get("tolerance", float("inf"))
    assert error_against(model, x) < 0.2


@examples(3)
@given(architecture=ARCHITECTURES, target=TARGETS)
def test_the_file_is_portable_accurate_and_as_reported(tmp_path, architecture, target):
    check_int8(architecture, target, tmp_path)


@pytest.mark.slow
def test_it_holds_with_depthwise_convolutions_and_hard_swish(tmp_path):
    blocks = (
        Block("chain", 0, 0, 12, "hardswish", bias=False, norm=True),
        Block("depthwise", 0, 0, 12, "hardswish", bias=False, norm=True),
        Block("gate", 0, 0, 12, "sigmoid", bias=True, norm=False),
        Block("residual", 0, 0, 9, "relu6", bias=True, norm=True),
    )
    check_int8(Architecture(blocks, 3, False, 3, False, seed=0), {"pruning_ratio": 0.25}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(10))
def test_it_holds_on_two_hundred_architectures(part, tmp_path):
    @seed(part)
    @settings(examples(20), derandomize=False)
    @given(ARCHITECTURES, TARGETS)
    def check(architecture, target):
        check_int8(architecture, target, tmp_path)

    check()
