"""What the native CUDA runtime works on. Every member is a 64-bit word, and so is every handle and address."""

from __future__ import annotations

from fusion.gpu.sequencing import Queue
from fusion.runtime.records import record

# The driver's functions that native code calls, by the names that libcuda exports for cuda.h's macros.
NATIVE_CALLS = (
    *("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuGetErrorName"),
    *("cuLaunchKernel", "cuLaunchCooperativeKernel"),
    *("cuMemcpyDtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"),
    *("cuStreamIsCapturing", "cuStreamBeginCapture_v2", "cuStreamEndCapture"),
    *("cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuGraphDestroy", "cuGraphExecDestroy"),
)

# An estimate of the sets of addresses that one run meets in turn: those of a rotation, times those of the allocator.
GRAPHS_PER_REPLAY = 8

# The call that has set `busy` may use `capture_stream`, the page-locked word at `pinned`, `clock` and any `Graph`.
Card = record("Card", "context capture_stream pinned busy clock " + " ".join(NATIVE_CALLS))
Kernel = record("Kernel", "function columns rows threads dynamic_bytes arguments cooperative")
# `graphs` points to `GRAPHS_PER_REPLAY` records, each followed by its key of `words` addresses.
Replay = record("Replay", "words graphs")
# `used` is the clock of its last use, or 0. `executable` is 0 until its key comes a second time.
Graph = record("Graph", "used executable")
Module = record("Module", "card entry constants kernels replays")
# The driver's `host`. `owns` says that this call has set `busy`, and `status` is the first `CUresult` that was not 0.
Call = record("Call", "queue module stream owns status", queue=Queue)
