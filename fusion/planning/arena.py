"""Packing buffers with known lifetimes into one arena, and into buffers that stand empty for a while."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusion.planning.program import ARENA_ALIGNMENT, MemorySpace, Place, ProgramBuffer

# A load stalls behind a recent store with the same low 12 address bits, so an output that runs just ahead of its input
# modulo 4096 is slow. Streams on this grid are in step or well apart. Both figures are estimates.
_STREAM_BYTES = 256 << 10
_STREAM_GRID = 1024

_UNBOUNDED = 1 << 62


class Lifetime(NamedTuple):
    """The live range of a buffer, with both ends included."""

    buffer: ProgramBuffer
    start: int
    end: int


def pack(lifetimes: Sequence[Lifetime], holes: Sequence[Lifetime]) -> tuple[dict[ProgramBuffer, Place], int]:
    """A place for each of `lifetimes`, and the arena's size. `holes` are the times when buffers hold nothing.

    The largest go first, as in XLA. A buffer shares the space of the one nearest in time, which keeps it in the cache,
    unless taking the tightest gaps makes the arena smaller.
    """
    latest_first = sorted(lifetimes, key=lambda span: (-span.buffer.bytes, -span.end))
    longest_first = sorted(lifetimes, key=lambda span: (-span.buffer.bytes, span.start - span.end))
    best = _Packing(latest_first, holes, prefer_warm=True)
    for ordered in (latest_first, longest_first) if best.arena_bytes else ():
        best = min(best, _Packing(ordered, holes, prefer_warm=False), key=lambda packing: packing.arena_bytes)
    return {span.buffer: best.place(number) for number, span in enumerate(best.spans)}, best.arena_bytes


class _Packing:
    """One address range to pack into: the idle stretches of other buffers, followed by the arena."""

    def __init__(self, spans: Sequence[Lifetime], holes: Sequence[Lifetime], prefer_warm: bool) -> None:
        self.spans, self._holes = spans, holes
        sizes = np.array([hole.buffer.bytes for hole in holes], np.int64)
        self._bases = np.concatenate([[0], np.cumsum((sizes // _STREAM_GRID + 1) * _STREAM_GRID)])
        self._hole_limits = self._bases[:-1] + sizes
        self._hole_starts = np.array([hole.start for hole in holes], np.int64)
        self._hole_ends = np.array([hole.end for hole in holes], np.int64)
        self._hole_elements = np.array([hole.buffer.element_bytes for hole in holes], np.int64)
        self._starts = np.array([span.start for span in spans], np.int64)
        self._ends = np.array([span.end for span in spans], np.int64)
        self._lows, self._highs = np.zeros((2, len(spans)), np.int64)
        self._top = int(self._bases[-1])
        for number, span in enumerate(spans):
            low = self._choose(number, span, prefer_warm)
            self._lows[number], self._highs[number] = low, low + span.buffer.bytes
            self._top = max(self._top, low + span.buffer.bytes)
        self.arena_bytes = self._top - int(self._bases[-1])

    def place(self, number: int) -> Place:
        hole = int(self._bases.searchsorted(self._lows[number], "right")) - 1
        within = self._holes[hole].buffer if hole < len(self._holes) else MemorySpace.ARENA
        return Place(within, int(self._lows[number] - self._bases[hole]))

    def _choose(self, placed: int, span: Lifetime, prefer_warm: bool) -> int:
        size = span.buffer.bytes
        time_apart = np.maximum(span.start - self._ends[:placed], self._starts[:placed] - span.end)
        rivals = np.flatnonzero(time_apart <= 0)
        lows, highs = self._gaps(span, rivals)
        if prefer_warm and len(rivals) < placed:
            time_apart[rivals] = _UNBOUNDED
            warm = int(self._lows[time_apart.argmin()])
            if ((lows <= warm) & (warm + size <= highs)).any():
                return warm
        room = highs - lows
        return int(lows[np.where(room >= size, room, _UNBOUNDED + 1).argmin()])

    def _gaps(self, span: Lifetime, rivals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The free ranges during `span`. Some are empty or negative, and the last has no end."""
        usable = (self._hole_starts <= span.start) & (span.end <= self._hole_ends)
        usable &= self._hole_elements >= span.buffer.element_bytes
        walls = np.where(usable, self._hole_limits, self._bases[:-1])
        lows = np.concatenate([self._lows[rivals], walls, [_UNBOUNDED]])
        highs = np.concatenate([[0], self._highs[rivals], self._bases[1:]])
        lows.sort()
        highs.sort()  # no range is open between the nth end and the next start, if that comes later
        grid = _STREAM_GRID if span.buffer.bytes >= _STREAM_BYTES else ARENA_ALIGNMENT
        return (highs + (grid - 1)) & -grid, lows
