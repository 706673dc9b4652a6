"""Phrases and tables that reports and logs share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a name from a dump cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.{1 if seconds >= 1e-5 else 3}f}"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]], figures: int) -> Iterator[str]:
    """Aligned columns, of which the first `figures` are numbers. One with nothing in it is left out."""
    columns = [
        [cell.rjust(width) if number < figures else cell.ljust(width) for cell in column]
        for number, column in enumerate(zip(heads, *rows, strict=True))
        if any(column[1:]) and (width := max(map(len, column)))
    ]
    return ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
