"""Exports take seconds, so the ONNX tests share these two. Tests copy them before transaction."""

import pytest

from tests.io.onnx.models import Tagger, convnet, images, tokens
from tp_mtlasso.io.onnx.export import export_onnx


@pytest.fixture(scope="session")
def convnet_file(tmp_path_factory):
    return export_onnx(convnet(), images(1), tmp_path_factory.mktemp("onnx") / "convnet.onnx")


@pytest.fixture(scope="session")
def tagger_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "tagger.onnx"
    lengths = {"input_ids": {1: "length"}, "attention_mask": {-1: "length"}}
    return export_onnx(Tagger(), tokens(1, 1), path, dynamic_shapes=lengths)
