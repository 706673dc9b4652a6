"""LU factorisation with partial pivoting, as LAPACK's getrf defines it. Pivots and `info` count from one."""

from __future__ import annotations

from emitters.heroes.linalg.matrices import Matrices, Workspace
from emitters.heroes.solo import each_vector, position
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.number import Number
from hlo.dtypes import S32
from indexing.expr import Constraint, Expr


def unrolled(matrices: Matrices) -> None:
    height, width = matrices.op.dims[-2:]
    rows = [[matrices.load(0, i, j) for j in range(width)] for i in range(height)]
    info, pivots = matrices.kernel.builder.constant(0, S32), []
    for k in range(min(height, width)):
        best = [rows[k][k].magnitude(), info.like(k)]
        for i in range(k + 1, height):
            best = larger(best, rows[i][k], info.like(i))
        top = rows[k]
        for i in range(k + 1, height):
            chosen = best[1].eq(i)
            rows[k] = [x.where(chosen, y) for x, y in zip(rows[i], rows[k], strict=True)]
            rows[i] = [x.where(chosen, y) for x, y in zip(top, rows[i], strict=True)]
        divisor, info = next_divisor(rows[k][k], info, info.like(k + 1))
        pivots.append((k, best[1] + 1))
        for row in rows[k + 1 :]:
            row[k] = row[k] / divisor
            row[k + 1 :] = [x.minus_product(y, row[k]) for x, y in zip(row[k + 1 :], rows[k][k + 1 :], strict=True)]
    matrices.store((i, j, x) for i, row in enumerate(rows) for j, x in enumerate(row))
    matrices.store_pivots(pivots)
    matrices.store_info(info)


def in_loops(matrices: Matrices, rows: Workspace, lanes: int) -> None:
    kernel, (height, width) = matrices.kernel, matrices.op.dims[-2:]
    indices, vectors = kernel.indices, rows.columns // lanes
    with kernel.loop(0, height) as i:
        each_vector(kernel, width, lanes, lambda j: rows.store(i, j, matrices.load(0, i, j)))

    def eliminate(k: Expr, carried: list[Value]) -> list[Value]:
        def consider(i: Expr, best: list[Value]) -> list[Value]:
            return larger(best, rows.load(i, k), indices.value(i).to(S32))

        first = [rows.load(k, k).magnitude(), indices.value(k).to(S32)]
        _, pivot = kernel.fold(k + 1, height, first, consider)
        matrices.store_pivots([(k, pivot + 1)])
        chosen = position(kernel, pivot, height)

        def swap(j: Expr) -> None:
            upper, lower = rows.load(k, j), rows.load(chosen, j)
            rows.store(chosen, j, upper)
            rows.store(k, j, lower)

        each_vector(kernel, rows.columns, lanes, swap)
        divisor, info = next_divisor(rows.load(k, k), carried[0], indices.value(k + 1).to(S32))
        edge = k // lanes * lanes + lane(lanes)  # the vector that holds column k
        at, after = (indices.holds([Constraint(edge - k, low, high)]) for low, high in ((0, 0), (1, lanes)))
        with kernel.loop(k + 1, height) as i:
            ratio, old = rows.load(i, k) / divisor, rows.load(i, edge)
            rows.store(i, edge, old.minus_product(rows.load(k, edge), ratio).where(after, ratio.where(at, old)))
            if vectors > 1:
                with kernel.loop(k // lanes + 1, vectors) as vector:
                    j = vector * lanes + lane(lanes)
                    rows.store(i, j, rows.load(i, j).minus_product(rows.load(k, j), ratio))
        return [info]

    (info,) = kernel.fold(0, min(height, width), [kernel.builder.constant(0, S32)], eliminate)
    with kernel.loop(0, height) as i:
        each_vector(kernel, width, lanes, lambda j: matrices.store([(i, j, rows.load(i, j))]))
    matrices.store_info(info)


def larger(best: list[Value], candidate: Number, row: Value) -> list[Value]:
    """The size and the row of the pivot so far. The first of equals stays."""
    size = candidate.magnitude()
    larger = size > best[0]
    return [larger.select(size, best[0]), larger.select(row, best[1])]


def next_divisor(pivot: Number, info: Value, step: Value) -> tuple[Number, Value]:
    """A column whose pivot is zero stays as it is, and the first such step is reported."""
    singular = pivot.magnitude().eq(0.0)
    return pivot.of_real(pivot.re.like(1)).where(singular, pivot), (singular & info.eq(0)).select(step, info)
