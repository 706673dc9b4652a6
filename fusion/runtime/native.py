"""The Python side of the native runtime library, which is generated and loaded once in each process."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fusion.options import available_cpus
from fusion.runtime.abi import ProgramRecord, float_mode, huge_bytes_for
from fusion.runtime.library import Library, ObjectCode
from fusion.targets import resolve_target
from hlo.errors import FusionError

_LOADING = threading.Lock()
_loaded: list[_Runtime] = []


class RuntimeCode(NamedTuple):
    code: ObjectCode
    pool_bytes: int


def install(obtain: Callable[[], RuntimeCode]) -> None:
    """Load the runtime, unless that has been done. All else here needs it."""
    if not _loaded:
        with _LOADING:
            if not _loaded:
                _loaded.append(_Runtime(*obtain()))


def address(symbol: str) -> int:
    """Where a function of the runtime is. The address stays valid until the process ends.

    - `i32 fusion_call(ptr program, ptr buffers, ptr host)`
    - `void fusion_advise_huge_pages(ptr buffer, i64 bytes)`, which ignores a buffer under `HUGE_BUFFER_BYTES`
    - `void fusion_fork_join(ptr task, ptr table, i64 count, i64 threads)`
    """
    return _loaded[0].library.address(symbol)


class NativeProgram:
    """A compiled module's `fusion_main`. Calls may overlap.

    `handle` is the first argument of `fusion_call`, and is valid while this object is alive. So is `keep_alive`, which
    should hold the code and the constants.
    """

    def __init__(
        self, entry_address: int, arena_bytes: int, constants_address: int, strict_ieee: bool, keep_alive: Any = None
    ) -> None:
        mode = float_mode(resolve_target("host"), strict_ieee)
        self._record = ProgramRecord(entry_address, constants_address or 0, mode, huge_bytes_for(arena_bytes))
        self.handle = ctypes.addressof(self._record)
        self._call, self._keep_alive = _loaded[0].call, keep_alive

    def call(self, buffers_address: int, host: int = 0) -> int:
        """Run without the GIL. The status is 0, `OUT_OF_MEMORY`, or that of a foreign call that failed."""
        return self._call(self.handle, buffers_address, host)


class _Runtime:
    def __init__(self, code: ObjectCode, pool_bytes: int) -> None:
        self.library, self._pool_bytes = Library(code), pool_bytes
        word = ctypes.c_void_p
        self.call = self._function("fusion_call", ctypes.c_int32, word, word, word)
        self._reset_pool = self._function("fusion_reset_pool", None, word, word)
        self.start_pool()
        os.register_at_fork(after_in_child=self.start_pool)  # a child has none of its parent's workers

    def _function(self, symbol: str, *signature: Any) -> Any:
        return ctypes.CFUNCTYPE(*signature)(self.library.address(symbol))

    def start_pool(self) -> None:
        # Never freed: workers outlive the interpreter.
        calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
        memory = calloc(1, self._pool_bytes)
        if not memory:
            raise FusionError("out of memory for the thread pool")
        self._reset_pool(memory, available_cpus())
