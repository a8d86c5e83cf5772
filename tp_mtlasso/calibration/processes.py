"""The processes that share the calibration data, under `torch.distributed`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """Every process gets all the parts, in one order, so that all go on to decide alike."""

    count: int = 1

    @classmethod
    def current(cls, wanted: bool) -> Processes:
        running = wanted and dist.is_available() and dist.is_initialized()
        return cls(dist.get_world_size() if running else 1)

    def gather(self, part: T) -> list[T]:
        if self.count == 1:
            return [part]
        parts: list[Any] = [None] * self.count
        dist.all_gather_object(parts, part)
        return parts

    def chain(self, items: list[T]) -> list[T]:
        return [item for part in self.gather(items) for item in part]

    def sum(self, part: Any) -> Any:
        first, *others = self.gather(part)
        return sum(others, first)
