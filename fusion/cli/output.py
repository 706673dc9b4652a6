"""Writing a command's result: a file is complete or untouched."""

from __future__ import annotations

import os
import secrets
import sys
from pathlib import Path

from hlo.errors import FusionError

STANDARD_STREAM = "-"
FAILED_CHECK = 1  # an exit status


def write_output(destination: str | Path, contents: str | bytes) -> None:
    """Write to a file, or for `-` to standard output."""
    data = contents.encode() if isinstance(contents, str) else contents
    if destination == STANDARD_STREAM:
        if isinstance(contents, bytes) and sys.stdout.isatty():
            raise FusionError("the output is binary: name a file with -o")
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        return
    try:
        path = Path(destination)
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise FusionError(f"cannot write {destination}: {error.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".fusion-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            file.write(data)
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
