"""Several stages as one kernel: each work group takes one tile through all of them while it is in the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from emitters.cpu.nest.schedule import plan_nest
from emitters.cpu.overlap.schedule import overlapped, with_tile_size
from emitters.cpu.tile_sizes import least_tile, scratch_limit, tile_bytes, tile_sizes
from emitters.ir.backend import Backend
from emitters.ir.building import groups
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import Refusal
from emitters.ir.reductions import fold_length
from emitters.ir.schedule import Allocate, Schedule, Storage, Where
from emitters.ir.statement import statement_of
from emitters.ir.target import Target
from emitters.ir.tile_axes import TileAxis, extent
from hlo.shape import Shape
from indexing.expr import ZERO
from indexing.reads import identity_index

_T = TypeVar("_T")
_SERIAL_WORK = 16384  # elements below which a kernel has no use for threads
_ENOUGH_TILES, _MANY_TILES = 4, 512  # for two cores, and for many with several rows in a tile
_PARTIAL_SHARE = 1024  # a stage with this much less work than another only gathers that one's partial results


def chain_pays(stages: Sequence[Stage], axes: Sequence[TileAxis], target: Target) -> bool:
    results = [result for stage in stages for result in stage.results]
    least = [least_tile(axis) for axis in axes]
    if tile_bytes(results, axes, least) > scratch_limit(target):
        return False
    volumes = [stage.hero.shape.size * fold_length(stage.hero) for stage in stages]
    if sum(volumes) <= _SERIAL_WORK:
        return True
    rows = math.prod(extent(axis) for axis, size in zip(axes, least, strict=True) if size == 1)
    if rows < _ENOUGH_TILES and 2 * volumes[-1] < max(volumes):
        return False  # strips of columns read memory badly, and this would save only a small array
    if rows < _MANY_TILES and fold_length(stages[-1].hero) > 1 and _PARTIAL_SHARE * volumes[-1] < max(volumes):
        return False  # partial results and their sum: one tile would undo the split
    return math.prod(map(extent, axes)) >= _ENOUGH_TILES * math.prod(least)


def plan_chain(fusion: Fusion, axes: Sequence[TileAxis], backend: Backend) -> Schedule | Refusal:
    """The last tile along one axis may be ragged, and then has loops of its own."""
    backend = with_tile_size(fusion, backend)
    inner = {result: stage for stage in fusion.stages for result in stage.results if result not in fusion.outputs}
    sizes = tile_sizes(fusion, axes, backend)
    if tile_bytes(inner, axes, sizes) > scratch_limit(backend.config.target):
        largest = max(inner, key=lambda value: value.shape.bytes)
        return Refusal(f"no tile of {largest.name} that its consumers need fits in the cache")
    tiles = identity_index([-(-extent(axis) // size) for axis, size in zip(axes, sizes, strict=True)], "tile")

    def along(stage: Stage, values: Sequence[_T], others: Sequence[_T]) -> tuple[_T, ...]:
        given = {axis[stage]: value for axis, value in zip(axes, values, strict=True)}
        return tuple(given.get(d, other) for d, other in enumerate(others))

    starts = [tile * size for tile, size in zip(tiles, sizes, strict=True)]
    origins = {stage: along(stage, starts, [ZERO] * stage.hero.shape.rank) for stage in fusion.stages}
    shapes = {value: fusion.stored_shape(value) for value in (*fusion.inputs, *fusion.results)}
    shapes |= {r: Shape(r.dtype, along(stage, sizes, r.dims), shapes[r].layout) for r, stage in inner.items()}

    def stages(dims: Sequence[int]) -> Schedule:
        parts = ((statement_of(s), (origins[s], along(s, dims, s.hero.dims))) for s in fusion.stages)
        nests = (plan_nest(each, lambda v: shapes.get(v, v.shape), backend, True, part) for each, part in parts)
        return tuple(node for nest in nests if nest for node in nest.in_order())

    body = stages(sizes)
    for number, (axis, tile) in enumerate(zip(axes, tiles, strict=True)):
        if rest := extent(axis) % sizes[number]:
            ragged, (own,) = stages([*sizes[:number], rest, *sizes[number + 1 :]]), tile.variables
            body = Where(own, tile, range(own.high), body), Where(own, tile, range(own.high, own.high + 1), ragged)
    for result, stage in reversed(inner.items()):
        body = (Allocate(result, Storage.SCRATCH, shapes[result], body, origins[stage]),)
    schedule = groups(tiles, *body)
    return overlapped(schedule, fusion, backend) or schedule
