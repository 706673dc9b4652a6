"""What a cache key says of the compiler and of its inputs."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import sys
import time
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jaxlib.version
import ml_dtypes
import numpy as np

from fusion.host import compiler_libraries

_ROOT = Path(__file__).parents[1]
_PACKAGES = ("hlo", "indexing", "emitters", "fusion")


def _process_start() -> float:
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK"))
    except (OSError, ValueError, IndexError, AttributeError):
        return time.time()


_STARTED = _process_start()


def compiler_fingerprint() -> bytes | None:
    """A digest of the sizes and times of our source files, and of the libraries that shape its output.

    It is None if the source cannot be listed, or was edited while this process ran: the files may then describe other
    code than what is running. A later edit matters only once it is imported, so a file is looked at again only then.
    """
    try:
        survey = _survey()
        return survey.digest if 0 < survey.newest <= _STARTED and survey.covers_imports() else None
    except OSError:
        return None


class _Survey:
    """`newest` is the time of the last edit."""

    def __init__(self) -> None:
        found, folders = {}, [str(_ROOT / package) for package in _PACKAGES]
        self._seen, self._holds = set(sys.modules), True
        while folders:
            with os.scandir(folders.pop()) as listing:
                for entry in listing:
                    if entry.name.endswith(".py"):
                        found[entry.path] = _stamp(entry)
                    elif entry.name != "__pycache__" and entry.is_dir():
                        folders.append(entry.path)
        self._stamps, now = found, time.time_ns()
        self.newest = max((changed for *_, changed in found.values() if changed <= now), default=bool(found)) / 1e9
        versions = sys.version, np.__version__, ml_dtypes.__version__, jaxlib.version.__version__
        libraries = [(str(path), _stamp(path)) for path in compiler_libraries()]
        self.digest = hashlib.sha256(repr((versions, libraries, sorted(found.items()))).encode()).digest()

    def covers_imports(self) -> bool:
        if len(sys.modules) != len(self._seen):
            modules = sys.modules.copy()
            for name in modules.keys() - self._seen:
                path = name.partition(".")[0] in _PACKAGES and getattr(modules[name], "__file__", None)
                if path and self._stamps.get(path) != _stamp(Path(path)):
                    self._holds = False
            self._seen = set(modules)
        return self._holds


_survey = cache(_Survey)


def _stamp(file: Path | os.DirEntry[str]) -> tuple[int, int, int]:
    """A copy may keep a file's size and time of edit, but not its ctime."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def canonical(value: Any) -> str:
    """Like `repr`, but the same in every process, whatever order its sets and mappings are in."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return "(" + ",".join(map(canonical, value)) + ")"
    if isinstance(value, set | frozenset):
        return "{" + ",".join(sorted(map(canonical, value))) + "}"
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{canonical(key)}:{canonical(item)}" for key, item in value.items())) + "}"
    if dataclasses.is_dataclass(value):
        return canonical([getattr(value, field.name) for field in dataclasses.fields(value)])
    return repr(value)


@lru_cache(maxsize=64)
def digest_of(settings: Any) -> bytes:
    """Of hashable settings that many keys hold, such as a `Config`."""
    return hashlib.sha256(canonical(settings).encode()).digest()
