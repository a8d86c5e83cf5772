"""Timing ONNX files against each other."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from torch import Tensor

from tp_mtlasso.export.onnx.runtime import Runtime
from tp_mtlasso.utils.arguments import check_integer
from tp_mtlasso.utils.files import PathLike, as_path
from tp_mtlasso.utils.trees import map_tensors, named_tensors


def onnx_latencies(paths: Sequence[PathLike], inputs: Any, *, repeats: int = 50) -> list[float]:
    """The least time, in seconds, that ONNX Runtime takes to run each file on one batch.

    It runs on the CPU with `torch.get_num_threads()` threads and all its optimisations on. The
    files take turns, so that whatever else the machine is doing slows them alike.
    """
    check_integer("repeats", repeats, 1)
    named = dict(named_tensors(map_tensors(lambda tensor: tensor.detach(), inputs)))
    return least_times([Runtime(as_path(path)) for path in paths], named, repeats)


def least_times(
    runtimes: Sequence[Runtime], inputs: dict[str, Tensor], rounds: int, seconds: float = 0.0
) -> list[float]:
    """They take turns for that many rounds, and until they have run for that long."""
    least = [math.inf] * len(runtimes)
    while rounds > 0 or seconds > 0:
        for position, runtime in enumerate(runtimes):
            given = runtime.ordered(inputs)
            start = perf_counter()
            runtime.execute(given)
            least[position] = min(least[position], taken := perf_counter() - start)
            seconds -= taken
        rounds -= 1
    return least
