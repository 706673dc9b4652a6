"""The names and records on which generated code and the Python that calls it agree."""

from __future__ import annotations

import ctypes

from emitters.ir.target import Target
from fusion.targets import is_x86

# The driver's functions.
MAIN = "fusion_main"
PROFILE = "fusion_profile"  # ptr (): the table that `fusion.runtime.profile` reads
CLOCK = "fusion_clock"  # i64 (): the counter of those cycles

OUT_OF_MEMORY = -12  # the status of a call that could get no workspace

HUGE_PAGE = 2 << 20
HUGE_ARENA_BYTES = 1 << 20  # an estimate: from here on, rounding up to huge pages at most doubles an arena
HUGE_BUFFER_BYTES = 2 * HUGE_PAGE  # the least that holds a whole huge page wherever it starts

_MXCSR_DEFAULT, _MXCSR_FLUSH = 0x1F80, 0x8040
_FPCR_FLUSH = 1 << 24


class ProgramRecord(ctypes.Structure):
    """The first argument of `fusion_call`. `huge_bytes` is what `huge_bytes_for` gives."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("entry", "constants", "float_mode", "huge_bytes"))


def huge_bytes_for(arena_bytes: int) -> int:
    """An arena in whole huge pages, or 0 for a small one, which fits any workspace."""
    return 0 if arena_bytes < HUGE_ARENA_BYTES else min(-(-arena_bytes // HUGE_PAGE) * HUGE_PAGE, 1 << 62)


def float_mode(target: Target, strict_ieee: bool) -> int:
    """The control register that kernels run under: round to nearest, no traps, and subnormals flushed unless strict."""
    if is_x86(target):
        return _MXCSR_DEFAULT | (0 if strict_ieee else _MXCSR_FLUSH)
    return 0 if strict_ieee else _FPCR_FLUSH
