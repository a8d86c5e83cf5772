"""The limit on memory, and keeping the process within it."""

import ctypes
import math
import os
import sys
from pathlib import Path

import psutil
import torch

_SHARE_OF_FREE = 0.6
_CGROUP = Path("/sys/fs/cgroup")
_GROWTH = 2 * 10**9  # of the process, after which it is trimmed however far off the limit is
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def default_limit(device: torch.device, processes: int) -> int:
    if device.type == "cuda":
        return int(_SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0])
    neighbours = min(int(os.environ.get("LOCAL_WORLD_SIZE", processes)), processes)
    free = min(psutil.virtual_memory().available, _free_in_container())
    return int(_SHARE_OF_FREE * free / neighbours)


def _free_in_container() -> float:
    """A container sees the whole machine's memory, and is killed at a limit of its own."""
    try:
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
    except (OSError, KeyError, ValueError):  # no such group, or "max"
        return math.inf


class HeapTrimmer:
    """The memory that the work may add to the process from now on.

    glibc keeps freed activations for reuse, but takes large matrices straight from the system, and
    cannot reuse the gaps between small tensors that stay. So freed memory has to be handed back.
    """

    def __init__(self, size: float) -> None:
        self._process = psutil.Process()
        self._trimmed = self._resident()
        self._ceiling = self._trimmed + size

    def make_room(self, size: float) -> None:
        """Call this before taking `size` bytes."""
        resident = self._resident()
        if _TRIM and (resident + size > self._ceiling or resident > self._trimmed + _GROWTH):
            _TRIM(0)
            resident = self._trimmed = self._resident()
        self._trimmed = min(self._trimmed, resident)

    def _resident(self) -> int:
        return self._process.memory_info().rss
