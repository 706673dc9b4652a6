"""An SSA value that knows its element type, so that operators pick the right MLIR op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from mlir import ir

from hlo.dtypes import F32, F64, PRED, S64, DType

if TYPE_CHECKING:
    from emitters.values.builder.core import Builder

INDEX = DType("index", "signed", 64, np.dtype(np.int64))

_FLOAT_PREDICATES = {"EQ": 1, "GT": 2, "GE": 3, "LT": 4, "LE": 5, "NE": 13}  # ordered, but for NE
_SIGNED_PREDICATES = {"EQ": 0, "NE": 1, "LT": 2, "LE": 3, "GT": 4, "GE": 5}
_UNSIGNED_PREDICATES = {"EQ": 0, "NE": 1, "LT": 6, "LE": 7, "GT": 8, "GE": 9}


class Value:
    """A scalar or a vector. `known` is the NumPy scalar in every lane, if the value is such a constant.

    These are the machine's operations: shifts past the width and integer division by zero are undefined, and narrow
    floats can only be moved and selected. `emitters.values.elemental` gives HLO's meanings. Python numbers take the
    other operand's type.
    """

    __slots__ = ("builder", "dtype", "known", "lanes", "raw")

    def __init__(self, builder: Builder, raw: ir.Value, dtype: DType, lanes: int = 1, known: Any = None) -> None:
        self.builder, self.raw, self.dtype, self.lanes, self.known = builder, raw, dtype, lanes, known

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value while the kernel is being built")

    def __repr__(self) -> str:
        return f"<{self.lanes} x {self.dtype}>"

    def like(self, other: Operand) -> Value:
        """`other` as a value: a number becomes a constant of this type and width."""
        return other if isinstance(other, Value) else self.builder.constant(other, self.dtype, self.lanes)

    def _binary(self, other: Operand, on_floats: str, on_signed: str, on_unsigned: str = "") -> Value:
        dtype = self.dtype
        name = on_floats if dtype is F32 or dtype is F64 else on_signed if dtype.is_signed else on_unsigned or on_signed
        if dtype.is_narrow_float or not name:
            raise TypeError(f"there is no machine operation {on_floats or on_signed} on {dtype}")
        return self.builder.apply("arith." + name, self, self.like(other), dtype=dtype)

    # Arithmetic

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "addf", "addi")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "subf", "subi")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mulf", "muli")

    def __truediv__(self, other: Operand) -> Value:
        """Integers round towards zero."""
        return self._binary(other, "divf", "divsi", "divui")

    def __mod__(self, other: Operand) -> Value:
        """An integer remainder with the sign of the dividend."""
        return self._binary(other, "", "remsi", "remui")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "andi")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "ori")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "", "xori")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shli")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shrsi", "shrui")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.builder.apply("arith.negf", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (-1 if self.dtype.is_signed else self.dtype.integer_range[1])

    def __abs__(self) -> Value:
        return self.builder.apply("math.absf" if self.dtype.is_float else "math.absi", self)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once."""
        return self.builder.apply("math.fma", self, self.like(factor), self.like(addend))

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, where either rounding will do: once if the machine has an FMA, or else twice."""
        return self.fma(factor, addend) if self.builder.target.has_fma else self * factor + addend

    def min(self, other: Operand) -> Value:
        """For floats, `other` unless `self` is less: one instruction, which returns `other` if either is NaN."""
        return (self < other).select(self, other) if self.dtype.is_float else self._binary(other, "", "minsi", "minui")

    def max(self, other: Operand) -> Value:
        """For floats, `other` unless `self` is greater."""
        return (self > other).select(self, other) if self.dtype.is_float else self._binary(other, "", "maxsi", "maxui")

    # Comparisons

    def compare(self, direction: str, other: Operand) -> Value:
        if self.dtype.is_narrow_float:
            raise TypeError(f"there is no machine comparison on {self.dtype}")
        if self.dtype.is_float:
            name, predicates = "arith.cmpf", _FLOAT_PREDICATES
        else:
            name, predicates = "arith.cmpi", _SIGNED_PREDICATES if self.dtype.is_signed else _UNSIGNED_PREDICATES
        attributes = {"predicate": self.builder.attribute(f"{predicates[direction]} : i64")}
        return self.builder.apply(name, self, self.like(other), dtype=PRED, attributes=attributes)

    def eq(self, other: Operand) -> Value:
        return self.compare("EQ", other)

    def ne(self, other: Operand) -> Value:
        return self.compare("NE", other)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("LT", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("LE", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("GT", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("GE", other)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this predicate. At least one choice is a `Value`."""
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        return self.builder.apply("arith.select", self, model.like(if_true), model.like(if_false))

    # Conversions

    def to(self, dtype: DType) -> Value:
        """Convert among integers, f32 and f64. Integers wrap, and a float must fit the integer that it becomes."""
        source = self.dtype
        if source is dtype:
            return self
        if dtype is PRED:
            return self.ne(0)
        if INDEX in (source, dtype):
            if S64 not in (source, dtype):
                return self.to(S64).to(dtype)
            name = "index_cast"
        elif source.is_float:
            wider = dtype.bits > source.bits
            name = ("extf" if wider else "truncf") if dtype.is_float else "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        elif source is not PRED and source.bytes == dtype.bytes:
            return Value(self.builder, self.raw, dtype, self.lanes)
        else:
            name = "trunci" if dtype.bytes < source.bytes else "extsi" if source.is_signed else "extui"
        return self.builder.apply("arith." + name, self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type. If the widths differ, so does the number of lanes."""
        builder = self.builder
        if self.dtype.bytes != dtype.bytes:
            lanes = self.lanes * self.dtype.bytes // dtype.bytes
            kind = ir.VectorType.get([lanes], builder.type(dtype), loc=builder.location)
            return self.from_vector(builder, builder.op("vector.bitcast", [self.as_vector()], [kind]).result, dtype)
        if builder.type(dtype) == builder.type(self.dtype):
            return Value(builder, self.raw, dtype, self.lanes)
        return builder.apply("arith.bitcast", self, dtype=dtype)

    # Lanes

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane. A value that already has that many lanes stays as it is."""
        if self.lanes == lanes:
            return self
        builder = self.builder
        if self.known is not None:
            return builder.constant(self.known, self.dtype, lanes)
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes meet {lanes}")

        def make() -> Value:
            raw = builder.op("vector.broadcast", [self.raw], [builder.type(self.dtype, lanes)]).result
            return Value(builder, raw, self.dtype, lanes)

        return builder.cached((self, lanes), make)

    def as_vector(self) -> ir.Value:
        """The raw value, with a scalar as a vector of one lane."""
        if self.lanes > 1:
            return self.raw
        kind = ir.VectorType.get([1], self.raw.type, loc=self.builder.location)
        return self.builder.op("vector.broadcast", [self.raw], [kind]).result

    @staticmethod
    def from_vector(builder: Builder, raw: ir.Value, dtype: DType) -> Value:
        lanes = raw.type.shape[0]
        return Value(builder, raw, dtype, lanes) if lanes > 1 else _extract(builder, raw, dtype, 0)

    def lane(self, number: int) -> Value:
        """One lane, as a scalar. Every lane of a scalar is that scalar."""
        return self if self.lanes == 1 else _extract(self.builder, self.raw, self.dtype, number)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `picks` of this value followed by `other`. A pick of -1 is a lane that nothing may depend on."""
        picks = list(picks)
        if picks == list(range(self.lanes)):
            return self
        if len(picks) == 1:
            return self.lane(picks[0]) if other is None or picks[0] < self.lanes else other.lane(picks[0] - self.lanes)
        first = self.as_vector()
        operands = [first, first if other is None else other.as_vector()]
        attributes = {"mask": ir.DenseI64ArrayAttr.get(picks)}
        op = self.builder.op("vector.shuffle", operands, [self.builder.type(self.dtype, len(picks))], attributes)
        return Value(self.builder, op.result, self.dtype, len(picks))

    def widened(self, lanes: int) -> Value:
        """These lanes, followed by lanes that nothing may depend on."""
        return self.shuffle([*range(self.lanes), *[-1] * (lanes - self.lanes)])

    @staticmethod
    def join(parts: Sequence[Value]) -> Value:
        """The lanes of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        first = parts[0]
        if all(part.lanes == 1 for part in parts):
            kind = first.builder.type(first.dtype, len(parts))
            raw = first.builder.op("vector.from_elements", [part.raw for part in parts], [kind]).result
            return Value(first.builder, raw, first.dtype, len(parts))
        half = 1 << (len(parts) - 1).bit_length() - 1
        left, right = Value.join(parts[:half]), Value.join(parts[half:])
        width = max(left.lanes, right.lanes)  # MLIR lowers a shuffle of unequal vectors lane by lane
        return left.widened(width).shuffle(
            [*range(left.lanes), *range(width, width + right.lanes)], right.widened(width)
        )

    def any(self) -> Value:
        """Whether this predicate holds in some lane, as a scalar."""
        if self.lanes == 1:
            return self
        builder = self.builder
        attributes = {"kind": builder.attribute("#vector.kind<or>")}
        return Value(builder, builder.op("vector.reduction", [self.raw], [builder.type(PRED)], attributes).result, PRED)


Operand = Value | int | float


def _extract(builder: Builder, vector: ir.Value, dtype: DType, lane: int) -> Value:
    attributes = {"static_position": ir.DenseI64ArrayAttr.get([lane])}
    return Value(builder, builder.op("vector.extract", [vector], [builder.type(dtype)], attributes).result, dtype)
