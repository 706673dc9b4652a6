"""A card in its primary context, which XLA, PyTorch and CuPy share, and a module that is loaded on it.

Nothing here uses the legacy stream or waits for the whole context, so it neither stalls nor breaks others' captures.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import POINTER, byref, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion.devices.launcher import PADDING, Context, CudaModule, LaunchError, dynamic_bytes, is_cooperative
from fusion.gpu.cuda import records, runtime
from fusion.native.system import WORD
from fusion.runtime.abi import MAIN
from fusion.runtime.library import Library

if TYPE_CHECKING:
    from fusion.gpu.executable import GpuArtifact

_Out = POINTER(c_void_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuStreamCreate": (_Out, c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuMemAllocHost_v2": (_Out, c_size_t),
    "cuMemFreeHost": (c_void_p,),
    "cuMemAllocAsync": (POINTER(c_uint64), c_size_t, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuGraphExecDestroy": (c_void_p,),
}
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_Run = ctypes.CFUNCTYPE(ctypes.c_int64, *[c_void_p] * 4)


def _cleanup(owner: Any) -> ExitStack:
    """Callbacks to run, last first, when `owner` is collected. At exit the driver frees everything by itself."""
    stack = ExitStack()
    weakref.finalize(owner, stack.close).atexit = False
    return stack


def _quietly(call: Callable[..., None], *arguments: Any) -> None:
    with suppress(LaunchError):  # after a fault every call fails, and a release lets the context start afresh
        call(*arguments)


class Card:
    """`stream` is for transfers and for calls from Python."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.context, cleanup = ordinal, Context(ordinal, SIGNATURES), _cleanup(self)
        cleanup.callback(self.context.close)
        call, made = self.context.call, []
        for create, argument, destroy in (
            *[("cuStreamCreate", _NON_BLOCKING, "cuStreamDestroy_v2")] * 2,
            ("cuMemAllocHost_v2", WORD, "cuMemFreeHost"),
        ):
            call(create, byref(handle := c_void_p()), argument)
            cleanup.callback(_quietly, call, destroy, handle)
            made.append(handle.value)
        self.stream, capture_stream, pinned = made
        functions = {name: self.context.driver.address(name) for name in records.NATIVE_CALLS}
        self.record = records.Card(self.context.handle.value, capture_stream, pinned, **functions)

    def upload(self, address: int, data: np.ndarray) -> None:
        if data.size:
            self.context.call("cuMemcpyHtoDAsync_v2", address, data.ctypes.data, data.nbytes, self.stream)

    def download(self, data: np.ndarray, address: int) -> None:
        if data.size:
            self.context.call("cuMemcpyDtoHAsync_v2", data.ctypes.data, address, data.nbytes, self.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.context.call("cuMemcpyDtoDAsync_v2", target, source, size, self.stream)

    def wait(self) -> None:
        self.context.call("cuStreamSynchronize", self.stream)


_cards: weakref.WeakValueDictionary[int, Card] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_card(ordinal: int) -> Card:
    """A card's primary context, which stays open while a module or an array is on it."""
    with _opening:
        return _cards.get(ordinal) or _cards.setdefault(ordinal, Card(ordinal))


class Allocation:
    """Device memory that is ordered on the card's stream, and freed when this is collected."""

    def __init__(self, card: Card, size: int) -> None:
        card.context.call("cuMemAllocAsync", byref(address := c_uint64()), size + PADDING, card.stream)
        self.card, self.address, self._cleanup, self._shared = card, address.value, _cleanup(self), False
        self._cleanup.callback(lambda: _quietly(card.context.call, "cuMemFreeAsync", address, card.stream))

    def share(self) -> None:
        """Another library will use it, on streams that may be gone when it lets go. So all work must end first."""
        if not self._shared:
            self._shared = True
            self._cleanup.callback(_quietly, self.card.context.call, "cuCtxSynchronize")


class LoadedModule:
    """`address` is the first argument of the runtime's `RUN`. None of its work may be pending when it is collected."""

    def __init__(self, artifact: GpuArtifact, card: Card, cache_dir: Path | None) -> None:
        description = artifact.device_code.description
        self.card, self._driver, self._runtime = card, Library(artifact.code), runtime.library(cache_dir)
        head = ctypes.sizeof(records.Graph) // WORD
        graphs = [np.zeros((records.GRAPHS_PER_REPLAY, head + words), np.uint64) for words in artifact.replay_keys]
        module = CudaModule(card.context, description, artifact.device_code.code)
        _cleanup(self).callback(_unload, card, module, graphs)
        self._constants = Allocation(card, len(artifact.constants)) if artifact.constants else None
        if self._constants:
            card.upload(self._constants.address, np.frombuffer(artifact.constants, np.uint8))
            card.wait()
        kernels = [
            records.Kernel(
                function.value, *grid, own["threads"], dynamic_bytes(own), len(own["arguments"]), is_cooperative(own)
            )
            for function, grid, own in zip(module.functions, module.grids, description["kernels"], strict=True)
        ]
        replays = [records.Replay(each.shape[1] - head, each.ctypes.data) for each in graphs]
        self._tables = (records.Kernel * len(kernels))(*kernels), (records.Replay * len(replays))(*replays)
        constants = self._constants.address if self._constants else 0
        self._record = records.Module(
            ctypes.addressof(card.record), self._driver.address(MAIN), constants, *map(ctypes.addressof, self._tables)
        )
        self.address, self.run_address = ctypes.addressof(self._record), self._runtime.address(runtime.RUN)
        self._run = _Run(self.run_address)

    def enqueue(self, buffers: list[int], arena: int) -> None:
        """One call on the card's stream, without the GIL. `buffers` has the parameters and then the results."""
        status = self._run(self.address, self.card.stream, (c_uint64 * len(buffers))(*buffers), arena)
        self.card.context.driver.check(status, "launch")


def _unload(card: Card, module: CudaModule, graphs: list[np.ndarray]) -> None:
    for table in graphs:
        for executable in filter(None, table[:, records.Graph.executable.offset // WORD].tolist()):
            _quietly(card.context.call, "cuGraphExecDestroy", executable)
    module.close()
