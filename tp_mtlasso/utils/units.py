"""Parsing and formatting of sizes in bytes, such as "4GB"."""

import math
import re

from tp_mtlasso.errors import ArgumentError

_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}


def parse_limit(limit: float | str | None) -> int | None:
    """Return a `memory_limit` in bytes, given as a number or as text such as "4GB" or "512 MiB".

    None stays None.

    Raises:
        ArgumentError: If `limit` is not a finite size of at least 1,000 bytes.
    """
    if limit is None:
        return None
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?) ?([kmgt]i?)?b?", str(limit).lower())
    size = float(match[1]) * _UNITS.get(match[2], 1) if match else 0
    # A number below 1,000 was probably meant as a fraction of the memory, or as gigabytes.
    if not _UNITS["k"] <= size < math.inf:
        raise ArgumentError(
            "`memory_limit` must be a size such as '4GB' or '512 MiB', or a number of bytes from "
            f"1,000 up, not {limit!r}."
        )
    return int(size)


def format_bytes(size: float) -> str:
    """Format a number of bytes in decimal KB, MB or GB with three digits, such as "1.25 GB"."""
    for unit in ("g", "m", "k"):
        if size >= _UNITS[unit] or unit == "k":
            break
    return f"{size / _UNITS[unit]:.3g} {unit.upper()}B"
