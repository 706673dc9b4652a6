"""Loads and stores on a flat memref. Nothing here checks bounds."""

from __future__ import annotations

from mlir import ir

from emitters.ir.target import CACHE_LINE
from emitters.values.builder.core import Builder
from emitters.values.builder.value import Value
from hlo.dtypes import PRED, S8, U8, DType
from hlo.frozen import frozen


def storage_dtype(dtype: DType) -> DType:
    """The type of an element in memory: a predicate is a byte of 0 or 1."""
    return U8 if dtype is PRED else dtype


def memref_type(dtype: DType, size: int) -> ir.MemRefType:
    dtype = storage_dtype(dtype)
    if dtype.is_float and dtype.bits >= 32:
        element = ir.F32Type.get() if dtype.bits == 32 else ir.F64Type.get()
    else:
        element = ir.IntegerType.get_signless(8 * dtype.bytes)
    return ir.MemRefType.get([size], element, loc=ir.Location.unknown())


@frozen(eq=False)
class Memory:
    """`size` elements of `dtype`. Offsets count elements."""

    builder: Builder
    raw: ir.Value
    dtype: DType
    size: int

    @staticmethod
    def on_stack(builder: Builder, dtype: DType, size: int) -> Memory:
        """Scratch that belongs to one thread. Every iteration of the loops around it gets the same memory."""
        attributes = {
            "alignment": builder.attribute(f"{CACHE_LINE} : i64"),
            "operandSegmentSizes": builder.attribute("array<i32: 0, 0>"),
        }
        raw = builder.op("memref.alloca", [], [memref_type(dtype, size)], attributes).result
        return Memory(builder, raw, dtype, size)

    def load(self, offset: Value | int, lanes: int = 1, mask: Value | None = None) -> Value:
        """Consecutive elements. Lanes that `mask` turns off touch no memory and give zero."""
        builder, stored = self.builder, storage_dtype(self.dtype)
        operands = [self.raw, self._at(offset)]
        if mask is None and (width := self._masked_width(lanes)):
            tail = builder.constant([lane < lanes for lane in range(width)], PRED)
            return self.load(offset, width, tail).shuffle(range(lanes))
        if mask is None:
            name = "vector.load" if lanes > 1 else "memref.load"
        else:
            name, operands = "vector.maskedload", [*operands, mask.splat(lanes).raw, self._zeros(lanes)]
        return self._loaded(builder.op(name, operands, [builder.type(stored, lanes)]).result, lanes)

    def store(self, offset: Value | int, value: Value, mask: Value | None = None) -> None:
        builder, lanes = self.builder, value.lanes
        at = self._at(offset)
        if mask is not None and mask.lanes == 1:
            with builder.when(mask):
                self.store(offset, value)
        elif mask is not None:
            builder.op("vector.maskedstore", [self.raw, at, mask.raw, self._stored(value)])
        elif width := self._masked_width(lanes):
            self.store(offset, value.widened(width), builder.constant([lane < lanes for lane in range(width)], PRED))
        else:
            builder.op("vector.store" if lanes > 1 else "memref.store", [self._stored(value), self.raw, at])

    def gather(self, offset: Value | int, offsets: Value) -> Value:
        """The elements at `offset` plus each lane of `offsets`."""
        builder, lanes = self.builder, offsets.lanes
        every = builder.constant(True, PRED, lanes).raw
        operands = [self.raw, self._at(offset), offsets.raw, every, self._zeros(lanes)]
        kind = builder.type(storage_dtype(self.dtype), lanes)
        return self._loaded(builder.op("vector.gather", operands, [kind]).result, lanes)

    def scatter(self, offset: Value | int, offsets: Value, value: Value, mask: Value | None = None) -> None:
        """Where lanes collide, the last one wins."""
        builder, lanes = self.builder, offsets.lanes
        mask = builder.constant(True, PRED, lanes) if mask is None else mask.splat(lanes)
        operands = [self.raw, self._at(offset), offsets.raw, mask.raw, self._stored(value.splat(lanes))]
        builder.op("vector.scatter", operands)

    def prefetch(self, offset: Value | int, write: bool = False, locality: int = 3) -> None:
        """A hint, which may point outside the buffer."""
        builder = self.builder
        attributes = {
            "isWrite": builder.attribute("true" if write else "false"),
            "localityHint": builder.attribute(f"{locality} : i32"),
            "isDataCache": builder.attribute("true"),
        }
        builder.op("memref.prefetch", [self.raw, self._at(offset)], [], attributes)

    def _at(self, offset: Value | int) -> ir.Value:
        return self.builder.index(offset).raw

    def _masked_width(self, lanes: int) -> int:
        """The width of the one masked access that covers a ragged tail, or 0 where LLVM's split is better."""
        target = self.builder.target
        rest = lanes % target.lanes(self.dtype)
        ragged = rest & (rest - 1) and lanes < 4 * target.lanes(self.dtype)
        # Short runs stay unmasked, so that LLVM can still keep a small buffer in registers.
        return 1 << lanes.bit_length() if ragged and target.has_mask_registers and self.size > 64 else 0

    def _zeros(self, lanes: int) -> ir.Value:
        stored = storage_dtype(self.dtype)
        return self.builder.constant(0, U8 if stored.bytes == 1 else stored, lanes).raw

    def _loaded(self, raw: ir.Value, lanes: int) -> Value:
        dtype = self.dtype
        if dtype is PRED:
            return Value(self.builder, raw, U8, lanes).ne(0)
        if dtype.is_integer and dtype.bits < 8:  # only the low bits of the byte count
            byte = Value(self.builder, raw, S8 if dtype.is_signed else U8, lanes)
            raw = (byte << 8 - dtype.bits >> 8 - dtype.bits).raw
        return Value(self.builder, raw, dtype, lanes)

    def _stored(self, value: Value) -> ir.Value:
        if self.dtype.is_signed and self.dtype.bits < 8:
            return (value.bitcast(U8) & (1 << self.dtype.bits) - 1).raw
        return value.to(U8).raw if self.dtype is PRED else value.raw
