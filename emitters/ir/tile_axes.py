"""The axes along which several stages can be tiled together.

Along a tile axis, a consumer's tile needs just the producer's tile at the same offset and of the same size.
Along every other dimension a tile holds the whole extent.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from emitters.ir.fusion import Stage
from emitters.ir.statement import stage_loads
from hlo.ir import Instruction
from indexing.reads import identity_index

TileAxis = Mapping[Stage, int]  # the dimension of each stage's results that runs along the axis


def own_axes(stage: Stage) -> list[TileAxis]:
    return [{stage: d} for d, size in enumerate(stage.hero.dims) if size > 1]


def extent(axis: TileAxis) -> int:
    stage, dimension = next(iter(axis.items()))
    return stage.hero.dims[dimension]


def joined_axes(
    first: Sequence[TileAxis], second: Sequence[TileAxis], links: Iterable[tuple[Stage, Instruction, Stage]]
) -> list[TileAxis]:
    """The axes of two sets of stages together. Each link is a producer, its result, and a consumer in the other set."""
    axes = [{**a, **b} for a in first for b in second if extent(a) == extent(b)]
    for source, value, consumer in links:
        point = identity_index(consumer.hero.dims)
        for array, index in stage_loads(consumer):
            if array is value:
                axes = [axis for axis in axes if index[axis[source]] is point[axis[consumer]]]
    distinct: list[TileAxis] = []
    for axis in axes:  # a diagonal offers two axes on one dimension
        if not any(other[stage] == dimension for other in distinct for stage, dimension in axis.items()):
            distinct.append(axis)
    return distinct


def tile_axes(stages: Sequence[Stage]) -> list[TileAxis]:
    """The axes that all of `stages` share, from the outermost of the last stage in."""
    makers = {result: stage for stage in stages for result in stage.results}
    links = [(makers[value], value, stage) for stage in stages for value in stage.inputs if value in makers]
    joined, axes = {stages[-1]}, own_axes(stages[-1])
    while len(joined) < len(stages):
        crossing = [link for link in links if (link[0] in joined) != (link[2] in joined)]
        if not crossing:
            return []
        stage = crossing[0][2] if crossing[0][0] in joined else crossing[0][0]
        axes = joined_axes(axes, own_axes(stage), [link for link in crossing if stage in (link[0], link[2])])
        joined.add(stage)
    return axes
