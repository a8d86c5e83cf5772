"""Find the default memory limit, and keep the process within a limit."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tp_mtlasso.calibration.memory.tuning import TUNING

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
# For cgroup v2 and v1, this names the file with the limit, and then the entries of memory.stat that
# count memory that cannot be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "anon", "shmem"),
    "memory": ("memory.limit_in_bytes", "total_rss", "total_shmem"),
}
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def default_limit(device: torch.device, processes: int) -> int:
    """Return the default memory limit in bytes, which is a share of the free memory on `device`.

    `processes` is the number of distributed processes. Those on one machine split its main memory.
    """
    if device.type == "cuda":
        # The driver counts as used what torch's allocator merely keeps for reuse.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(TUNING.share_of_free_memory * (torch.cuda.mem_get_info(device)[0] + cached))
    local_processes = min(int(os.environ.get("LOCAL_WORLD_SIZE", processes)), processes)
    return host_limit() // local_processes


def host_limit() -> int:
    """Return the usable bytes of main memory: a share of what is free, within any cgroup."""
    free = min([psutil.virtual_memory().available, *_free_bytes_in_cgroups()])
    return int(TUNING.share_of_free_memory * free)


def _free_bytes_in_cgroups() -> Iterator[int]:
    """Yield the bytes that are free under each cgroup memory limit that applies to this process.

    A container sees the whole machine's memory, but is killed at the limit of its group or of any
    parent group.
    """
    memberships = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers not in _CGROUP_FILES:
            continue
        limit, *counts = _CGROUP_FILES[controllers]
        group_path = Path(path.lstrip("/"))
        for group in (
            _CGROUP / controllers / folder for folder in (group_path, *group_path.parents)
        ):
            with suppress(OSError, KeyError, ValueError):  # The group or its limit is absent.
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - sum(int(used[name]) for name in counts)


class HeapTrimmer:
    """A guard that returns freed heap memory to the system when the process grows too large.

    glibc keeps freed activations for reuse, but takes large matrices directly from the system, and
    cannot reuse the gaps between small tensors that stay alive. So freed memory has to be returned
    explicitly. Without glibc, this does nothing.
    """

    def __init__(self, size: float) -> None:
        """Allow the process to grow by `size` bytes beyond its current resident memory."""
        self._process = psutil.Process()
        self._baseline = self._resident_bytes()
        self._ceiling = self._baseline + size

    def make_room(self, size: float) -> None:
        """Return freed memory to the system if `size` more bytes would exceed the allowance.

        Call this before a large allocation. It also trims if the process has grown much since the
        last trim.
        """
        resident = self._resident_bytes()
        has_grown = resident > self._baseline + TUNING.growth_bytes_between_trims
        if _MALLOC_TRIM and (resident + size > self._ceiling or has_grown):
            _MALLOC_TRIM(0)
            resident = self._baseline = self._resident_bytes()
        self._baseline = min(self._baseline, resident)

    def _resident_bytes(self) -> int:
        """Return the resident memory of this process, in bytes."""
        return self._process.memory_info().rss
