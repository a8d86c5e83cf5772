"""Communication between the processes that share the calibration data under `torch.distributed`."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tp_mtlasso.model.state import named_state
from tp_mtlasso.utils.fingerprint import fingerprint

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """The processes that prune one model together, with collective operations among them.

    Every process gets the same answers, so that all go on to make the same decisions. Each method
    that communicates must be called by all processes. With one process, nothing is sent.

    Attributes:
        count: The number of processes.
        device: This process's device, to which tensors from other accelerators are moved.
    """

    count: int = 1
    device: torch.device | None = None

    @classmethod
    def current(cls, wanted: bool, device: torch.device) -> Processes:
        """Return the running distributed group, or a single process if none runs or is `wanted`."""
        is_distributed = wanted and dist.is_available() and dist.is_initialized()
        return cls(dist.get_world_size() if is_distributed else 1, device)

    @property
    def rank(self) -> int:
        """The number of this process, counted from zero."""
        return dist.get_rank() if self.count > 1 else 0

    def gather(self, part: T) -> list[T]:
        """Return the `part` that each process passed, in the order of the ranks."""
        if self.count == 1:
            return [part]
        torch.save(part, buffer := io.BytesIO())
        parts: list[Any] = [None] * self.count
        dist.all_gather_object(parts, buffer.getvalue())
        return [torch.load(io.BytesIO(p), self._restore_storage, weights_only=False) for p in parts]

    def gather_lists(self, items: list[T]) -> list[T]:
        """Return the `items` of all processes as one list, in the order of the ranks."""
        return [item for part in self.gather(items) for item in part]

    def sum(self, part: Any) -> Any:
        """Return the sum of `part` over all processes.

        The parts are numbers or small tensors, and need not have the same type or shape everywhere.
        """
        first, *others = self.gather(part)
        return sum(others, first)

    def sum_in_place(self, part: Tensor) -> None:
        """Replace `part` in place with its sum over all processes, where it must have one shape."""
        if self.count > 1:
            dist.all_reduce(part)

    def are_consistent(self, model: nn.Module, seed: int) -> bool:
        """Return whether all processes have the same model state and the same seed."""
        return (
            self.count == 1 or len(set(self.gather((fingerprint(named_state(model)), seed)))) == 1
        )

    def _restore_storage(self, storage: Any, location: str) -> Any:
        """Move a received storage to this process's device, unless it was sent from a CPU."""
        return storage if location == "cpu" else storage.to(device=self.device)
