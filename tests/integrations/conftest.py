"""The recipes run on tiny models and files that are made here."""

import gzip

import numpy as np
import pytest
import timm
import torch
from PIL import Image


@pytest.fixture(scope="session")
def fashion_folder(tmp_path_factory):
    """Idx files in which class k has a bright row 2k."""
    folder, random = tmp_path_factory.mktemp("fashion"), np.random.default_rng(0)
    for split in ("train", "t10k"):
        labels = random.integers(10, size=200, dtype=np.uint8)
        images = random.integers(64, size=(200, 28, 28), dtype=np.uint8)
        images[np.arange(200), 2 * labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder


@pytest.fixture(scope="session")
def timm_name(tmp_path_factory):
    torch.manual_seed(0)
    arguments = {"channels": (16, 16, 16, 16), "num_classes": 5, "zero_init_last": False}
    model = timm.create_model(
        "resnet10t", **arguments, pretrained_cfg_overlay={"input_size": (3, 32, 32)}
    )
    folder = tmp_path_factory.mktemp("timm")
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """40 images in two subfolders, among what else a folder of photos collects."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    forms = [("RGB", "jpg"), ("L", "JPEG"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "tif")]
    for i in range(40):
        mode, suffix = forms[i % len(forms)]
        pixels = random.integers(256, size=(3, 4, 3), dtype=np.uint8)
        (place := folder / f"class {i % 2}").mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((40 + i, 36)).convert(mode).save(place / f"{i}.{suffix}")
    for stray in (".DS_Store", "._0.jpg", "Thumbs.db", "labels.csv", "broken.jpg"):
        (folder / stray).write_bytes(b"no image")
    (folder / "album.png").mkdir()
    return folder
