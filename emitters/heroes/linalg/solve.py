"""Triangular solves. Every case is indexed as forward substitution on the left, and ignores the other triangle."""

from __future__ import annotations

from collections.abc import Iterable

from emitters.heroes.linalg.matrices import Matrices, Position, Workspace
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.number import Number
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr


def right_hand_sides(op: Instruction) -> int:
    return op.dims[-1 if op["left_side"] else -2]


def place_of(op: Instruction, row: Position, column: Position) -> tuple[Expr, Expr]:
    """Where a row of one right-hand side lies in the op's matrix."""
    return (_row(op, row), ZERO + column) if op["left_side"] else (ZERO + column, _row(op, row))


def _is_transposed(op: Instruction) -> bool:
    return bool((op["transpose_a"] != "NO_TRANSPOSE") == op["left_side"])


def _row(op: Instruction, row: Position) -> Expr:
    return ZERO + (row if op["lower"] != _is_transposed(op) else op.operands[0].dims[-1] - 1 - row)


@frozen
class TriangularSystem:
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


def unrolled(system: TriangularSystem, columns: Iterable[Position]) -> None:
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


def in_blocks(system: TriangularSystem, solved: Workspace, first: Expr, columns: int, height: int) -> None:
    """A strip of right-hand sides, one in each lane, or a single one of interleaved matrices.

    A block of `height` rows stays in registers while the rows that are solved pass by.
    """
    kernel, lanes = system.matrices.kernel, solved.columns
    picks = [min(k, columns - 1) for k in range(lanes)]  # idle lanes repeat the last side

    def block(start: Expr, count: int) -> None:
        def subtract(k: Expr, values: list[Value]) -> list[Value]:
            x, rows = solved.load(k, lane(lanes)), enumerate(Number.each(values, count))
            return [part for n, row in rows for part in row.minus_product(x, system.coefficient(start + n, k)).parts]

        given = [part for n in range(count) for part in system.given(start + n, first + lane(columns)).parts]
        given = given if lanes == columns else [part.shuffle(picks) for part in given]
        rows = Number.each(kernel.fold(0, start, given, subtract) if start.high else given, count)
        for n in range(count):
            x = system.divided(rows[n], start + n)
            rows[n + 1 :] = [
                rows[m].minus_product(x, system.coefficient(start + m, start + n)) for m in range(n + 1, count)
            ]
            solved.store(start + n, lane(lanes), x)
            result = x if lanes == columns else x.map(lambda part: part.shuffle(range(columns)))
            system.store([(start + n, first + lane(columns), result)])

    whole, left = divmod(system.size, height)
    if left:
        block(ZERO, left)
    if whole:
        with kernel.loop(0, whole) as number:
            block(left + number * height, height)
