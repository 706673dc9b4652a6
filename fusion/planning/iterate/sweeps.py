"""Coupled loops that sum over the rows of a table on every trip, as gradient descent and EM do.

A trip becomes one sweep: each tile of rows goes from the table to its partial sums while it is in the L1 cache, and
threads meet once. A table of short rows is rearranged before the loop, so that vectors run across its rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from emitters.ir.reductions import fold_length
from emitters.ir.target import Config, Target
from emitters.model.machines import machine_of
from emitters.model.work import likely_cycles, trips_of
from emitters.values.monoid import Monoid, identity
from fusion.planning.iterate.fields import field_count
from fusion.planning.iterate.forms import TileLayout, as_sum, minor, tile_shape
from fusion.planning.iterate.regions import Region
from fusion.planning.iterate.shrink import Building, RegionFrame, Tiling
from fusion.planning.iterate.stacks import allocate, with_invariants
from fusion.planning.iterate.trips import parallel_loop
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite, substituted
from hlo.shape import Shape

# Fitted to regressions and mixtures of several shapes on a Zen 5.
_LEAST_TRIPS = 8  # that repay the rearranging
_LEAST_ROWS = 256
_SHORT_ROW = 4  # vectors
_MOST_COLUMNS = 16  # of the other factor of a product; more of them are worth a nanokernel
_LONGEST_TILE, _SHORTEST_TILE, _FEW_TILES = 1024, 16, 8
_MOST_COPIED_BYTES = 256 << 20  # a larger table is not doubled in memory


def with_sweep(loop: Instruction, config: Config, parallel: bool) -> tuple[Instruction, str] | None:
    """The loop, which may have more carries behind, and its form in words."""
    body = loop["body"]
    invariants = [p for p, root in zip(body.parameters, body.roots, strict=True) if p is root]
    table = max((p for p in invariants if p.shape.rank > 1), key=lambda p: p.shape.bytes, default=None)
    if table is None or not table.shape.size or trips_of(loop) < _LEAST_TRIPS:
        return None
    axis = table.dims.index(max(table.dims))
    if not (tiling := _tiling(table, axis, config)):
        return None

    def thin(op: Instruction) -> Instruction | None:
        if op.opcode != "dot" or all(tiling.extent not in operand.dims for operand in op.operands):
            return None
        most = table.shape.size * (_MOST_COLUMNS if tiling.most_fields else 1)
        return as_sum(op) if op.shape.size * fold_length(op) <= most else None

    body = rewrite(body, thin)
    region = Region(body, tiling, {table: axis})
    for op in body.instructions:
        region.offer(op)
    del region.axes[table]
    region.take_producers(())
    folds = [op for op in body.instructions if _is_fold(op, region.axes)]
    outputs = region.outputs(folds)
    readers = [op for op in region.axes if op.kind == "reduction"]
    if not folds or not (readers or tiling.most_fields) or any(field_count(*each) > 1 for each in outputs.items()):
        return None
    if sum(fold.shape.bytes for fold in folds) * tiling.count * _FEW_TILES > table.shape.bytes:
        return None

    frame = _SweepFrame(region, invariants)
    results = frame.run(loop, folds, outputs, config.target if parallel else None)
    operands = dict(zip(body.parameters, loop.operands, strict=True))
    blocked = {new: _blocked(operands[old], d, tiling) for (old, d), new in frame.blocked.items()}
    across = ", with vectors across the rows" if tiling.most_fields else ""
    form = f"each trip is one sweep of {tiling.count} tiles of {tiling.tile} rows{across}"
    return with_invariants(loop, substituted(body, results), blocked), form


def _tiling(table: Instruction, axis: int, config: Config) -> Tiling | None:
    target, extent = config.target, table.dims[axis]
    row, lanes = table.shape.bytes // extent, target.vector_bytes // 4
    in_lanes = row <= _SHORT_ROW * target.vector_bytes and table.shape.bytes <= _MOST_COPIED_BYTES
    if extent < _LEAST_ROWS or (axis and not in_lanes):
        return None
    unit = 4 * lanes if in_lanes else _SHORTEST_TILE
    most = max(unit, min(target.l1_bytes * 3 // 4 // row, _LONGEST_TILE, max(extent // _FEW_TILES, 4 * unit)))
    count = max(2, math.ceil(extent / most))
    return Tiling(extent, math.ceil(extent / count / lanes) * lanes, int(in_lanes), not config.strict_ieee)


def _is_fold(op: Instruction, axes: Mapping[Instruction, int | None]) -> bool:
    """Whether `op` reduces across the rows, in any order, from a value that the tiles need not know."""
    if op.opcode != "reduce" or len(op.shapes) > 1 or op.dtype.is_narrow_float:
        return False
    return axes.get(op.operands[0]) in op["dimensions"] and bool(Monoid.of(op).opcodes)


def _blocked(table: Instruction, axis: int, tiling: Tiling) -> Instruction:
    """The tiles one after another, each with its rows minor."""
    before, after, tile = table.dims[:axis], table.dims[axis + 1 :], tiling.tile
    whole = tiling.extent // tile * tile
    pieces = [(0, whole), *([(tiling.extent - tile, tiling.extent)] if whole < tiling.extent else [])]
    order = (axis, *range(axis), *range(axis + 2, table.shape.rank + 1), axis + 1)
    split = (
        ops.reshape(ops.slice_along(table, axis, a, b), (*before, (b - a) // tile, tile, *after)) for a, b in pieces
    )
    return ops.concatenate([ops.transpose(piece, order) for piece in split], 0)


class _SweepFrame(RegionFrame):
    """`blocked` gains a parameter of the coupled loop's body for each invariant that the tiles want rearranged."""

    def __init__(self, region: Region, invariants: list[Instruction]) -> None:
        self._counter = ops.parameter(0, Shape(S32), "tile")
        super().__init__(region.tiling, region.axes, {}, region.tiling.start_of(self._counter), {}, [])
        self._tables = set(invariants) if region.tiling.most_fields else set()
        self.blocked: dict[tuple[Instruction, int], Instruction] = {}

    def _is_table(self, op: Instruction, axis: int) -> bool:
        return op in self._tables and field_count(op, axis) > 1

    def _native(self, op: Instruction, axis: int) -> TileLayout | None:
        return TileLayout.LANES if self._is_table(op, axis) else super()._native(op, axis)

    def _sliced(self, op: Instruction, axis: int) -> Building:
        if not self._is_table(op, axis):
            return (yield from super()._sliced(op, axis))
        shape = tile_shape(op.shape, axis, self.tiling.tile, TileLayout.LANES)
        new = self.blocked[op, axis] = ops.parameter(-1, shape.with_dims((self.tiling.count, *shape.dims)), op.name)
        block = Instruction("dynamic_slice", shape.with_dims((1, *shape.dims)), [self.take(new), *self._row(shape)])
        return ops.reshape(block, shape.dims)

    def _row(self, shape: Shape) -> list[Instruction]:
        return [self._counter, *[ops.constant(0, S32)] * shape.rank]

    def _partial(self, fold: Instruction) -> Instruction:
        """The last tile starts early, and leaves out the rows of the tile before."""
        tiling, source = self.tiling, fold.operands[0]
        axis = self.axes[source]
        assert axis is not None
        order = list(minor(range(source.shape.rank), axis) if tiling.most_fields else range(source.shape.rank))
        terms = self.get(source, axis, tiling.layout)
        neutral = ops.constant(identity(Monoid.of(fold).opcodes[0], fold.dtype), fold.dtype)
        if tiling.is_ragged:
            own = ops.elementwise("multiply", self._counter, ops.constant(tiling.tile, S32))
            repeated = ops.broadcast(ops.elementwise("subtract", own, self.start()), terms.dims, ())
            new = ops.compare("GE", ops.iota(terms.shape.with_dtype(S32), order.index(axis)), repeated)
            terms = ops.elementwise("select", new, terms, ops.broadcast(neutral, terms.dims, ()))
        return fold.replace([terms, neutral], dimensions=tuple(sorted(map(order.index, fold["dimensions"]))))

    def run(
        self, loop: Instruction, folds: list[Instruction], outputs: Mapping[Instruction, int], target: Target | None
    ) -> dict[Instruction, Instruction]:
        """The folds and the outputs, from a loop over the tiles. With no target, that stays on one thread."""
        wholes, written = [], []
        for value in (*folds, *outputs):
            if value in outputs:
                shape, part, starts = value.shape, self.get(value, outputs[value]), self.starts(value, outputs[value])
            else:
                shape, starts = value.shape.with_dims((self.tiling.count, *value.dims)), self._row(value.shape)
                part = ops.reshape(self._partial(value), (1, *value.dims))
            wholes.append(ops.parameter(-1, shape, value.name))
            operands = [wholes[-1], part, *starts]
            written.append(Instruction("dynamic_update_slice", shape, operands, None, value.name, value.source))
        step = ops.elementwise("add", self._counter, ops.constant(1, S32))
        body = self.close("tile", [self._counter, *wholes], [step, *written], carried=True)
        operands, overlap = [*map(allocate, wholes), *self._captured], self.tiling.is_ragged and bool(outputs)
        tiles = parallel_loop(loop, body, operands, self.tiling.count, _cycles(body, target) if target else 0, overlap)
        results = dict(zip((*folds, *outputs), ops.results(tiles)[1:], strict=False))
        return results | {fold: fold.replace([results[fold], fold.operands[1]], dimensions=(0,)) for fold in folds}


def _cycles(tile: Computation, target: Target) -> float:
    read = sum(op.shape.bytes for op in tile.instructions if op.opcode == "dynamic_slice")
    return max(likely_cycles(tile.instructions, target), read / machine_of(target).streamed_bytes)
