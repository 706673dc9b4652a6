"""Triangular solves. Every case is indexed as forward substitution on the left, and ignores the other triangle."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from emitters.heroes.linalg.matrices import Matrices, Position, Workspace
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.number import Number
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, constant


def right_hand_sides(op: Instruction) -> int:
    return op.dims[-1 if op["left_side"] else -2]


def place_of(op: Instruction, row: Position, column: Position) -> tuple[Expr, Expr]:
    """Where a row of one right-hand side lies in the op's matrix."""
    return (_row(op, row), ZERO + column) if op["left_side"] else (ZERO + column, _row(op, row))


def _is_transposed(op: Instruction) -> bool:
    return bool((op["transpose_a"] != "NO_TRANSPOSE") == op["left_side"])


def _row(op: Instruction, row: Position) -> Expr:
    return ZERO + (row if op["lower"] != _is_transposed(op) else op.operands[0].dims[-1] - 1 - row)


@dataclass(frozen=True)
class System:
    """L X = B, where L is lower triangular."""

    matrices: Matrices

    @property
    def size(self) -> int:
        return self.matrices.op.operands[0].dims[-1]

    def coefficient(self, row: Position, column: Position) -> Number:
        pair = _row(self.matrices.op, row), _row(self.matrices.op, column)
        value = self.matrices.load(0, *(pair[::-1] if _is_transposed(self.matrices.op) else pair))
        return value.conjugate() if self.matrices.op["transpose_a"] == "ADJOINT" else value

    def divided(self, value: Number, row: Position) -> Number:
        return value if self.matrices.op["unit_diagonal"] else value / self.coefficient(row, row)

    def given(self, row: Position, column: Position) -> Number:
        return self.matrices.load(1, *place_of(self.matrices.op, row, column))

    def store(self, elements: Iterable[tuple[Position, Position, Number]]) -> None:
        self.matrices.store((*place_of(self.matrices.op, row, column), value) for row, column, value in elements)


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
