"""A stand-in for JAX's CUDA plugin: a CPU client whose buffers pass for a card's, and whose handlers get a stream.

    python -m tools.gpu_emulator.fake_plugin program.py

It plugs in where the real one does. JAX still lowers for a CPU, and XLA:CPU runs what stays with XLA. Like XLA:GPU it
captures a handler that says that it may, and then replays the graph in its place while the addresses stay the same.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jaxlib import xla_client

from fusion.jax_backend import abi
from tools.gpu_emulator.fake_cuda import FakeCuda, Stream, install

_Unary = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_ITEM_BYTES = {
    **dict.fromkeys(("s16", "u16", "f16", "bf16"), 2),
    **dict.fromkeys(("s32", "u32", "f32"), 4),
    **dict.fromkeys(("s64", "u64", "f64", "c64"), 8),
    "c128": 16,
}
_BYTES = {abi.DATA_TYPES[name]: size for name, size in _ITEM_BYTES.items()}


class FakePlugin:
    """`streams` has XLA's stream on each card, and `executions` counts the calls of each target.

    With `captures`, a handler that is compatible with command buffers runs only under capture.
    """

    def __init__(self, driver: FakeCuda) -> None:
        self.driver, self.captures, self.executions = driver, False, Counter[str]()
        self.streams = [driver.add(Stream(), device) for device in range(driver.devices)]
        self.client_options: list[dict[str, Any]] = []
        self._graphs: dict[Any, list[Any]] = {}
        self._kept: list[Any] = []
        self._api = 0
        xla_bridge.register_backend_factory("cuda", self._make_client, priority=500)
        xla_client.register_custom_call_handler("CUDA", self._register)

    def _make_client(self, options: dict[str, Any] | None = None) -> Any:
        self.client_options.append(options or {})
        return xla_client.make_cpu_client(asynchronous=True, num_devices=self.driver.devices)

    def _native(self, function: Callable[[int], int]) -> int:
        self._kept.append(_Unary(function))
        return ctypes.cast(self._kept[-1], ctypes.c_void_p).value or 0

    def _register(self, name: str, stages: Any, platform: str, api_version: int, traits: int) -> None:
        assert api_version == 1 and not traits  # the plugin takes traits only from a handler's metadata
        execute, compatible = _Unary(_capsule_pointer(stages["execute"], None)), [False]

        def handler(address: int) -> int:
            frame = abi.Frame.from_address(address)
            if frame.extension:
                error = execute(address)
                compatible[0] = abi.Metadata.from_address(abi.Extension.from_address(frame.extension).metadata).traits
                return error
            self.executions[name] += 1
            return self._execute(execute, frame, self.captures and compatible[0])

        wrapped = stages | {"execute": jax.ffi.pycapsule(self._native(handler))}
        xla_client._custom_callback_handler["Host"](name, wrapped, "Host", 1, 0)  # its caller holds the lock

    def _ordinal(self, context: int) -> int:
        arguments = abi.sized(abi.OrdinalArguments, context=context)
        assert not _Unary(abi.Api.from_address(self._api).ordinal_get)(ctypes.addressof(arguments))
        return arguments.ordinal

    def _stream_get(self, address: int) -> int:
        arguments = abi.StreamArguments.from_address(address)
        assert arguments.struct_size == ctypes.sizeof(abi.StreamArguments)
        arguments.stream = self.streams[self._ordinal(arguments.context)]
        return 0

    def _execute(self, execute: Callable[[int], int], frame: Any, capture: bool) -> int:
        """The CPU client takes a handler's return for the end of its work, so the stream is finished here."""
        driver, own = self.driver, abi.Frame.from_buffer_copy(frame)
        with driver.lock:
            if not self._api:
                size = abi.Api.from_address(frame.api).struct_size
                self._kept.append(copy := ctypes.create_string_buffer(ctypes.string_at(frame.api, size)))
                abi.Api.from_buffer(copy).stream_get = self._native(self._stream_get)
                self._api = ctypes.addressof(copy)
            own.api, stream = self._api, driver.objects[self.streams[self._ordinal(frame.context)]][1]
            buffers = [buffer for side in (frame.arguments, frame.results) for buffer in _buffers(side)]
            blocks = {block.ctypes.data: block for block in buffers if block.size}
            driver.memory.blocks |= blocks
            attribute = abi.Scalar.from_address(ctypes.c_int64.from_address(frame.attributes.items).value)
            key, error = (ctypes.c_int64.from_address(attribute.value).value, *(b.ctypes.data for b in buffers)), 0
            if not capture:
                error = execute(ctypes.addressof(own))
            elif key not in self._graphs:
                stream.captured = []
                error = execute(ctypes.addressof(own))
                self._graphs[key], stream.captured = stream.captured, None
            stream.pending += self._graphs[key] if capture else []
            driver.finish(stream)
            for address in blocks:
                driver.memory.free(address)
            return error


def _buffers(side: Any) -> list[np.ndarray]:
    found = []
    for address in (ctypes.c_int64 * side.size).from_address(side.items) if side.size else ():
        buffer = abi.Buffer.from_address(address)
        count = int(np.prod((ctypes.c_int64 * buffer.rank).from_address(buffer.dims))) if buffer.rank else 1
        size = 0 if buffer.dtype == abi.TOKEN else count * _BYTES.get(buffer.dtype, 1)
        found.append(np.frombuffer((ctypes.c_uint8 * size).from_address(buffer.data), np.uint8) if size else _NOTHING)
    return found


_NOTHING = np.empty(0, np.uint8)
_installed = ExitStack()
atexit.register(_installed.close)


def plug_in(devices: int = 1, **settings: Any) -> FakePlugin:
    """For the rest of this process, before JAX starts its backends. Cached PTX would lack its LLVM IR."""
    os.environ |= {"FUSION_TARGET": "cuda", "FUSION_CACHE_DIR": "off"}
    plugin = FakePlugin(_installed.enter_context(install(FakeCuda(devices, **settings))))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))  # XLA holds its callbacks
    return plugin


if __name__ == "__main__":
    sys.argv.pop(0)
    jax.config.update("jax_platforms", "fusion")
    plug_in()
    runpy.run_path(sys.argv[0], run_name="__main__")
