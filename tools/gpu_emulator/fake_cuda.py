"""A stand-in for libcuda on top of the emulator, with the C signatures of cuda.h. It refuses what the driver would.

Work waits in its stream until someone waits for that stream, so a missing wait changes the result. `install` puts it
in the place of libcuda.
"""

from __future__ import annotations

import base64
import ctypes
import itertools
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

from fusion import targets
from fusion.gpu import llvm_exits
from tools.gpu_emulator.machine import UNITS, Machine, Memory

_ERRORS = {
    1: b"CUDA_ERROR_INVALID_VALUE",
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    100: b"CUDA_ERROR_NO_DEVICE",
    101: b"CUDA_ERROR_INVALID_DEVICE",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    218: b"CUDA_ERROR_INVALID_PTX",
    400: b"CUDA_ERROR_INVALID_HANDLE",
    401: b"CUDA_ERROR_ILLEGAL_STATE",
    500: b"CUDA_ERROR_NOT_FOUND",
    719: b"CUDA_ERROR_LAUNCH_FAILED",
    720: b"CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
    900: b"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
}
_FIRST_CONTEXT = 0xC0
_STATIC_SHARED_BYTES = 48 << 10
_LLVM_MARK = "\n// LLVM IR for the emulator: "
_Handle, _Address, _Out = c_void_p, c_uint64, POINTER(c_void_p)
_Work = Callable[[], Any]

# The method behind each function, and the function's arguments.
_ANYWHERE = {
    "cuInit": ("_init", c_uint),
    "cuGetErrorName": ("_error_name", c_int, POINTER(c_char_p)),
    "cuDeviceGet": ("_device", POINTER(c_int), c_int),
    "cuDeviceGetAttribute": ("_attribute", POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": ("_retain", _Out, c_int),
    "cuDevicePrimaryCtxRelease_v2": ("_release", c_int),
    "cuCtxPushCurrent_v2": ("_push", _Handle),
    "cuCtxPopCurrent_v2": ("_pop", _Out),
}
_IN_CONTEXT = {
    "cuCtxSynchronize": ("_synchronize_all",),
    "cuModuleLoadData": ("_load", _Out, c_char_p),
    "cuModuleUnload": ("_destroy", _Handle),
    "cuModuleGetFunction": ("_function", _Out, _Handle, c_char_p),
    "cuFuncSetAttribute": ("_set_attribute", _Handle, c_int, c_int),
    "cuMemAlloc_v2": ("_allocate", POINTER(_Address), c_size_t),
    "cuMemFree_v2": ("_free", _Address),
    "cuMemAllocAsync": ("_allocate", POINTER(_Address), c_size_t, _Handle),
    "cuMemFreeAsync": ("_free_later", _Address, _Handle),
    "cuMemAllocHost_v2": ("_allocate_pinned", _Out, c_size_t),
    "cuMemFreeHost": ("_free_pinned", _Handle),
    "cuMemcpyHtoD_v2": ("_upload_now", _Address, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": ("_download_now", c_void_p, _Address, c_size_t),
    "cuMemcpyDtoD_v2": ("_copy", _Address, _Address, c_size_t),
    "cuMemcpyHtoDAsync_v2": ("_upload", _Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": ("_download", c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": ("_copy", _Address, _Address, c_size_t, _Handle),
    "cuLaunchKernel": ("_launch", _Handle, *[c_uint] * 7, _Handle, POINTER(POINTER(_Address)), c_void_p),
    "cuLaunchCooperativeKernel": ("_launch_together", _Handle, *[c_uint] * 7, _Handle, POINTER(POINTER(_Address))),
    "cuStreamCreate": ("_create_stream", _Out, c_uint),
    "cuStreamDestroy_v2": ("_destroy_stream", _Handle),
    "cuStreamSynchronize": ("_synchronize", _Handle),
    "cuStreamIsCapturing": ("_is_capturing", _Handle, POINTER(c_int)),
    "cuStreamBeginCapture_v2": ("_begin_capture", _Handle, c_int),
    "cuStreamEndCapture": ("_end_capture", _Handle, _Out),
    "cuGraphInstantiateWithFlags": ("_instantiate", _Out, _Handle, c_uint64),
    "cuGraphLaunch": ("_launch_graph", _Handle, _Handle),
    "cuGraphDestroy": ("_destroy", _Handle),
    "cuGraphExecDestroy": ("_destroy", _Handle),
}
FUNCTIONS: dict[str, Any] = _ANYWHERE | _IN_CONTEXT


class _Refused(Exception):
    """Its argument is the `CUresult`."""


def _require(condition: Any, status: int = 1) -> None:
    if not condition:
        raise _Refused(status)


@dataclass
class Stream:
    pending: list[_Work] = field(default_factory=list)
    captured: list[_Work] | None = None


@dataclass
class _Function:
    machine: Machine
    symbol: str
    dynamic_limit: int = _STATIC_SHARED_BYTES


class _Graph(list[_Work]):
    pass


class _GraphExec(list[_Work]):
    pass


class FakeCuda:
    """`calls` lists the functions called, and `launches` counts the kernels and graphs launched on each stream.

    `objects` has the device and the object of each live handle. Once `faulted` is set, as by a kernel's bad access,
    every call that works in a context fails.
    """

    def __init__(self, devices: int = 1, memory_bytes: int = 1 << 30) -> None:
        self.attributes = {1: 1024, 5: 2**31 - 1, 6: 65535, 16: UNITS, 75: 8, 76: 0, 95: 1, 97: 163 << 10}
        self.devices, self.memory, self.pinned, self.memory_bytes = devices, Memory(), Memory(), memory_bytes
        self.calls, self.launches, self.retained = list[str](), Counter[int](), Counter[int]()
        self.objects: dict[int, tuple[int, Any]] = {}
        self.faulted, self.lock = False, threading.RLock()
        self._functions: dict[int, tuple[int, _Function]] = {}
        self._handles, self._legacy = itertools.count(0x1000), [Stream() for _ in range(devices)]
        self._stacks: dict[int, list[int]] = {}  # by native thread, since ctypes gives each callback a new Python one
        for name, (method, *arguments) in FUNCTIONS.items():
            setattr(self, name, CFUNCTYPE(c_int, *arguments)(partial(self._enter, name, getattr(self, method))))

    @property
    def is_clean(self) -> bool:
        """Whether everything that was made has been freed, and no context is retained or current."""
        made = self.objects or self.memory.blocks or self.pinned.blocks
        return not (made or any(self.retained.values()) or any(self._stacks.values()))

    def _enter(self, name: str, method: Callable[..., None], *arguments: Any) -> int:
        with self.lock:
            self.calls.append(name)
            try:
                if name in _IN_CONTEXT:
                    _require(self._stack and self.retained[self._stack[-1]], 201)
                    _require(not self.faulted, 719)
                method(*arguments)
            except _Refused as refusal:
                return refusal.args[0]
            except Exception:  # ctypes would print it and return rubbish
                traceback.print_exc()
                self.faulted = True
                return 719
            return 0

    # Devices, contexts and handles

    @property
    def _stack(self) -> list[int]:
        return self._stacks.setdefault(threading.get_ident(), [])

    def _init(self, flags: int) -> None:
        _require(self.devices, 100)

    def _error_name(self, status: int, out: Any) -> None:
        out[0] = _ERRORS[status]

    def _device(self, out: Any, ordinal: int) -> None:
        _require(0 <= ordinal < self.devices, 101)
        out[0] = ordinal

    def _attribute(self, out: Any, number: int, device: int) -> None:
        out[0] = self.attributes[number]

    def _retain(self, out: Any, device: int) -> None:
        self.retained[device] += 1
        out[0] = _FIRST_CONTEXT + device

    def _release(self, device: int) -> None:
        self.retained[device] -= 1

    def _push(self, context: int) -> None:
        _require(self.retained[context - _FIRST_CONTEXT], 201)
        self._stack.append(context - _FIRST_CONTEXT)

    def _pop(self, out: Any) -> None:
        _require(self._stack, 201)
        out[0] = _FIRST_CONTEXT + self._stack.pop()

    def add(self, made: Any, device: int | None = None) -> int:
        handle = next(self._handles)
        self.objects[handle] = self._stack[-1] if device is None else device, made
        return handle

    def _get(self, handle: int, kind: type) -> Any:
        """An object of the current context."""
        device, found = self.objects.get(handle) or self._functions.get(handle) or (None, None)
        _require(device == self._stack[-1] and isinstance(found, kind), 400)
        return found

    def _destroy(self, handle: int) -> None:
        gone = self._get(handle, object)
        del self.objects[handle]
        self._functions = {key: entry for key, entry in self._functions.items() if entry[1].machine is not gone}

    # Modules

    def _load(self, out: Any, text: bytes) -> None:
        _, marked, encoded = text.decode().partition(_LLVM_MARK)
        _require(marked, 218)
        out[0] = self.add(Machine(base64.b64decode(encoded.split()[0]).decode(), 32))

    def _function(self, out: Any, module: int, name: bytes) -> None:
        machine = self._get(module, Machine)
        _require(name.decode() in machine.module.kernels, 500)
        out[0] = handle = next(self._handles)
        self._functions[handle] = self._stack[-1], _Function(machine, name.decode())

    def _set_attribute(self, function: int, attribute: int, value: int) -> None:
        _require(attribute == 8 and value <= self.attributes[97])
        self._get(function, _Function).dynamic_limit = value

    def _launch_together(self, handle: int, columns: int, *rest: Any) -> None:
        _require(columns <= self.attributes[16], 720)
        self._launch(handle, columns, *rest, None, cooperative=True)

    def _launch(self, handle: int, *rest: Any, cooperative: bool = False) -> None:
        x, y, z, threads, *others, dynamic, stream, parameters, extra = rest
        function = self._get(handle, _Function)
        addresses = [parameters[n][0] for n in range(len(function.machine.module.kernels[function.symbol].argtypes))]
        _require([z, *others] == [1, 1, 1] and x * y * threads and dynamic <= function.dynamic_limit and not extra)
        _require(all(map(self.memory.holds, addresses)))
        self.launches[stream or 0] += 1
        launch = function.symbol, (x, y), threads, addresses, dynamic, cooperative
        self._enqueue(stream, partial(function.machine.launch, *launch))

    # Memory

    def _allocate(self, out: Any, size: int, stream: int | None = None) -> None:
        _require(size and self._stream(stream).captured is None)
        _require(sum(block.size for block in self.memory.blocks.values()) + size <= self.memory_bytes, 2)
        out[0] = self.memory.allocate(size)

    def _free(self, address: int) -> None:
        self._synchronize_all()
        self.memory.free(address)

    def _free_later(self, address: int, stream: int) -> None:
        self._enqueue(stream, partial(self.memory.free, address))

    def _allocate_pinned(self, out: Any, size: int) -> None:
        out[0] = self.pinned.allocate(size)

    def _free_pinned(self, address: int) -> None:
        self.pinned.free(address)

    def _move(self, target: int, source: int, size: int, stream: int | None, *on_device: int) -> None:
        _require(all(self.memory.holds(address, size) for address in on_device))
        self._enqueue(stream, partial(ctypes.memmove, target, source, size))

    def _copy(self, target: int, source: int, size: int, stream: int | None = None) -> None:
        self._move(target, source, size, stream, target, source)

    def _upload(self, target: int, source: int, size: int, stream: int | None) -> None:
        self._move(target, source, size, stream, target)

    def _download(self, target: int, source: int, size: int, stream: int | None) -> None:
        self._move(target, source, size, stream, source)

    def _upload_now(self, target: int, source: int, size: int) -> None:
        self._upload(target, source, size, None)
        self._synchronize(None)

    def _download_now(self, target: int, source: int, size: int) -> None:
        self._download(target, source, size, None)
        self._synchronize(None)

    # Streams and graphs

    def _stream(self, handle: int | None) -> Stream:
        return self._get(handle, Stream) if handle else self._legacy[self._stack[-1]]

    def _enqueue(self, handle: int | None, *work: _Work) -> None:
        stream = self._stream(handle)
        (stream.pending if stream.captured is None else stream.captured).extend(work)

    def finish(self, stream: Stream) -> None:
        with self.lock:
            _require(stream.captured is None, 900)
            pending, stream.pending = stream.pending, []
            for work in pending:
                work()

    def _create_stream(self, out: Any, flags: int) -> None:
        _require(flags == 1)  # a blocking stream would wait for the legacy one, which is not emulated
        out[0] = self.add(Stream())

    def _destroy_stream(self, handle: int) -> None:
        self._synchronize(handle)
        self._destroy(handle)

    def _synchronize(self, handle: int | None) -> None:
        self.finish(self._stream(handle))

    def _synchronize_all(self) -> None:
        own = [made for device, made in self.objects.values() if device == self._stack[-1]]
        for stream in (self._stream(None), *(made for made in own if isinstance(made, Stream))):
            self.finish(stream)

    def _is_capturing(self, handle: int, out: Any) -> None:
        out[0] = self._stream(handle).captured is not None

    def _begin_capture(self, handle: int, mode: int) -> None:
        _require(handle, 900)
        _require(self._stream(handle).captured is None, 401)
        self._stream(handle).captured = []

    def _end_capture(self, handle: int, out: Any) -> None:
        stream = self._stream(handle)
        _require(stream.captured is not None, 401)
        out[0], stream.captured = self.add(_Graph(stream.captured or ())), None

    def _instantiate(self, out: Any, graph: int, flags: int) -> None:
        out[0] = self.add(_GraphExec(self._get(graph, _Graph)))

    def _launch_graph(self, graph: int, stream: int) -> None:
        self.launches[stream] += 1
        self._enqueue(stream, *self._get(graph, _GraphExec))


@contextmanager
def install(fake: FakeCuda) -> Iterator[FakeCuda]:
    """While it is installed, PTX ends with a comment that holds the LLVM IR which the emulator runs in its place."""
    load, assembly = ctypes.CDLL, llvm_exits.assembly

    def load_fake(name: Any, *arguments: Any, **keywords: Any) -> Any:
        return fake if "libcuda.so" in str(name) else load(name, *arguments, **keywords)

    def with_llvm(module: Any, gpu: Any) -> str:
        encoded = base64.b64encode(str(module).encode()).decode()  # before the back end changes it
        return f"{assembly(module, gpu)}{_LLVM_MARK}{encoded}\n"

    with mock.patch.object(ctypes, "CDLL", load_fake), mock.patch.object(llvm_exits, "assembly", with_llvm):
        targets.resolve_target.cache_clear()  # the default arch is the device's
        try:
            yield fake
        finally:
            targets.resolve_target.cache_clear()
