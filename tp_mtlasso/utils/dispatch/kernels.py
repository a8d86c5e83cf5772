"""Choosing the fastest kernels for matrix products: their library, and their precision.

On a CPU torch uses MKL by default, which can have half of oneDNN's speed on AMD processors. The
only way to ask for oneDNN is to allow bfloat16, which it then uses only on processors with matrix
units. So that setting is tried, and kept only if it is both faster and exact.
"""

import functools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.process import is_only_thread

_MIN_WEIGHTS = 256 * 256  # A model with no larger matrix has too little to gain.
_MIN_GAIN, _MAX_ERROR = 1.3, 1e-5
_TRIAL_SIZE, _TRIAL_RUNS = 512, 5


@contextmanager
def fastest_products(model: nn.Module) -> Iterator[None]:
    """Multiply float32 matrices with oneDNN inside the block, if that pays for `model`.

    The setting is global, so nothing is done if other threads are running.
    """
    is_large = any(p.numel() >= _MIN_WEIGHTS and p.is_cpu for p in model.parameters())
    with ExitStack() as undo:
        if is_large and is_only_thread() and _is_onednn_better():
            undo.enter_context(_using_onednn())
        yield


def suits_mixed_precision(model: nn.Module) -> bool:
    """Return whether `model` has large matrices, and its device has instructions for bfloat16."""
    largest = max(model.parameters(), key=Tensor.numel)
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    if largest.numel() < _MIN_WEIGHTS or largest.dtype != torch.float32 or is_recurrent:
        return False
    if largest.is_cuda:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return largest.is_cpu and compat.has_cpu_bfloat16()


@contextmanager
def _using_onednn() -> Iterator[None]:
    """Send torch's float32 matrix products to oneDNN inside the block."""
    backend: Any = torch.backends.mkldnn
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before


@functools.cache
def _is_onednn_better() -> bool:
    """Return whether oneDNN's products are clearly faster here, and still in full precision."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(
        _TRIAL_SIZE, _TRIAL_SIZE, generator=generator, dtype=torch.float32, device="cpu"
    )
    exact = x.double() @ x.double()
    usual_seconds = _time_square(x)
    with _using_onednn():
        error = float((x @ x - exact).norm() / exact.norm())
        return error < _MAX_ERROR and _MIN_GAIN * _time_square(x) < usual_seconds


def _time_square(x: Tensor) -> float:
    """Return the shortest time that the product of `x` with itself takes."""
    times = []
    for _ in range(_TRIAL_RUNS):
        start = time.perf_counter()
        torch.mm(x, x)
        times.append(time.perf_counter() - start)
    return min(times)
