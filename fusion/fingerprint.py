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

from fusion.host import mlir_library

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
    code than what is running. An edit matters only once it is imported, so they are listed again only after an import.
    """
    try:
        digest, newest = _survey(len(sys.modules))
    except OSError:
        return None
    return digest if newest and newest <= _STARTED and digest == _first_digest() else None


@cache
def _first_digest() -> bytes:
    return _survey(len(sys.modules))[0]


@lru_cache(maxsize=1)
def _survey(imports: int) -> tuple[bytes, float]:
    """The digest, and the time of the last edit. A copy may keep a file's size and time of edit, but not its ctime."""
    files, folders = [(str(mlir_library()), mlir_library().stat())], [str(_ROOT / package) for package in _PACKAGES]
    while folders:
        with os.scandir(folders.pop()) as listing:
            for entry in listing:
                if entry.name.endswith(".py"):
                    files.append((entry.path, entry.stat()))
                elif entry.name != "__pycache__" and entry.is_dir():
                    folders.append(entry.path)
    stamps = sorted((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files)
    versions = sys.version, np.__version__, ml_dtypes.__version__, jaxlib.version.__version__
    now = time.time()
    edits = [status.st_ctime for _, status in files[1:] if status.st_ctime <= now]
    newest = max(edits, default=sys.float_info.min) if len(files) > 1 else 0
    return hashlib.sha256(repr((versions, stamps)).encode()).digest(), newest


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
