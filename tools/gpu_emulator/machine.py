"""The emulated GPU. Each thread is a greenlet, and each subgroup runs as far as it can before the next one starts.

Memory that nothing has written holds NaN, and an asynchronous copy lands only when it is waited for. So a missing
barrier or wait changes the result.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from fusion.devices.launcher import dynamic_bytes, grid_on, is_cooperative
from tools.gpu_emulator.intrinsics import EmulationError, aligned, alone, together
from tools.gpu_emulator.retarget import DYNAMIC_ROOM, POLL, SLOT, SLOTS, HostModule

_POISON = 0xFF  # in every byte, this is NaN in each float type
_ALIGNMENT = 256
_BARRIERS = ("nvvm.barrier.cta.sync.aligned.all", "amdgcn.s.barrier")
_COUNTED_BARRIER = "nvvm.barrier.cta.sync.count"
UNITS = 3  # multiprocessors: few, so that the groups of a cooperative launch each take several turns
_ABANDONED: list[_Thread] = []  # those that would poll for ever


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
        self,
        symbol: str,
        grid: Sequence[int],
        threads: int,
        addresses: Sequence[int],
        dynamic: int = 0,
        cooperative: bool = False,
    ) -> None:
        run, position = partial(self.module.kernels[symbol], *addresses), self.module.position
        if threads % self.subgroup and threads > 1:
            raise EmulationError(f"a group of {threads} threads ends in a partial subgroup")
        position[3], places = grid[0], list(itertools.product(range(grid[1]), range(grid[0])))[:: self._order]
        if symbol not in self.module.hooked:
            for position[2], position[1] in places:
                for position[0] in range(threads)[:: self._order]:
                    run()
            return
        groups = (self._group(run, threads, place, symbol, dynamic) for place in places)
        for resident in [list(groups)] if cooperative else ([group] for group in groups):
            self._run_together(resident)

    @staticmethod
    def _run_together(groups: list[Generator[int, None, None]]) -> None:
        """Each group runs as far as it can before the next. It pauses when it polls, and says how far it has come."""
        reached: dict[Generator[int, None, None], int | None] = dict.fromkeys(groups, -1)
        try:
            while reached:
                before, reached = reached, {group: n for group in reached if (n := next(group, None)) is not None}
                if reached == before:
                    raise EmulationError("groups wait for others that never arrive")
        finally:
            for group in groups:
                group.close()

    @staticmethod
    def _hook(name: str, slots: int) -> None:
        """The slots are on the greenlet's stack, which is elsewhere while it is suspended."""
        result = getcurrent().parent.switch((name, ctypes.string_at(slots, SLOT * SLOTS)))
        ctypes.memmove(slots, result, len(result))

    def _group(
        self, run: Callable[[], None], count: int, place: tuple[int, int], symbol: str, dynamic: int
    ) -> Generator[int, None, None]:
        module, threads = self.module, [_Thread(number, run) for number in range(count)]
        for address, size in module.shared:
            ctypes.memset(address, _POISON, size)
        module.position[2], module.position[1] = place
        try:
            for barriers in self._schedule(threads):
                saved = [ctypes.string_at(*array) for array in module.shared]
                yield barriers
                module.position[2], module.position[1] = place
                for (address, size), data in zip(module.shared, saved, strict=True):
                    ctypes.memmove(address, data, size)
        finally:  # an exception cannot unwind native frames, so an abandoned thread must run to its end
            for thread in threads:
                module.position[0] = thread.number
                while thread.greenlet and (thread.greenlet.switch(b"") or [None])[0] != POLL:
                    pass
                _ABANDONED.extend([thread] if thread.greenlet else [])
        beyond = ctypes.string_at(module.dynamic + dynamic, DYNAMIC_ROOM - dynamic) if module.dynamic else b""
        if beyond.count(_POISON) < len(beyond):
            raise EmulationError(f"{symbol} wrote past the {dynamic} bytes of workgroup memory that it got")

    def _schedule(self, threads: list[_Thread]) -> Iterator[int]:
        """It gives the number of barriers so far whenever a thread polls."""
        ready, barriers = threads, 0
        while ready:
            for first in range(0, len(ready), self.subgroup)[:: self._order]:
                self._until_barrier(ready[first : first + self.subgroup])
            waiting = [(thread, *thread.request) for thread in threads if thread.request]
            if ready := [thread for thread, name, _ in waiting if name == POLL]:
                yield barriers
                continue
            counted = [(thread, name, slots) for thread, name, slots in waiting if name == _COUNTED_BARRIER]
            ready, barriers = [thread for thread, *_ in counted or waiting], barriers + 1
            needed = {struct.unpack_from("I", slots, SLOT)[0] for *_, slots in counted} or {len(threads)}
            if ready and needed != {len(ready)}:
                raise EmulationError(f"only {len(ready)} of {max(needed)} threads reach a barrier")

    def _until_barrier(self, threads: list[_Thread]) -> None:
        results = [b""] * len(threads)
        while True:
            for thread, result in list(zip(threads, results, strict=True))[:: self._order]:
                self._resume(thread, result)
            names = {thread.request and thread.request[0] for thread in threads}
            if names <= {None, POLL, *_BARRIERS} or names == {_COUNTED_BARRIER}:
                return
            if len(names) > 1:
                raise EmulationError(f"a subgroup diverges at {sorted(filter(None, names))}")
            requests = [thread.request for thread in threads if thread.request]
            slots = np.frombuffer(b"".join(data for _, data in requests), np.uint64).reshape(-1, SLOTS)
            results = [row.tobytes() for row in together(requests[0][0], slots)]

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
            if any(0 <= source - start < extent for start, extent in self.module.shared):
                raise EmulationError("an asynchronous copy reads workgroup memory")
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
        sizes = grid_on(UNITS, own), own["threads"]
        self._machine.launch(own["symbol"], *sizes, addresses, dynamic_bytes(own), is_cooperative(own))

    def wait(self) -> None:
        """Every launch has finished by the time it returns."""

    def close(self) -> None:
        self.blocks.clear()
