"""Amounts of memory: reading them, writing them, and how much the host has."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

_UNITS = "BKMGT"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_bytes(amount: object) -> int:
    """Bytes from a number or from text such as "2GB" or "512 MiB"."""
    match = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d+)?) *(?:([KMGT])(I?))?B?", str(amount).strip().upper())
    if not match or float(match[1]) < 1e-9:
        raise ValueError(f"memory_limit must be a positive number of bytes or a size such as '2GB', not {amount!r}.")
    return max(1, int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS.index(match[2] or "B")))


def format_bytes(amount: float) -> str:
    power = min(4, (len(str(int(amount))) - 1) // 3)
    return f"{amount / 1000**power:.3g} {_UNITS[power]}{'B' * (power > 0)}"


@cache
def default_host_limit() -> int:
    """Half of the machine's or the container's memory. It ignores what is free, so that plans repeat."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 << 30
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total // 2
