"""QR by Householder reflections, with the signs and the storage of LAPACK's `geqr2` and `org2r`."""

from __future__ import annotations

from emitters.heroes.decompose.lanes import LaneBatch, Matrix
from emitters.values.builder import Value
from emitters.values.elemental.bits import with_sign
from emitters.values.number import multiply_add
from indexing.expr import Expr


def factorise(batch: LaneBatch) -> None:
    (rows, columns), (a, _, taus) = batch.dims, batch.matrices
    batch.fill(a, lambda i, j: batch.given(0, i, j))
    with batch.kernel.loop(0, min(rows, columns)) as j:
        alpha, done = a[j, j], batch.largest(j + 1, rows, lambda i: a[i, j]).eq(0)
        beta = -with_sign(batch.norm(j, rows, lambda i: a[i, j]), alpha)
        divisor = done.select(1, alpha - beta)
        with batch.kernel.loop(j + 1, rows) as i:
            a[i, j] = a[i, j] / divisor
        a[j, j], taus[0, j] = done.select(alpha, beta), done.select(0, -divisor / beta)
        _reflect(batch, a, j, taus[0, j])
    batch.write(0, lambda i, j: a[i, j])
    batch.write(1, lambda j: taus[0, j])


def multiply_out(batch: LaneBatch) -> None:
    """The leading columns of the product of the reflections, from the last reflection to the first."""
    (rows, _), (a, _, _), kernel, count = batch.dims, batch.matrices, batch.kernel, batch.op.operands[1].dims[0]
    value = kernel.indices.value

    def start(i: Expr, j: Expr) -> Value:
        """A reflection's vector below the diagonal, and otherwise the identity."""
        held = (value(j) < count) & (value(i) > value(j))
        return held.select(batch.given(0, i, j), value(i).eq(value(j)).select(batch.constant(1), 0))

    batch.fill(a, start)
    with kernel.loop(0, count) as step:
        j = count - 1 - step
        tau = batch.given(1, j)
        _reflect(batch, a, j, tau)
        with kernel.loop(j + 1, rows) as i:
            a[i, j] = a[i, j] * -tau
        a[j, j] = 1 - tau
    batch.write(0, lambda i, j: a[i, j])


def _reflect(batch: LaneBatch, a: Matrix, j: Expr, tau: Value) -> None:
    """Apply the reflection whose vector is 1 and then column `j` below the diagonal, to the columns after it."""
    rows, columns = batch.dims
    with batch.kernel.loop(j + 1, columns) as k:
        dot = a[j, k] + batch.fold(j + 1, rows, lambda i, total: multiply_add(a[i, j], a[i, k], total))
        factor = tau.eq(0).select(0, dot * -tau)
        a[j, k] = a[j, k] + factor
        with batch.kernel.loop(j + 1, rows) as i:
            a[i, k] = multiply_add(a[i, j], factor, a[i, k])
