"""Emitting a tile's transfers around its computation.

A staged tile is single-buffered here: subview, alloc, copy, compute, copy back. The passes make it overlap. While it
is computed, each staged array's buffer is replaced by one that reaches into the copy, at the array's own indices.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from emitters.ir.target import CACHE_LINE
from emitters.ir.windows import SLACK, Extent, Transfers, Window, tile_number
from emitters.values.buffer import Buffer
from emitters.values.builder import Value, marks
from emitters.values.builder.memory import Memory, memref_type
from emitters.values.builder.views import prefetch_tile, reinterpreted, subview
from emitters.values.kernel import KernelBuilder
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Expr, Index, constant
from indexing.reads import offset_in


@contextmanager
def transferring(
    kernel: KernelBuilder, transfers: Transfers, tile: Expr, buffers: dict[Instruction, Buffer]
) -> Iterator[dict[Instruction, Buffer]]:
    """The buffers that this gives serve `tile`. A staged tile must be the body of the loop over tiles."""
    builder, windows = kernel.builder, transfers.windows
    kernel.stored = buffers  # where a window starts may be data
    if not transfers.staged:
        following = {tile_number(transfers.tiles).atom: kernel.indices.clamped(tile + 1, 0, transfers.tiles - 1)}
        for w in windows:
            first = kernel.indices.value(w.first.substitute(following)).raw
            prefetch_tile(builder, buffers[w.array].memory.raw, first, w.rows.length, w.run.length, w.stride)
        yield buffers
        return
    copies = [_Copy(kernel, window, buffers[window.array], tile, transfers.tiles) for window in windows]
    copies[0].scratch.owner.operation.parent.attributes[marks.TILE_LOOP] = ir.UnitAttr.get()
    for copy in copies:
        if not copy.window.written:
            builder.op("memref.copy", [copy.far, copy.near])
    yield buffers | {copy.window.array: copy.buffer for copy in copies}
    for copy in copies:
        if copy.window.written:
            builder.op("memref.copy", [copy.near, copy.far])
    for copy in copies:
        builder.op("memref.dealloc", [copy.scratch])


@frozen(eq=False)
class _Shifted(Memory):
    """Memory whose first element has the offset `shift`."""

    shift: Value

    def _at(self, offset: Value | int) -> ir.Value:
        return (self.builder.index(offset) - self.shift).raw


@frozen(eq=False)
class _StagedBuffer(Buffer):
    """A flat array that is `whole` with its rows moved from `stride` to `pitch` elements apart."""

    whole: Shape | None = None
    stride: int = 0
    pitch: int = 0

    def _local(self, index: Index) -> Index:
        assert self.whole is not None
        offset = offset_in(self.whole, index)
        return (offset // self.stride * self.pitch + offset % self.stride if self.stride else offset,)


class _Copy:
    """One window of one tile: the view `far` of the array, and the view `near` of its copy in `scratch`."""

    def __init__(self, kernel: KernelBuilder, window: Window, array: Buffer, tile: Expr, tiles: int) -> None:
        self.kernel, self.window, builder = kernel, window, kernel.builder
        (top, rows), (left, run) = (self._place(side, tile, tiles) for side in (window.rows, window.run))
        dtype, stride, pitch = window.shape.dtype, window.stride, window.run.length
        height = -(-array.memory.size // stride) if stride else 1
        self.far = self._view(array.memory.raw, 0, (height, stride), (top, left), (rows, run))
        attributes = {
            "alignment": builder.attribute(f"{CACHE_LINE} : i64"),
            "operandSegmentSizes": builder.attribute("array<i32: 0, 0>"),
        }
        self.scratch = builder.op("memref.alloc", [], [memref_type(dtype, window.size + 2 * SLACK)], attributes).result
        self.near = self._view(self.scratch, SLACK, (window.rows.length, pitch), (ZERO, ZERO), (rows, run))
        size = (height - 1) * pitch + stride if stride else array.memory.size
        memory = _Shifted(builder, self.scratch, dtype, size, kernel.indices.value(top * pitch + left - SLACK))
        self.buffer = _StagedBuffer(kernel.indices, memory, Shape(dtype, (size,)), (), window.shape, stride, pitch)

    def _place(self, side: Extent, tile: Expr, tiles: int) -> tuple[Expr, Expr]:
        """Where the side starts in this tile, and its length, which is less in a ragged one."""
        first, length = side.base, constant(1 + side.spread)
        for scale, span in side.terms:
            start = span.start.substitute({tile_number(tiles).atom: tile})
            ragged = span.size % span.extent
            last = self.kernel.indices.clamped(span.size - 1 - start, 0, span.extent - 1) if ragged else span.extent - 1
            first, length = first + (start + last if scale < 0 else start) * scale, length + last * abs(scale)
        return first, length

    def _view(self, flat: ir.Value, skip: int, dims: tuple[int, int], starts: Index, sizes: Index) -> ir.Value:
        """A part of the rows of `dims` that begin `skip` elements into `flat`."""
        if not self.window.stride:
            return self._subview(flat, [starts[1] + skip], sizes[1:], [1], 0)
        strides = [dims[1], 1]
        source = reinterpreted(self.kernel.builder, flat, skip, dims, strides)
        return self._subview(source, starts, sizes, strides, skip)

    def _subview(
        self, source: ir.Value, starts: Sequence[Expr], sizes: Sequence[Expr], strides: list[int], skip: int
    ) -> ir.Value:
        def mixed(exprs: Sequence[Expr]) -> list[int | ir.Value]:
            return [e.offset if e.is_constant else self.kernel.indices.value(e).raw for e in exprs]

        static = all(start.is_constant for start in starts)
        offset = skip + sum(e.offset * s for e, s in zip(starts, strides, strict=True)) if static else None
        return subview(self.kernel.builder, source, mixed(starts), mixed(sizes), strides, offset)
