"""Measure how much memory a forward pass takes, by tracking the tensors of one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.model.calling import Runner, result_or_error
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Activations:
    """The memory of a pass through the model, in bytes for each input element of its batch.

    Multiply by `volume_of(batch)` to get bytes.

    Attributes:
        forward: The peak of a forward pass.
        backward: The peak with autograd, which keeps the tensors that the forward pass creates.
        graph: What autograd still keeps once the outputs are freed.
        output: The size of the model's outputs.
        growth: The ratio of `forward` to its value for the probe samples. It has no unit.
    """

    forward: float
    backward: float
    graph: float
    output: float
    growth: float = 1.0

    def or_else(self, other: Activations) -> Activations:
        """Return an estimate that is large enough for both this pass and `other`.

        It takes the larger of each peak, keeps this `output`, and scales `growth` with `forward`.
        """
        forward = max(self.forward, other.forward)
        backward, graph = max(self.backward, other.backward), max(self.graph, other.graph)
        growth = self.growth * forward / max(self.forward, 1)
        return Activations(forward, backward, graph, self.output, growth)


def run_and_measure_memory(run: Runner, batch: Any) -> tuple[Any, Activations]:
    """Run the model on `batch`, and return its output and an estimate of the pass's memory."""
    with tentatively(run.model):
        tracker = MemoryTracker(run.model, batch)
        output = result_or_error(lambda: _OperatorTracking(tracker).run_tracked(run, batch))
        if isinstance(output, Exception):  # Not every operator works under a dispatch mode.
            output = run_and_check(run, batch)
    # Kernels need scratch space, outputs are copied to be compared, and gradients come on top.
    forward = tracker.peak_bytes + 2 * tracker.largest_bytes
    backward = tracker.total_bytes + forward
    returned = sum(tensor.nbytes for tensor in tensors(output))
    graph = tracker.total_bytes - returned
    sizes = (max(size, 0) / volume_of(batch) for size in (forward, backward, graph, returned))
    return output, Activations(*sizes)


class _OperatorTracking(compat.DispatchMode):
    """A dispatch mode that reports the result of every operator to a `MemoryTracker`.

    Module hooks alone would miss tensors that exist only inside a module, such as attention scores.
    """

    def __init__(self, tracker: MemoryTracker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracker = tracker

    def run_tracked(self, run: Runner, batch: Any) -> Any:
        """Run the model on `batch` with every operator tracked, and return its output."""
        with self:
            return run_and_check(run, batch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, and report its result to the tracker."""
        self._tracker.track(result := func(*args, **kwargs or {}))
        return result


class MemoryTracker:
    """A tracker of the memory of the tensors that go into and out of a model's modules.

    The weights and the batch are not counted, since they exist anyway.

    Attributes:
        total_bytes: The size of all storages that were seen.
        peak_bytes: The most bytes that were alive at once.
        largest_bytes: The size of the largest storage.
    """

    def __init__(
        self, model: nn.Module, batch: Any, is_active: Callable[[], bool] = lambda: True
    ) -> None:
        """Hook every module of `model`. The caller must remove the hooks.

        Tensors are counted only while `is_active()` returns True.
        """
        self._is_active = is_active
        self._preexisting = set(_storages([*model.parameters(), *model.buffers(), *tensors(batch)]))
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.total_bytes = self.peak_bytes = self.largest_bytes = 0
        for module in model.modules():
            module.register_forward_pre_hook(lambda _, args: self.track(args))
            module.register_forward_hook(lambda _, __, output: self.track(output), prepend=True)

    def held_by(self, frame: FrameType | None, state: Any) -> int:
        """Return the bytes of activations that a paused forward pass keeps alive.

        That covers the tracked tensors that still exist, the tensors in `state`, and the local
        variables of `frame` and of its callers.
        """
        alive = {*self._live, *_storages(tensors(state))}
        while frame is not None:
            for value in frame.f_locals.values():
                alive.update(_storages(value if isinstance(value, tuple | list) else [value]))
            frame = frame.f_back
        return sum(storage.nbytes() for storage in alive - self._preexisting)

    def track(self, values: Any) -> None:
        """Start to track the new tensors in the nested `values`, and update the byte counts."""
        if not self._is_active():
            return
        for storage in _storages(tensors(values)):
            if storage not in self._live and storage not in self._preexisting:
                self._live.add(storage)
                self.total_bytes += storage.nbytes()
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                self.peak_bytes = max(self.peak_bytes, sum(s.nbytes() for s in self._live))


def _storages(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    """Yield the storage of each of `values` that is a tensor and has one."""
    for value in values:
        if isinstance(value, Tensor) and compat.has_storage(value):
            yield value.untyped_storage()
