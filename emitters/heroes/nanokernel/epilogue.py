"""From finished sums to the kernel's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from emitters.heroes.nanokernel.packing import window_start
from emitters.heroes.nanokernel.product import Product
from emitters.ir.accesses import trace
from emitters.ir.building import below, groups
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Access, Primitive, Repeats, Schedule
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Constraint, Expr, Index, substitute, variable
from indexing.reads import reshape_index

UNSIGNED_OFFSET = 128  # added to signed bytes of A, for an instruction that takes only unsigned ones
_PART_CYCLES = 4  # to add one part of a window; an estimate

Sums = Callable[[KernelBuilder, Site, Index], Value]  # the finished sums at (batch, row, columns)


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


def epilogue_accesses(fusion: Fusion, index: Index, where: tuple[Constraint, ...]) -> tuple[list[Access], list[Access]]:
    """What `write_results` reads and writes."""
    hero, last = fusion.stages[0].hero, fusion.stages[-1]
    at = reshape_index(index, hero.dims, last.hero.dims)
    loads = trace([(result, at, None) for result in last.results], {hero, *fusion.inputs}).loads
    reads = [Access(array, spelling, where) for array, spelling in loads if array is not hero]
    return reads, [Access(result, at, where) for result in last.results if result in fusion.outputs]


@frozen
class Epilogue:
    """`partials` is [part, batch, row, column], if the depth is split among work groups.

    `column_sums` has the sums of B along the depth, if A was offset.
    """

    fusion: Fusion
    product: Product
    partials: Instruction | None = None
    column_sums: Instruction | None = None

    def store(self, part: Expr, batch: Expr, row: Expr, window: Expr, width: int, sums: Sums) -> Primitive:
        """For one row of a window of columns. A ragged last window starts early."""
        columns, partials = self.product.sizes[2], self.partials
        width = min(width, columns)

        def emit(kernel: KernelBuilder, site: Site) -> None:
            at = site(batch), site(row), window_start(kernel, site(window), width, columns) + lane(width)
            if partials:
                kernel.outputs[partials].store((site(part), *at), sums(kernel, site, at))
            else:
                self._finish(kernel, *at, sums(kernel, site, at))

        within = variable("column", 0, width - 1)
        column, repeats = window * width + within, Repeats.OVERLAP if columns % width else Repeats.NEVER
        if partials:
            writes = [Access(partials, (part, batch, row, column), (below(column, columns),))]
            return Primitive("store a part of the sums", emit, (within,), (), writes, repeats=repeats)
        index = substitute(self.product.result, self.product.point(batch, row, column))
        reads, writes = epilogue_accesses(self.fusion, index, (below(column, columns),))
        return Primitive("finish the sums", emit, (within,), reads, writes, repeats=repeats)

    def join_parts(self, width: int) -> Schedule:
        """Add up the parts in order, `width` columns at a time."""
        if not (partials := self.partials):
            return ()
        parts, batches, rows, columns = partials.dims

        def total(kernel: KernelBuilder, _: Site, at: Index) -> Value:
            zero, buffer = kernel.builder.constant(0, partials.dtype, min(width, columns)), kernel.stored[partials]
            return kernel.fold(0, parts, [zero], lambda part, sums: [sums[0] + buffer.load((part, *at))])[0]

        sizes = {"batch": batches, "row": rows, "window": -(-columns // width)}
        batch, row, window = (variable(name, 0, size - 1) for name, size in sizes.items())
        core = replace(self, partials=None).store(ZERO, batch, row, window, width, total)
        return groups([batch, row, window], replace(core, name="add up the parts", cycles=_PART_CYCLES * parts))

    def _finish(self, kernel: KernelBuilder, batch: Expr, row: Expr, columns: Expr, sums: Value) -> None:
        point = self.product.point(batch, row, columns)
        if self.column_sums:
            index = substitute(self.product.b.index[: self.column_sums.shape.rank], point)
            sums = sums - kernel.value(self.column_sums, index) * UNSIGNED_OFFSET
        write_results(kernel, self.fusion, substitute(self.product.result, point), sums)
