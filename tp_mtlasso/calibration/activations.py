"""How much memory a forward pass takes, found by watching one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.pieces import volume_of
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.trees import tensors


@dataclass(frozen=True)
class Activations:
    """The bytes that a pass takes, for each unit of its batch's volume."""

    forward: float  # at its peak
    backward: float  # with autograd, which keeps what the forward pass has made
    graph: float  # what autograd still holds once the outputs are gone


def watched_run(run: Runner, batch: Any) -> tuple[Any, Activations]:
    """The model's output, and the memory that it took."""
    with tentatively(run.model):
        ledger = Ledger(run.model)
        output = checked_run(run, batch)
    # Hooks miss what comes and goes within a module, and outputs are copied to be compared.
    forward = ledger.peak_bytes + 2 * ledger.largest_bytes
    backward = 1.5 * ledger.total_bytes + 3 * ledger.largest_bytes
    graph = ledger.total_bytes - sum(tensor.nbytes for tensor in tensors(output))
    sizes = (max(size, 0) / volume_of(batch) for size in (forward, backward, graph))
    return output, Activations(*sizes)


class Ledger:
    """The memory of the tensors that go into and out of a model's modules, while `watching`.

    Its hooks are for the caller to undo.
    """

    def __init__(self, model: nn.Module, watching: Callable[[], bool] = lambda: True) -> None:
        self._watching = watching
        self._weights = set(_storages([*model.parameters(), *model.buffers()]))
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.total_bytes = self.peak_bytes = self.largest_bytes = 0
        for module in model.modules():
            module.register_forward_pre_hook(lambda _, args: self._note(args))
            module.register_forward_hook(lambda _, __, output: self._note(output), prepend=True)

    def held_by(self, frame: FrameType | None) -> int:
        """By a pass that waits at `frame`: what it has shown, and its local variables too."""
        held = set(self._live)
        while frame is not None:
            for value in frame.f_locals.values():
                held.update(_storages(value if isinstance(value, tuple | list) else [value]))
            frame = frame.f_back
        return sum(storage.nbytes() for storage in held - self._weights)

    def _note(self, values: Any) -> None:
        if not self._watching():
            return
        for storage in _storages(tensors(values)):
            if storage not in self._live and storage not in self._weights:
                self._live.add(storage)
                self.total_bytes += storage.nbytes()
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                self.peak_bytes = max(self.peak_bytes, sum(s.nbytes() for s in self._live))


def _storages(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, Tensor) and torch._C._has_storage(value):
            yield value.untyped_storage()
