"""The CPUs and the memory that this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """How many CPUs this process can keep busy, given its affinity and its cgroups' quotas."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *_own_quotas()])


@cache
def _own_quotas() -> tuple[int, ...]:
    """Reading them takes 0.4 ms, and each compile asks."""
    return tuple(cpu_quotas())


def usable_memory_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits()])


def cpu_quotas(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    """In CPUs, rounded up."""
    for limit in _limits("cpu", "cpu.cfs_quota_us cpu.cfs_period_us", root, membership):
        if len(limit) == 2:
            yield math.ceil(limit[0] / limit[1])


def memory_limits(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    return (limit[0] for limit in _limits("memory", "memory.limit_in_bytes", root, membership))


def _limits(controller: str, version_1_files: str, root: Path, membership: Path) -> Iterator[list[int]]:
    """The numbers of each limit that is set, on a cgroup that this process is in or under."""
    for line in _words(membership):
        if line.count(":") < 2:
            continue
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own, files = Path(group.lstrip("/")), version_1_files.split() if controllers else [f"{controller}.max"]
        for folder in (root / controllers / part for part in (own, *own.parents)):
            words = [word for name in files for word in _words(folder / name)]
            if words and all(word.isdigit() and int(word) for word in words):
                yield list(map(int, words))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, UnicodeError):
        return []
