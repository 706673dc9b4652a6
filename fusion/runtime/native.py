"""The Python side of the native runtime library, which is generated and loaded once in each process."""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path
from typing import Any

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import new_context
from fusion.options import Options, available_cpus
from fusion.runtime.arena import HUGE_BUFFER_BYTES, OUT_OF_MEMORY, ProgramRecord, emit_arenas, huge_bytes_for
from fusion.runtime.pool import POOL_BYTES, emit_pool
from fusion.runtime.system import float_mode
from fusion.toolchain import Library, ObjectCode, compile_objects
from fusion.toolchain.cache import cached
from fusion.toolchain.targets import resolve_target
from hlo.errors import FusionError

__all__ = [
    "HUGE_BUFFER_BYTES",
    "OUT_OF_MEMORY",
    "NativeProgram",
    "address",
    "advise_huge_pages",
    "load",
    "runtime_code",
]

_LOADING = threading.Lock()


def load(options: Options) -> None:
    """Load the runtime, if this is its first use, through the cache of `options`. Otherwise the variables decide."""
    _runtime(options)


def address(symbol: str) -> int:
    """Where a function of the runtime is. The address stays valid until the process ends.

    - `i32 fusion_call(ptr program, ptr buffers, ptr host)`
    - `void fusion_advise_huge_pages(ptr buffer, i64 bytes)`, which ignores a buffer under `HUGE_BUFFER_BYTES`
    - `void fusion_fork_join(ptr task, ptr table, i64 count, i64 threads)`
    """
    return _runtime().library.address(symbol)


def advise_huge_pages(buffer_address: int, size: int) -> None:
    """Ask for huge pages for a large buffer that is about to be written for the first time."""
    if size >= HUGE_BUFFER_BYTES:
        _runtime().advise_huge_pages(buffer_address, size)


class NativeProgram:
    """A compiled module's `fusion_main`. Calls may overlap.

    `handle` is the first argument of `fusion_call`, and is valid while this object is alive. So is `keep_alive`, which
    should hold the code and the constants.
    """

    def __init__(
        self, entry_address: int, arena_bytes: int, constants_address: int, strict_ieee: bool, keep_alive: Any = None
    ) -> None:
        runtime = _runtime()
        mode = float_mode(resolve_target("host"), strict_ieee)
        self._record = ProgramRecord(entry_address, constants_address or 0, mode, huge_bytes_for(arena_bytes))
        self.handle = ctypes.addressof(self._record)
        self._call, self._keep_alive = runtime.call, keep_alive

    def call(self, buffers_address: int, host: int = 0) -> int:
        """Run without the GIL. The status is 0, `OUT_OF_MEMORY`, or that of a foreign call that failed."""
        return self._call(self.handle, buffers_address, host)


def runtime_code(config: Config) -> ObjectCode:
    """Generate the runtime library."""
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        emit_arenas(module, config)
        emit_pool(module, config)
        return compile_objects([module], config)


class _Runtime:
    def __init__(self, cache_dir: Path | None) -> None:
        config = Config(resolve_target("host"))
        self.library = Library(cached(cache_dir, lambda: ("runtime", config), lambda: runtime_code(config)))
        word = ctypes.c_void_p
        self.call = self._function("fusion_call", ctypes.c_int32, word, word, word)
        self.advise_huge_pages = self._function("fusion_advise_huge_pages", None, word, word)
        self._reset_pool = self._function("fusion_reset_pool", None, word, word)
        self.start_pool()
        os.register_at_fork(after_in_child=self.start_pool)  # a child has none of its parent's workers

    def _function(self, symbol: str, *signature: Any) -> Any:
        return ctypes.CFUNCTYPE(*signature)(self.library.address(symbol))

    def start_pool(self) -> None:
        # Never freed: workers outlive the interpreter.
        calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
        memory = calloc(1, POOL_BYTES)
        if not memory:
            raise FusionError("out of memory for the thread pool")
        self._reset_pool(memory, available_cpus())


_loaded: list[_Runtime] = []


def _runtime(options: Options | None = None) -> _Runtime:
    if not _loaded:
        with _LOADING:
            if not _loaded:
                _loaded.append(_Runtime((options or Options.resolve()).cache_dir))
    return _loaded[0]
