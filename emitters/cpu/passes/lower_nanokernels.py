"""The third step of a nanokernel: its contraction becomes the target's instructions, one accumulator to a register."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from emitters.cpu.passes.amx_tiles import emit_tile_nanokernel
from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, take_brgemms
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.builder import Builder, Value
from emitters.values.builder.memory import Memory
from hlo.dtypes import BF16, F32, S32, S64, U32, DType

_UNPACK_LANES = 8  # of 16 bits: x86 interleaves within each 128 bits


def lower_nanokernels(module: ir.Module, config: Config) -> None:
    for brgemm in take_brgemms(module, config):
        builder, arguments = brgemm.begin(module, config)
        if brgemm.multiplier.tiles:
            emit_tile_nanokernel(builder, brgemm, arguments)
        else:
            _Nanokernel(builder, brgemm, arguments).emit()
        builder.finish()


class _Nanokernel:
    def __init__(self, builder: Builder, brgemm: Brgemm, arguments: Arguments) -> None:
        self.builder, self.brgemm, self.arguments = builder, brgemm, arguments
        self.block, self.multiplier, self.lanes = brgemm.block, brgemm.multiplier, brgemm.block.lanes

    def emit(self) -> None:
        """Sums start from zero and meet C at the end, which hides its latency and shortens the chain of roundings."""
        builder, block, arguments = self.builder, self.block, self.arguments
        zeros = [builder.constant(0, self.multiplier.accumulator, self.lanes)] * (block.rows * block.vectors)
        sums = self._in_order(self._loop(0, builder.index(0), arguments.b_offset, zeros))
        offsets = [arguments.c_offset + number * self.lanes for number in range(len(sums))]

        def resumed() -> list[Value]:
            return [value + arguments.c.load(at, self.lanes) for at, value in zip(offsets, sums, strict=True)]

        for at, value in zip(offsets, builder.branch(arguments.resume, sums, resumed, lambda: sums), strict=True):
            arguments.c.store(at, value)

    def _loop(self, level: int, a_at: Value, b_at: Value, sums: list[Value]) -> list[Value]:
        loops = self.arguments.loops
        if level == len(loops):
            return self._step(a_at, b_at, sums)
        size, a_stride, b_stride = loops[level]
        trips = size.max(1) if isinstance(size, Value) else size
        if isinstance(b_stride, int) and b_stride > 0:  # B's offset is the counter, and so no step multiplies

            def advance(b: Value, carried: list[Value]) -> list[Value]:
                *totals, a = carried
                return [*self._loop(level + 1, a, b, totals), a + a_stride]

            return self.builder.fold(b_at, b_at + trips * b_stride, b_stride, [*sums, a_at], advance)[:-1]

        def body(k: Value, carried: list[Value]) -> list[Value]:
            return self._loop(level + 1, a_at + k * a_stride, b_at + k * b_stride, carried)

        return self.builder.fold(0, trips, 1, sums, body)

    def _step(self, a_at: Value, b_at: Value, sums: list[Value]) -> list[Value]:
        """Each operand is loaded just before its first use, so the one that is not held needs only one register."""
        block, builder, sums = self.block, self.builder, list(sums)
        pairs = [(row, vector) for row in range(block.rows) for vector in range(block.vectors)]
        for row, vector in pairs if block.holds_b else sorted(pairs, key=lambda pair: pair[1]):
            a = builder.cached(("a", row), lambda: self._broadcast(self.arguments.rows[row] + a_at))  # noqa: B023
            b = builder.cached(("b", vector), lambda: self._load(b_at, vector))  # noqa: B023
            sums[row * block.vectors + vector] = self._multiply(a, b, sums[row * block.vectors + vector])
        return sums

    def _broadcast(self, at: Value) -> Value:
        memory, group = self.arguments.a, self.multiplier.group
        if self.multiplier is isa.NE_CONVERT:
            return self._intrinsic("llvm.x86.vbcstnebf162ps256", [_pointer(memory, at)], F32)
        value = memory.load(at, group)
        return value.splat(self.lanes) if group == 1 else value.bitcast(U32).splat(self.lanes).bitcast(memory.dtype)

    def _load(self, at: Value, vector: int) -> Value:
        memory, multiplier, lanes = self.arguments.b, self.multiplier, self.lanes
        if not multiplier.pairs_vectors:
            value = self._read_b(at + vector * lanes * multiplier.group, lanes * multiplier.group)
            return elemental.convert(value, F32) if multiplier.flat else value
        second, at = vector % 2, at + vector // 2 * 2 * lanes
        if multiplier is isa.NE_CONVERT:
            return self._intrinsic(f"llvm.x86.vcvtne{'eo'[second]}bf162ps256", [_pointer(memory, at)], F32)
        row = self.builder.cached(("row", vector // 2), lambda: self._read_b(at, 2 * lanes))
        if multiplier is isa.WIDEN_BF16:
            return (row.bitcast(U32) & 0xFFFF_0000 if second else row.bitcast(U32) << 16).bitcast(F32)
        stride = self.brgemm.member_stride
        below = self.builder.cached(("below", vector // 2), lambda: self._read_b(at + stride, 2 * lanes))
        return row.shuffle([column + side for column in self._columns(second) for side in (0, 2 * lanes)], below)

    def _read_b(self, at: Value, lanes: int) -> Value:
        """LLVM moves neighbouring loads together unless they are volatile, and only a held B has registers for that."""
        builder, memory = self.builder, self.arguments.b
        if self.block.holds_b:
            return memory.load(at, lanes)
        attributes = {"volatile_": ir.UnitAttr.get(), "alignment": builder.attribute(f"{memory.dtype.bytes} : i64")}
        load = builder.op("llvm.load", [_pointer(memory, at)], [builder.type(memory.dtype, lanes)], attributes)
        return Value(builder, load.result, memory.dtype, lanes)

    def _columns(self, second: int) -> list[int]:
        """The columns that the first or the second register of a flat pair holds."""
        columns = range(2 * self.lanes)
        if self.multiplier is isa.DOT_BF16_FLAT:
            return [column for column in columns if column % _UNPACK_LANES * 2 // _UNPACK_LANES == second]
        return list(columns[second::2])

    def _in_order(self, sums: list[Value]) -> list[Value]:
        """Undo what flat loads did to the order of the columns."""
        if not self.multiplier.pairs_vectors:
            return sums
        held = self._columns(0) + self._columns(1)
        picks = [held.index(column) for column in range(2 * self.lanes)]
        halves = picks[: self.lanes], picks[self.lanes :]
        return [a.shuffle(half, b) for a, b in zip(sums[::2], sums[1::2], strict=True) for half in halves]

    def _multiply(self, a: Value, b: Value, total: Value) -> Value:
        builder, multiplier, bits = self.builder, self.multiplier, 32 * self.lanes
        if multiplier is isa.MADD_S16:
            return total + self._pair_sums(a, b)
        if multiplier in (isa.DOT_S16, isa.DOT_U8_S8):
            name = "vpdpwssd" if multiplier is isa.DOT_S16 else "vpdpbusd"
            return self._intrinsic(f"llvm.x86.avx512.{name}.{bits}", [total.raw, a.raw, b.raw], S32)
        if a.dtype is BF16:
            kind = ir.VectorType.get([a.lanes], ir.BF16Type.get())
            factors = [builder.op("arith.bitcast", [value.raw], [kind]).result for value in (b, a)]
            dot = builder.op("x86vector.avx512.dot", [total.raw, *factors], [total.raw.type])
            return Value(builder, dot.result, F32, self.lanes)
        return a.fma(b, total) if total.dtype.is_float and isa.fuses(builder.config) else total + a * b

    def _pair_sums(self, a: Value, b: Value) -> Value:
        if a.lanes == 32 and "avx512bw" not in self.builder.target.features:
            halves = range(16), range(16, 32)
            return Value.join([self._pair_sums(a.shuffle(half), b.shuffle(half)) for half in halves])
        name = "llvm.x86." + {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
        return self._intrinsic(name, [a.raw, b.raw], S32, a.lanes // 2)

    def _intrinsic(self, name: str, operands: Sequence[ir.Value], dtype: DType, lanes: int = 0) -> Value:
        return self.builder.intrinsic(name, operands, dtype, lanes or self.lanes)


def _pointer(memory: Memory, offset: Value) -> ir.Value:
    builder = memory.builder
    base = builder.op("memref.extract_aligned_pointer_as_index", [memory.raw], [offset.raw.type]).result
    address = Value(builder, base, offset.dtype) + offset * memory.dtype.bytes
    return builder.op("llvm.inttoptr", [address.to(S64).raw], [ir.Type.parse("!llvm.ptr")]).result
