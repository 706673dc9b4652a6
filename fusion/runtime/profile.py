"""What profiled drivers measure: each launch's totals, one ranked table for the process, and a timeline."""

from __future__ import annotations

import atexit
import ctypes
import functools
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusion.runtime.abi import CLOCK, PROFILE
from fusion.runtime.artifact import Artifact, LaunchSummary
from fusion.runtime.library import Library
from fusion.wording import counted, microseconds, printable, table
from hlo.frozen import frozen
from hlo.provenance import Attribution

EVENT_WORDS = 3  # the address of the launch's totals, and the cycle counter before and after it
MOST_EVENTS = 1 << 20
_ROWS_SHOWN = 30


class Log(ctypes.Structure):
    """Where drivers append events, while the capacity is not 0. `count` goes on beyond it."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("capacity", "count", "events"))


_log = Log()
_profiles: list[Profile] = []  # those whose code has been freed keep their totals


@frozen
class KernelTime:
    name: str
    emitter: str
    calls: int
    seconds: float


class Profile:
    """A driver's table has the address of the log, and then the calls and the cycles of each launch."""

    def __init__(self, artifact: Artifact, library: Library) -> None:
        self.name, self.launches, self._kernels = artifact.name, artifact.timed, artifact.kernels
        self._library: Library | None = library
        address = ctypes.CFUNCTYPE(ctypes.c_void_p)(library.address(PROFILE))()
        words = np.ctypeslib.as_array((ctypes.c_int64 * (1 + 2 * len(self.launches))).from_address(address))
        words[0] = ctypes.addressof(_log)
        self.totals, self.first_row = words[1:].reshape(-1, 2), address + words.itemsize
        self.is_reported = True
        _clock(library)
        _profiles.append(self)

    def retire(self) -> None:
        """Let go of the code. A timeline tells launches by their addresses, so it is kept while one is recorded."""
        if not _log.capacity:
            self.totals, self.first_row, self._library = self.totals.copy(), 0, None
            if not (self.is_reported and self.totals.any()):
                _profiles.remove(self)

    def read(self) -> list[KernelTime]:
        """Each kernel's totals so far."""
        sums, cycle = np.zeros((len(self._kernels), 2), np.int64), _clock().seconds_a_cycle()
        for launch, totals in zip(self.launches, self.totals, strict=True):
            if launch.kernel is not None:
                sums[launch.kernel] += totals
        rows = zip(self._kernels, sums.tolist(), strict=True)
        return [KernelTime(kernel.name, kernel.emitter, calls, cycles * cycle) for kernel, (calls, cycles) in rows]

    def reset(self) -> None:
        self.totals[:] = 0


class _Clock:
    """The cycle counter, whose rate comes from how far it has run since the first profiled code was loaded."""

    def __init__(self, library: Library) -> None:
        self._library, self.cycles = library, ctypes.PYFUNCTYPE(ctypes.c_int64)(library.address(CLOCK))
        self._first, self._started = self.cycles(), time.perf_counter()

    def seconds_a_cycle(self) -> float:
        return (time.perf_counter() - self._started) / max(self.cycles() - self._first, 1)


_clocks: list[_Clock] = []


def _clock(library: Library | None = None) -> _Clock:
    if not _clocks and library:
        _clocks.append(_Clock(library))
        atexit.register(print_report)
    return _clocks[0]


def print_report() -> None:
    """Print the launches of every profiled program of the process, the slowest first, and start counting again."""
    sums: dict[tuple[str, str, str, Attribution], np.ndarray] = {}
    for profile in list(_profiles):
        for launch, totals in zip(profile.launches, profile.totals, strict=True):
            if totals[0] and profile.is_reported:
                key = profile.name, launch.name, launch.emitter, Attribution.of([launch.source])
                sums[key] = sums.get(key, 0) + totals
        profile.reset()
    if not sums:
        return
    ranked, cycle = sorted(sums.items(), key=lambda item: -item[1][1]), _clock().seconds_a_cycle()
    total = sum(cycles for _, cycles in sums.values()) or 1
    rows = [
        (
            *(f"{cycles / total:.1%}", f"{cycles * cycle * 1e3:.3f}", str(calls), microseconds(cycles * cycle / calls)),
            *(function, f"{name} ({emitter})", origin.short_lines, origin.short_layer),
        )
        for (function, name, emitter, origin), (calls, cycles) in ranked[:_ROWS_SHOWN]
    ]
    if rest := sum(cycles for _, (_, cycles) in ranked[_ROWS_SHOWN:]):
        more = f"{len(ranked) - _ROWS_SHOWN} more"
        rows.append((f"{rest / total:.1%}", f"{rest * cycle * 1e3:.3f}", "", "", "", more, "", ""))
    functions = counted(len({function for function, *_ in sums}), "function")
    heads = ("share", "total ms", "calls", "us a call", "function", "kernel", "line", "layer")
    lines = [f"fusion: profile of {functions}: {total * cycle * 1e3:.3f} ms in kernels", *table(heads, rows, figures=4)]
    print(printable("\n".join(lines)), file=sys.stderr)


class Event(NamedTuple):
    function: str
    launch: LaunchSummary
    start_ns: float  # from when the timeline was started
    duration_ns: float


@functools.cache
def _event_buffer() -> np.ndarray:
    """Never freed, since a driver may be about to write to it. Its pages take memory only once they are used."""
    return np.zeros((MOST_EVENTS, EVENT_WORDS), np.int64)


class Timeline:
    """Records every launch of profiled code from now until `stop`, up to `MOST_EVENTS`. One runs at a time."""

    def __init__(self) -> None:
        self.started_ns, self._started = time.time_ns(), time.perf_counter()
        self.events: list[Event] = []
        self.dropped = 0
        _log.events, _log.count = _event_buffer().ctypes.data, 0
        _log.capacity = MOST_EVENTS

    def stop(self) -> None:
        if _clocks:
            self.events, self.dropped = sorted(self._read(), key=lambda e: e.start_ns), max(_log.count - MOST_EVENTS, 0)
        _log.capacity = 0
        _event_buffer()[: _log.count] = 0

    def _read(self) -> Iterator[Event]:
        launches = {
            profile.first_row + number * profile.totals.strides[0]: (profile.name, launch)
            for profile in list(_profiles)
            for number, launch in enumerate(profile.launches if profile.first_row else ())
        }
        cycle = _clock().seconds_a_cycle() * 1e9
        zero = _clock().cycles() - (time.perf_counter() - self._started) * 1e9 / cycle
        for row, start, end in _event_buffer()[: _log.count].tolist():
            if end and row in launches:  # one that is being written has no end yet
                yield Event(*launches[row], max(start - zero, 0) * cycle, (end - start) * cycle)
