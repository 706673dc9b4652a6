"""The layouts that the native glue works on: XLA's FFI, as in `xla/ffi/api/c_api.h`, and our own records.

Pointers are plain 64-bit integers here, as they are in the glue.
"""

from __future__ import annotations

import ctypes
from typing import Any

from fusion.runtime.records import record

API_VERSION = 0 | 1 << 32  # major and minor: the oldest, which every supported jaxlib accepts
METADATA_EXTENSION = 1
BUFFER = 1
ARRAY, DICTIONARY, SCALAR, STRING = 1, 2, 3, 4
INSTANTIATE, EXECUTE = 0, 3
NOT_FOUND, RESOURCE_EXHAUSTED, INTERNAL = 5, 8, 13
COMMAND_BUFFER_COMPATIBLE = 1
TOKEN = 17
DATA_TYPES = {
    "pred": 1, "s8": 2, "s16": 3, "s32": 4, "s64": 5, "u8": 6, "u16": 7, "u32": 8, "u64": 9,
    "f16": 10, "f32": 11, "f64": 12, "c64": 15, "bf16": 16, "c128": 18,
    "f8e5m2": 19, "f8e4m3fn": 20, "f8e4m3b11fnuz": 23, "f8e5m2fnuz": 24, "f8e4m3fnuz": 25, "f8e4m3": 28,
    "f8e3m4": 29, "f8e8m0fnu": 33,
}  # fmt: skip


def _extensible(name: str, members: str, /, **nested: Any) -> Any:
    return record(name, "struct_size extension " + members, **nested)


def sized(kind: Any, **members: Any) -> Any:
    """An instance of one of XLA's structs, which all start with their own size."""
    return kind(struct_size=ctypes.sizeof(kind), **members)


Extension = record("Extension", "struct_size type:32 next metadata")
Version = _extensible("Version", "numbers")
Metadata = record("Metadata", "struct_size version traits:32 state_type", version=Version)
Span = record("Span", "data size")
Scalar = record("Scalar", "dtype:32 value")
Array = record("Array", "dtype:32 size data")
Buffer = _extensible("Buffer", "dtype:32 data rank dims")
Buffers = _extensible("Buffers", "size types items")
Attributes = _extensible("Attributes", "size types names items")
Frame = _extensible(
    "Frame",
    "api context stage:32 arguments results attributes future",
    arguments=Buffers,
    results=Buffers,
    attributes=Attributes,
)
Api = _extensible(
    "Api",
    "version internal error_create error_message error_destroy handler_register stream_get type_register context_get "
    "state_set state_get memory_allocate memory_free pool_schedule pool_threads "
    "future_create future_set_available future_set_error run_id_get ordinal_get",
    version=Version,
)
ErrorArguments = _extensible("ErrorArguments", "message code:32")
StateArguments = _extensible("StateArguments", "context stage:32 type state")
ContextArguments = _extensible("ContextArguments", "context type data")
StreamArguments = _extensible("StreamArguments", "context stream")
OrdinalArguments = _extensible("OrdinalArguments", "context ordinal:32")
FutureArguments = _extensible("FutureArguments", "future error")
TypeInfo = _extensible("TypeInfo", "deleter")
TypeArguments = _extensible("TypeArguments", "name type info", name=Span)

# What the glue needs of this process. `site_api` is `api` with futures that the glue can wait for, and `python_api` is
# `api` for jaxlib's handler of Python callbacks, whose context is a `Callbacks`.
Process = record(
    "Process",
    "api site_api python_api state_type programs hook sweep_pending sweep add_pending_call fusion_call "
    "advise_huge_pages unknown_program out_of_memory device_failed",
)
# One compiled segment. `users` counts the XLA executables that call it. `fresh` lists `Fresh` records, and
# `captured` the addresses of the parameters that follow the call's own arguments.
Program = record(
    "Program", "next key users executable arguments results sites fresh_count fresh captured_count captured"
)
Fresh = record("Fresh", "slot bytes")
# A foreign site: an FFI `handler`, with a model of its frame and `count` operands. A Python site has `callbacks`.
Site = record("Site", "callbacks handler frame count operands")
# XLA's `FfiLoadedHostCallbacks`, an array of Python callables.
Callbacks = record("Callbacks", "items count")
# `slot` is a place in the driver's table, or -1 for a token. An operand that a result overwrites is first copied there.
Operand = record("Operand", "buffer slot copy_from copy_bytes", buffer=Buffer)
# The driver's `host` argument.
Host = record("Host", "hook frame program error")
Future = record("Future", "ready error")
