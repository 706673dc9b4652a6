"""Tuning records: one JSON file for each kernel and machine, in the folder `tuning` of the cache."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import warnings
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

from emitters.ir.target import Overlap, Target, Tuning, Variant
from hlo.errors import FusionError
from hlo.frozen import frozen

VERSION = 1

_NAMED: dict[str, type[IntEnum]] = {"variant": Variant, "overlap": Overlap}
_LIMITS = {"unroll": 64, "tile_bytes": 1 << 24, "block_vectors": 16}
_MOST_FILE_BYTES = 1 << 16


class TuningWarning(UserWarning):
    """A tuning record was skipped."""


@frozen
class Record:
    """The best `tuning` that was found for the fusion with this `key`. The last three fields are for people."""

    key: bytes
    cpu: str
    target: str
    tuning: Tuning
    kernel: str = ""
    seconds: float = 0
    untuned_seconds: float = 0


def records_folder(cache_dir: Path) -> Path:
    return cache_dir / "tuning"


def target_digest(target: Target) -> str:
    return hashlib.sha256(" ".join([target.triple, *sorted(target.features)]).encode()).hexdigest()[:16]


def tuning_fields(tuning: Tuning) -> dict[str, str | int]:
    """The choices that it makes, as plain data."""
    chosen = {name: value for name, value in vars(tuning).items() if value is not None}
    return {name: value.name.lower() if name in _NAMED else value for name, value in chosen.items()}


def save_record(cache_dir: Path, record: Record) -> None:
    """The file is replaced in one step, so an interrupt leaves it and every other record whole."""
    fields = {"version": VERSION, **vars(record), "key": record.key.hex(), "tuning": tuning_fields(record.tuning)}
    folder = records_folder(cache_dir)
    try:
        cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
        try:
            with open(descriptor, "w") as file:
                json.dump({**fields, "checksum": _checksum(fields)}, file, indent=2)
            os.replace(partial, folder / f"{record.key.hex()[:32]}-{record.cpu}-{record.target}.json")
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)
    except OSError as error:
        raise FusionError(f"cannot write a tuning record to {folder}: {error.strerror}") from None


def load_records(cache_dir: Path | None, target: Target) -> frozenset[tuple[bytes, Tuning]]:
    """The tunings for this target, by their fusions' keys. Each file that cannot be read gives one warning."""
    files = []
    if cache_dir is not None:
        with suppress(OSError), os.scandir(records_folder(cache_dir)) as listing:
            for entry in listing:
                with suppress(OSError):
                    if entry.name.endswith(".json") and entry.is_file():
                        status = entry.stat()
                        files.append((entry.path, status.st_mtime_ns, status.st_size, status.st_ino))
    digest = target_digest(target) if files else ""
    records = (_read(file) for file in sorted(files))
    return frozenset({r.key: r.tuning for r in records if r and (r.cpu, r.target) == (target.cpu, digest)}.items())


@lru_cache(maxsize=1 << 14)
def _read(file: tuple[str, int, int, int]) -> Record | None:
    try:
        with open(file[0], "rb") as stream:
            fields = json.loads(stream.read(_MOST_FILE_BYTES))
        if fields["version"] == VERSION:
            return _parse(fields)
        problem = f"its format is version {fields['version']!r}, not {VERSION}"
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem = "it is damaged"
    warnings.warn(f"skipping the tuning record {file[0]}: {problem}", TuningWarning, stacklevel=2)
    return None


def _parse(fields: dict[str, Any]) -> Record:
    if fields.pop("checksum") != _checksum(fields):
        raise ValueError("checksum")
    choices: dict[str, Any] = {}
    for name, value in fields["tuning"].items():
        if name not in _NAMED and not (type(value) is int and 1 <= value <= _LIMITS[name]):
            raise ValueError(name)
        choices[name] = _NAMED[name][value.upper()] if name in _NAMED else value
    return Record(bytes.fromhex(fields["key"]), fields["cpu"], fields["target"], Tuning(**choices))


def _checksum(fields: dict[str, Any]) -> str:
    """Of the choices and the kernel that they are for."""
    return hashlib.sha256(json.dumps([fields["key"], fields["tuning"]], sort_keys=True).encode()).hexdigest()[:16]
