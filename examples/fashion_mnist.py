"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as tensors, for the examples that need it."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt-get install dataset-fashion-mnist
CACHE = Path.home() / ".cache" / "tp-mtlasso"


def load(*, train: bool, folder: Path | None = None) -> tuple[Tensor, Tensor]:
    """Images (N×1×28×28, from 0 to 1) and labels.

    They come from a `folder` of gzipped idx files, else from Debian's package, else from
    torchvision's download.
    """
    if folder is None and not DEBIAN.is_dir():
        from torchvision.datasets import FashionMNIST

        dataset = FashionMNIST(CACHE, train=train, download=True)
        return dataset.data[:, None] / 255, dataset.targets
    folder, split = folder or DEBIAN, "train" if train else "t10k"
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz")
    return images[:, None] / 255, read_idx(folder / f"{split}-labels-idx1-ubyte.gz").long()


def read_idx(path: Path) -> Tensor:
    """An idx file of bytes: its fourth byte counts the dimensions, whose sizes come next."""
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))
