"""The warp and thread levels of a product: which sums a thread holds, and how it adds one staged tile to them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul.staging import Side, Stager
from emitters.gpu.target import ALIGNMENT, THREADS
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.number import multiply_add
from hlo.dtypes import BF16, F32
from indexing.expr import Expr
from indexing.reads import offset_in

_WARP = 32


class Piece(NamedTuple):
    """Sums of one row and of consecutive columns within a block, by their numbers among a thread's."""

    row: Expr
    column: Expr
    sums: range


@dataclass(frozen=True)
class OuterProducts:
    """Warps lie 4 by 2 in the block, and their threads 4 by 8. Each thread holds a sixteenth of each side."""

    a: Side
    b: Side

    @property
    def count(self) -> int:
        return self.a.tile * self.b.tile // THREADS

    def pieces(self, thread: Expr) -> Iterator[Piece]:
        (rows, down), (columns, across) = self._runs(thread)
        for i, row in enumerate(first + k for first in rows for k in range(down)):
            for j, column in enumerate(columns):
                first = (i * len(columns) + j) * across
                yield Piece(row, column, range(first, first + across))

    def _runs(self, thread: Expr) -> list[tuple[list[Expr], int]]:
        """For each side, where a thread's runs start and how long they are. A warp's runs are interleaved."""
        warp, member, found = thread // _WARP, thread % _WARP, []
        for side, own_warp, own, threads in ((self.a, warp // 2, member // 8, 4), (self.b, warp % 2, member % 8, 8)):
            each = side.tile // 16
            run = 1 if side.depth_minor else min(each, ALIGNMENT // side.dtype.bytes)
            found.append(([(own_warp * each + k) * threads + own * run for k in range(0, each, run)], run))
        return found

    def accumulate(self, kernel: GpuKernel, stagers: list[Stager], half: Expr, sums: list[Value]) -> list[Value]:
        deep = ALIGNMENT // self.a.dtype.bytes

        def factors(stager: Stager, starts: list[Expr], run: int, depth: Expr) -> list[list[Value]]:
            """A thread's elements of one side, at each of `deep` depths."""
            side, load = stager.side, stager.buffer.load
            if side.depth_minor:
                loaded = [load(side.place(half, start, depth + lane(deep))) for start in starts]
                return [[value.lane(k) for value in loaded] for k in range(deep)]
            runs = [[load(side.place(half, start + lane(run), depth + k)) for start in starts] for k in range(deep)]
            return [[value.lane(k) for value in each for k in range(run)] for each in runs]

        def step(number: Expr, sums: list[Value]) -> list[Value]:
            lhs, rhs = (factors(s, *runs, number * deep) for s, runs in zip(stagers, own, strict=True))
            for column, row in zip(lhs, rhs, strict=True):
                pairs = [(x, y) for x in column for y in row]
                sums = [_multiply_add(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]
            return sums

        own = self._runs(kernel.thread)
        return kernel.fold(0, self.a.depth_tile // deep, sums, step)


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    builder = x.builder
    if not x.dtype.is_float:
        return x * y + total
    if builder.target.name == "vulkan":  # here it need not be exact, which spares its emulation
        return builder.apply(
            "math.fma", x, y, total, attributes={"fastmath": builder.attribute("#arith.fastmath<contract>")}
        )
    return multiply_add(x, y, total)


@dataclass(frozen=True)
class TensorCores:
    """Warps lie 2 by 4 in the block. Each multiplies fragments of 16 rows by 8 columns by 16 deep."""

    a: Side
    b: Side

    @property
    def count(self) -> int:
        return self.a.tile * self.b.tile // THREADS

    def _fragments(self, thread: Expr) -> tuple[list[Expr], list[Expr]]:
        warp, rows, columns = thread // _WARP, self.a.tile // 2, self.b.tile // 4
        down, across = warp // 4 * rows, warp % 4 * columns
        return [down + k for k in range(0, rows, 16)], [across + k for k in range(0, columns, 8)]

    def pieces(self, thread: Expr) -> Iterator[Piece]:
        rows, columns = self._fragments(thread)
        corners = [(row + down, column) for row in rows for column in columns for down in (0, 8)]
        for number, (row, column) in enumerate(corners):
            yield Piece(row + thread % _WARP // 4, column + thread % 4 * 2, range(2 * number, 2 * number + 2))

    def accumulate(self, kernel: GpuKernel, stagers: list[Stager], half: Expr, sums: list[Value]) -> list[Value]:
        rows, columns = self._fragments(kernel.thread)
        matrix = kernel.thread % _WARP // 8  # the one of four 8 by 8 matrices that this thread points into
        for depth in range(0, self.a.depth_tile, 16):
            lhs = [_matrices(stagers[0], half, row + matrix % 2 * 8, matrix // 2 * 8 + depth) for row in rows]
            both = [_matrices(stagers[1], half, at + matrix // 2 * 8, matrix % 2 * 8 + depth) for at in columns[::2]]
            pairs = [(x, y[k : k + 2]) for x in lhs for y in both for k in (0, 2)]
            sums = [v for n, (x, y) in enumerate(pairs) for v in self._mma(kernel, [*x, *y], sums[4 * n : 4 * n + 4])]
        return sums

    def _mma(self, kernel: GpuKernel, factors: list[ir.Value], sums: list[Value]) -> list[Value]:
        builder, single = kernel.builder, kernel.builder.type(F32)
        suffix = "bf16" if self.a.dtype is BF16 else "f32.f32"
        attributes = {
            "intrin": ir.StringAttr.get(f"llvm.nvvm.mma.m16n8k16.row.col.{suffix}"),
            "op_bundle_sizes": builder.attribute("array<i32>"),
            "operandSegmentSizes": builder.attribute("array<i32: 10, 0>"),
        }
        kind = builder.attribute("!llvm.struct<(f32, f32, f32, f32)>").value
        result = builder.op("llvm.call_intrinsic", [*factors, *(s.raw for s in sums)], [kind], attributes).result
        places = [{"position": ir.DenseI64ArrayAttr.get([k])} for k in range(4)]
        return [Value(builder, builder.op("llvm.extractvalue", [result], [single], at).result, F32) for at in places]


def _matrices(stager: Stager, half: Expr, free: Expr, depth: Expr) -> list[ir.Value]:
    """A warp loads four 8 by 8 matrices. Eight threads point at the lines of each, whose corner they are given."""
    kernel, side, builder = stager.kernel, stager.side, stager.kernel.builder
    line = kernel.thread % 8
    place = side.place(half, free + line, depth) if side.depth_minor else side.place(half, free, depth + line)
    attributes = {
        "numTiles": builder.attribute("4 : i32"),
        "transpose": builder.attribute("false" if side.depth_minor else "true"),
    }
    operands = [stager.buffer.memory.raw, kernel.indices.value(offset_in(stager.buffer.shape, place)).raw]
    loaded = builder.op("nvgpu.ldmatrix", operands, [builder.attribute("vector<4x2xi16>").value], attributes).result
    register = builder.attribute("i32" if side.dtype is BF16 else "vector<2xf16>").value
    pairs = (
        builder.op(
            "vector.extract",
            [loaded],
            [builder.type(side.dtype, 2)],
            {"static_position": ir.DenseI64ArrayAttr.get([k])},
        )
        for k in range(4)
    )
    return [builder.op("llvm.bitcast", [pair.result], [register]).result for pair in pairs]
