"""Packing a B that is a plain matrix in memory, by functions that take its sizes at run time and serve every shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from emitters.heroes.nanokernel.layout import Layout
from emitters.heroes.nanokernel.operands import OperandPlace, in_place, runs
from emitters.heroes.nanokernel.packing import CHUNK, Span
from emitters.ir.fusion import Fusion
from emitters.ir.target import Target
from emitters.values import shuffles
from emitters.values.builder import Builder, Value
from emitters.values.builder.memory import Memory
from emitters.values.builder.shared import call_shared
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import S32
from hlo.frozen import frozen
from indexing.expr import ZERO, Expr


class _Sizes(NamedTuple):
    """In elements. `stride` is B's along the axis that is not contiguous, and `pitch` is from one panel to the next."""

    source: Value
    stride: Value
    depth: Value
    first_panel: Value
    stop_panel: Value
    last_start: Value
    target: Value
    pitch: Value


@frozen
class PlainPacker:
    layout: Layout
    place: OperandPlace
    stride: int

    @staticmethod
    def of(layout: Layout, fusion: Fusion, target: Target) -> PlainPacker | None:
        """None if anything is computed or interleaved on the way, or if a panel is wider than B."""
        product, block, place = layout.product, layout.block, in_place(layout.product.b, fusion)
        if not place or block.multiplier.group > 1 or product.sizes[2] < block.columns:
            return None
        across, down = (runs(place.offset, axes) or () for axes in (product.columns, product.depth))
        if len(across) != 1 or len(down) != 1 or not target.masks_loads(place.array.dtype):
            return None
        contiguous, other = (down[0], across[0]) if layout.transposes_b else (across[0], down[0])
        return PlainPacker(layout, place, other.stride) if contiguous.stride == 1 else None

    def pack(
        self, kernel: KernelBuilder, batch: Expr, panels: Span, first: Expr, count: Expr, into: Memory,
        place: Callable[[Expr, Expr], Expr],
    ) -> None:  # fmt: skip
        """As `Packer.pack`."""
        product, block, value = self.layout.product, self.layout.block, kernel.indices.value
        source = self.place.offset.substitute(product.point(batch, depth=first))
        target, last = place(panels[0], ZERO), product.sizes[2] - block.columns
        pitch = (place(panels[0] + 1, ZERO) - target).offset
        numbers: list[Value | int] = [value(source), self.stride, *map(value, (count, *panels))]
        numbers += last, value(target), pitch
        kind, define = ("squares", self._squares) if self.layout.transposes_b else ("rows", self._rows)
        memories = kernel.stored[self.place.array].memory, into
        call_shared(
            kernel.builder, f"pack_{kind}_{into.dtype}_{block.columns}_{block.lanes}", memories, numbers, define
        )

    def _rows(self, builder: Builder, memories: list[Memory], numbers: list[Value]) -> None:
        (matrix, packed), own, width = memories, _Sizes(*numbers), self.layout.block.columns
        with builder.loop(0, own.depth, CHUNK) as chunk, builder.loop(own.first_panel, own.stop_panel) as panel:
            source, target = self._corners(own, panel)
            with builder.loop(chunk, (chunk + CHUNK).min(own.depth)) as row:
                packed.store(target + row * width, matrix.load(source + row * own.stride, width))

    def _squares(self, builder: Builder, memories: list[Memory], numbers: list[Value]) -> None:
        (matrix, packed), own, width = memories, _Sizes(*numbers), self.layout.block.columns
        side = min(CHUNK, self.layout.block.lanes)
        with builder.loop(own.first_panel, own.stop_panel) as panel, builder.loop(0, width, side) as strip:
            source, target = self._corners(own, panel)
            with builder.loop(0, own.depth, side) as row:
                inside = builder.constant(list(range(side)), S32) < (own.depth - row).min(side).to(S32)
                lines = [matrix.load(source + (strip + n) * own.stride + row, side, inside) for n in range(side)]
                for n, line in enumerate(shuffles.transposed(lines)):
                    packed.store(target + (row + n) * width + strip, line)

    def _corners(self, own: _Sizes, panel: Value) -> tuple[Value, Value]:
        """Where a panel starts in B, and in the packed array."""
        column = (panel * self.layout.block.columns).min(own.last_start)
        source = own.source + (column * own.stride if self.layout.transposes_b else column)
        return source, own.target + (panel - own.first_panel) * own.pitch
