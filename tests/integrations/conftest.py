"""The recipes run on a tiny data set that is made here."""

import gzip

import numpy as np
import pytest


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
