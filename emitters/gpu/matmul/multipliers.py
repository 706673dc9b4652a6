"""The warp and thread levels of a product: which sums a thread holds, and how it adds one staged tile to them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul.staging import OperandTile, Stager
from emitters.gpu.target import ALIGNMENT, THREADS
from emitters.heroes.nanokernel.product import Product
from emitters.values.builder import Value
from emitters.values.number import multiply_add as exact_multiply_add
from indexing.expr import Expr

WARP = 32


class SumRun(NamedTuple):
    """Sums of one row and of consecutive columns within a block, by their numbers among a thread's."""

    row: Expr
    column: Expr
    sums: Sequence[int]


def vectors_of(
    pieces: Iterable[SumRun], product: Product, top: Expr, left: Expr
) -> Iterator[tuple[Expr, Expr, Sequence[int]]]:
    """A thread's sums in vectors that lie wholly inside the result or outside: the row, the vector and the sums."""
    for row, column, sums in pieces:
        lanes = math.gcd(len(sums), product.columns[-1].high + 1 if product.columns else 1)
        for k in range(0, len(sums), lanes):
            yield top + row, (left + column + k) // lanes, sums[k : k + lanes]


@dataclass(frozen=True)
class OuterProducts:
    """Warps lie 4 by 2 in the block, and their threads 4 by 8. Each thread holds a sixteenth of each side."""

    a: OperandTile
    b: OperandTile

    @property
    def count(self) -> int:
        return self.a.tile * self.b.tile // THREADS

    def pieces(self, thread: Expr) -> Iterator[SumRun]:
        (rows, down), (columns, across) = self._runs(thread)
        for i, row in enumerate(first + k for first in rows for k in range(down)):
            for j, column in enumerate(columns):
                first = (i * len(columns) + j) * across
                yield SumRun(row, column, range(first, first + across))

    def _runs(self, thread: Expr) -> list[tuple[list[Expr], int]]:
        """For each side, where a thread's runs start and how long they are. A warp's runs are interleaved."""
        warp, member, found = thread // WARP, thread % WARP, []
        for side, own_warp, own, threads in ((self.a, warp // 2, member // 8, 4), (self.b, warp % 2, member % 8, 8)):
            each = side.tile // 16
            run = 1 if side.depth_minor else min(each, ALIGNMENT // side.dtype.bytes)
            found.append(([(own_warp * each + k) * threads + own * run for k in range(0, each, run)], run))
        return found

    def accumulate(self, kernel: GpuKernel, stagers: Sequence[Stager], tile: Expr, sums: list[Value]) -> list[Value]:
        deep = ALIGNMENT // self.a.dtype.bytes

        def step(number: Expr, sums: list[Value]) -> list[Value]:
            lhs, rhs = (s.factors(tile, *runs, number * deep, deep) for s, runs in zip(stagers, own, strict=True))
            for column, row in zip(lhs, rhs, strict=True):
                pairs = [(x, y) for x in column for y in row]
                sums = [multiply_add(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]
            return sums

        own = self._runs(kernel.thread)
        return kernel.fold(0, self.a.depth_tile // deep, sums, step)


def multiply_add(x: Value, y: Value, total: Value) -> Value:
    builder = x.builder
    if not x.dtype.is_float:
        return x * y + total
    if builder.target.name == "vulkan":  # here it need not be exact, which spares its emulation
        return builder.apply(
            "math.fma", x, y, total, attributes={"fastmath": builder.attribute("#arith.fastmath<contract>")}
        )
    return exact_multiply_add(x, y, total)
