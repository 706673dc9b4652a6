"""The instructions that a nanokernel is lowered to: on vector registers, or on AMX's tiles."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product

from mlir import ir

from emitters.cpu.passes.vectorize_brgemms import require
from emitters.heroes.nanokernel import isa
from emitters.values import elemental
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.views import reinterpreted
from hlo.dtypes import BF16, F32, S32, S64, U32, DType
from hlo.frozen import frozen

_UNPACK_LANES = 8  # of 16 bits: x86 interleaves within each 128 bits
_ONE_INDEX = f"array<i32: {-(1 << 31)}>"  # the mark for an index that is an operand


@frozen(eq=False)
class OperandView:
    """Part of an array. The dimensions are A's rows or B's columns and then the depth, or C's rows and columns."""

    base: ir.Value
    dtype: DType
    offsets: Sequence[Value]  # which add up, the outermost loop's first
    sizes: Sequence[int]
    strides: Sequence[Value]

    def pointer(self, *steps: int) -> ir.Value:
        """To an element. The offsets are added one by one, so that LLVM can hoist those that a loop leaves alone."""
        builder, kind = self.offsets[0].builder, self.offsets[0].builder.attribute("!llvm.ptr").value

        def advanced(pointer: ir.Value, by: Value) -> ir.Value:
            attributes = {
                "elem_type": ir.TypeAttr.get(builder.type(self.dtype)),
                "rawConstantIndices": builder.attribute(_ONE_INDEX),
            }
            return builder.op("llvm.getelementptr", [pointer, by.to(S64).raw], [kind], attributes).result

        def origin() -> ir.Value:
            address = builder.op("memref.extract_aligned_pointer_as_index", [self.base], [builder.type(INDEX)]).result
            start = builder.op("llvm.inttoptr", [Value(builder, address, INDEX).to(S64).raw], [kind]).result
            return reduce(advanced, self.offsets, start)

        return reduce(advanced, self.further(steps), builder.cached(self, origin))

    def further(self, steps: Sequence[int]) -> list[Value]:
        pairs = [(n, stride) for n, stride in zip(steps, self.strides, strict=False) if n]
        return [
            stride * n if stride.known is None else stride.builder.constant(n * int(stride.known), S64)
            for n, stride in pairs
        ]

    def load(self, lanes: int, *steps: int, volatile: bool = False) -> Value:
        builder = self.offsets[0].builder
        attributes = self.aligned | ({"volatile_": ir.UnitAttr.get()} if volatile else {})
        load = builder.op("llvm.load", [self.pointer(*steps)], [builder.type(self.dtype, lanes)], attributes)
        return Value(builder, load.result, self.dtype, lanes)

    @property
    def aligned(self) -> dict[str, ir.Attribute]:
        return {"alignment": self.offsets[0].builder.attribute(f"{self.dtype.bytes} : i64")}


class Registers:
    """A register has `lanes` columns of `height` rows. Flat loads leave two neighbours with their columns mixed."""

    height = 1

    def __init__(self, builder: Builder, multiplier: isa.Multiplier) -> None:
        self.builder, self.multiplier = builder, multiplier
        self.lanes = builder.target.vector_bytes // multiplier.accumulator.bytes
        self.type = builder.type(multiplier.accumulator, self.lanes)

    def count(self, shape: Sequence[int]) -> int:
        width = self.lanes * (1 + self.multiplier.pairs_vectors)
        whole = len(shape) == 2 and shape[0] % self.height == shape[1] % width == 0
        require(whole, f"sums of the shape {shape} do not fill registers of {self.height}x{width}")
        return shape[0] // self.height * shape[1] // self.lanes

    def zero(self) -> ir.Value:
        return self.builder.constant(0, self.multiplier.accumulator, self.lanes).raw

    def load(self, c: OperandView) -> list[ir.Value]:
        return [value.raw for value in self._mixed([c.load(self.lanes, *at) for at in self._places(c)], False)]

    def store(self, c: OperandView, sums: Sequence[ir.Value]) -> None:
        for at, value in zip(self._places(c), self._mixed(list(map(self._sum, sums)), True), strict=True):
            self.builder.op("llvm.store", [value.raw, c.pointer(*at)], [], c.aligned)

    def accumulate(self, jobs: Sequence[tuple[OperandView, OperandView, list[ir.Value]]]) -> None:
        """Add each A times B to its sums, in place.

        The shorter side of the block is held. Each operand of the other is loaded just before its first use, so they
        all pass through one register.
        """
        steps = [
            (a, row, b, column, sums, row // self.height * (b.sizes[0] // self.lanes) + column // self.lanes)
            for a, b, sums in jobs
            for row in range(0, a.sizes[0], self.height)
            for column in range(0, b.sizes[0], self.lanes)
        ]
        self.holds_b = len({step[2:4] for step in steps}) <= len({step[:2] for step in steps})
        for a, row, b, column, sums, number in steps if self.holds_b else sorted(steps, key=lambda step: step[3]):
            left = self.builder.cached((a, row), lambda: self._a(a, row))  # noqa: B023
            right = self.builder.cached((b, column), lambda: self._b(b, column))  # noqa: B023
            sums[number] = self._multiply(left, right, sums[number])

    def _places(self, c: OperandView) -> list[tuple[int, int]]:
        self.count(c.sizes)
        return list(product(range(0, c.sizes[0], self.height), range(0, c.sizes[1], self.lanes)))

    def _sum(self, raw: ir.Value) -> Value:
        return Value(self.builder, raw, self.multiplier.accumulator, self.lanes)

    def _a(self, a: OperandView, row: int) -> Value:
        if self.multiplier is isa.NE_CONVERT:
            return self.builder.intrinsic("llvm.x86.vbcstnebf162ps256", [a.pointer(row)], F32, self.lanes)
        value = a.load(self.multiplier.group, row)
        return (
            value.splat(self.lanes) if value.lanes == 1 else value.bitcast(U32).splat(self.lanes).bitcast(value.dtype)
        )

    def _b(self, b: OperandView, column: int) -> Value:
        """LLVM moves neighbouring loads together unless they are volatile, and only a held B has registers for that."""
        builder, multiplier, lanes = self.builder, self.multiplier, self.lanes
        if not multiplier.pairs_vectors:
            value = b.load(lanes * multiplier.group, column, volatile=not self.holds_b)
            return elemental.convert(value, F32) if multiplier.flat else value
        first, second = column - column % (2 * lanes), column // lanes % 2
        if multiplier is isa.NE_CONVERT:
            return builder.intrinsic(f"llvm.x86.vcvtne{'eo'[second]}bf162ps256", [b.pointer(first)], F32, lanes)
        row, *below = builder.cached(
            (b, "pair", first),
            lambda: [b.load(2 * lanes, first, k, volatile=not self.holds_b) for k in range(multiplier.group)],
        )
        if multiplier is isa.WIDEN_BF16:
            return (row.bitcast(U32) & 0xFFFF_0000 if second else row.bitcast(U32) << 16).bitcast(F32)
        return row.shuffle([column + side for column in self._columns(second) for side in (0, 2 * lanes)], *below)

    def _columns(self, second: int) -> list[int]:
        """The columns that the first or the second register of a flat pair holds."""
        columns = range(2 * self.lanes)
        if self.multiplier is isa.DOT_BF16_FLAT:
            return [column for column in columns if column % _UNPACK_LANES * 2 // _UNPACK_LANES == second]
        return list(columns[second::2])

    def _mixed(self, sums: list[Value], undo: bool) -> list[Value]:
        if not self.multiplier.pairs_vectors:
            return sums
        held = self._columns(0) + self._columns(1)
        picks = [held.index(column) for column in range(2 * self.lanes)] if undo else held
        halves = picks[: self.lanes], picks[self.lanes :]
        return [a.shuffle(half, b) for a, b in zip(sums[::2], sums[1::2], strict=True) for half in halves]

    def _multiply(self, a: Value, b: Value, raw: ir.Value) -> ir.Value:
        builder, multiplier, total = self.builder, self.multiplier, self._sum(raw)
        if multiplier is isa.MADD_S16:
            return (total + self._pair_sums(a, b)).raw
        if multiplier in (isa.DOT_S16, isa.DOT_U8_S8):
            name = f"llvm.x86.avx512.{'vpdpwssd' if multiplier is isa.DOT_S16 else 'vpdpbusd'}.{32 * self.lanes}"
            return builder.intrinsic(name, [raw, a.raw, b.raw], S32, self.lanes).raw
        if a.dtype is BF16:
            kind = ir.VectorType.get([a.lanes], ir.BF16Type.get())
            factors = [builder.op("arith.bitcast", [value.raw], [kind]).result for value in (b, a)]
            return builder.op("x86vector.avx512.dot", [raw, *factors], [self.type]).result
        return (a.fma(b, total) if total.dtype.is_float and isa.fuses(builder.config) else total + a * b).raw

    def _pair_sums(self, a: Value, b: Value) -> Value:
        if a.lanes == 32 and "avx512bw" not in self.builder.target.features:
            return Value.join(
                [self._pair_sums(a.shuffle(half), b.shuffle(half)) for half in (range(16), range(16, 32))]
            )
        name = "llvm.x86." + {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
        return self.builder.intrinsic(name, [a.raw, b.raw], S32, a.lanes // 2)


class Tiles(Registers):
    """A tile is 16 rows of 64 bytes. They load fastest if each starts on a cache line, as the emitter's all do."""

    height = isa.TILE_ROWS

    def __init__(self, builder: Builder, multiplier: isa.Multiplier) -> None:
        super().__init__(builder, multiplier)
        self.type = ir.Type.parse(f"!amx.tile<{self.height}x{self.lanes}x{builder.type(multiplier.accumulator)}>")

    def zero(self) -> ir.Value:
        return self.builder.op("amx.tile_zero", [], [self.type]).result

    def load(self, c: OperandView) -> list[ir.Value]:
        return [self._load(c, 0, *at).raw for at in self._places(c)]

    def store(self, c: OperandView, sums: Sequence[ir.Value]) -> None:
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 2, 1, 0])}
        for at, total in zip(self._places(c), sums, strict=True):
            self.builder.op("amx.tile_store", [*self._view(c, 0, *at), total], [], segments)

    def _a(self, a: OperandView, row: int) -> Value:
        require(a.strides[1].known == self.multiplier.group, "the rows of a tile of A are not contiguous")
        return self._load(a, 0, row)

    def _b(self, b: OperandView, column: int) -> Value:
        return self._load(b, 1, column)

    def _multiply(self, a: Value, b: Value, raw: ir.Value) -> ir.Value:
        name = "amx.tile_mulf" if self.multiplier.accumulator.is_float else "amx.tile_muli"
        return self.builder.op(name, [a.raw, b.raw, raw], [self.type]).result

    def _view(self, window: OperandView, down: int, *steps: int) -> list[ir.Value]:
        """The tile's rows follow each other along dimension `down`."""
        builder, shape = self.builder, [self.height, 64 // window.dtype.bytes]
        at = reduce(operator.add, map(builder.index, (*window.offsets, *window.further(steps))))
        view = reinterpreted(builder, window.base, at.raw, shape, [window.strides[down].raw, 1])
        return [view, *[builder.index(0).raw] * 2]

    def _load(self, window: OperandView, down: int, *steps: int) -> Value:
        element = "bf16" if window.dtype is BF16 else self.builder.type(window.dtype)
        kind = ir.Type.parse(f"!amx.tile<{self.height}x{64 // window.dtype.bytes}x{element}>")
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 2, 0])}
        load = self.builder.op("amx.tile_load", self._view(window, down, *steps), [kind], segments)
        return Value(self.builder, load.result, window.dtype)
