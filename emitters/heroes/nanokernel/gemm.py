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
from dataclasses import dataclass

from emitters.cpu.nest import Nest
from emitters.cpu.overlap.staging import prefetch_next, transferring
from emitters.heroes.nanokernel.blocking import SERIAL_CYCLES, Blocking, choose_blocking
from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, Loop
from emitters.heroes.nanokernel.epilogue import Epilogue
from emitters.heroes.nanokernel.layout import Layout, choose_layout
from emitters.heroes.nanokernel.operands import emit_temporaries, plan_temporary, runs
from emitters.heroes.nanokernel.packing import CHUNK, Packer, Span, window_start
from emitters.heroes.nanokernel.transfers import packing_transfers
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Config
from emitters.ir.windows import Transfers
from emitters.values.builder.memory import CACHE_LINE, Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Expr, constant, linear_sum
from indexing.reads import delinearize
from indexing.work import WorkDimensions

_PACK_STEPS = 4 * CHUNK  # that one work group of a shared packing takes, across all panels
_BRIEF_CYCLES = 10_000  # on Zen 3 prefetching gained 25% at 6,000 cycles for a tile of rows, and nothing at 25,000
_PACK_CYCLES = 4  # for each vector, an estimate


@dataclass(frozen=True)
class Gemm:
    """`nests` compute the first temporaries. Packed B and the partial sums follow, if there are any."""

    layout: Layout
    blocking: Blocking
    nests: tuple[Nest, ...]
    column_sums: Instruction | None
    transfers: Transfers | None = None  # of the source of B

    @property
    def tiles(self) -> int:
        return -(-self.layout.product.sizes[1] // self.layout.block.rows)

    @property
    def panels(self) -> int:
        return -(-self.layout.product.sizes[2] // self.layout.block.columns)

    @property
    def counts(self) -> tuple[int, int, int, int]:
        blocking = self.blocking
        return blocking.parts, self.layout.product.sizes[0], blocking.column_blocks, blocking.row_blocks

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
    def brgemm(self) -> Brgemm:
        layout = self.layout
        stride = layout.panels.stride if layout.panels else self.packed.dims[2]
        depth = layout.depth[self.blocking.level :]
        loops = [Loop(*run, stride * math.prod(r.size for r in depth[n + 1 :])) for n, run in enumerate(depth)]
        rows = runs(layout.a.offset, layout.product.rows) if layout.block.multiplier.tiles else None
        member_stride = layout.panels.member_stride if layout.panels else 1
        return Brgemm(layout.block, tuple(loops), member_stride, rows[0].stride if rows else 1)


def plan_gemm(fusion: Fusion, config: Config) -> KernelPlan:
    layout = choose_layout(fusion, config)
    blocking, block, product = choose_blocking(layout, config), layout.block, layout.product
    values, column_sums = [layout.a.array] if layout.a.staged else [], None
    if layout.offset_a:
        b, rank = ops.convert(product.b.array, S32), product.b.array.shape.rank
        depth = range(rank - (product.b.depth_rank or 0), rank)
        (column_sums,) = ops.reduce([b], [ops.constant(0, S32)], depth, ops.reducer("add", S32))
        values.append(column_sums)
    nests = tuple(plan_temporary(value, fusion, config) for value in values)
    gemm = Gemm(layout, blocking, nests, column_sums, packing_transfers(layout, blocking, _PACK_STEPS, fusion, config))
    temporaries = [value.shape for value in values] + [gemm.packed] * blocking.shares_b
    if blocking.parts > 1:
        temporaries.append(Shape(block.multiplier.accumulator, (blocking.parts, *product.sizes[:3])))
    work = WorkDimensions(math.prod(gemm.counts), gemm.group_tiles * gemm.group_panels, (block.rows, block.columns))
    scratch = gemm.sums.bytes + (0 if blocking.shares_b else gemm.packed.bytes)
    scratch += gemm.transfers.scratch_bytes if gemm.transfers else 0
    return KernelPlan(fusion, fusion.stages[0].hero, work, gemm, temporaries=tuple(temporaries), scratch_bytes=scratch)


def emit_gemm(plan: KernelPlan, kernel: KernelBuilder) -> None:
    _Emitter(plan, kernel).emit()


def share(number: Expr, count: int, total: int) -> Span:
    """Share `number` of `total` items, dealt out evenly among `count`."""
    return number * total // count, (number + 1) * total // count


class _Emitter:
    def __init__(self, plan: KernelPlan, kernel: KernelBuilder) -> None:
        gemm: Gemm = plan.schedule
        self.kernel, self.gemm, self.layout, self.blocking = kernel, gemm, gemm.layout, gemm.blocking
        self.product, self.block = gemm.layout.product, gemm.layout.block
        self.packer = Packer(kernel, self.product, self.block, self.layout.transposes_b)
        partials = kernel.temporaries[-1] if gemm.blocking.parts > 1 else None
        self.epilogue = Epilogue(kernel, plan.fusion, self.product, partials, gemm.column_sums)

    def emit(self) -> None:
        kernel, gemm = self.kernel, self.gemm
        emit_temporaries(kernel, gemm.nests, iter(kernel.temporaries))
        if self.blocking.shares_b:
            self._pack_all(kernel.temporaries[len(gemm.nests)].memory)
        groups = math.prod(gemm.counts)
        cycles = self.layout.cycles / groups if self.layout.cycles >= SERIAL_CYCLES else 1
        with kernel.work_groups(groups, cycles) as group:
            self._work_group(*delinearize(group, gemm.counts))
        self.epilogue.join_parts(self.block.columns)

    def _packed_offset(self, panel: Expr, step: Expr) -> Expr:
        _, steps, width = self.gemm.packed.dims
        return (panel * steps + step) * width

    def _pack_all(self, into: Memory) -> None:
        """Each work group reads whole rows of B, whichever way those run."""
        kernel, gemm = self.kernel, self.gemm
        batches, _, _, depth = self.product.sizes
        steps = depth // self.block.multiplier.group
        count = gemm.panels if self.layout.transposes_b else -(-steps // _PACK_STEPS)
        cycles = _PACK_CYCLES * gemm.panels * steps * self.block.vectors / count
        with kernel.work_groups(batches * count, cycles) as group, transferring(kernel, gemm.transfers, group, {}):
            batch, number = delinearize(group, (batches, count))
            if self.layout.transposes_b:
                panels, first, length = (number, number + 1), ZERO, constant(steps)
            else:
                panels, first = (ZERO, constant(gemm.panels)), number * _PACK_STEPS
                length = kernel.indices.clamped(steps - first, 1, _PACK_STEPS)
            base = batch * gemm.panels
            self.packer.pack(batch, panels, first, length, into, lambda p, k: self._packed_offset(base + p, first + k))

    def _work_group(self, part: Expr, batch: Expr, column_block: Expr, row_block: Expr) -> None:
        kernel, gemm, layout, blocking, block = self.kernel, self.gemm, self.layout, self.blocking, self.block
        value, brgemm, (_, rows, columns, _) = kernel.indices.value, gemm.brgemm, self.product.sizes
        sums, a = kernel.scratch(gemm.sums).memory, kernel.stored[layout.a.array].memory
        if layout.panels:
            b = kernel.stored[layout.panels.place.array].memory
        else:
            b = (kernel.temporaries[len(gemm.nests)] if blocking.shares_b else kernel.scratch(gemm.packed)).memory
        depths = share(part, blocking.parts, blocking.depth_blocks)
        panels = share(column_block, blocking.column_blocks, gemm.panels)
        tiles = share(row_block, blocking.row_blocks, gemm.tiles)

        with kernel.loop(*depths, range(blocking.depth_blocks)) as depth_block:
            first, trips, a_offset = self._depth_block(depth_block)
            if not layout.panels and not blocking.shares_b:
                steps = trips * gemm.inner_steps
                self.packer.pack(batch, panels, first, steps, b, lambda p, k: self._packed_offset(p - panels[0], k))
                number = (batch * blocking.column_blocks + column_block) * blocking.depth_blocks + depth_block
                prefetch_next(kernel, gemm.transfers, number)
            with kernel.loop(*tiles, range(gemm.tiles)) as tile:
                top = window_start(kernel, tile, block.rows, rows)
                points = (self.product.point(batch, top + n) for n in range(0, block.rows, brgemm.height))
                row_offsets = [value(layout.a.offset.substitute(point) + a_offset) for point in points]
                with kernel.loop(*panels, range(gemm.panels)) as panel:
                    left = window_start(kernel, panel, block.columns, columns)
                    if layout.panels:
                        corner = layout.panels.place.offset.substitute(self.product.point(batch, column=left))
                        b_offset = corner + first * layout.panels.stride
                    elif blocking.shares_b:
                        b_offset = self._packed_offset(batch * gemm.panels + panel, first)
                    else:
                        b_offset = self._packed_offset(panel - panels[0], ZERO)
                    slot = (tile - tiles[0]) * gemm.group_panels + panel - panels[0] if gemm.sums_wait else ZERO
                    c_offset = slot * (block.rows * block.columns)
                    resume = value(depth_block - depths[0]) > 0
                    scalars = value(b_offset), value(c_offset), value(trips), resume
                    if gemm.prefetches_a(kernel.config):
                        self._prefetch_a(batch, top + block.rows, a_offset, panel - panels[0])
                    brgemm.call(kernel.builder, Arguments(a, b, sums, *scalars, row_offsets))

                    width = min(block.columns, columns)
                    with (
                        kernel.builder.when(value(depths[1] - depth_block).eq(1)),
                        kernel.loop(tile * block.rows, top + block.rows, range(rows)) as row,
                    ):
                        total = sums.load(value(c_offset + (row - top) * block.columns), width)
                        self.epilogue.write(part, batch, row, left + lane(width), total)

    def _prefetch_a(self, batch: Expr, top: Expr, offset: Expr, turn: Expr) -> None:
        """Each panel's call asks for its share of the next tile's rows."""
        kernel, place = self.kernel, self.layout.a
        memory = kernel.stored[place.array].memory
        line = CACHE_LINE // memory.dtype.bytes
        lines = -(-self.blocking.step * self.block.multiplier.group // (line * self.gemm.group_panels))
        with kernel.loop(0, lines * self.block.rows) as number:
            column, row = delinearize(number, (lines, self.block.rows))
            start = place.offset.substitute(self.product.point(batch, top + row)) + offset
            memory.prefetch(kernel.indices.value(start + (turn * lines + column) * line), locality=2)

    def _depth_block(self, number: Expr) -> tuple[Expr, Expr, Expr]:
        """A block's first step, the turns of its outermost loop, and its offset in A."""
        level, step = self.blocking.level, self.blocking.step
        *outer, (size, stride) = self.layout.depth[: level + 1]
        count = -(-size // step)
        turn, piece = delinearize(number, (self.blocking.depth_blocks // count, count))
        turns = delinearize(turn, [run.size for run in outer])
        offset = linear_sum(zip(turns, (run.stride for run in outer), strict=True)) + piece * step * stride
        trips = self.kernel.indices.clamped(size - piece * step, 1, step) if size % step else constant(step)
        return (turn * size + piece * step) * self.gemm.inner_steps, trips, offset
