"""Telling whether tensors still hold what they held."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor


def fingerprint(named: Iterable[tuple[str, Tensor]]) -> int:
    """A checksum of names, shapes, dtypes and values. Version counters miss writes to `.data`."""
    checksum = 0
    for name, tensor in named:
        checksum = zlib.crc32(f"{name} {list(tensor.shape)} {tensor.dtype}".encode(), checksum)
        if tensor.numel():
            flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
            checksum = zlib.crc32(
                flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data, checksum
            )
    return checksum
