"""Time ONNX files against each other in ONNX Runtime."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from torch import Tensor

from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.utils.arguments import check_integer
from tp_mtlasso.utils.files import PathLike, as_path
from tp_mtlasso.utils.trees import map_tensors, named_tensors

_CLOCK_RESOLUTION = 1e-9
_MAX_EXTRA_ROUNDS = 1000


def onnx_latencies(paths: Sequence[PathLike], inputs: Any, *, repeats: int = 50) -> list[float]:
    """Measure how long ONNX Runtime takes to run each of several files on one batch.

    The files run on the CPU, with `torch.get_num_threads()` threads and all of ONNX Runtime's
    optimisations. They take turns, so that other load on the machine slows them equally.

    Args:
        paths: The ONNX files, which must all take the same inputs.
        inputs: One batch, as a tensor, a tuple of tensors or a dict of tensors. A dict is matched
            with a file's inputs by name, and anything else by position.
        repeats: How many times each file is run.

    Returns:
        The shortest time of each file, in seconds, in the order of `paths`.

    Raises:
        ArgumentError: `repeats` is not a positive integer.
        FileError: A file cannot be loaded, or cannot run on `inputs`.
    """
    check_integer("repeats", repeats, 1)
    named = dict(named_tensors(map_tensors(lambda tensor: tensor.detach(), inputs)))
    runtimes = [Runtime(as_path(path)) for path in paths]
    return measure_shortest_times(runtimes, named, repeats, 0.0, perf_counter)


def measure_shortest_times(
    runtimes: Sequence[Runtime],
    inputs: dict[str, Tensor],
    rounds: int,
    seconds: float,
    timer: Callable[[], float],
) -> list[float]:
    """Run the sessions in turns on `inputs`, and return the shortest time of each, in seconds.

    Timing goes on for at least `rounds` rounds, and until all runs add up to at least `seconds`
    or there have been so many that more would not help.
    """
    times: list[list[float]] = [[] for _ in runtimes]
    while rounds > 0 or (seconds > 0 and rounds > -_MAX_EXTRA_ROUNDS):
        for position, runtime in enumerate(runtimes):
            given = runtime.order_inputs(inputs)
            start = timer()
            runtime.execute(given)
            elapsed = timer() - start
            times[position].append(elapsed)
            seconds -= elapsed
        rounds -= 1
    # In a virtual machine, a thread's clock now and then misses a whole run, and reads zero.
    return [min(filter(None, readings), default=_CLOCK_RESOLUTION) for readings in times]
