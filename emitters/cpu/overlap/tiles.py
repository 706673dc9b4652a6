"""The tiles of a nest or a chain, and the loads and stores of each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from emitters.cpu.chain import Chain
from emitters.cpu.nest.nest import Nest
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion
from emitters.ir.windows import Access, Span, tile_number
from emitters.stages import stage_loads
from hlo.ir import Instruction
from indexing.expr import ZERO, Index, Variable, substitute, variables_of
from indexing.reads import delinearize, identity_index, offset_in

_LEAST_WEIGHT = 0.5  # an array that fewer of the points read is left to the hardware


def with_tiles(nest: Nest, wanted: int) -> Nest:
    """The nest with at least about `wanted` work groups, each of which is a tile."""
    axes = list(nest.axes)
    loops = [number for number, axis in enumerate(axes) if not axis.reduced and not axis.unrolled]
    for number in loops:
        factor = wanted // math.prod(axis.blocks for axis in axes)
        if factor < 2:
            break
        axis = axes[number]
        most = max(1, (axis.block or axis.steps) // factor)
        even = (block for block in range(most, max(most // 2, most - 64), -1) if axis.steps % block == 0)
        axes[number] = replace(axis, block=next(even, most))
    return replace(nest, axes=tuple(axes))


def nest_accesses(nest: Nest, fusion: Fusion) -> list[Access]:
    blocks = delinearize(tile_number(nest.groups), [axis.blocks for axis in nest.axes])
    spans = {}
    for axis, block in zip(nest.axes, blocks, strict=True):
        extent = min(axis.block * axis.tile, axis.size) or axis.size
        spans[axis.variable] = Span(block * extent, extent, axis.size)
    own = {value for write in nest.writes for value in (write.value, *write.targets)}
    stored = {*fusion.inputs, *(result for result in fusion.results if result not in own)}
    loads = trace([each for write in nest.writes for each in write.evaluations], stored).loads
    rare = {array for (array, _), weight in loads.items() if weight < _LEAST_WEIGHT}
    stored -= rare
    reads = [access_of(fusion, array, index, spans, False) for array, index in loads if array in stored]
    return reads + [access_of(fusion, target, w.at, spans, True) for w in nest.writes for target in w.targets]


def chain_accesses(chain: Chain, fusion: Fusion) -> Iterator[Access]:
    """Of the inputs and outputs. The values between the stages are in scratch already."""
    numbers = delinearize(tile_number(math.prod(chain.counts)), chain.counts)
    positions = {v.atom: n for v, n in zip(chain.positions, numbers, strict=True) if isinstance(v.atom, Variable)}
    stores: dict[Instruction, Access] = {}
    for stage, tile in zip(fusion.stages, chain.tiles, strict=True):
        point = identity_index(stage.hero.dims)
        sides = zip(point, substitute(tile.origin, positions), tile.dims, stage.hero.dims, strict=True)
        spans = {e.atom: Span(*side) for e, *side in sides if isinstance(e.atom, Variable)}  # type: ignore[arg-type]
        for array, index in stage_loads(stage):
            ranges = {v: Span(ZERO, v.high + 1, v.high + 1) for v in variables_of(index)}
            if array in fusion.inputs:
                yield access_of(fusion, array, index, ranges | spans, False)
            elif array in stores and not _inside(index, array.dims):  # an output is read back within its own tile
                stores[array] = stores[array]._replace(certain=False)
        stores |= {r: access_of(fusion, r, point, spans, True) for r in stage.results if r in fusion.outputs}
    yield from stores.values()


def access_of(
    fusion: Fusion, array: Instruction, index: Index, spans: Mapping[Variable, Span], written: bool
) -> Access:
    shape = fusion.stored_shape(array)
    return Access(array, shape, offset_in(shape, index), spans, written, _inside(index, shape.dims))


def _inside(index: Index, dims: Sequence[int]) -> bool:
    return all(expr.low >= 0 and expr.high < size for expr, size in zip(index, dims, strict=True))
