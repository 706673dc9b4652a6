"""Cholesky factorisation, column by column. An upper factor is the lower factor of the transpose, transposed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from emitters.heroes.linalg.matrices import Matrices, Position, Workspace, working_type
from emitters.values.builder import Value
from emitters.values.indices import lane, lanes_of
from emitters.values.number import Number
from hlo.dtypes import S32
from indexing.expr import ZERO, Constraint, Expr
from indexing.reads import delinearize

PANEL = 4  # columns that take in all the columns before them in one pass
_SQUARE = 8  # the side of the tiles in which a matrix is read and written, which transposes them in registers

_P = TypeVar("_P", bound=Position)


def unrolled(matrices: Matrices) -> None:
    size, factor = matrices.op.dims[-1], dict[tuple[int, int], Number]()
    info = matrices.kernel.builder.constant(0, S32)
    for j in range(size):
        for i in range(j, size):
            factor[i, j] = matrices.load(0, *oriented(matrices, i, j))
            for k in range(j):
                factor[i, j] = factor[i, j].minus_product(factor[i, k], factor[j, k].conjugate())
        root, info = next_root(factor[j, j], info, info.like(j + 1))
        inverse = 1.0 / root
        factor[j, j] = factor[j, j].of_real(root)
        factor.update({(i, j): factor[i, j].scaled(inverse) for i in range(j + 1, size)})
    elements = []
    for row in range(size):
        for column in range(size):
            value = factor.get(oriented(matrices, row, column)) or other_triangle(matrices, row, column)
            elements.append((row, column, value))
    finish(matrices, info, elements)
    store_info(matrices, info)


def in_loops(matrices: Matrices, columns: Workspace, strip: int) -> None:
    """Row j of `columns` is column j of the factor, worked on in strips. Above the diagonal it holds nothing of use."""
    kernel, size, side_by_side = matrices.kernel, matrices.op.dims[-1], lanes_of(matrices.batch)
    lanes = kernel.config.lanes(working_type(matrices.op)) if side_by_side == 1 else 1
    side, panel = min(_SQUARE, lanes), PANEL if kernel.config.target.vector_registers > 16 else PANEL // 2
    down, across = delinearize(lane(side * side), (side, side))

    def corner(tile: Expr) -> Expr:
        return kernel.indices.clamped(tile * side, 0, size - side)  # the last overlaps

    with kernel.loop(0, -(-size // side)) as top, kernel.loop(top, -(-size // side)) as left:
        j, i = corner(top) + down, corner(left) + across
        columns.store(j, i, matrices.load(0, *oriented(matrices, i, j)))

    @contextmanager
    def strips(j: Expr) -> Iterator[list[Expr]]:
        with kernel.loop(j // strip, columns.columns // strip) as block:
            yield [block * strip + step + lane(lanes) for step in range(0, strip, lanes)]

    def take_in(first: Expr, count: int, start: Expr) -> None:
        """Subtract from `count` columns what those from `start` to the first of them contribute."""
        with strips(first) as rows:
            places = [(first + n, i) for n in range(count) for i in rows]

            def subtract(k: Expr, values: list[Value]) -> list[Value]:
                sums = zip(places, Number.each(values, len(places)), strict=True)
                found = (x.minus_product(columns.load(k, i), columns.load(k, j).conjugate()) for (j, i), x in sums)
                return [part for x in found for part in x.parts]

            values = kernel.fold(start, first, [part for at in places for part in columns.load(*at).parts], subtract)
            for at, value in zip(places, Number.each(values, len(places)), strict=True):
                columns.store(*at, value)

    def column(j: Expr, carried: list[Value]) -> list[Value]:
        with kernel.builder.when(kernel.indices.value(j % panel).eq(0)):
            take_in(j // panel * panel, panel, ZERO)
        take_in(j, 1, j // panel * panel)
        diagonal = columns.load(j, j)
        root, info = next_root(diagonal, carried[0], kernel.indices.value(j + 1).to(S32))
        inverse = 1.0 / root
        with strips(j) as rows:
            for i in rows:
                columns.store(j, i, columns.load(j, i).scaled(inverse))
        columns.store(j, j, diagonal.of_real(root))
        return [info]

    (info,) = kernel.fold(0, size, [kernel.builder.constant(0, S32, side_by_side)], column)
    with kernel.loop(0, -(-size // side)) as top, kernel.loop(0, -(-size // side)) as left:
        row, along = corner(top) + down, corner(left) + across
        i, j = oriented(matrices, row, along)
        inside = kernel.indices.holds([Constraint(i - j, 0, size)])
        finish(matrices, info, [(row, along, columns.load(j, i).where(inside, other_triangle(matrices, row, along)))])
    store_info(matrices, info)


def oriented(matrices: Matrices, row: _P, column: _P) -> tuple[_P, _P]:
    return (row, column) if matrices.op["lower"] else (column, row)


def next_root(diagonal: Number, info: Value, order: Value) -> tuple[Value, Value]:
    """The next element of the diagonal, and the order of the first minor that is not positive definite."""
    failed = ~(diagonal.re > 0.0)  # a NaN too, as in reference LAPACK
    return info.builder.apply("math.sqrt", diagonal.re), (failed & info.eq(0)).select(order, info)


def other_triangle(matrices: Matrices, row: Position, column: Position) -> Number:
    """What goes in the unused triangle: LAPACK leaves it as it was, and XLA clears it."""
    given = matrices.load(0, row, column)
    return given if matrices.op.opcode == "potrf" else given.map(lambda part: part.like(0))


def finish(matrices: Matrices, info: Value, elements: Sequence[tuple[Position, Position, Number]]) -> None:
    if matrices.op.opcode == "cholesky":  # it has no `info`, so failure shows as NaN throughout, as in XLA
        elements = [(i, j, x.map(lambda part: info.eq(0).select(part, math.nan))) for i, j, x in elements]
    matrices.store(elements)


def store_info(matrices: Matrices, info: Value) -> None:
    if matrices.op.opcode == "potrf":
        matrices.store_info(info)
