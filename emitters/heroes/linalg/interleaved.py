"""A batch of middle-sized matrices, copied so that each lies in one lane. The scalar algorithms then run on vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from emitters.heroes.linalg.matrices import Matrices, Position, Workspace, part_count
from emitters.values import shuffles
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.number import Number
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Expr


@frozen
class Interleaved(Matrices):
    """The result takes the place of the last operand, so an element is written only after its last read."""

    operands: tuple[Workspace, ...]

    def load(self, operand: int, row: Position, column: Position) -> Number:
        return self.operands[operand].load(row, column)

    def store(self, elements: Iterable[tuple[Position, Position, Number]]) -> None:
        for row, column, number in elements:
            self.operands[-1].store(row, column, number)


@contextmanager
def interleaved(
    together: Matrices, one: Callable[[int], Matrices], copies: tuple[Workspace, ...], lanes: int
) -> Iterator[Interleaved]:
    """Read the matrices that `together` has in its lanes, and write them at the end. `one` gives a single of them."""
    kernel, op = together.kernel, together.op
    sources = op.operands[:: part_count(op)]
    for number, (source, copy) in enumerate(zip(sources, copies, strict=True)):
        with _tiles(together, source, lanes) as (place, width):
            rows = [one(k).load(number, *place(lane(width))) for k in range(lanes)]
            for step, value in enumerate(_transposed(rows, lanes)[:width]):
                copy.store(*place(step), value)
    yield Interleaved(kernel, op, together.results, together.batch, copies)
    with _tiles(together, op, lanes) as (place, width):
        columns = [copies[-1].load(*place(step)) for step in range(width)]
        for k, value in enumerate(_transposed(columns + columns[:1] * (lanes - width), lanes)):
            one(k).store([(*place(lane(width)), value.map(lambda part: part.shuffle(range(width))))])


@contextmanager
def _tiles(
    matrices: Matrices, array: Instruction, lanes: int
) -> Iterator[tuple[Callable[[Position], tuple[Expr, Expr]], int]]:
    """A loop over runs of neighbours in memory. It gives the row and column of a step along the run, and its length."""
    kernel, (height, width) = matrices.kernel, array.dims[-2:]
    fused_transpose = array.opcode == "transpose" and array not in kernel.stored
    down = width == 1 or (fused_transpose and array["permutation"][-2] == array.shape.rank - 1)
    lines, length = (width, height) if down else (height, width)
    run = min(lanes, length)
    with kernel.loop(0, lines) as line, kernel.loop(0, -(-length // run)) as tile:
        start = kernel.indices.clamped(tile * run, 0, length - run)  # the last run overlaps
        yield (lambda step: (start + step, line) if down else (line, start + step)), run


def _transposed(numbers: list[Number], lanes: int) -> list[Number]:
    def padded(part: Value) -> Value:
        return part.splat(lanes) if part.lanes == 1 else part.widened(lanes)

    parts = zip(*(number.map(padded).parts for number in numbers), strict=True)
    return [Number(column) for column in zip(*map(shuffles.transposed, parts), strict=True)]
