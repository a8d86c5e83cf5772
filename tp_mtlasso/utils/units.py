"""Sizes in bytes, as people write them."""

import math
import re

from tp_mtlasso.errors import ArgumentError

_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}


def parse_limit(limit: float | str | None) -> int | None:
    """A number of bytes, given as such or as in "4GB" or "512 MiB"."""
    if limit is None:
        return None
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?) ?([kmgt]i?)?b?", str(limit).lower())
    size = float(match[1]) * _UNITS.get(match[2], 1) if match else 0
    if not _UNITS["k"] <= size < math.inf:  # less was meant as a share, or as gigabytes
        raise ArgumentError(
            "`memory_limit` must be a size such as '4GB' or '512 MiB', or a number of bytes from "
            f"1,000 up, not {limit!r}."
        )
    return int(size)


def readable(size: float) -> str:
    for unit in ("g", "m", "k"):
        if size >= _UNITS[unit] or unit == "k":
            break
    return f"{size / _UNITS[unit]:.3g} {unit.upper()}B"
