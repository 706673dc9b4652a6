"""Reading the time that each kernel took from the table that a profiled driver keeps."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fusion.runtime.abi import CLOCK, PROFILE
from fusion.runtime.artifact import KernelSummary
from fusion.runtime.library import Library


@dataclass(frozen=True)
class KernelTime:
    name: str
    emitter: str
    calls: int
    seconds: float


class Profile:
    def __init__(self, name: str, kernels: Sequence[KernelSummary], library: Library) -> None:
        self._name, self._kernels, self._library = name, kernels, library
        table = ctypes.CFUNCTYPE(ctypes.c_void_p)(library.address(PROFILE))()
        self._rows = (ctypes.c_int64 * 2 * len(kernels)).from_address(table)
        self._clock = ctypes.PYFUNCTYPE(ctypes.c_int64)(library.address(CLOCK))
        self._first_cycle, self._started = self._clock(), time.perf_counter()

    def read(self) -> list[KernelTime]:
        """The totals so far. The counter's rate comes from how far it has run since the code was loaded."""
        cycle = (time.perf_counter() - self._started) / max(self._clock() - self._first_cycle, 1)
        rows = zip(self._kernels, self._rows, strict=True)
        return [KernelTime(kernel.name, kernel.emitter, calls, cycles * cycle) for kernel, (calls, cycles) in rows]

    def reset(self) -> None:
        ctypes.memset(self._rows, 0, ctypes.sizeof(self._rows))

    def report(self) -> None:
        """Print the kernels that ran, the slowest first."""
        rows = sorted((row for row in self.read() if row.calls), key=lambda row: -row.seconds)
        if not rows:
            return
        total = sum(row.seconds for row in rows)
        lines = [f"fusion: profile of {self._name}: {total * 1e3:.3f} ms in kernels"]
        lines.append(f"{'share':>8} {'total ms':>11} {'calls':>9} {'us a call':>11}  kernel")
        for row in rows:
            share, each = row.seconds / (total or 1), row.seconds / row.calls
            figures = f"{share:8.1%} {row.seconds * 1e3:11.3f} {row.calls:9} {each * 1e6:11.3f}"
            lines.append(f"{figures}  {row.name} ({row.emitter})")
        print("\n".join(lines), file=sys.stderr)
