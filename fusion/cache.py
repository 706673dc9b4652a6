"""The disk cache of compiled code. Whatever goes wrong with it costs a recompile and nothing else."""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from fusion.fingerprint import canonical, compiler_fingerprint
from hlo.frozen import frozen

_T = TypeVar("_T")

# Entries are spread over folders that are each bounded alone, so a write never has to list the whole cache.
_SHARDS = 16
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
_CHECKSUM_BYTES = 32

# For each of those folders, the bytes and the entries that this process may add before it lists the folder again. It is
# a share of what was free then, so that several processes together seldom overshoot.
_room: dict[Path, tuple[int, int]] = {}
_SHARE_OF_ROOM = 16


@frozen
class DiskCache:
    """Bytes by their key, a SHA-256 digest. The entries that were used longest ago make room for new ones."""

    folder: Path
    max_bytes: int = 1 << 30
    max_entries: int = 32768

    def path(self, key: bytes) -> Path:
        return self.folder / f"code-{key[0] % _SHARDS:x}/{key.hex()}"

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
            spare_bytes, spare_entries = _room.pop(path.parent, (0, 0))
            if spare_bytes < size or spare_entries < 1 or not path.parent.exists():
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                path.parent.mkdir(0o700, exist_ok=True)
                spare_bytes, spare_entries = self._make_room(path.parent, size)
            _room[path.parent] = spare_bytes - size, spare_entries - 1
            partial = f"{path}.{os.urandom(8).hex()}.partial"
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                with open(descriptor, "wb", 1 << 16) as file:
                    file.writelines((_checksum(key, payload), payload))
                os.replace(partial, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(partial)
                raise

    def _make_room(self, shard: Path, needed: int) -> tuple[int, int]:
        """A folder that is full is emptied by a quarter, so that the next writes need not list it."""
        entries = []
        with os.scandir(shard) as listing:
            for entry in listing:
                if _OUR_FILE.fullmatch(entry.name):
                    with suppress(OSError):  # another process may be making room too
                        status = entry.stat()
                        entries.append((status.st_mtime_ns, status.st_size, entry.path))
        most_bytes, most_entries = self.max_bytes // _SHARDS, self.max_entries // _SHARDS
        used = needed + sum(size for _, size, _ in entries)
        if used > most_bytes or len(entries) >= most_entries:
            entries.sort(reverse=True)
            while entries and max(used / most_bytes, len(entries) / most_entries) > 0.75:
                _, size, name = entries.pop()
                used -= size
                with suppress(OSError):
                    os.unlink(name)
        return needed + (most_bytes - used) // _SHARE_OF_ROOM, (most_entries - len(entries)) // _SHARE_OF_ROOM


def _checksum(key: bytes, payload: bytes) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(payload)
    return digest.digest()


class Slot(Generic[_T]):
    """Where the cache keeps what this same compiler makes of `inputs`.

    `inputs` gives plain data that holds everything on which the value depends. With no folder there is no cache.
    """

    def __init__(self, folder: Path | None, inputs: Callable[[], Any]) -> None:
        self._compiler = compiler_fingerprint() if folder else None
        self._disk = DiskCache(folder) if folder and self._compiler else None
        self._inputs = inputs
        if self._compiler:
            self._given = inputs()
            self._key = hashlib.sha256(self._compiler + canonical(self._given).encode()).digest()

    def __bool__(self) -> bool:
        return self._disk is not None

    def load(self) -> _T | None:
        payload = self._disk.load(self._key) if self._disk else None
        return None if payload is None else pickle.loads(payload)

    def store(self, value: _T) -> None:
        """Unless the compiler or an input, such as a tuning record, changed while `value` was made."""
        if self._disk and compiler_fingerprint() == self._compiler and self._inputs() == self._given:
            with suppress(pickle.PicklingError, TypeError, AttributeError, RecursionError):  # not all values are data
                self._disk.store(self._key, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def cached(folder: Path | None, inputs: Callable[[], Any], make: Callable[[], _T]) -> _T:
    """What `make` gave when this same compiler last had the same `inputs`, or else what it gives now."""
    slot: Slot[_T] = Slot(folder, inputs)
    if (value := slot.load()) is None:
        slot.store(value := make())
    return value
