"""Packing B into panels of [depth / group, columns, group]. Whatever produces B is computed on the way.

A last panel that would reach past the columns starts earlier instead, and overlaps the one before it. So there is no
code for ragged edges, and the columns that both panels hold get the same bits from each.
"""

from __future__ import annotations

from collections.abc import Callable

from emitters.heroes.nanokernel.isa import RegisterBlock
from emitters.heroes.nanokernel.product import Product
from emitters.values import shuffles
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import U32
from hlo.frozen import frozen
from indexing.expr import Expr, substitute

CHUNK = 8  # groups along the depth that are packed together: the side of a transposed square, at most

Span = tuple[Expr, Expr]  # a start and a stop


def window_start(kernel: KernelBuilder, number: Expr, size: int, total: int) -> Expr:
    """Where window `number` of `size` starts, if none may reach past `total`."""
    return kernel.indices.clamped(number * size, 0, max(0, total - size))


@frozen
class Packer:
    """With `transposes`, B is read along its depth, and squares of it are transposed in registers."""

    kernel: KernelBuilder
    product: Product
    block: RegisterBlock
    transposes: bool

    def pack(
        self, batch: Expr, panels: Span, first: Expr, count: Expr, into: Memory, place: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Pack `count` groups from `first`. `place` maps a panel and a group, counted from `first`, to an offset.

        A panel needs room for a whole number of chunks.
        """
        kernel, block = self.kernel, self.block
        _, _, columns, depth = self.product.sizes
        every_panel, every_group = range(-(-columns // block.columns)), range(depth // block.multiplier.group)
        if self.transposes:
            side = min(CHUNK, block.lanes)
            with kernel.loop(*panels, every_panel) as panel, kernel.loop(0, block.columns // side) as strip:
                start = window_start(kernel, panel, block.columns, columns) + strip * side
                with kernel.loop(0, (count + side - 1) // side) as square:
                    for number, value in enumerate(self._square(batch, start, first + square * side, side)):
                        offset = place(panel, square * side + number) + strip * side * block.multiplier.group
                        into.store(kernel.indices.value(offset), value)
            return
        with kernel.loop(0, (count + CHUNK - 1) // CHUNK) as chunk, kernel.loop(*panels, every_panel) as panel:
            start = window_start(kernel, panel, block.columns, columns)
            stop = first + count + kernel.indices.clamped(chunk * CHUNK + CHUNK - count, -count.high, 0)
            with kernel.loop(first + chunk * CHUNK, stop, every_group) as group:
                into.store(kernel.indices.value(place(panel, group - first)), self._row(batch, start, group))

    def _value(self, batch: Expr, column: Expr, depth: Expr, lanes: int) -> Value:
        index = substitute(self.product.b.index, self.product.point(batch, column=column, depth=depth))
        return self.kernel.value(self.product.b.array, index).splat(lanes)

    def _row(self, batch: Expr, start: Expr, number: Expr) -> Value:
        block, group = self.block, self.block.multiplier.group
        width = min(block.columns, self.product.sizes[2])
        members = [self._value(batch, start + lane(width), number * group + n, width) for n in range(group)]
        picks = [n * width + min(column, width - 1) for column in range(block.columns) for n in range(group)]
        return Value.join(members).shuffle(picks)

    def _square(self, batch: Expr, start: Expr, number: Expr, side: int) -> list[Value]:
        multiplier, last = self.block.multiplier, self.product.sizes[2] - 1
        lanes = side * multiplier.group
        columns = [self.kernel.indices.clamped(start + n, 0, last) for n in range(side)]
        rows = [self._value(batch, column, number * multiplier.group + lane(lanes), lanes) for column in columns]
        if multiplier.group == 1:
            return shuffles.transposed(rows)
        return [row.bitcast(multiplier.b) for row in shuffles.transposed([row.bitcast(U32) for row in rows])]
