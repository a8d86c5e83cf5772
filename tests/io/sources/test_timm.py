"""A timm model takes weights that were fine-tuned to other classes."""

import pytest
import timm
import torch
import torch_pruning as tp
from safetensors.torch import save_model

import tp_mtlasso as mtl
from tp_mtlasso.io.sources.folder import open_source, save_folder


@pytest.mark.parametrize("classes", [0, 5, 1200])
@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_weights_with_any_number_of_classes_load_and_the_folder_reopens(name, classes, tmp_path):
    tuned, images = timm.create_model(name, num_classes=classes).eval(), torch.randn(1, 3, 32, 32)
    save_model(tuned, weights := tmp_path / "tuned.safetensors")
    source = open_source(f"timm:{name}", weights, None, trusted=False)
    assert source.model(images).equal(tuned(images))
    pruner = tp.pruner.BasePruner(source.model, images, tp.importance.GroupMagnitudeImportance())
    save_folder(source, pruner, tmp_path)
    assert mtl.load_pretrained(tmp_path)(images).equal(tuned(images))


def test_the_weights_of_another_architecture_are_still_refused(tmp_path):
    save_model(timm.create_model("test_vit", num_classes=5), file := tmp_path / "vit.safetensors")
    with pytest.raises(mtl.FileError, match="does not fit"):
        open_source("timm:test_resnet", file, None, trusted=False)
