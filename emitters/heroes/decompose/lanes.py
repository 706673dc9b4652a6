"""The matrices that one work group has in its lanes, and their copies in scratch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from emitters.heroes.solo import nested_loops
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.elemental.bits import as_unsigned, format_of
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Index

Position = Expr | int


@frozen
class Matrix:
    """`matrix[row, column]` has that element of every lane's matrix. The buffer is [column, row, lane]."""

    buffer: Buffer
    rows: int
    columns: int

    def __getitem__(self, at: tuple[Position, Position]) -> Value:
        return self.buffer.load(self._index(*at))

    def __setitem__(self, at: tuple[Position, Position], value: Value) -> None:
        self.buffer.store(self._index(*at), value)

    def _index(self, row: Position, column: Position) -> Index:
        return ZERO + column, ZERO + row, lane(self.buffer.shape.dims[2])


@frozen
class LaneBatch:
    """The matrices from `first` on. If there are fewer than `lanes`, the last one fills the rest.

    `matrices` are one like the operand, a square one for the vectors of Jacobi's methods, and three rows of scalars.
    """

    kernel: KernelBuilder
    op: Instruction
    results: Mapping[int, Instruction]
    first: Expr
    lanes: int
    matrices: Sequence[Matrix]

    @property
    def dims(self) -> tuple[int, int]:
        rows, columns, _ = self.op.operands[0].dims
        return rows, columns

    def constant(self, number: float) -> Value:
        return self.kernel.builder.constant(number, self.op.operands[0].dtype, self.lanes)

    def given(self, number: int, *at: Expr) -> Value:
        value = self.kernel.value(self.op.operands[number], (*at, self.first + lane(self._busy))).splat(self._busy)
        return value.shuffle([min(k, self._busy - 1) for k in range(self.lanes)])

    def fill(self, matrix: Matrix, element: Callable[[Expr, Expr], Value]) -> None:
        with nested_loops(self.kernel, (matrix.columns, matrix.rows)) as (column, row):
            matrix[row, column] = element(row, column)

    def write(self, number: int, element: Callable[..., Value]) -> None:
        """A result, if it is used."""
        if result := self.results.get(number):
            with nested_loops(self.kernel, result.dims[:-1]) as at:
                value = element(*at).splat(self.lanes).shuffle(range(self._busy))
                self.kernel.outputs[result].store((*at, self.first + lane(self._busy)), value)

    def fold(self, start: Position, stop: Position, step: Callable[[Expr, Value], Value]) -> Value:
        """A loop that carries one value, which starts at zero."""
        return self.kernel.fold(start, stop, [self.constant(0)], lambda k, total: [step(k, total[0])])[0]

    def largest(self, start: Position, stop: Position, element: Callable[[Expr], Value]) -> Value:
        """The greatest size among the elements, as the bits of floats order them: a NaN is above infinity."""
        return self.fold(start, stop, lambda k, x: as_unsigned(x).max(as_unsigned(abs(element(k)))).bitcast(x.dtype))

    def norm(self, start: Position, stop: Position, element: Callable[[Expr], Value]) -> Value:
        """Euclidean, with no overflow or underflow on the way."""
        up, down = powers_around(self.largest(start, stop, element))
        squares = self.fold(start, stop, lambda k, total: (x := element(k) * down) * x + total)
        return self.kernel.builder.apply("math.sqrt", squares) * up

    @property
    def _busy(self) -> int:
        return min(self.lanes, self.op.operands[0].dims[2])


def powers_around(size: Value) -> tuple[Value, Value]:
    """A normal power of two near `size`, and its reciprocal."""
    form = format_of(size.dtype)
    unit = 1 << form.mantissa_bits
    exponent = (as_unsigned(size) & form.sign_bit - unit).max(unit).min((2 * form.bias - 1) * unit)
    return exponent.bitcast(size.dtype), (2 * form.bias * unit - exponent).bitcast(size.dtype)
