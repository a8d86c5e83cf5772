"""Timing ONNX files against each other."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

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
    runtimes = [Runtime(as_path(path)) for path in paths]
    least = [math.inf] * len(runtimes)
    for _ in range(repeats):
        for position, runtime in enumerate(runtimes):
            given = runtime.ordered(named)
            start = perf_counter()
            runtime.execute(given)
            least[position] = min(least[position], perf_counter() - start)
    return least
