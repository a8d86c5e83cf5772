"""A checksum that tells whether tensors have changed."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor


def fingerprint(named: Iterable[tuple[str, Tensor]]) -> int:
    """Return a CRC-32 checksum of the names, shapes, dtypes and values of the given tensors.

    Version counters would be cheaper, but they miss writes through `.data`.
    """
    checksum = 0
    for name, tensor in named:
        checksum = zlib.crc32(f"{name} {list(tensor.shape)} {tensor.dtype}".encode(), checksum)
        if tensor.numel():
            flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
            checksum = zlib.crc32(
                flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data, checksum
            )
    return checksum
