"""From pruning to a verified ONNX file, with nothing but the model, an example and data."""

import re

import pytest

import tp_mtlasso as mtl
from tests.structure.graph.toys import distance, narrowed, prune, widths
from tests.zoo.catalogue import ZOO
from tp_mtlasso.model.calling import call
from tp_mtlasso.utils.trees import tensors


def expected_layers(entry, model):
    if entry.shrinking:
        return {name for name in widths(model) if re.fullmatch(entry.shrinking, name)}
    return {name for name in widths(model) if not re.fullmatch(entry.staying, name)}


def assert_deployable(model, inputs, path):
    mtl.export_onnx(model, inputs(2), path)
    verification = mtl.verify_onnx(path, model, inputs(3), tolerance=1e-4, cost="same")
    assert verification.passed, verification


def assert_trainable(model, inputs, layers):
    outputs = [y for y in tensors(call(model.train(), inputs(4))) if y.requires_grad]
    sum(y.square().mean() for y in outputs).backward()
    for name in layers:
        assert model.get_submodule(name).weight.grad.isfinite().all()


# Each of these is built from blocks that a smaller entry has too, and is exported with the sweeps.
LARGE = {"googlenet", "swin", "deeplab", "resnet50", "regnet", "efficientnet", "mobilenet_v2"}
LARGE |= {"vgg_bn", "resnext", "timm_resnet", "vit", "distilbert", "whisper", "alexnet"}
LARGE |= {"llama", "gpt2"}  # whose exports `test_transformers.py` checks


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.slow
def test_needless_neurons_go_and_the_model_trains_and_deploys(name, tmp_path):
    entry = ZOO[name]
    model = entry.model()
    expected = expected_layers(entry, model)
    dense, report = prune(entry.plant(model, expected), entry.inputs, pruning_ratio=0.25)

    assert expected
    assert narrowed(dense, model) == expected
    assert report.params_after < report.params_before
    assert list(model.state_dict()) == list(dense.state_dict())
    assert distance(model, dense, entry.inputs(8)) < 0.01
    if name not in LARGE:
        assert_deployable(model, entry.inputs, tmp_path / "slim.onnx")
    assert_trainable(model, entry.inputs, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(LARGE))
def test_the_larger_ones_deploy_too(name, tmp_path):
    entry = ZOO[name]
    model = entry.model()
    prune(entry.plant(model, expected_layers(entry, model)), entry.inputs, pruning_ratio=0.25)
    assert_deployable(model, entry.inputs, tmp_path / "slim.onnx")
