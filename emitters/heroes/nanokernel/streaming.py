"""Skinny products: a few rows of A against a wide B, which is read once, row by row, where it lies.

Nothing is packed, and whatever produces B, such as dequantising, happens in registers. The sums stay in the L1 cache.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.epilogue import Epilogue
from emitters.heroes.nanokernel.gemm import share
from emitters.heroes.nanokernel.operands import runs, source_of
from emitters.heroes.nanokernel.packing import Span, window_start
from emitters.heroes.nanokernel.product import Operand, Product, accumulator_of, product_of
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.shape import Shape
from indexing.expr import Expr, constant, substitute
from indexing.reads import delinearize
from indexing.work import WorkDimensions

FEW_ROWS = 4
_MOST_ROWS = 8  # for a B beyond the L2 cache, which takes longer to pack than to multiply by this many
LEAST_COLUMNS = 128  # fewer sums than this fit in registers
LEAST_ELEMENTS = 1 << 15  # of B in one batch
_SUMS_BYTES = 16 << 10  # half of an L1 cache
_BAND = 8  # rows of B that one pass over the sums takes: as many streams as the prefetchers follow well
# The depth is split by the shape alone, so that the bits are the same for every thread count.
_ENOUGH_GROUPS = 16
_PART_DEPTH = 128
_MOST_BANDS = 256  # in one part, since each rounds its sums once


@dataclass(frozen=True)
class Streaming:
    """A work group takes one of the `parts` of the bands, one batch, and one of the `blocks` of windows of `width`."""

    product: Product
    width: int
    band: int
    parts: int
    blocks: int
    sums: Shape  # [window, row, column]


def plan_streaming(fusion: Fusion, config: Config) -> KernelPlan | None:
    hero = fusion.stages[0].hero
    product, dtype = product_of(hero, fusion.inputs), accumulator_of(hero)
    product = product if product.sizes[1] <= product.sizes[2] else product.swapped()
    batches, rows, columns, depth = product.sizes
    most = _MOST_ROWS if product.b.array.shape.bytes > config.target.l2_bytes else FEW_ROWS
    if not dtype or rows > most or columns < LEAST_COLUMNS or columns * depth < LEAST_ELEMENTS or depth < _BAND:
        return None
    offset = source_of(product.b, fusion).offset
    if not offset or runs(offset, product.columns) != [(columns, 1)]:
        return None
    width = config.target.lanes(dtype) * 2
    windows = -(-columns // width)
    blocks = -(-windows * rows * width * dtype.bytes // _SUMS_BYTES)
    band = _BAND if rows == 1 else _BAND // 2
    parts = max(-(-depth // (band * _MOST_BANDS)), min(_ENOUGH_GROUPS // (batches * blocks), depth // _PART_DEPTH))
    sums = Shape(dtype, (-(-windows // blocks), rows, width))
    schedule = Streaming(product, width, band, parts, blocks, sums)
    work = WorkDimensions(parts * batches * blocks, sums.dims[0], (rows, width))
    temporaries = (Shape(dtype, (parts, batches, rows, columns)),) if parts > 1 else ()
    return KernelPlan(fusion, hero, work, schedule, temporaries=temporaries, scratch_bytes=sums.bytes)


def emit_streaming(plan: KernelPlan, kernel: KernelBuilder) -> None:
    schedule: Streaming = plan.schedule
    product, width, band = schedule.product, schedule.width, schedule.band
    batches, rows, columns, depth = product.sizes
    epilogue = Epilogue(kernel, plan.fusion, product, next(iter(kernel.temporaries), None))
    every_window, value = range(-(-columns // width)), kernel.indices.value
    cycles = math.prod(product.sizes) * 2 / width / plan.work.groups
    with kernel.work_groups(plan.work.groups, cycles) as group:
        batch, part, block = delinearize(group, (batches, schedule.parts, schedule.blocks))
        sums = kernel.scratch(schedule.sums).memory
        windows = share(block, schedule.blocks, len(every_window))
        with kernel.loop(0, sums.size // width) as vector:
            sums.store(value(vector * width), kernel.builder.constant(0, sums.dtype, width))
        with kernel.loop(*share(part, schedule.parts, depth // band), range(depth // band)) as number:
            _add_band(kernel, schedule, sums, batch, windows, [number * band + n for n in range(band)])
        if depth % band:
            with kernel.builder.when(value(part).eq(0)):
                _add_band(
                    kernel, schedule, sums, batch, windows, [constant(depth - 1 - n) for n in range(depth % band)]
                )
        with kernel.loop(0, rows) as row, kernel.loop(*windows, every_window) as window:
            total = sums.load(value(((window - windows[0]) * rows + row) * width), width)
            epilogue.write(part, batch, row, window_start(kernel, window, width, columns) + lane(width), total)
    epilogue.join_parts(width)


def _add_band(
    kernel: KernelBuilder, schedule: Streaming, sums: Memory, batch: Expr, windows: Span, depths: list[Expr]
) -> None:
    product, width = schedule.product, schedule.width
    _, rows, columns, _ = product.sizes
    fuses = sums.dtype.is_float and isa.fuses(kernel.config)

    def element(operand: Operand, **position: Expr) -> Value:
        index = substitute(operand.index, product.point(batch, **position))
        return elemental.convert(kernel.value(operand.array, index), sums.dtype).splat(width)

    factors = [[element(product.a, row=constant(row), depth=k) for k in depths] for row in range(rows)]
    with kernel.loop(*windows, range(-(-columns // width))) as window:
        column = window_start(kernel, window, width, columns) + lane(width)
        band = [element(product.b, column=column, depth=k) for k in depths]
        for row, each in enumerate(factors):
            at = kernel.indices.value(((window - windows[0]) * rows + row) * width)
            total = each[0] * band[0]
            for a, b in zip(each[1:], band[1:], strict=True):
                total = a.fma(b, total) if fuses else total + a * b
            sums.store(at, sums.load(at, width) + total)
