"""A nanokernel in the `amx` dialect: two tiles of A and two of B feed four tiles of accumulators."""

from __future__ import annotations

from mlir import ir

from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, strided_view
from emitters.heroes.nanokernel.isa import TILE_ROWS
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.memory import Memory
from hlo.dtypes import BF16

_ROW_BYTES = 64


def emit_tile_nanokernel(builder: Builder, brgemm: Brgemm, arguments: Arguments) -> None:
    """Every row of every tile starts on a cache line: A is staged, B is packed, and C is scratch."""
    block, loops = brgemm.block, arguments.loops
    corners = [(row, column) for row in range(2) for column in range(2)]
    origin = builder.index(0).raw

    def view(memory: Memory, at: Value, stride: Value | int) -> list[ir.Value]:
        width = _ROW_BYTES // memory.dtype.bytes
        return [strided_view(builder, memory, at, [TILE_ROWS, width], [stride, 1]), origin, origin]

    def load(memory: Memory, at: Value, stride: Value | int) -> ir.Value:
        element = "bf16" if memory.dtype is BF16 else builder.type(memory.dtype)
        kind = ir.Type.parse(f"!amx.tile<{TILE_ROWS}x{_ROW_BYTES // memory.dtype.bytes}x{element}>")
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 2, 0])}
        return builder.op("amx.tile_load", view(memory, at, stride), [kind], segments).result

    def step(a_at: Value, b_at: Value, sums: list[ir.Value]) -> list[ir.Value]:
        a = [load(arguments.a, row + a_at, brgemm.row_stride) for row in arguments.rows]
        b = [load(arguments.b, b_at + n * block.lanes * block.multiplier.group, loops[-1].b_stride) for n in range(2)]
        name = "amx.tile_mulf" if block.multiplier.accumulator.is_float else "amx.tile_muli"
        return [builder.op(name, [a[i], b[j], s], [s.type]).result for (i, j), s in zip(corners, sums, strict=True)]

    def loop(level: int, a_at: Value, b_at: Value, sums: list[ir.Value]) -> list[ir.Value]:
        if level == len(loops):
            return step(a_at, b_at, sums)
        size, a_stride, b_stride = loops[level]
        bounds = 0, size, TILE_ROWS if level == len(loops) - 1 else 1
        kinds = [value.type for value in sums]
        op = builder.op("scf.for", [*(builder.index(n).raw for n in bounds), *sums], kinds, None, 1)
        with builder.inside(body := builder.block(op, 0, [builder.type(INDEX), *kinds])):
            counter, *carried = body.arguments
            k = Value(builder, counter, INDEX)
            builder.op("scf.yield", loop(level + 1, a_at + k * a_stride, b_at + k * b_stride, carried))
        return list(op.results)

    with builder.when(~arguments.resume), builder.loop(0, block.rows * block.columns, block.columns) as row:
        arguments.c.store(arguments.c_offset + row, builder.constant(0, arguments.c.dtype, block.columns))
    places = [arguments.c_offset + (i * TILE_ROWS * block.columns + j * block.lanes) for i, j in corners]
    sums = loop(0, builder.index(0), arguments.b_offset, [load(arguments.c, at, block.columns) for at in places])
    for at, total in zip(places, sums, strict=True):
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 2, 1, 0])}
        builder.op("amx.tile_store", [*view(arguments.c, at, block.columns), total], [], segments)
