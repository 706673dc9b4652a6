"""Skinny products: a few rows of A against a wide B, which is read once, row by row, where it lies.

Nothing is packed, and whatever produces B, such as dequantising, happens in registers. The sums stay in the L1 cache.
"""

from __future__ import annotations

from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.epilogue import Epilogue
from emitters.heroes.nanokernel.operands import runs, source_of
from emitters.heroes.nanokernel.packing import Span, window_start
from emitters.heroes.nanokernel.product import Operand, Product, accumulator_of, product_of
from emitters.ir.building import allocate, counter, groups, in_turn, loop, share, share_bounds, where, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Primitive, Role, Schedule, Storage
from emitters.ir.target import Config
from emitters.model.machines import machine_of
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import DType
from hlo.frozen import frozen
from indexing.expr import Expr, Index, constant, substitute

FEW_ROWS = 4
_MOST_ROWS = 8  # for a B beyond the L2 cache, which takes longer to pack than to multiply by this many
LEAST_COLUMNS = 128  # fewer sums than this fit in registers
LEAST_ELEMENTS = 1 << 15  # of B in one batch
_SUMS_BYTES = 16 << 10  # half of an L1 cache
_BAND = 8  # rows of B that one pass over the sums takes: as many streams as the prefetchers follow well
_LEAST_RUN_BYTES = 1024  # of each row of B in one work group, so that the prefetchers get going
_CACHED_BYTES, _CACHED_RUN_BYTES = (
    2 << 20,
    256,
)  # a B of this size stays in the threads' L2 caches, and needs no prefetch
# The depth is split by the shape alone, so that the bits are the same for every thread count.
_ENOUGH_GROUPS = 16
_PART_DEPTH = 128
_MOST_BANDS = 256  # in one part, since each rounds its sums once


@frozen
class Streaming:
    """A work group takes one of the `parts` of the bands, one batch, and one of the `blocks` of windows of `width`."""

    product: Product
    width: int
    band: int
    parts: int
    blocks: int
    dtype: DType
    streaming_cycles: float  # for an element of B from the L2 cache


def choose_streaming(fusion: Fusion, config: Config) -> Streaming | None:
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
    is_cached = product.b.array.shape.bytes <= _CACHED_BYTES
    spread = 1 if is_cached else min(_ENOUGH_GROUPS // (batches * blocks), depth // _PART_DEPTH)
    parts = max(-(-depth // (band * _MOST_BANDS)), spread)
    if config.threaded:  # how the columns are dealt out changes no sum
        runs_of_b = columns * product.b.array.dtype.bytes // (_CACHED_RUN_BYTES if is_cached else _LEAST_RUN_BYTES)
        blocks = max(blocks, min(-(-config.threads // (batches * parts)), runs_of_b, windows))
    cycles = product.b.array.dtype.bytes / machine_of(config.target).l2.bytes_per_cycle
    return Streaming(product, width, band, parts, blocks, dtype, cycles)


def plan_streaming(fusion: Fusion, chosen: Streaming) -> Schedule:
    product, width, (batches, rows, columns, depth) = chosen.product, chosen.width, chosen.product.sizes
    batch, part, block = counter("batch", batches), counter("part", chosen.parts), counter("block", chosen.blocks)
    window, band, row = (
        counter("window", -(-columns // width)),
        counter("band", depth // chosen.band),
        counter("row", rows),
    )
    sums = workspace("sums", chosen.dtype, -(-(window.high + 1) // chosen.blocks), rows, width)
    partials = workspace("partial_sums", chosen.dtype, chosen.parts, batches, rows, columns) if part.terms else None
    epilogue, windows = Epilogue(fusion, product, partials), share_bounds(window, block)

    def clear(kernel: KernelBuilder, _: Site) -> None:
        memory = kernel.stored[sums].memory
        with kernel.loop(0, memory.size // width) as vector:
            memory.store(kernel.indices.value(vector * width), kernel.builder.constant(0, sums.dtype, width))

    def add(first: Expr, count: int) -> Primitive:
        def emit(kernel: KernelBuilder, site: Site) -> None:
            start, stop = site.each(windows)
            depths = [site(first) + n for n in range(count)]
            _add_band(kernel, chosen, kernel.stored[sums].memory, site(batch), (start, stop), depths)

        tile = row, counter("column", sums.dims[0] * width), counter("step", count)
        reads = product.reads(batch, row, windows[0] * width + tile[1], first + tile[2])
        cycles = max(2 * rows / width, chosen.streaming_cycles) * count * columns / chosen.blocks
        return Primitive(f"stream {count} rows of B past the sums", emit, tile, reads, cycles=cycles)

    def total(kernel: KernelBuilder, site: Site, _: Index) -> Value:
        at = site(((window - windows[0]) * rows + row) * width)
        return kernel.stored[sums].memory.load(kernel.indices.value(at), width)

    rest = depth % chosen.band
    body = (
        Primitive("clear the sums", clear),
        *share(band, part, add(band * chosen.band, chosen.band)),
        *(where(constant(0), part, add(constant(depth - rest), rest)) if rest else ()),
        *loop(Role.SERIAL, row, *share(window, block, epilogue.store(part, batch, row, window, width, total))),
    )
    main = groups([batch, part, block], *allocate(Storage.SCRATCH, [sums], *body))
    return allocate(Storage.ARENA, [partials] if partials else [], *in_turn(main, epilogue.join_parts(width)))


def _add_band(
    kernel: KernelBuilder, chosen: Streaming, sums: Memory, batch: Expr, windows: Span, depths: list[Expr]
) -> None:
    product, width = chosen.product, chosen.width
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
