"""Count the cache lines of the thread pool that one fork and join touches, for teams of 2 to 128 threads.

The pool is the real one, generated with a call before each load, store and atomic. Each task waits for all the others,
so every member runs its own share, and the counts do not depend on the machine's cores or on its load.
"""

import ctypes
import threading
import time
from collections import Counter
from typing import NamedTuple

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import new_context
from emitters.values.builder.memory import CACHE_LINE
from fusion.native import pool
from fusion.native.loading import compile_modules
from fusion.native.pointers import call_attributes
from fusion.native.system import SystemBuilder
from fusion.targets import resolve_target

WORD = ctypes.c_int64


class Lines(NamedTuple):
    total: int  # pairs of a thread and a line
    by_one_thread: int  # the most that one thread touches
    on_one_line: int  # the most threads that touch one line


class CountingPool:
    def __init__(self):
        self._touches = set()
        memory = ctypes.create_string_buffer(pool.POOL_BYTES)
        self._span = range(ctypes.addressof(memory), ctypes.addressof(memory) + len(memory))
        touch = ctypes.CFUNCTYPE(None, WORD)(lambda address: self._touches.add((threading.get_native_id(), address)))

        class Counting(SystemBuilder):
            def _pointer(self, address):
                hook = super()._pointer(self.word(ctypes.cast(touch, ctypes.c_void_p).value))
                self.op("llvm.call", [hook, address.raw], [], call_attributes(2))
                return super()._pointer(address)

        config = Config(resolve_target("host"))
        with new_context(), ir.Location.unknown():
            module = ir.Module.create()
            pool.emit_pool(module, config, Counting)
            library = compile_modules([module], config)
        ctypes.CFUNCTYPE(None, WORD, WORD)(library.address("fusion_reset_pool"))(self._span.start, 1)
        self._fork_join = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(library.address("fusion_fork_join"))
        # Workers never end, so their code and memory are leaked: a global would go when this module does.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, memory, touch, library)))

    def count(self, threads):
        self._fork(threads)  # which starts the threads
        self._touches = set()
        self._fork(threads)
        pairs = {(thread, address // CACHE_LINE) for thread, address in self._touches if address in self._span}
        return Lines(len(pairs), *(max(Counter(side).values()) for side in zip(*pairs, strict=True)))

    def _fork(self, threads):
        together = threading.Barrier(threads, timeout=60)
        task = ctypes.CFUNCTYPE(WORD)(together.wait)
        self._fork_join(task, (WORD * pool.PASSED_WORDS)(), threads, threads)
        while True:  # until the members have stopped stealing, and sleep
            before, self._touches = self._touches, set()
            time.sleep(0.05)
            if not self._touches:
                self._touches = before
                return
            self._touches |= before


if __name__ == "__main__":
    counting = CountingPool()
    print("threads  lines  for each thread  most by one thread  most threads on one line")
    for threads in (2, 4, 8, 16, 32, 64, 128):
        lines = counting.count(threads)
        print(
            f"{threads:7} {lines.total:6} {lines.total / threads:16.1f} {lines.by_one_thread:19} {lines.on_one_line:25}"
        )
