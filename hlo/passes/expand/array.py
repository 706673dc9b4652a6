"""Arithmetic on instructions with Python's operators, so that an expansion reads as its formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from hlo import dtypes, ops
from hlo.dtypes import DType
from hlo.ir import Instruction
from hlo.shape import Shape


def _binary(opcode: str, swapped: bool = False) -> Callable[[Array, Any], Array]:
    return lambda self, other: self.like(other).apply(opcode, self) if swapped else self.apply(opcode, other)


def _comparison(direction: str) -> Callable[[Array, Any], Array]:
    return lambda self, other: Array(ops.compare(direction, self.instruction, self.like(other).instruction))


class Array:
    """An instruction with operators. A Python number takes the type and dimensions of the other operand."""

    __slots__ = ("instruction",)

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction

    @staticmethod
    def iota(dtype: DType, dims: Iterable[int], dimension: int) -> Array:
        return Array(ops.iota(Shape(dtype, tuple(dims)), dimension))

    @property
    def dtype(self) -> DType:
        return self.instruction.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.instruction.dims

    def like(self, value: Any) -> Array:
        return value if isinstance(value, Array) else Array(ops.full(Shape(self.dtype, self.dims), value))

    def apply(self, opcode: str, *others: Any) -> Array:
        operands = [self.instruction, *(self.like(other).instruction for other in others)]
        return Array(ops.elementwise(opcode, *operands, dtype=dtypes.PRED if opcode == "is_finite" else None))

    def where(self, if_true: Any, if_false: Any) -> Array:
        """Select by this predicate. At least one of the two choices is an `Array`."""
        model = if_true if isinstance(if_true, Array) else if_false
        choices = model.like(if_true).instruction, model.like(if_false).instruction
        return Array(ops.elementwise("select", self.instruction, *choices))

    def astype(self, dtype: DType) -> Array:
        return Array(ops.convert(self.instruction, dtype))

    def widened(self) -> Array:
        """A narrow float as f32, and anything else as it is."""
        return self.astype(dtypes.F32) if self.dtype.is_narrow_float else self

    def view(self, dtype: DType) -> Array:
        return self if dtype is self.dtype else Array(ops.elementwise("bitcast_convert", self.instruction, dtype=dtype))

    def reshape(self, *dims: int) -> Array:
        return Array(ops.reshape(self.instruction, dims))

    def broadcast(self, dims: Iterable[int], dimensions: Iterable[int] = ()) -> Array:
        return Array(ops.broadcast(self.instruction, dims, dimensions))

    def take(self, index: int) -> Array:
        """One position of the last dimension, which is dropped."""
        return Array(ops.slice_along(self.instruction, len(self.dims) - 1, index, index + 1)).reshape(*self.dims[:-1])

    @property
    def real(self) -> Array:
        return Array(ops.elementwise("real", self.instruction, dtype=self.dtype.part))

    @property
    def imag(self) -> Array:
        return Array(ops.elementwise("imag", self.instruction, dtype=self.dtype.part))

    @property
    def is_nan(self) -> Array:
        return self.ne(self)

    @property
    def is_infinite(self) -> Array:
        return abs(self).eq(float("inf"))

    @property
    def sign_bit(self) -> Array:
        return self.view(dtypes.signed(self.dtype.bits)) < 0

    def with_sign_of(self, other: Array) -> Array:
        return other.sign_bit.where(-abs(self), abs(self))

    def __neg__(self) -> Array:
        return self.apply("negate")

    def __abs__(self) -> Array:
        return self.apply("abs")

    def __invert__(self) -> Array:
        return self.apply("not")

    __add__, __radd__ = _binary("add"), _binary("add")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __mod__ = _binary("remainder")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right_logical")
    __lt__, __le__, __gt__, __ge__ = _comparison("LT"), _comparison("LE"), _comparison("GT"), _comparison("GE")
    eq, ne = _comparison("EQ"), _comparison("NE")


def stack(arrays: Iterable[Array]) -> Array:
    """The arrays side by side along a new last dimension."""
    columns = [array.reshape(*array.dims, 1).instruction for array in arrays]
    return Array(ops.concatenate(columns, columns[0].shape.rank - 1))
