"""Amounts of memory: reading them, writing them, and how much the host has."""

import os
import re
from functools import cache

from pca_gpu._util import cgroups

ASSUMED_HOST_BYTES = 16 << 30  # where the system cannot be asked
_UNITS = ("B", "KB", "MB", "GB", "TB")
_SIZE = re.compile(r"(?P<number>\d+\.?\d*(?:E\+?\d+)?) *(?:(?P<prefix>[KMGT])(?P<binary>I?))?B?")


def parse_bytes(amount: object) -> int:
    """Bytes from a number or from text such as "2GB" or "512 MiB"."""
    size = _SIZE.fullmatch(str(amount).strip().upper())
    if not size or not float(size["number"]):
        raise ValueError(f"memory_limit must be a positive number of bytes or a size such as '2GB', not {amount!r}.")
    base = 1024 if size["binary"] else 1000
    power = _UNITS.index(f"{size['prefix'] or ''}B")
    return max(1, int(float(size["number"]) * base**power))


def format_bytes(amount: float) -> str:
    n_digits = len(str(int(amount)))
    power = min((n_digits - 1) // 3, len(_UNITS) - 1)
    return f"{amount / 1000**power:.3g} {_UNITS[power]}"


@cache
def default_host_limit() -> int:
    """Half of the memory of the machine, container or batch job. It ignores what is free, so that plans repeat."""
    installed = ASSUMED_HOST_BYTES
    if hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(min(installed, cgroups.memory_limit())) // 2
