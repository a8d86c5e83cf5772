"""What the work will need, and how much of the rest can go to keeping passes alive."""

from __future__ import annotations

import re
from dataclasses import dataclass

import psutil
import torch

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.lasso.regression import MOST_COLUMNS

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_KEPT_NUMBERS = 1 << 25
_SHARE_OF_FREE = 0.6


def parse_limit(limit: float | str | None) -> int | None:
    """A number of bytes, given as such or as in "4GB" or "512 MiB"."""
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?) ?([kmg]i?)?b?", str(limit).lower())
    if limit is None:
        return None
    if match is None or float(match[1]) <= 0:
        raise ArgumentError(
            f"`memory_limit` must be a number of bytes or like '4GB', not {limit!r}."
        )
    return int(float(match[1]) * _UNITS[match[2] or ""])


def default_limit(device: torch.device, processes: int) -> int:
    if device.type == "cuda":
        return int(_SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0])
    return int(_SHARE_OF_FREE * psutil.virtual_memory().available / processes)


def readable(size: float) -> str:
    for unit in ("g", "m", "k"):
        if size >= _UNITS[unit] or unit == "k":
            break
    return f"{size / _UNITS[unit]:.3g} {unit.upper()}B"


@dataclass(frozen=True)
class Shape:
    """The sizes of one site's regression."""

    groups: int
    features: int
    outputs: int
    rows: int

    @property
    def most_kept_rows(self) -> int:
        """How many rows may be kept beside their moments, for a refit that heeds the next ReLU."""
        return _KEPT_NUMBERS // (self.groups * (self.features + 2 * self.outputs))

    def working_bytes(self, *, choosing: bool = True, exact: bool = False) -> int:
        """The peak of gathering and refitting it and, if `choosing`, of choosing its inputs."""
        side = min(self.features, self.rows)  # of the matrix that the refit factorises
        data = side * (self.features + self.outputs)
        kept = self.rows * (self.features + 2 * self.outputs) * (self.rows <= self.most_kept_rows)
        refit = 8 * kept + 16 * data + 24 * side**2 + 24 * self.features * self.outputs
        columns = min(self.features, max(MOST_COLUMNS, side)) if choosing else 0
        if exact:
            return self.groups * (16 * data + 96 * self.features * (self.features + self.outputs))
        return self.groups * max(refit, 8 * data + 36 * columns * (columns + self.outputs))
