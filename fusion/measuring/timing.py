"""Timing calls and the kernels inside them."""

from __future__ import annotations

import copy
import ctypes
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusion.runtime import native
from fusion.runtime.abi import OUT_OF_MEMORY
from fusion.runtime.arrays import allocate, checked_arguments
from fusion.runtime.executable import Executable
from hlo.errors import FusionError

_TURNS = 5
_SETTLE_SECONDS = 0.005  # for the threads of the side before to stop spinning


class KernelTiming(NamedTuple):
    calls: int  # in one run of the module
    seconds: float  # of one call


def best_seconds(calls: Sequence[Callable[[], object]], budget: float) -> list[float]:
    """The seconds of each call, given `budget` seconds for each: the median of its best turn.

    The calls take turns, so that a change in the machine's load meets them all.
    """
    best = [math.inf] * len(calls)
    for call in calls:
        call()
    for _ in range(_TURNS):
        for number, call in enumerate(calls):
            if len(calls) > 1:
                time.sleep(_SETTLE_SECONDS)
            times, end = list[float](), time.perf_counter() + budget / _TURNS
            while not times or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[number] = min(best[number], statistics.median(times))
    return best


class BoundCall:
    """An executable with its buffers. The results are reused, so a call has no allocation and no page fault."""

    def __init__(self, executable: Executable, inputs: Sequence[np.ndarray]) -> None:
        artifact = executable.artifact
        self.executable, self._handle = executable, executable.handle
        executable.leave_out_of_report()
        self.inputs = checked_arguments(artifact.name, artifact.parameters, inputs)
        self.results = [allocate(shape) for shape in artifact.results]
        arrays = self.inputs + self.results
        self._table = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        self._call = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(native.address("fusion_call"))

    def with_executable(self, executable: Executable) -> BoundCall:
        """The same buffers for another build of the same module, so that both meet the same caches and pages."""
        other = copy.copy(self)
        other.executable, other._handle = executable, executable.handle
        executable.leave_out_of_report()
        return other

    def __call__(self) -> None:
        if status := self._call(self._handle, self._table, None):
            cause = "ran out of memory" if status == OUT_OF_MEMORY else f"failed with status {status}"
            raise FusionError(f"{self.executable.artifact.name} {cause}")


def kernel_timings(executable: Executable, inputs: Sequence[np.ndarray], budget: float) -> list[KernelTiming]:
    """Each kernel's mean time in its best turn, inside a run of the module. It needs the `profile` option."""
    call = BoundCall(executable, inputs)
    call()
    rows = executable.profile(reset=True)
    best = [math.inf if row.calls else 0.0 for row in rows]
    for _ in range(_TURNS):
        end = time.perf_counter() + budget / _TURNS
        call()
        while time.perf_counter() < end:
            call()
        turn = executable.profile(reset=True)
        best = [min(least, row.seconds / max(row.calls, 1)) for least, row in zip(best, turn, strict=True)]
    return [KernelTiming(row.calls, seconds) for row, seconds in zip(rows, best, strict=True)]
