"""The loops around a nanokernel.

stage A and pack B, where the layout and the blocking ask for it
for each work group: a part of the depth, a batch, a block of panels and a block of tiles
  for each block of depth             B's block stays in the L2 cache
    for each tile of rows             these rows of A stay in the L1 cache
      for each panel
        call the nanokernel, and after the last block of depth run the epilogue on its tile
"""

from __future__ import annotations

import math
from collections.abc import Callable

from emitters.heroes.nanokernel import brgemm
from emitters.heroes.nanokernel.blocking import SERIAL_CYCLES, Blocking, choose_blocking
from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm
from emitters.heroes.nanokernel.epilogue import Epilogue
from emitters.heroes.nanokernel.layout import Layout, choose_layout
from emitters.heroes.nanokernel.operands import runs
from emitters.heroes.nanokernel.packing import CHUNK, Packer, Span, window_start
from emitters.heroes.nanokernel.plain_packing import PlainPacker
from emitters.heroes.nanokernel.transfers import packing_transfers
from emitters.ir.backend import Backend
from emitters.ir.building import allocate, counter, groups, in_turn, loops, share, share_bounds, where, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Fetch, Loop, Node, Primitive, Role, Schedule, Storage
from emitters.ir.target import CACHE_LINE, Config
from emitters.ir.windows import Transfers
from emitters.values.builder import Value
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo import ops
from hlo.dtypes import S32
from hlo.frozen import frozen
from hlo.shape import Shape
from indexing.expr import ZERO, Expr, Index, constant, linear_sum, of_atom, variable_atom
from indexing.reads import delinearize, linearize

_PACK_STEPS = 4 * CHUNK  # that one work group of a shared packing takes, across all panels
_BRIEF_CYCLES = 10_000  # on Zen 3 prefetching gained 25% at 6,000 cycles for a tile of rows, and nothing at 25,000
_PACK_CYCLES = 4  # for each vector, an estimate


@frozen
class Gemm:
    layout: Layout
    blocking: Blocking

    @property
    def tiles(self) -> int:
        return -(-self.layout.product.sizes[1] // self.layout.block.rows)

    @property
    def panels(self) -> int:
        return -(-self.layout.product.sizes[2] // self.layout.block.columns)

    @property
    def group_panels(self) -> int:
        return -(-self.panels // self.blocking.column_blocks)

    @property
    def group_tiles(self) -> int:
        return -(-self.tiles // self.blocking.row_blocks)

    @property
    def inner_steps(self) -> int:
        return math.prod(run.size for run in self.layout.depth[self.blocking.level + 1 :])

    @property
    def sums_wait(self) -> bool:
        """Whether a work group sees several blocks of depth."""
        return self.blocking.depth_blocks > self.blocking.parts

    @property
    def sums(self) -> Shape:
        block = self.layout.block
        count = self.group_tiles * self.group_panels if self.sums_wait else 1
        return Shape(block.multiplier.accumulator, (count, block.rows, block.columns))

    @property
    def packed(self) -> Shape:
        """[panel, step, element]: all of B if it is shared, and otherwise a work group's block."""
        block, (batches, _, _, depth) = self.layout.block, self.layout.product.sizes
        if self.blocking.shares_b:
            panels, steps = batches * self.panels, depth // block.multiplier.group
        else:
            panels, steps = 0 if self.layout.panels else self.group_panels, self.blocking.step * self.inner_steps
        return Shape(block.multiplier.b, (panels, steps + -steps % CHUNK, block.columns * block.multiplier.group))

    def prefetches_a(self, config: Config) -> bool:
        """Whether rows of A come from afar, and are done with too soon for the processor to see them coming."""
        layout = self.layout
        contiguous = len(layout.depth) == 1 and layout.depth[0].stride == layout.block.multiplier.group
        brief = self.group_panels * self.blocking.step * layout.block.cycles < _BRIEF_CYCLES
        far = layout.a.array.shape.bytes > 8 * config.target.l2_bytes
        return contiguous and brief and far and len(runs(layout.a.offset, layout.product.rows) or ()) == 1

    @property
    def call(self) -> Brgemm:
        layout = self.layout
        stride = layout.panels.stride if layout.panels else self.packed.dims[2]
        depth = layout.depth[self.blocking.level :]
        loops = [
            brgemm.DepthLoop(*run, stride * math.prod(r.size for r in depth[n + 1 :])) for n, run in enumerate(depth)
        ]
        rows = runs(layout.a.offset, layout.product.rows) if layout.block.multiplier.tiles else None
        member_stride = layout.panels.member_stride if layout.panels else 1
        return Brgemm(layout.block, tuple(loops), member_stride, rows[0].stride if rows else 1)


def plan_gemm(fusion: Fusion, backend: Backend) -> Schedule:
    layout = choose_layout(fusion, backend)
    blocking, block, product = choose_blocking(layout, backend.config), layout.block, layout.product
    staged, column_sums, partials = [layout.a.array] if layout.a.staged else [], None, None
    if layout.offset_a:
        b, rank = ops.convert(product.b.array, S32), product.b.array.shape.rank
        depth = range(rank - (product.b.depth_rank or 0), rank)
        (column_sums,) = ops.reduce([b], [ops.constant(0, S32)], depth, ops.reducer("add", S32))
        staged.append(column_sums)
    if blocking.parts > 1:
        partials = workspace("partial_sums", block.multiplier.accumulator, blocking.parts, *product.sizes[:3])
    epilogue = Epilogue(fusion, product, partials, column_sums)
    transfers = packing_transfers(layout, blocking, _PACK_STEPS, fusion, backend)
    plain = None if transfers and transfers.staged else PlainPacker.of(layout, fusion, backend.config.target)
    own = _Loops(Gemm(layout, blocking), epilogue, transfers, plain, backend.config)
    phases = [*(backend.fill(fusion, value, value) for value in staged), own.pack_all(), own.multiply()]
    shared = [*staged, *[own.packed] * blocking.shares_b, *filter(None, [partials])]
    return allocate(Storage.ARENA, shared, *in_turn(*phases, epilogue.join_parts(block.columns)))


class _Loops:
    """The variables of the loops, the tree that they make, and the code at its leaves."""

    def __init__(
        self, gemm: Gemm, epilogue: Epilogue, transfers: Transfers | None, plain: PlainPacker | None, config: Config
    ) -> None:
        self.plain = plain
        self.gemm, self.layout, self.blocking = gemm, gemm.layout, gemm.blocking
        self.product, self.block, blocking = gemm.layout.product, gemm.layout.block, gemm.blocking
        self.epilogue, self.transfers, self.prefetches_a = epilogue, transfers, gemm.prefetches_a(config)
        self.sums = workspace("sums", gemm.sums.dtype, *gemm.sums.dims)
        self.packed = workspace("packed_b", gemm.packed.dtype, *gemm.packed.dims)
        self.part, self.batch = counter("part", blocking.parts), counter("batch", self.product.sizes[0])
        self.column_block = counter("column_block", blocking.column_blocks)
        self.row_block = counter("row_block", blocking.row_blocks)
        self.depth_block = counter("depth_block", blocking.depth_blocks)
        self.tile, self.panel = counter("tile", gemm.tiles), counter("panel", gemm.panels)
        self.row = variable_atom("row", 0, self.product.sizes[1] - 1)
        self.depths = share_bounds(self.depth_block, self.part)
        self.panels = share_bounds(self.panel, self.column_block)

    def pack_all(self) -> Schedule:
        """Pack all of B into the arena. Each work group reads whole rows of it, whichever way those run."""
        if not self.blocking.shares_b:
            return ()
        gemm, batch, steps = self.gemm, self.batch, self.product.sizes[3] // self.block.multiplier.group
        piece = counter("piece", gemm.panels if self.layout.transposes_b else -(-steps // _PACK_STEPS))

        def emit(kernel: KernelBuilder, site: Site) -> None:
            number, base = site(piece), site(batch) * gemm.panels
            if self.layout.transposes_b:
                panels, first, length = (number, number + 1), ZERO, constant(steps)
            else:
                panels, first = (ZERO, constant(gemm.panels)), number * _PACK_STEPS
                length = kernel.indices.clamped(steps - first, 1, _PACK_STEPS)
            self._pack(kernel, site, panels, first, length, lambda p, k: self._packed_offset(base + p, first + k))

        cycles = _PACK_CYCLES * gemm.panels * steps * self.block.vectors / (piece.high + 1)
        body: Node = Primitive("pack a piece of B into panels", emit, cycles=cycles)
        if self.transfers:
            body = Fetch(self.transfers, batch * (piece.high + 1) + piece, (body,))
        return groups([batch, piece], body)

    def multiply(self) -> Schedule:
        block, blocking = self.block, self.blocking
        packs = not self.layout.panels and not blocking.shares_b
        store = self.epilogue.store(self.part, self.batch, of_atom(self.row), self.panel, block.columns, self._sums)
        each_row = Loop(self.row, Role.SERIAL, block.rows, (store,), self.tile * block.rows)
        after_last = where(constant(1), self.depths[1] - self.depth_block, each_row)
        body = share(self.tile, self.row_block, *share(self.panel, self.column_block, self._nanokernel(), *after_last))
        if packs and self.transfers:
            blocks = self.batch, self.column_block, self.depth_block
            body = (Fetch(self.transfers, linearize(blocks, [each.high + 1 for each in blocks]), body),)
        if packs:
            body = Primitive("pack a block of B into panels", self._pack_block), *body
        body = share(self.depth_block, self.part, *body)
        grid = [self.part, self.batch, self.column_block, self.row_block]
        if self.layout.cycles < SERIAL_CYCLES:
            grid, body = [ZERO], loops(Role.SERIAL, grid, *body)
        return groups(grid, *allocate(Storage.SCRATCH, [self.sums, *[self.packed] * packs], *body))

    def _nanokernel(self) -> Primitive:
        gemm, block, group = self.gemm, self.block, self.block.multiplier.group
        row, column = counter("block_row", block.rows), counter("block_column", block.columns)
        step = counter("step", self.blocking.step * gemm.inner_steps * group)
        depth = self._depth_block(self.depth_block)[0] * group + step
        reads = self.product.reads(self.batch, self.tile * block.rows + row, self.panel * block.columns + column, depth)
        calls = self.product.sizes[0] * self.blocking.depth_blocks * gemm.tiles * gemm.panels
        name = f"nanokernel of {block.rows} x {block.columns} sums by {block.multiplier.name}"
        name += ", on B where it lies" if self.layout.panels else ""
        return Primitive(name, self._call, (row, column, step), reads, cycles=self.layout.cycles / calls)

    def _packed_offset(self, panel: Expr, step: Expr) -> Expr:
        _, steps, width = self.packed.dims
        return (panel * steps + step) * width

    def _pack(
        self, kernel: KernelBuilder, site: Site, panels: Span, first: Expr, count: Expr, at: Callable[..., Expr]
    ) -> None:
        arguments = site(self.batch), panels, first, count, kernel.stored[self.packed].memory, at
        if self.plain:
            self.plain.pack(kernel, *arguments)
        else:
            Packer(kernel, self.product, self.block, self.layout.transposes_b).pack(*arguments)

    def _pack_block(self, kernel: KernelBuilder, site: Site) -> None:
        start, stop = site.each(self.panels)
        first, steps = self._depth_block(site(self.depth_block))[0], self._trips(kernel, site) * self.gemm.inner_steps
        self._pack(kernel, site, (start, stop), first, steps, lambda p, k: self._packed_offset(p - start, k))

    def _call(self, kernel: KernelBuilder, site: Site) -> None:
        gemm, layout, block, value = self.gemm, self.layout, self.block, kernel.indices.value
        batch, tile, panel, depth_block = site.each((self.batch, self.tile, self.panel, self.depth_block))
        (_, rows, columns, _), call, turn = self.product.sizes, gemm.call, panel - site(self.panels[0])
        first, a_offset = self._depth_block(depth_block)
        top = window_start(kernel, tile, block.rows, rows)
        points = (self.product.point(batch, top + n) for n in range(0, block.rows, call.height))
        row_offsets = [value(layout.a.offset.substitute(point) + a_offset) for point in points]
        if layout.panels:
            corner = self.product.point(batch, column=window_start(kernel, panel, block.columns, columns))
            b_offset = layout.panels.place.offset.substitute(corner) + first * layout.panels.stride
        elif self.blocking.shares_b:
            b_offset = self._packed_offset(batch * gemm.panels + panel, first)
        else:
            b_offset = self._packed_offset(turn, ZERO)
        arrays = layout.a.array, layout.panels.place.array if layout.panels else self.packed, self.sums
        a, b, c = (kernel.stored[array].memory for array in arrays)
        resume = value(depth_block - site(self.depths[0])) > 0
        scalars = value(b_offset), value(self._sums_offset(site)), value(self._trips(kernel, site)), resume
        if self.prefetches_a:
            self._prefetch_a(kernel, batch, top + block.rows, a_offset, turn)
        call.call(kernel.builder, Arguments(a, b, c, *scalars, row_offsets))

    def _sums_offset(self, site: Site) -> Expr:
        gemm, first_tile = self.gemm, share_bounds(self.tile, self.row_block)[0]
        slot = (self.tile - first_tile) * gemm.group_panels + self.panel - self.panels[0] if gemm.sums_wait else ZERO
        return site(slot) * (self.block.rows * self.block.columns)

    def _sums(self, kernel: KernelBuilder, site: Site, at: Index) -> Value:
        block, (_, rows, columns, _) = self.block, self.product.sizes
        row = at[1] - window_start(kernel, site(self.tile), block.rows, rows)
        offset = kernel.indices.value(self._sums_offset(site) + row * block.columns)
        return kernel.stored[self.sums].memory.load(offset, min(block.columns, columns))

    def _prefetch_a(self, kernel: KernelBuilder, batch: Expr, top: Expr, offset: Expr, turn: Expr) -> None:
        """Each panel's call asks for its share of the next tile's rows."""
        place = self.layout.a
        memory = kernel.stored[place.array].memory
        line = CACHE_LINE // memory.dtype.bytes
        lines = -(-self.blocking.step * self.block.multiplier.group // (line * self.gemm.group_panels))
        with kernel.loop(0, lines * self.block.rows) as number:
            column, row = delinearize(number, (lines, self.block.rows))
            start = place.offset.substitute(self.product.point(batch, top + row)) + offset
            memory.prefetch(kernel.indices.value(start + (turn * lines + column) * line), locality=2)

    def _depth_block(self, number: Expr) -> tuple[Expr, Expr]:
        """A block's first step, and its offset in A."""
        level, step = self.blocking.level, self.blocking.step
        *outer, (size, stride) = self.layout.depth[: level + 1]
        count = -(-size // step)
        turn, piece = delinearize(number, (self.blocking.depth_blocks // count, count))
        turns = delinearize(turn, [run.size for run in outer])
        offset = linear_sum(zip(turns, (run.stride for run in outer), strict=True)) + piece * step * stride
        return (turn * size + piece * step) * self.gemm.inner_steps, offset

    def _trips(self, kernel: KernelBuilder, site: Site) -> Expr:
        """The turns of a block's outermost loop."""
        size, step = self.layout.depth[self.blocking.level].size, self.blocking.step
        left = size - site(self.depth_block) % -(-size // step) * step
        return kernel.indices.clamped(left, 1, step) if size % step else constant(step)
