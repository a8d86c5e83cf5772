"""The processes that share the calibration data, under `torch.distributed`."""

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
    """Every process gets the same answers, so that all go on to decide alike."""

    count: int = 1
    device: torch.device | None = None  # this one's own, where each has its accelerator

    @classmethod
    def current(cls, wanted: bool, device: torch.device) -> Processes:
        running = wanted and dist.is_available() and dist.is_initialized()
        return cls(dist.get_world_size() if running else 1, device)

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.count > 1 else 0

    def gather(self, part: T) -> list[T]:
        """All parts, in the order of the ranks."""
        if self.count == 1:
            return [part]
        torch.save(part, buffer := io.BytesIO())
        parts: list[Any] = [None] * self.count
        dist.all_gather_object(parts, buffer.getvalue())
        return [torch.load(io.BytesIO(p), self._brought_here, weights_only=False) for p in parts]

    def chain(self, items: list[T]) -> list[T]:
        return [item for part in self.gather(items) for item in part]

    def sum(self, part: Any) -> Any:
        """Of numbers or small tensors, which need not be alike in all processes."""
        first, *others = self.gather(part)
        return sum(others, first)

    def add_up(self, part: Tensor) -> None:
        """Replace a tensor, which has one shape in all processes, with their sum."""
        if self.count > 1:
            dist.all_reduce(part)

    def agree(self, model: nn.Module, seed: int) -> bool:
        """Whether all have the same model, as it now stands, and the same seed."""
        return (
            self.count == 1 or len(set(self.gather((fingerprint(named_state(model)), seed)))) == 1
        )

    def _brought_here(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=self.device)
