"""Jacobi's methods, with the same steps for every matrix: two-sided for eigenvalues, one-sided for singular values.

A sweep meets each pair of columns once, in rounds of pairs that share no column, so that their rotations are worked out
side by side. A lane that has converged is rotated by exactly nothing while it waits for the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from emitters.heroes.decompose.lanes import LaneBatch, Matrix, powers_around
from emitters.values.builder import Value
from emitters.values.elemental.bits import with_sign
from emitters.values.number import multiply_add
from hlo.dtypes import PRED, S32
from indexing.expr import Expr

_MOST_SWEEPS = 40  # convergence is quadratic, and takes under 15


def eigenvalues(batch: LaneBatch) -> None:
    """Of the lower triangle, in ascending order, with the vectors as columns."""
    (size, _), (a, vectors, scalars), kernel = batch.dims, batch.matrices, batch.kernel

    def lower(i: Expr, j: Expr) -> Value:
        row, column = kernel.indices.value(i), kernel.indices.value(j)
        return batch.given(0, *(kernel.indices.bind(k, 0, size - 1) for k in (row.max(column), row.min(column))))

    def rotate(p: Expr, q: Expr, cosine: Value, sine: Value, shift: Value) -> None:
        first, second = a[p, p] - shift, a[q, q] + shift
        with kernel.loop(0, size) as k:
            x, y = _rotated(a[p, k], a[q, k], cosine, sine)
            a[p, k], a[q, k], a[k, p], a[k, q] = x, y, x, y
        a[p, p], a[q, q], a[p, q], a[q, p] = first, second, batch.constant(0), batch.constant(0)

    scale, finite = _load_scaled(batch, lower)
    moving = [vectors] if 1 in batch.results else []
    failed = _sweep(batch, lambda p, q: (a[p, p], a[q, q], a[p, q]), rotate, moving, 0.5)
    with kernel.loop(0, size) as j:
        scalars[0, j] = a[j, j]
    _sort(batch, moving, "GT")
    batch.write(0, lambda j: scalars[0, j] * scale)
    batch.write(1, lambda i, j: vectors[i, j])
    batch.write(2, lambda: (failed | ~finite).to(S32))


def singular_values(batch: LaneBatch) -> None:
    """In descending order. The other results are V, and A V times some scale, whose columns are orthogonal."""
    (rows, columns), (a, vectors, scalars) = batch.dims, batch.matrices

    def products(p: Expr, q: Expr) -> Sequence[Value]:
        def step(k: Expr, sums: list[Value]) -> list[Value]:
            x, y = a[k, p], a[k, q]
            return list(map(multiply_add, (x, y, x), (x, y, y), sums))

        return batch.kernel.fold(0, rows, [batch.constant(0)] * 3, step)

    scale, finite = _load_scaled(batch, lambda i, j: batch.given(0, i, j))
    moving = [vectors] if 1 in batch.results else []
    failed = _sweep(batch, products, lambda p, q, c, s, _: _rotate_columns(batch, a, p, q, c, s), moving, rows**0.5)
    with batch.kernel.loop(0, columns) as j:
        scalars[0, j] = batch.norm(0, rows, lambda i: a[i, j])
    _sort(batch, moving + [a] * (2 in batch.results), "LT")
    batch.write(0, lambda j: scalars[0, j] * scale)
    batch.write(1, lambda i, j: vectors[i, j])
    batch.write(2, lambda i, j: a[i, j])
    batch.write(3, lambda: (failed | ~finite).to(S32))


def _load_scaled(batch: LaneBatch, element: Callable[[Expr, Expr], Value]) -> tuple[Value, Value]:
    """Bring the largest element near 1. Gives the factor that undoes it, and whether all elements are finite."""
    (rows, columns), (a, _, _) = batch.dims, batch.matrices
    batch.fill(a, element)
    largest = batch.largest(0, rows, lambda i: batch.largest(0, columns, lambda j: a[i, j]))
    (up, down), finite = powers_around(largest), largest < math.inf
    batch.fill(a, lambda i, j: finite.select(a[i, j] * down, 0))
    return up, finite


def _sweep(
    batch: LaneBatch,
    block: Callable[[Expr, Expr], Sequence[Value]],
    rotate: Callable[[Expr, Expr, Value, Value, Value], None],
    vectors: Sequence[Matrix],
    tolerance: float,
) -> Value:
    """Rotate until the 2x2 `block` of each pair is diagonal to `tolerance` epsilons. Gives the lanes that fail."""
    kernel, builder, size, scalars = batch.kernel, batch.kernel.builder, batch.dims[1], batch.matrices[2]
    value, rounds, never = kernel.indices.value, size - 1 | 1, builder.constant(False, PRED, batch.lanes)
    pairs, epsilon = (size % 2, (size + 1) // 2), float(np.finfo(batch.op.operands[0].dtype.numpy).eps)
    for matrix in vectors:
        batch.fill(matrix, lambda i, j: value(i).eq(value(j)).select(batch.constant(1), 0))

    def pair(turn: Expr, number: Expr) -> tuple[Expr, Expr]:
        """As in a round-robin tournament: one column stays in its seat, and the others move round."""
        other = value(number).eq(0).select(size - 1, value((turn - number + rounds) % rounds))
        return (turn + number) % rounds, kernel.indices.bind(other, 0, size - 1)

    def one_round(turn: Expr, moved: list[Value]) -> list[Value]:
        def prepare(number: Expr, moved: list[Value]) -> list[Value]:
            first, second, mixed = block(*pair(turn, number))
            # Squares of the scaled elements stay in range down to this floor, far below the rounding of the largest.
            matters = mixed * mixed > (abs(first * second) * (tolerance * epsilon) ** 2).max(epsilon**5)
            gap, twice = second - first, mixed + mixed
            root = builder.apply("math.sqrt", multiply_add(gap, gap, twice * twice))
            tangent = matters.select(twice / (gap + with_sign(root, gap)), 0)
            cosine = 1 / builder.apply("math.sqrt", multiply_add(tangent, tangent, batch.constant(1)))
            scalars[0, number], scalars[1, number], scalars[2, number] = cosine, tangent * cosine, tangent * mixed
            return [moved[0] | matters]

        moved = kernel.fold(*pairs, moved, prepare)
        with kernel.loop(*pairs) as number:
            (p, q), (cosine, sine, shift) = pair(turn, number), (scalars[row, number] for row in range(3))
            rotate(p, q, cosine, sine, shift)
            for matrix in vectors:
                _rotate_columns(batch, matrix, p, q, cosine, sine)
        return moved

    if size == 1:
        return never
    moved, _ = builder.while_(
        [~never, builder.index(0)],
        lambda state: state[0].any() & (state[1] < _MOST_SWEEPS),
        lambda state: [*kernel.fold(0, rounds, [never], one_round), state[1] + 1],
    )
    return moved


def _rotated(x: Value, y: Value, cosine: Value, sine: Value) -> tuple[Value, Value]:
    return multiply_add(x, cosine, y * -sine), multiply_add(y, cosine, x * sine)


def _rotate_columns(batch: LaneBatch, matrix: Matrix, p: Expr, q: Expr, cosine: Value, sine: Value) -> None:
    with batch.kernel.loop(0, matrix.rows) as k:
        matrix[k, p], matrix[k, q] = _rotated(matrix[k, p], matrix[k, q], cosine, sine)


def _sort(batch: LaneBatch, matrices: Sequence[Matrix], wrong_order: str) -> None:
    """The first row of scalars, and the columns of `matrices` with it."""
    kernel, size, keys = batch.kernel, batch.dims[1], batch.matrices[2]

    def exchange(matrix: Matrix, row: Expr | int) -> None:
        x, y = matrix[row, p], matrix[row, q]
        matrix[row, p], matrix[row, q] = swaps.select(y, x), swaps.select(x, y)

    if size > 1:
        with kernel.loop(0, size - 1) as p, kernel.loop(p + 1, size) as q:
            swaps = keys[0, p].compare(wrong_order, keys[0, q])
            exchange(keys, 0)
            for matrix in matrices:
                with kernel.loop(0, matrix.rows) as row:
                    exchange(matrix, row)
