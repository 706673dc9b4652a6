"""Work dimensions: how a kernel's iteration space is dealt out."""

from __future__ import annotations

import math

from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.shape import Shape
from indexing.expr import ZERO, Constraint
from indexing.map import IndexingMap
from indexing.reads import delinearize, identity_index


@frozen
class WorkDimensions:
    """`groups` run side by side. Each runs up to `items` work items, and each item covers one `tile` of elements."""

    groups: int = 1
    items: int = 1
    tile: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.groups} groups x {self.items} items x tile [{', '.join(map(str, self.tile))}]"


def work_dimensions(shape: Shape, groups: int = 1, tile_elements: int = 1) -> WorkDimensions:
    """Deal `shape` out to at most `groups` groups, in tiles of at most `tile_elements` that are contiguous in memory.

    A tile takes whole dimensions from minor to major while they fit, and then a part of the next.
    """
    if groups < 1 or tile_elements < 1:
        raise FusionError(f"work needs at least one group and one element a tile, not {groups} and {tile_elements}")
    tile, room = [1] * shape.rank, tile_elements
    for d in shape.minor_to_major:
        tile[d] = max(min(shape.dims[d], room), 1)
        room //= tile[d]
    tiles = math.prod(_tile_counts(shape, tuple(tile)))
    items = -(-tiles // groups)
    return WorkDimensions(-(-tiles // items) if tiles else 1, items, tuple(tile))


def work_to_element(shape: Shape, work: WorkDimensions) -> IndexingMap:
    """`(group, item)[place in the tile] -> element`. Each group takes a run of tiles in memory order."""
    tile = work.tile or (1,) * shape.rank
    if len(tile) != shape.rank:
        raise FusionError(f"the tile of {work} does not have the rank of {shape}")
    group, item = identity_index((work.groups, work.items))
    number, counts, order = group * work.items + item, _tile_counts(shape, tile), shape.minor_to_major[::-1]
    element = [ZERO] * shape.rank
    inside = identity_index(tile, "s")
    for d, coordinate in zip(order, delinearize(number, [counts[d] for d in order]), strict=True):
        element[d] = coordinate * tile[d] + inside[d]
    constraints = [Constraint(expr, 0, size - 1) for expr, size in zip(element, shape.dims, strict=True)]
    constraints.append(Constraint(number, 0, math.prod(counts) - 1))
    return IndexingMap.of((work.groups, work.items), tuple(element), tile, constraints)


def _tile_counts(shape: Shape, tile: tuple[int, ...]) -> list[int]:
    return [-(-size // step) for size, step in zip(shape.dims, tile, strict=True)]
