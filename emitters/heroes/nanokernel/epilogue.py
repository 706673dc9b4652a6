"""From finished sums to the kernel's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from emitters.heroes.nanokernel.packing import window_start
from emitters.heroes.nanokernel.product import Product
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from indexing.expr import Expr, Index, substitute
from indexing.reads import delinearize, reshape_index

UNSIGNED_OFFSET = 128  # added to signed bytes of A, for an instruction that takes only unsigned ones


def assume_in_step(
    kernel: KernelBuilder, fusion: Fusion, op: Instruction, value: Value, users: Sequence[Instruction], index: Index
) -> None:
    """`users` at `index` read one element of `op`, which is `value`. Reshapes may spell its index in several ways."""
    for array, spelling in trace([(user, index, None) for user in users], {op, *fusion.inputs}).loads:
        if array is op:
            kernel.assume(op, spelling, value)


def write_results(kernel: KernelBuilder, fusion: Fusion, index: Index, sums: Value) -> None:
    """Store the outputs that follow from the hero's elements at `index`."""
    hero, last = fusion.stages[0].hero, fusion.stages[-1]
    value = elemental.convert(sums, hero.dtype)
    at = reshape_index(index, hero.dims, last.hero.dims)
    assume_in_step(kernel, fusion, hero, value, last.results, at)
    for result in last.results:
        if result in kernel.outputs:
            kernel.outputs[result].store(at, kernel.value(result, at))


@dataclass(frozen=True)
class Epilogue:
    """`partials` is [part, batch, row, column], if the depth is split among work groups.

    `column_sums` has the sums of B along the depth, if A was offset.
    """

    kernel: KernelBuilder
    fusion: Fusion
    product: Product
    partials: Buffer | None = None
    column_sums: Instruction | None = None

    def write(self, part: Expr, batch: Expr, row: Expr, columns: Expr, sums: Value) -> None:
        if self.partials:
            self.partials.store((part, batch, row, columns), sums)
        else:
            self._finish(batch, row, columns, sums)

    def join_parts(self, width: int) -> None:
        """Add up the parts in order, `width` columns at a time."""
        if not (partials := self.partials):
            return
        kernel, (parts, batches, rows, columns) = self.kernel, partials.shape.dims
        width = min(width, columns)
        counts = batches, rows, -(-columns // width)
        with kernel.work_groups(batches * rows * counts[2], 4 * parts) as group:
            batch, row, window = delinearize(group, counts)
            at = batch, row, window_start(kernel, window, width, columns) + lane(width)
            zero = kernel.builder.constant(0, partials.shape.dtype, width)
            (sums,) = kernel.fold(0, parts, [zero], lambda part, total: [total[0] + partials.load((part, *at))])
            self._finish(*at, sums)

    def _finish(self, batch: Expr, row: Expr, columns: Expr, sums: Value) -> None:
        point = self.product.point(batch, row, columns)
        if self.column_sums:
            index = substitute(self.product.b.index[: self.column_sums.shape.rank], point)
            sums = sums - self.kernel.value(self.column_sums, index) * UNSIGNED_OFFSET
        write_results(self.kernel, self.fusion, substitute(self.product.result, point), sums)
