"""One matrix of a batch as the factorisations and solves see it, and their workspace."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.indices import lane, lanes_of
from emitters.values.kernel import KernelBuilder
from emitters.values.number import Number
from hlo.dtypes import F32, F64, DType
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Index

Position = Expr | int


def working_type(op: Instruction) -> DType:
    return F64 if op.dtype is F64 else F32


def part_count(op: Instruction) -> int:
    """2 if the matrices are complex, and else 1."""
    return len(op.operands) // (2 if op.opcode == "triangular_solve" else 1)


@frozen
class Matrices:
    """The operands and results of `op` at one index of the batch, or at one in each lane."""

    kernel: KernelBuilder
    op: Instruction
    results: Mapping[int, Instruction]
    batch: Index

    def load(self, operand: int, row: Position, column: Position) -> Number:
        count, index = part_count(self.op), self._index(row, column)
        parts = self.op.operands[operand * count : (operand + 1) * count]
        values = (elemental.convert(self.kernel.value(part, index), working_type(self.op)) for part in parts)
        return Number(values).splat(lanes_of(index))

    def store(self, elements: Iterable[tuple[Position, Position, Number]]) -> None:
        """Write elements of the first result."""
        items = [(self._index(row, column), number) for row, column, number in elements]
        for part in range(part_count(self.op)):
            self._store(part, [(index, number.parts[part]) for index, number in items])

    def store_pivots(self, pivots: Iterable[tuple[Position, Value]]) -> None:
        self._store(part_count(self.op), [(self._index(step), pivot) for step, pivot in pivots])

    def store_info(self, info: Value) -> None:
        self._store(len(self.op.shapes) - 1, [(self.batch, info)])

    def _store(self, number: int, items: Sequence[tuple[Index, Value]]) -> None:
        if result := self.results.get(number):
            converted = [(index, elemental.convert(value, result.dtype)) for index, value in items]
            self.kernel.outputs[result].store_all(converted)

    def _index(self, *positions: Position) -> Index:
        return (*self.batch, *(ZERO + position for position in positions))


@frozen
class Workspace:
    """A matrix, or one in each lane. `buffers` has an array of [slots, rows, columns, lanes] for each part."""

    buffers: tuple[Buffer, ...]
    slot: Expr = ZERO

    @property
    def columns(self) -> int:
        return self.buffers[0].shape.dims[2]

    def load(self, row: Position, column: Position) -> Number:
        index = self._index(row, column)
        return Number(buffer.load(index) for buffer in self.buffers).splat(lanes_of(index))

    def store(self, row: Position, column: Position, number: Number) -> None:
        for buffer, part in zip(self.buffers, number.parts, strict=True):
            buffer.store(self._index(row, column), part)

    def _index(self, row: Position, column: Position) -> Index:
        return self.slot, ZERO + row, ZERO + column, lane(self.buffers[0].shape.dims[3])
