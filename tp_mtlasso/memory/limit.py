"""The limit on memory, and keeping the process within it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_SHARE_OF_FREE = 0.6
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
# For cgroup v2 and v1: the file with the limit, and the counts of what cannot be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "anon", "shmem"),
    "memory": ("memory.limit_in_bytes", "total_rss", "total_shmem"),
}
_GROWTH = 2 * 10**9  # of the process, after which it is trimmed however far off the limit is
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def default_limit(device: torch.device, processes: int) -> int:
    if device.type == "cuda":
        # The driver counts as used what torch's allocator merely keeps for reuse.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(_SHARE_OF_FREE * (torch.cuda.mem_get_info(device)[0] + cached))
    neighbours = min(int(os.environ.get("LOCAL_WORLD_SIZE", processes)), processes)
    return host_limit() // neighbours


def host_limit() -> int:
    return int(_SHARE_OF_FREE * min([psutil.virtual_memory().available, *_free_in_groups()]))


def _free_in_groups() -> Iterator[int]:
    """A container sees the whole machine's memory, and is killed at any parent group's limit."""
    memberships = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers not in _CGROUP_FILES:
            continue
        limit, *counts = _CGROUP_FILES[controllers]
        own = Path(path.lstrip("/"))
        for group in (_CGROUP / controllers / folder for folder in (own, *own.parents)):
            with suppress(OSError, KeyError, ValueError):  # no such group, or "max"
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - sum(int(used[name]) for name in counts)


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
