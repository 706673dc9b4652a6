"""Kernels that copy or exchange large buffers, on all threads."""

from __future__ import annotations

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder.core import Builder
from emitters.values.builder.marks import WORK_GROUPS
from emitters.values.builder.memory import Memory, memref_type
from emitters.values.builder.value import Value
from hlo.dtypes import U8

# Both are estimates: a work group long enough for the prefetchers, and one core's copy rate out of its L2 cache.
_GROUP_BYTES = 32 << 10
_BYTES_PER_CYCLE = 8

_UNROLL = 4


def copy_kernel(name: str, size: int, config: Config, exchange: bool = False) -> ir.Module:
    """`name(target, source)` on two distinct buffers. With `exchange`, the source gets what the target held."""
    module = ir.Module.create(ir.Location.unknown())
    builder = Builder(module, name, [memref_type(U8, size)] * 2, config)
    target, source = (Memory(builder, argument, U8, size) for argument in builder.arguments)
    width = config.target.vector_bytes

    def move(offset: Value | int, lanes: int) -> None:
        new = source.load(offset, lanes)
        if exchange:
            source.store(offset, target.load(offset, lanes))
        target.store(offset, new)

    step = width * _UNROLL
    whole = size - size % step
    if whole:
        cost = {WORK_GROUPS: builder.attribute(f"{min(whole, _GROUP_BYTES) // _BYTES_PER_CYCLE} : i64")}
        with builder.loop(0, -(-whole // _GROUP_BYTES), 1, cost) as group:
            start = group * _GROUP_BYTES
            with builder.loop(start, (start + _GROUP_BYTES).min(whole), step) as offset:
                for number in range(_UNROLL):
                    move(offset + number * width, width)
    while whole < size:
        lanes = min(width, 1 << (size - whole).bit_length() - 1)
        move(whole, lanes)
        whole += lanes
    builder.finish()
    return module
