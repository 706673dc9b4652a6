"""Blocking a product for the caches and for threads.

How the depth is cut decides a sum's bits, so that depends on the shape and the target alone. The thread count only
decides how rows and columns are dealt out.
"""

from __future__ import annotations

import math

from emitters.heroes.nanokernel.layout import Layout
from emitters.heroes.nanokernel.packing import CHUNK
from emitters.ir.target import Config
from hlo.frozen import frozen

# Scratch on the stack, for a block of B and for the sums that wait for the next block of depth.
_PACKED_BYTES, _SUMS_BYTES = 256 << 10, 128 << 10
_BLOCK_COLUMNS = 128  # each read of A serves at least this many columns, where there are that many
_SKINNY_ROWS, _STREAMED_COLUMNS = 64, 512
_MOST_STEPS = 1024
_ALIGNED_STEPS = 16  # whole AMX tiles, and whole chunks
_SLACK = 1.25  # a depth this much over the limit is still one block
_FEW_ROWS = 256  # one work group takes all of these, and packs B for itself
_GROUPS_PER_THREAD = 8
_LEAST_GROUP_CYCLES = 8000
SERIAL_CYCLES = 40_000  # on Zen 3 a smaller product loses more by moving its data between cores than it gains
_FEW_TILES = 96  # in all of C: too few to share out, so the depth is split too
_MOST_PARTS = 16


@frozen
class Blocking:
    """A block of depth is `step` turns of A's loop `level`, with all of the loops inside that one.

    A work group takes one of the `parts` of the `depth_blocks`, one batch, one of the `column_blocks` of the panels
    and one of the `row_blocks` of the tiles. With `shares_b`, all of B is packed first, into a temporary.
    """

    level: int
    step: int
    depth_blocks: int
    parts: int
    column_blocks: int
    row_blocks: int
    shares_b: bool


def choose_blocking(layout: Layout, config: Config) -> Blocking:
    block, multiplier = layout.block, layout.block.multiplier
    batches, rows, columns, _ = layout.product.sizes
    tiles, panels = -(-rows // block.rows), -(-columns // block.columns)
    row_bytes = block.columns * multiplier.group * multiplier.b.bytes
    cache = config.target.l2_bytes // 2
    budget = min(cache, _PACKED_BYTES)

    few_tiles = batches * tiles * panels < _FEW_TILES and layout.cycles >= SERIAL_CYCLES
    # With few rows the time goes into reading B, which is fastest in long runs.
    streams = rows <= _SKINNY_ROWS and layout.panels is None and not layout.transposes_b
    width = _STREAMED_COLUMNS if streams else _BLOCK_COLUMNS
    most = min(_MOST_STEPS, budget // (row_bytes * min(panels, -(-width // block.columns))))
    sizes = [run.size for run in layout.depth]
    level, step, depth_blocks = _cut_depth(sizes, max(_ALIGNED_STEPS, most // 4 if few_tiles else most))
    parts = min(depth_blocks, _MOST_PARTS) if few_tiles and depth_blocks >= 4 else 1
    panel_bytes = row_bytes * -(-step * math.prod(sizes[level + 1 :]) // CHUNK) * CHUNK

    threads = config.threads if config.threaded and layout.cycles >= SERIAL_CYCLES else 1
    wanted = min(threads * _GROUPS_PER_THREAD, int(layout.cycles // _LEAST_GROUP_CYCLES)) if threads > 1 else 1
    wanted = -(-wanted // (batches * parts))
    packs = layout.panels is None
    alone = wanted == 1 and depth_blocks == parts
    by_columns = rows <= _FEW_ROWS and (wanted == 1 or batches * parts * panels >= 2 * threads)
    shares_b = packs and layout.product.b.depth_rank is not None and not alone and not by_columns

    widest = max(1, (budget if packs and not shares_b else cache) // panel_bytes)
    waiting = _SUMS_BYTES // (block.rows * block.columns * multiplier.accumulator.bytes)
    if depth_blocks > parts:
        widest = min(widest, max(1, waiting // min(tiles, _FEW_ROWS // block.rows if by_columns else 16)))
    column_blocks = -(-panels // widest)
    if by_columns or (packs and not shares_b):  # narrow blocks read A more often, and B in shorter runs
        count = min(wanted, max(-(-threads // (batches * parts)), columns // width))
        column_blocks = _even_count(panels, max(column_blocks, count), threads, batches * parts)
    row_blocks = -(-tiles // (waiting // -(-panels // column_blocks))) if depth_blocks > parts else 1
    others = batches * parts * column_blocks
    if not by_columns or others < threads:
        row_blocks = _even_count(tiles, max(row_blocks, -(-wanted // column_blocks)), threads, others)
    if row_blocks * others < threads:  # there are too few rows for so many threads
        column_blocks = min(panels, -(-threads // (batches * parts * row_blocks)))
    return Blocking(level, step, depth_blocks, parts, column_blocks, row_blocks, shares_b)


def _cut_depth(sizes: list[int], most: int) -> tuple[int, int, int]:
    """The loop to cut, its turns in a block, and the number of blocks, for about `most` steps in each."""
    level = next(n for n in range(len(sizes)) if math.prod(sizes[n + 1 :]) <= most * _SLACK)
    inner = math.prod(sizes[level + 1 :])
    count = 1 if sizes[level] * inner <= most * _SLACK else -(-sizes[level] // max(1, most // inner))
    step = -(-sizes[level] // count)
    if count > 1 and inner == 1:
        step += -step % _ALIGNED_STEPS
    return level, step, math.prod(sizes[:level]) * -(-sizes[level] // step)


def _even_count(items: int, least: int, threads: int, others: int) -> int:
    """At least `least` blocks of `items`, so that with `others` of each the threads get equal shares."""
    multiple = threads // math.gcd(threads, others)
    few = least > 1 and least * others < threads * _GROUPS_PER_THREAD * 4
    return min(items, least + -least % multiple if few else least)
