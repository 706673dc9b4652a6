"""The emulated GPU. Each thread is a greenlet, and each subgroup runs as far as it can before the next one starts.

Memory that nothing has written holds NaN, and an asynchronous copy lands only when it is waited for. So a missing
barrier or wait changes the result.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from fusion.devices.launcher import dynamic_bytes
from tools.gpu_emulator.intrinsics import EmulationError, aligned, alone, together
from tools.gpu_emulator.retarget import DYNAMIC_ROOM, SLOT, SLOTS, HostModule

_POISON = 0xFF  # in every byte, this is NaN in each float type
_ALIGNMENT = 256
_BARRIERS = ("nvvm.barrier.cta.sync.aligned.all", "amdgcn.s.barrier")


class Memory:
    def __init__(self) -> None:
        self.blocks: dict[int, np.ndarray] = {}

    def allocate(self, size: int) -> int:
        block = np.full(size + _ALIGNMENT, _POISON, np.uint8)
        block = block[-block.ctypes.data % _ALIGNMENT :][:size]
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self.blocks[address]

    def holds(self, address: int, size: int = 1) -> bool:
        return any(0 <= address - start <= block.size - size for start, block in self.blocks.items())


class _Thread:
    def __init__(self, number: int, run: Callable[[], None]) -> None:
        self.number, self.greenlet = number, greenlet(lambda _: run())
        self.request: tuple[str, bytes] | None = None  # the intrinsic that it waits in, with its slots
        self.started: list[tuple[int, int, int]] = []
        self.committed: list[list[tuple[int, int, int]]] = []


class Machine:
    """With `backwards`, the last group, subgroup and thread go first."""

    def __init__(self, llvm: str, subgroup: int, backwards: bool = False) -> None:
        self.module, self.subgroup = HostModule(llvm, self._hook), subgroup
        self._order = -1 if backwards else 1

    def launch(
        self, symbol: str, grid: Sequence[int], threads: int, addresses: Sequence[int], dynamic: int = 0
    ) -> None:
        run, position = partial(self.module.kernels[symbol], *addresses), self.module.position
        if threads % self.subgroup:
            raise EmulationError(f"a group of {threads} threads ends in a partial subgroup")
        for position[2], position[1] in list(itertools.product(range(grid[1]), range(grid[0])))[:: self._order]:
            if symbol in self.module.hooked:
                self._group(run, threads)
                if self.module.dynamic:
                    beyond = ctypes.string_at(self.module.dynamic + dynamic, DYNAMIC_ROOM - dynamic)
                    if beyond.count(_POISON) < len(beyond):
                        raise EmulationError(f"{symbol} wrote past the {dynamic} bytes of workgroup memory that it got")
            else:
                for position[0] in range(threads)[:: self._order]:
                    run()

    @staticmethod
    def _hook(name: str, slots: int) -> None:
        """The slots are on the greenlet's stack, which is elsewhere while it is suspended."""
        result = getcurrent().parent.switch((name, ctypes.string_at(slots, SLOT * SLOTS)))
        ctypes.memmove(slots, result, len(result))

    def _group(self, run: Callable[[], None], count: int) -> None:
        for address, size in self.module.shared:
            ctypes.memset(address, _POISON, size)
        threads = [_Thread(number, run) for number in range(count)]
        try:
            self._schedule(threads)
        finally:  # an exception cannot unwind native frames, so an abandoned thread must run to its end
            for thread in threads:
                self.module.position[0] = thread.number
                while thread.greenlet:
                    thread.greenlet.switch(b"")

    def _schedule(self, threads: list[_Thread]) -> None:
        count = len(threads)
        while True:
            for first in range(0, count, self.subgroup)[:: self._order]:
                self._until_barrier(threads[first : first + self.subgroup])
            waiting = sum(thread.request is not None for thread in threads)
            if not waiting:
                return
            if waiting < count:
                raise EmulationError(f"only {waiting} of {count} threads reach a barrier")

    def _until_barrier(self, threads: list[_Thread]) -> None:
        results = [b""] * len(threads)
        while True:
            for thread, result in list(zip(threads, results, strict=True))[:: self._order]:
                self._resume(thread, result)
            names = {thread.request and thread.request[0] for thread in threads}
            if names <= {None, *_BARRIERS}:
                return
            if len(names) > 1:
                raise EmulationError(f"a subgroup diverges at {sorted(filter(None, names))}")
            slots = np.frombuffer(b"".join(thread.request[1] for thread in threads), np.uint64).reshape(-1, SLOTS)
            results = [row.tobytes() for row in together(names.pop(), slots)]

    def _resume(self, thread: _Thread, result: bytes | None) -> None:
        """Run a thread until it ends, or needs others."""
        self.module.position[0] = thread.number
        while result is not None:
            thread.request = thread.greenlet.switch(result)
            result = thread.request and self._alone(thread, *thread.request)

    def _alone(self, thread: _Thread, name: str, slots: bytes) -> bytes | None:
        if name.startswith("amdgcn.mbcnt"):
            mask, base = struct.unpack_from("I4xI", slots)
            lower = (1 << thread.number % self.subgroup) - 1 >> (32 if name.endswith("hi") else 0)
            return struct.pack("I", base + (mask & lower).bit_count())
        if name.startswith("nvvm.cp.async.c") and "shared.global" in name:
            size = int(name.rpartition(".")[2])
            target, source = (aligned(address, size) for address in struct.unpack_from("QQ", slots))
            ctypes.memset(target, _POISON, size)
            thread.started.append((target, source, size))
        elif name == "nvvm.cp.async.commit.group":
            thread.committed.append(thread.started)
            thread.started = []
        elif name == "nvvm.cp.async.wait.group":
            while len(thread.committed) > struct.unpack_from("I", slots)[0]:
                for copy in thread.committed.pop(0):
                    ctypes.memmove(*copy)
        else:
            return alone(name, slots)
        return b""


class EmulatedDevice(Memory):
    """A `launcher.Device`."""

    def __init__(self, description: dict[str, Any], machine: Machine) -> None:
        super().__init__()
        self._kernels, self._machine = description["kernels"], machine

    def upload(self, address: int, data: np.ndarray) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def download(self, data: np.ndarray, address: int) -> None:
        ctypes.memmove(data.ctypes.data, address, data.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def launch(self, kernel: int, addresses: Sequence[int]) -> None:
        own = self._kernels[kernel]
        self._machine.launch(own["symbol"], own["grid"], own["threads"], addresses, dynamic_bytes(own))

    def wait(self) -> None:
        """Every launch has finished by the time it returns."""

    def close(self) -> None:
        self.blocks.clear()
