"""The limits that Linux control groups, version 1 or 2, put on this process.

A container or a batch system such as Slurm nests groups, and may set a limit on any of them. The least one applies.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is that of version 1


def memory_limit() -> float:
    """In bytes, or infinity if there is none."""
    limits = [limit for folder in _folders("memory") for name in MEMORY_FILES for limit in _numbers(folder / name)]
    return min(limits, default=math.inf)


def cpu_limit() -> float:
    """How many cores' worth of time the process may use, or infinity if there is no quota."""
    cores = math.inf
    for folder in _folders("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period]:
                cores = min(cores, quota / period)
    return cores


def _folders(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of each group around it, as far up as they are mounted."""
    groups = _own_groups()
    for line in _lines(PROCESS / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind == "cgroup2":
            group = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        else:
            continue
        # A container mounts only its own branch of the groups, which starts at `root`.
        root, mount_point = mount.split()[3:5]
        if group and group.is_relative_to(root):
            inside = group.relative_to(root)
            yield from (Path(mount_point, part) for part in (inside, *inside.parents))
        else:
            yield Path(mount_point)


def _own_groups() -> dict[str, PurePosixPath]:
    """The process's group under each controller. In version 2 it has one group, under the empty name."""
    groups = {}
    for line in _lines(PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    return groups


def _numbers(path: Path) -> list[int]:
    """The positive numbers in a file. No limit is written as "max" or -1."""
    return [int(word) for line in _lines(path) for word in line.split() if word.isdecimal() and int(word) > 0]


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []
