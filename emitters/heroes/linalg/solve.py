"""Triangular solves. Every case is indexed as forward substitution on the left, and ignores the other triangle."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from emitters.heroes.linalg.matrices import Matrices, Position, Workspace
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.number import Number
from hlo.ir import Instruction
from indexing.expr import Expr, constant


def right_hand_sides(op: Instruction) -> int:
    return op.dims[-1 if op["left_side"] else -2]


@dataclass(frozen=True)
class System:
    """L X = B, where L is lower triangular."""

    matrices: Matrices

    @property
    def size(self) -> int:
        return self.matrices.op.operands[0].dims[-1]

    def coefficient(self, row: Position, column: Position) -> Number:
        pair = self._row(row), self._row(column)
        value = self.matrices.load(0, *(pair[::-1] if self._transposed else pair))
        return value.conjugate() if self.matrices.op["transpose_a"] == "ADJOINT" else value

    def divided(self, value: Number, row: Position) -> Number:
        return value if self.matrices.op["unit_diagonal"] else value / self.coefficient(row, row)

    def given(self, row: Position, column: Position) -> Number:
        return self.matrices.load(1, *self._place(row, column))

    def store(self, elements: Iterable[tuple[Position, Position, Number]]) -> None:
        self.matrices.store((*self._place(row, column), value) for row, column, value in elements)

    @property
    def _transposed(self) -> bool:
        return bool((self.matrices.op["transpose_a"] != "NO_TRANSPOSE") == self.matrices.op["left_side"])

    def _row(self, row: Position) -> Position:
        return row if self.matrices.op["lower"] != self._transposed else self.size - 1 - row

    def _place(self, row: Position, column: Position) -> tuple[Position, Position]:
        return (self._row(row), column) if self.matrices.op["left_side"] else (column, self._row(row))


def unrolled(system: System, columns: Iterable[Position]) -> None:
    elements: list[tuple[Position, Position, Number]] = []
    for column in columns:
        solved: list[Number] = []
        for i in range(system.size):
            value = system.given(i, column)
            for k, x in enumerate(solved):
                value = value.minus_product(x, system.coefficient(i, k))
            solved.append(system.divided(value, i))
        elements += [(i, column, x) for i, x in enumerate(solved)]
    system.store(elements)


def across_columns(system: System, solved: Workspace, first: Expr, lanes: int) -> None:
    """A strip of right-hand sides, one in each lane, or a single one of interleaved matrices."""
    kernel, local = system.matrices.kernel, lane(lanes)
    with kernel.loop(0, system.size) as i:

        def subtract(k: Expr, parts: list[Value]) -> tuple[Value, ...]:
            return Number(parts).minus_product(solved.load(k, local), system.coefficient(i, k)).parts

        value = system.divided(Number(kernel.fold(0, i, system.given(i, first + local).parts, subtract)), i)
        solved.store(i, local, value)
        system.store([(i, first + local, value)])


def down_a_column(system: System, solved: Workspace, column: Expr, lanes: int) -> None:
    """One right-hand side, with lanes along a block of its rows."""
    kernel = system.matrices.kernel

    def block(start: Expr, count: int) -> None:
        rows = start + lane(count)

        def subtract(k: Expr, parts: list[Value]) -> tuple[Value, ...]:
            return Number(parts).minus_product(system.coefficient(rows, k), solved.load(0, k)).parts

        rest, found = Number(kernel.fold(0, start, system.given(rows, column).parts, subtract)), []
        for step in range(count):  # the lanes up to `step` are done with, so the other triangle may spoil them
            found.append(system.divided(rest.lane(step), start + step))
            if step + 1 < count:
                rest = rest.minus_product(system.coefficient(rows, start + step), found[-1])
        solved.store(0, rows, Number.join(found))
        system.store([(rows, column, Number.join(found))])

    whole, left = divmod(system.size, lanes)
    if whole:
        with kernel.loop(0, whole) as number:
            block(number * lanes, lanes)
    if left:
        block(constant(whole * lanes), left)
