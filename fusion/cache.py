"""The disk cache of compiled code. Whatever goes wrong with it costs a recompile and nothing else."""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fusion.fingerprint import canonical, compiler_fingerprint

_T = TypeVar("_T")

# Entries are spread over folders that are each bounded alone, so a write never has to list the whole cache.
_SHARDS = 16
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class DiskCache:
    """Bytes by their key, a SHA-256 digest. The entries that were used longest ago make room for new ones."""

    folder: Path
    max_bytes: int = 1 << 30
    max_entries: int = 8192

    def path(self, key: bytes) -> Path:
        return self.folder / f"code-{key[0] % _SHARDS:x}" / key.hex()

    def load(self, key: bytes) -> bytes | None:
        """What was stored for `key`, if it is whole and nobody but this user can have written it."""
        path = self.path(key)
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
                if not private or not stat.S_ISREG(status.st_mode) or status.st_size > self.max_bytes:
                    return None
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, payload):
            return None
        with suppress(OSError):
            os.utime(path)
        return payload

    def store(self, key: bytes, payload: bytes) -> None:
        """Readers see the whole entry or none of it. A crash may leave it damaged, which its checksum then shows."""
        path, size = self.path(key), _CHECKSUM_BYTES + len(payload)
        if size > self.max_bytes // _SHARDS:
            return
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            self._make_room(path.parent, size)
            descriptor, partial = tempfile.mkstemp(".partial", path.name + ".", path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines((_checksum(key, payload), payload))
                os.replace(partial, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(partial)
                raise

    def _make_room(self, shard: Path, needed: int) -> None:
        entries = []
        with os.scandir(shard) as listing:
            for entry in listing:
                if _OUR_FILE.fullmatch(entry.name):
                    with suppress(OSError):  # another process may be making room too
                        status = entry.stat()
                        entries.append((status.st_mtime_ns, status.st_size, entry.path))
        for count, (_, size, name) in enumerate(sorted(entries, reverse=True), 2):
            needed += size
            if needed > self.max_bytes // _SHARDS or count > self.max_entries // _SHARDS:
                with suppress(OSError):
                    os.unlink(name)


def _checksum(key: bytes, payload: bytes) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(payload)
    return digest.digest()


def cached(folder: Path | None, inputs: Callable[[], Any], make: Callable[[], _T]) -> _T:
    """What `make` gave when this same compiler last had the same `inputs`, or else what it gives now.

    `inputs` gives plain data that holds everything on which `make` depends. With no folder there is no cache.
    """
    if folder is None or (compiler := compiler_fingerprint()) is None:
        return make()
    cache, key = DiskCache(folder), hashlib.sha256(compiler + canonical(inputs()).encode()).digest()
    if (payload := cache.load(key)) is not None:
        return pickle.loads(payload)
    value = make()
    if compiler_fingerprint() == compiler:
        with suppress(pickle.PicklingError, TypeError, AttributeError, RecursionError):  # not all values are data
            cache.store(key, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    return value
