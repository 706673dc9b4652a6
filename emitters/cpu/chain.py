"""Several stages as one kernel: each work group takes one tile through all of them while it is in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from emitters.cpu.nest import Nest, emit_nest
from emitters.cpu.overlap.staging import transferring
from emitters.cpu.tile_sizes import tile_sizes
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config, Variant
from emitters.ir.tile_axes import TileAxis, extent, scratch_limit, tile_axes, tile_bytes
from emitters.ir.windows import Transfers
from emitters.stages import argument_numbers, plan_stage, stage_loads
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Expr, Index, Variable, substitute
from indexing.reads import delinearize, identity_index
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class Tile:
    """One stage's part of a work group's tile."""

    origin: Index
    dims: tuple[int, ...]
    nest: Nest


@dataclass(frozen=True)
class Chain:
    """`counts` tiles along each tile axis, numbered by `positions`. The last along one axis may be `ragged`."""

    counts: tuple[int, ...]
    positions: Index
    tiles: tuple[Tile, ...]
    ragged: tuple[int, tuple[Tile, ...]] | None
    transfers: Transfers | None = None


def plan_chain(fusion: Fusion, hero: Instruction, config: Config) -> KernelPlan | Refusal:
    if scan := next((stage.hero for stage in fusion.stages if stage.hero.kind == "hero"), None):
        return Refusal(f"{scan.name} carries a value from one tile to the next")
    axes = tile_axes(fusion.stages)
    inner = [result for result in fusion.results if result not in fusion.outputs]
    sizes = tile_sizes(fusion, axes, config)
    scratch = tile_bytes(inner, axes, sizes)
    if scratch > scratch_limit(config.target):
        largest = max(inner, key=lambda value: value.shape.bytes)
        return Refusal(f"no tile of {largest.name} that its consumers need fits in the cache")

    counts = tuple(-(-extent(axis) // size) for axis, size in zip(axes, sizes, strict=True))
    positions = identity_index(counts, "t")
    serial = replace(config, variant=min(config.variant, Variant.VECTOR))

    def tiles(dims: Sequence[int]) -> tuple[Tile, ...]:
        origins = [position * size for position, size in zip(positions, sizes, strict=True)]
        return _plan_tiles(fusion, axes, origins, sizes, dims, serial)

    ragged = None
    for number, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        if rest := extent(axis) % size:
            ragged = (number, tiles([*sizes[:number], rest, *sizes[number + 1 :]]))
    chain = Chain(counts, positions, tiles(sizes), ragged)
    last = chain.tiles[-1]
    work = WorkDimensions(math.prod(counts), last.nest.work.items, last.dims)
    may_alias = argument_numbers(fusion, tuple(_overwritable(fusion, axes, [chain.tiles, *(ragged or ())[1:]])))
    return KernelPlan(fusion, hero, work, chain, may_alias=may_alias, scratch_bytes=scratch)


def _overwritable(
    fusion: Fusion, axes: Sequence[TileAxis], cases: Sequence[Sequence[Tile]]
) -> Iterator[tuple[Instruction, Instruction]]:
    """The (output, input) pairs where a work group reads only the tile of the input that it writes, and not later."""
    reads = [(n, *load) for n, stage in enumerate(fusion.stages) for load in stage_loads(stage)]
    for number, writer in enumerate(fusion.stages):
        for pair in itertools.product((r for r in writer.results if r in fusion.outputs), fusion.inputs):
            if fusion.stored_shape(pair[0]) != fusion.stored_shape(pair[1]):
                continue
            own = [(n, fusion.stages[n], index) for n, array, index in reads if array is pair[1]]
            in_tile = all(
                index[axis[writer]] is identity_index(stage.hero.dims)[axis[stage]]
                for _, stage, index in own
                for axis in axes
            )
            in_step = all(pair in tiles[number].nest.overwritable for tiles in cases)
            if in_tile and all(n < number or (n == number and in_step) for n, _, _ in own):
                yield pair


def emit_chain(plan: KernelPlan, kernel: KernelBuilder) -> None:
    chain: Chain = plan.schedule
    fusion = plan.fusion
    with (
        kernel.work_groups(plan.work.groups, sum(tile.nest.cycles for tile in chain.tiles)) as group,
        transferring(kernel, chain.transfers, group, kernel.outputs) as outputs,
    ):
        inputs, buffers = dict(kernel.stored), dict(outputs)
        for stage, tile in zip(fusion.stages, chain.tiles, strict=True):
            buffers.update(
                (r, kernel.scratch(_tile_shape(fusion, r, tile.dims))) for r in stage.results if r not in buffers
            )
        position = list(delinearize(group, chain.counts))
        cases: list[tuple[tuple[Tile, ...], range | None]] = [(chain.tiles, None)]
        if chain.ragged:
            number, tiles = chain.ragged
            last = chain.counts[number] - 1
            cases = [(chain.tiles, range(last)), (tiles, range(last, last + 1))]
            along = position[number]
        for tiles, within in cases:
            with nullcontext(None) if within is None else kernel.loop(along, along + 1, within) as narrowed:
                if narrowed is not None:
                    position[number] = narrowed
                outer = {
                    v.atom: p for v, p in zip(chain.positions, position, strict=True) if isinstance(v.atom, Variable)
                }
                kernel.stored = dict(inputs)
                for stage, tile in zip(fusion.stages, tiles, strict=True):
                    for result in stage.results:
                        if result not in kernel.outputs:
                            buffers[result] = replace(buffers[result], origin=substitute(tile.origin, outer))
                    emit_nest(kernel, tile.nest, buffers, outer)
                    kernel.stored.update((result, buffers[result]) for result in stage.results)


def _tile_shape(fusion: Fusion, value: Instruction, dims: tuple[int, ...]) -> Shape:
    return Shape(value.dtype, dims, fusion.stored_shape(value).layout)


def _plan_tiles(
    fusion: Fusion,
    axes: Sequence[TileAxis],
    origins: Sequence[Expr],
    sizes: Sequence[int],
    dims: Sequence[int],
    config: Config,
) -> tuple[Tile, ...]:
    """Tiles of `dims`, in scratch that is shaped for `sizes`."""

    def along(stage: Stage, values: Sequence, others: Sequence) -> tuple:  # type: ignore[type-arg]
        given = {axis[stage]: value for axis, value in zip(axes, values, strict=True)}
        return tuple(given.get(d, other) for d, other in enumerate(others))

    shapes = {value: fusion.stored_shape(value) for value in (*fusion.inputs, *fusion.outputs)}
    for stage in fusion.stages:
        for result in stage.results:
            shapes.setdefault(result, _tile_shape(fusion, result, along(stage, sizes, result.dims)))
    tiles = []
    for stage in fusion.stages:
        origin, extents = along(stage, origins, [ZERO] * stage.hero.shape.rank), along(stage, dims, stage.hero.dims)
        nest = plan_stage(stage, lambda value: shapes.get(value, value.shape), config, True, origin, extents)
        tiles.append(Tile(origin, extents, nest))
    return tuple(tiles)
