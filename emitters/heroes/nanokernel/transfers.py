"""Overlap for a product's packing: the part of B's source that each block is packed from is a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from emitters.heroes.nanokernel.blocking import Blocking
from emitters.heroes.nanokernel.layout import Layout
from emitters.heroes.nanokernel.packing import CHUNK
from emitters.heroes.nanokernel.product import Product
from emitters.ir.accesses import trace
from emitters.ir.backend import Backend
from emitters.ir.footprint import access_of
from emitters.ir.fusion import Fusion
from emitters.ir.target import Overlap
from emitters.ir.windows import Span, Transfers, find_windows, tile_number
from indexing.expr import ZERO, Variable, substitute, variable
from indexing.reads import delinearize

_MOST_STAGED_BYTES = 128 << 10  # of one tile; the product needs scratch of its own


def packing_transfers(
    layout: Layout, blocking: Blocking, steps: int, fusion: Fusion, backend: Backend
) -> Transfers | None:
    """A tile is a work group of a shared packing, which takes `steps` or one panel, or else one block of B.

    Blocks are numbered by batch, block of columns and block of depth. One is too large to stage, so it is prefetched.
    """
    if backend.overlap in (None, Overlap.NONE) or layout.panels:
        return None
    (batches, _, columns, depth), block = layout.product.sizes, layout.block
    panels, group = -(-columns // block.columns), block.multiplier.group
    if not blocking.shares_b:
        counts, height = (blocking.column_blocks, blocking.depth_blocks), -(-depth // blocking.depth_blocks)
        height = blocking.step * group if len(layout.depth) == 1 else height
    else:
        counts, height = (
            ((panels, 1), depth) if layout.transposes_b else ((1, -(-depth // (steps * group))), steps * group)
        )
    tiles = batches * math.prod(counts)
    batch, across, down = delinearize(tile_number(tiles), (batches, *counts))
    width = min(columns, -(-panels // counts[0]) * block.columns)
    left = across * panels // counts[0] * block.columns if counts[0] > 1 else ZERO
    spans = Span(batch, 1, batches), Span(left, width, columns), Span(down * height, min(height, depth), depth)
    # A ragged panel starts early and a ragged square reads on, and either would leave its window.
    whole = not layout.transposes_b or (columns % block.columns == 0 and depth % (CHUNK * group) == 0)
    return _transfers(
        layout.product, fusion, tiles, spans, blocking.shares_b and whole and backend.overlap == Overlap.STAGED
    )


def _transfers(product: Product, fusion: Fusion, tiles: int, spans: Sequence[Span], staged: bool) -> Transfers | None:
    axes = [variable(name, 0, span.size - 1) for name, span in zip(("batch", "column", "depth"), spans, strict=True)]
    index = substitute(product.b.index, product.point(axes[0], column=axes[1], depth=axes[2]))
    ranges = {axis.atom: span for axis, span in zip(axes, spans, strict=True) if isinstance(axis.atom, Variable)}
    found = trace([(product.b.array, index, None)], set(fusion.inputs))
    loads = (load for load in found.loads if load[0] in fusion.inputs)
    windows = find_windows(access_of(fusion, array, at, ranges, False) for array, at in loads)
    if staged and not found.conditions and sum(window.bytes for window in windows) <= _MOST_STAGED_BYTES:
        exact = tuple(window for window in windows if window.exact)
        return Transfers(tiles, exact, True) if exact else None
    return Transfers(tiles, tuple(windows), False) if windows else None
