"""Running `prune` under torchrun: each rank takes a share of the data, and the first one writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from tp_mtlasso.errors import ArgumentError, first_line

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """This process's place among those that torchrun has started. By default it is alone."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Team":
        """Return the place that torchrun's environment variables describe, if it has set them."""
        if not dist.is_available() or not dist.is_torchelastic_launched():
            return cls()
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    def take_share(self, items: list[T]) -> list[T]:
        """Return this rank's share of `items`, which all ranks must have in the same order."""
        return items[self.rank :: self.size]

    def choose_device(self, device: str) -> str:
        """Return the device of this rank. A plain "cuda" stands for one GPU for each rank."""
        return f"cuda:{self.local_rank}" if device == "cuda" and self.size > 1 else device

    @contextmanager
    def working_together(self, device: str) -> Iterator[None]:
        """Connect the ranks inside the block, so that a pruner shares its work among them."""
        if self.size == 1:
            yield
            return
        is_gpu = torch.device(device).type == "cuda"
        if is_gpu:
            torch.cuda.set_device(device)
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if is_gpu else "gloo")
        except (RuntimeError, ValueError) as error:
            raise ArgumentError(
                f"The ranks cannot reach each other ({first_line(error)}). Check torchrun's flags."
            ) from error
        try:
            yield
        finally:
            dist.destroy_process_group()
