"""Products on NVIDIA's tensor cores, by `mma.sync`.

A warp multiplies a fragment of 16 rows by one of 8 columns, both 32 bytes deep. A register of either holds 4 bytes
along the depth, and thread `4 * line + part` has, for one of 8 lines, that part of 16 bytes.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul.multipliers import WARP, SumRun
from emitters.gpu.matmul.staging import OperandTile, Stager
from emitters.gpu.target import THREADS
from emitters.heroes.nanokernel.product import Product
from emitters.values.builder import Value
from hlo.dtypes import BF16, F16, F32, S8, S32, U8, U16, U32, DType
from hlo.ir import Instruction
from indexing.expr import Expr
from indexing.reads import offset_in

FRAGMENT_BYTES = 32
_INSTRUCTIONS = {
    (BF16, BF16): "m16n8k16.row.col.bf16",
    (F16, F16): "m16n8k16.row.col.f32.f32",
    (F32, F32): "m16n8k8.row.col.tf32",
    (S8, S8): "m16n8k32.row.col.s8",
    (U8, U8): "m16n8k32.row.col.u8",
    (S8, U8): "m16n8k32.row.col.s8.u8",
    (U8, S8): "m16n8k32.row.col.u8.s8",
}
_TF32_MANTISSA_BITS = 10


def is_tf32(value: Instruction) -> bool:
    """Whether an f32 has been rounded to tf32, as a dot's algorithm may ask."""
    return value.opcode == "reduce_precision" and value.dtype is F32 and value["mantissa_bits"] <= _TF32_MANTISSA_BITS


def takes(product: Product, accumulator: DType, stored: Container[Instruction]) -> bool:
    """Whether tensor cores multiply these operands exactly. What is `stored` may be anything in another call."""
    a, b = product.a.array, product.b.array
    if (a.dtype, b.dtype) not in _INSTRUCTIONS or accumulator is not (S32 if a.dtype.is_integer else F32):
        return False

    def is_rounded(value: Instruction) -> bool:
        while value not in stored and value.opcode in ("transpose", "reshape"):
            value = value.operands[0]
        return value not in stored and is_tf32(value)

    return a.dtype is not F32 or (is_rounded(a) and is_rounded(b))


@dataclass(frozen=True)
class TensorCores:
    """`across` warps lie side by side in the block. Sums are numbered by row fragment, column fragment and register."""

    a: OperandTile
    b: OperandTile
    across: int = 4

    @property
    def count(self) -> int:
        return self.a.tile * self.b.tile // THREADS

    def _blocks(self, thread: Expr) -> tuple[list[Expr], list[Expr]]:
        """Where this warp's blocks of 16 rows and of 16 columns start."""
        warp, rows, columns = thread // WARP, self.a.tile * self.across * WARP // THREADS, self.b.tile // self.across
        down, across = warp // self.across * rows, warp % self.across * columns
        return [down + k for k in range(0, rows, 16)], [across + k for k in range(0, columns, 16)]

    def pieces(self, thread: Expr) -> Iterator[SumRun]:
        (rows, columns), line, part = self._blocks(thread), thread % WARP // 4, thread % 4
        for number, (top, left) in enumerate((top, left) for top in rows for left in columns):
            for half in (0, 1):
                row, first = top + (line * 2 + half if _alternates(self.a) else line + 8 * half), 8 * number + 2 * half
                if _alternates(self.b):
                    yield SumRun(row, left + part * 4, (first, first + 4, first + 1, first + 5))
                else:
                    yield from (
                        SumRun(row, left + 8 * k + part * 2, (first + 4 * k, first + 4 * k + 1)) for k in (0, 1)
                    )

    def accumulate(self, kernel: GpuKernel, stagers: Sequence[Stager], tile: Expr, sums: list[Value]) -> list[Value]:
        for depth in range(0, self.a.depth_tile, FRAGMENT_BYTES // self.a.dtype.bytes):
            lhs = [_block(stagers[0], tile, row, depth) for row in self._blocks(kernel.thread)[0]]
            sums = self.multiply(lhs, stagers[1], tile, depth, sums)
        return sums

    def multiply(
        self, lhs: list[list[Value]], stager: Stager, tile: Expr, depth: int, sums: list[Value]
    ) -> list[Value]:
        """Add the products of A's fragments, which are in registers, with those of B at one depth."""
        rhs = [_block(stager, tile, column, depth) for column in self._blocks(stager.kernel.thread)[1]]
        pairs = [[*x, *y[half::2]] for x in lhs for y in rhs for half in (0, 1)]
        return [value for n, factors in enumerate(pairs) for value in self._mma(factors, sums[4 * n : 4 * n + 4])]

    def _mma(self, factors: list[Value], sums: list[Value]) -> list[Value]:
        builder, dtype, raw = sums[0].builder, sums[0].dtype, [factor.raw for factor in factors]
        if self.a.dtype is F16:
            raw = [
                builder.op("llvm.bitcast", [each], [builder.attribute("vector<2xf16>").value]).result for each in raw
            ]
        attributes = {
            "intrin": ir.StringAttr.get("llvm.nvvm.mma." + _INSTRUCTIONS[self.a.dtype, self.b.dtype]),
            "op_bundle_sizes": builder.attribute("array<i32>"),
            "operandSegmentSizes": builder.attribute("array<i32: 10, 0>"),
        }
        single = builder.type(dtype)
        kind = builder.attribute(f"!llvm.struct<({single}, {single}, {single}, {single})>").value
        result = builder.op("llvm.call_intrinsic", [*raw, *(each.raw for each in sums)], [kind], attributes).result
        places = [{"position": ir.DenseI64ArrayAttr.get([k])} for k in range(4)]
        return [Value(builder, builder.op("llvm.extractvalue", [result], [single], at).result, dtype) for at in places]


def _alternates(side: OperandTile) -> bool:
    """Whether the two halves of a block are its even and its odd lines: bytes can be transposed only in pairs."""
    return side.dtype.bytes == 1 and not side.depth_minor


def _block(stager: Stager, tile: Expr, free: Expr, depth: int) -> list[Value]:
    """16 lines by 32 bytes, as the registers for both halves of the lines, and then the same for the deeper bytes."""
    side, thread, half = stager.side, stager.kernel.thread, FRAGMENT_BYTES // 2 // stager.side.dtype.bytes
    stage, matrix, line = tile % side.stages, thread % WARP // 8, thread % 8
    if side.depth_minor:
        return _matrices(stager, side.place(stage, free + matrix % 2 * 8 + line, matrix // 2 * half + depth))
    if side.dtype.bytes == 2:
        return _matrices(stager, side.place(stage, free + matrix % 2 * 8, matrix // 2 * half + line + depth))
    if side.dtype.bytes == 4:
        places = [(free + thread % WARP // 4 + k % 2 * 8, thread % 4 + k // 2 * half + depth) for k in range(4)]
        return [stager.buffer.load(side.place(stage, *place)).bitcast(U32) for place in places]
    deep = matrix // 2 * half + line // 2 * 4 + matrix % 2 * 2 + line % 2
    pairs, builder = _matrices(stager, side.place(stage, free, deep + depth)), stager.kernel.builder
    picks = [
        [pairs[k].raw, pairs[k + 1].raw, builder.constant(bytes_, U32).raw] for k in (0, 2) for bytes_ in _EVEN_ODD
    ]
    return [builder.intrinsic("llvm.nvvm.prmt", operands, U32) for operands in picks]


_EVEN_ODD = 0x6420, 0x7531  # which of the 8 bytes of two registers `prmt` takes


def _matrices(stager: Stager, place: Sequence[Expr]) -> list[Value]:
    """A warp loads four matrices of 8 lines of 16 bytes. Each thread points at one line."""
    kernel, side, builder, memory = stager.kernel, stager.side, stager.kernel.builder, stager.buffer.memory
    raw, offset, element = memory.raw, offset_in(stager.buffer.shape, tuple(place)), side.dtype
    if element.bytes == 1:
        kind = ir.MemRefType.get([memory.size // 2], builder.type(U16), memory_space=raw.type.memory_space)
        raw, offset, element = builder.op("memref.view", [raw, builder.index(0).raw], [kind]).result, offset // 2, U16
    attributes = {
        "numTiles": builder.attribute("4 : i32"),
        "transpose": builder.attribute("false" if side.depth_minor else "true"),
    }
    register = f"{4 // element.bytes}x{builder.type(element)}"
    operands, kind = [raw, kernel.indices.value(offset).raw], builder.attribute(f"vector<4x{register}>").value
    loaded, found = builder.op("nvgpu.ldmatrix", operands, [kind], attributes).result, []
    for k in range(4):
        at = {"static_position": ir.DenseI64ArrayAttr.get([k])}
        part = builder.op("vector.extract", [loaded], [builder.attribute(f"vector<{register}>").value], at).result
        found.append(Value(builder, builder.op("llvm.bitcast", [part], [builder.type(U32)]).result, U32))
    return found
