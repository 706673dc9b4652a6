"""A stand-in for libcuda on top of the emulator, with the C signatures of cuda.h. It refuses what the driver would."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tools.gpu_emulator.machine import Machine, Memory

_ERRORS = {
    1: b"CUDA_ERROR_INVALID_VALUE",
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    100: b"CUDA_ERROR_NO_DEVICE",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    218: b"CUDA_ERROR_INVALID_PTX",
    500: b"CUDA_ERROR_NOT_FOUND",
    719: b"CUDA_ERROR_LAUNCH_FAILED",
}
_CONTEXT = 0xC0
_Out = POINTER(c_void_p)


class FakeCuda:
    """`programs` has the LLVM IR behind each PTX text that may be loaded. `calls` lists the functions called.

    Once `faulted` is set, as by a kernel's bad access, every call that works in the context fails.
    """

    def __init__(self, devices: int = 1, memory_bytes: int = 1 << 30) -> None:
        self.programs: dict[bytes, str] = {}
        self.attributes = {1: 1024, 5: 2**31 - 1, 6: 65535, 8: 48 << 10, 75: 8, 76: 0}
        self.memory, self.memory_bytes, self.calls = Memory(), memory_bytes, list[str]()
        self.modules: dict[int, Machine] = {}
        self.retained = self.pushed = 0
        self.faulted = False
        self._functions: list[tuple[Machine, str]] = []
        define, copy = self._define, self._copy
        define("cuInit", lambda _: 0 if devices else 100, c_uint, context=False)
        define("cuGetErrorName", lambda code, out: _put(out, _ERRORS[code]), c_int, POINTER(c_char_p), context=False)
        define("cuDeviceGet", _put, POINTER(c_int), c_int, context=False)
        define("cuDeviceGetAttribute", self._attribute, POINTER(c_int), c_int, c_int, context=False)
        define(
            "cuDevicePrimaryCtxRetain",
            lambda out, _: self._retain(1) or _put(out, _CONTEXT),
            _Out,
            c_int,
            context=False,
        )
        define("cuDevicePrimaryCtxRelease_v2", lambda _: self._retain(-1), c_int, context=False)
        define("cuCtxPushCurrent_v2", lambda own: self._push(1) if own == _CONTEXT else 201, c_void_p, context=False)
        define("cuCtxPopCurrent_v2", lambda _: self._push(-1), _Out)
        define("cuCtxSynchronize", lambda: 0)
        define("cuModuleLoadData", self._load, _Out, c_char_p)
        define("cuModuleUnload", lambda module: 0 if self.modules.pop(module, None) else 1, c_void_p)
        define("cuModuleGetFunction", self._function, _Out, c_void_p, c_char_p)
        define("cuMemAlloc_v2", self._allocate, POINTER(c_uint64), c_size_t)
        define("cuMemFree_v2", self.memory.free, c_uint64)
        define("cuMemcpyHtoD_v2", lambda to, source, n: copy(to, source, n, [to]), c_uint64, c_void_p, c_size_t)
        define("cuMemcpyDtoH_v2", lambda to, source, n: copy(to, source, n, [source]), c_void_p, c_uint64, c_size_t)
        define("cuMemcpyDtoD_v2", lambda to, source, n: copy(to, source, n, [to, source]), c_uint64, c_uint64, c_size_t)
        define("cuLaunchKernel", self._launch, c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_uint64)), c_void_p)

    def _define(self, name: str, body: Callable[..., int | None], *arguments: Any, context: bool = True) -> None:
        def function(*given: Any) -> int:
            self.calls.append(name)
            if context and not (self.pushed and self.retained):
                return 201
            if context and self.faulted:
                return 719
            try:
                return body(*given) or 0
            except Exception:  # ctypes would print it and return rubbish
                return 719

        setattr(self, name, CFUNCTYPE(c_int, *arguments)(function))

    def _attribute(self, out: Any, number: int, _: int) -> None:
        out[0] = self.attributes[number]

    def _retain(self, change: int) -> None:
        self.retained += change

    def _push(self, change: int) -> None:
        self.pushed += change

    def _load(self, out: Any, text: bytes) -> int:
        if text not in self.programs:
            return 218
        machine = Machine(self.programs[text], 32)
        self.modules[id(machine)] = machine
        return _put(out, id(machine))

    def _function(self, out: Any, module: int, name: bytes) -> int:
        if name.decode() not in self.modules[module].module.kernels:
            return 500
        self._functions.append((self.modules[module], name.decode()))
        return _put(out, len(self._functions))

    def _allocate(self, out: Any, size: int) -> int:
        if sum(block.size for block in self.memory.blocks.values()) + size > self.memory_bytes:
            return 2
        return _put(out, self.memory.allocate(size)) if size else 1

    def _copy(self, target: int, source: int, size: int, on_device: list[int]) -> int:
        if not all(self.memory.holds(address, size) for address in on_device):
            return 1
        ctypes.memmove(target, source, size)
        return 0

    def _launch(self, function: int, *rest: Any) -> int:
        (x, y, z, threads, *others), parameters = rest[:7], rest[8]
        machine, symbol = self._functions[function - 1]
        addresses = [parameters[n][0] for n in range(len(machine.module.kernels[symbol].argtypes))]
        if [z, *others] != [1, 1, 1, 0] or not x * y * threads or not all(map(self.memory.holds, addresses)):
            return 1
        machine.launch(symbol, (x, y), threads, addresses)
        return 0


def _put(out: Any, value: Any) -> int:
    out[0] = value
    return 0
