"""How much memory a forward pass takes, found by watching one."""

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
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Activations:
    """The bytes that a pass takes, for each unit of its batch's volume."""

    forward: float  # at its peak
    backward: float  # with autograd, which keeps what the forward pass has made
    graph: float  # what autograd still holds once the outputs are gone
    output: float  # what the model returns
    growth: float = 1.0  # of `forward`, over what it is for the probe

    def or_else(self, other: Activations) -> Activations:
        """Enough for either pass."""
        forward = max(self.forward, other.forward)
        backward, graph = max(self.backward, other.backward), max(self.graph, other.graph)
        growth = self.growth * forward / max(self.forward, 1)
        return Activations(forward, backward, graph, self.output, growth)


def watched_run(run: Runner, batch: Any) -> tuple[Any, Activations]:
    """The model's output, and the memory that it took."""
    with tentatively(run.model):
        tracker = MemoryTracker(run.model, batch)
        output = result_or_error(lambda: _Operators(tracker).watch(run, batch))
        if isinstance(output, Exception):  # not every operator can be watched
            output = checked_run(run, batch)
    # Kernels need scratch space, outputs are copied to be compared, and gradients come on top.
    forward = tracker.peak_bytes + 2 * tracker.largest_bytes
    backward = tracker.total_bytes + forward
    returned = sum(tensor.nbytes for tensor in tensors(output))
    graph = tracker.total_bytes - returned
    sizes = (max(size, 0) / volume_of(batch) for size in (forward, backward, graph, returned))
    return output, Activations(*sizes)


class _Operators(compat.DispatchMode):
    """Shows a tracker what comes and goes within modules, as attention's scores do."""

    def __init__(self, tracker: MemoryTracker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracker = tracker

    def watch(self, run: Runner, batch: Any) -> Any:
        with self:
            return checked_run(run, batch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tracker.note(result := func(*args, **kwargs or {}))
        return result


class MemoryTracker:
    """The memory of the tensors that go into and out of a model's modules, while `watching`.

    The weights and the batch are there anyway. Its hooks are for the caller to undo.
    """

    def __init__(
        self, model: nn.Module, batch: Any, watching: Callable[[], bool] = lambda: True
    ) -> None:
        self._watching = watching
        self._given = set(_storages([*model.parameters(), *model.buffers(), *tensors(batch)]))
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.total_bytes = self.peak_bytes = self.largest_bytes = 0
        for module in model.modules():
            module.register_forward_pre_hook(lambda _, args: self.note(args))
            module.register_forward_hook(lambda _, __, output: self.note(output), prepend=True)

    def held_by(self, frame: FrameType | None, state: Any) -> int:
        """By a pass that waits at `frame`: what it has shown, and its local variables too."""
        held = {*self._live, *_storages(tensors(state))}
        while frame is not None:
            for value in frame.f_locals.values():
                held.update(_storages(value if isinstance(value, tuple | list) else [value]))
            frame = frame.f_back
        return sum(storage.nbytes() for storage in held - self._given)

    def note(self, values: Any) -> None:
        if not self._watching():
            return
        for storage in _storages(tensors(values)):
            if storage not in self._live and storage not in self._given:
                self._live.add(storage)
                self.total_bytes += storage.nbytes()
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                self.peak_bytes = max(self.peak_bytes, sum(s.nbytes() for s in self._live))


def _storages(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, Tensor) and compat.has_storage(value):
            yield value.untyped_storage()
