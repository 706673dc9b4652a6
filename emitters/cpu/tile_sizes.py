"""Choosing tile sizes: the largest whose working set stays in the cache. The thread count plays no part."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from emitters.ir.backend import Backend
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.target import Target
from emitters.ir.tile_axes import TileAxis, extent
from emitters.model.work import bytes_read
from hlo.ir import Instruction
from indexing.tiles import TileAnalysis, analyze_tiles

_MOST_SCRATCH_BYTES = 256 << 10
_LEAST_MINOR_TILE = 16  # a tile is at least a cache line of f32 wide
_ROWS = 8  # a tile holds at least this many rows where they fit, so that work on one value for each row has vectors
_WIDE_STRIP = 64  # columns; a narrower strip wastes the lines that the prefetchers bring in
_ENOUGH_TILES = 8
_SMALL_BYTES = 64 << 10  # a fusion that touches less is one tile


def least_tile(axis: TileAxis) -> int:
    """Along an axis that is minor in a stage of some size, a tile must be wide enough for vectors."""
    largest = max(stage.hero.shape.size for stage in axis)
    for stage, dimension in axis.items():
        dims = stage.hero.dims
        if math.prod(dims[dimension + 1 :]) < _LEAST_MINOR_TILE and extent(axis) < math.prod(dims) == largest:
            return min(extent(axis), _LEAST_MINOR_TILE)
    return 1


def _has_columns(axis: TileAxis) -> bool:
    """Whether the axis is minor in what some stage reduces."""
    reductions = ((stage.hero, d) for stage, d in axis.items() if stage.hero.opcode == "reduce")
    return any(d == op.shape.rank - 1 and op.operands[0].shape.rank - 1 not in op["dimensions"] for op, d in reductions)


def tile_bytes(values: Iterable[Instruction], axes: Sequence[TileAxis], sizes: Sequence[int]) -> int:
    """The bytes of `values` in one tile of `sizes`."""
    return sum(value.shape.bytes for value in values) * math.prod(sizes) // math.prod(map(extent, axes))


def scratch_limit(target: Target) -> int:
    return min(_MOST_SCRATCH_BYTES, target.l2_bytes // 2)


class WorkingSet:
    """The bytes that one tile touches, from the symbolic tiles of each stage.

    An input that every tile reads whole, such as a vector of weights, is left out: no tile size changes it.
    """

    def __init__(self, fusion: Fusion, axes: Sequence[TileAxis]) -> None:
        self.fusion, self.axes = fusion, axes
        self._analyses: list[tuple[Stage, TileAnalysis]] = []
        self._readers: dict[Instruction, list[tuple[Stage, TileAnalysis, Instruction]]] = {}
        self._scattered: dict[Instruction, None] = {}  # inputs that are not read in tiles, as by a gather
        whole = math.prod(map(extent, axes))
        for stage in fusion.stages:
            large = [value for value in stage.inputs if value in fusion.inputs and value.shape.size >= 2 * whole]
            if not large:
                continue
            computation = Fusion(fusion.name, (stage,), stage.results).as_computation()
            analysis = analyze_tiles(computation)
            for value in large:
                parameter = computation.parameters[stage.inputs.index(value)]
                if not isinstance(analysis, TileAnalysis) or parameter not in analysis.tiles:
                    self._scattered[value] = None
                elif analysis.bytes(parameter, self._root_tile(stage, [1] * len(axes))) < value.shape.bytes:
                    self._readers.setdefault(value, []).append((stage, analysis, parameter))
            if isinstance(analysis, TileAnalysis):
                self._analyses.append((stage, analysis))

    def bytes(self, sizes: Sequence[int]) -> int:
        total = tile_bytes(
            [*self.fusion.results, *(v for v in self._scattered if v not in self._readers)], self.axes, sizes
        )
        for readers in self._readers.values():
            total += max(
                analysis.bytes(parameter, self._root_tile(stage, sizes)) for stage, analysis, parameter in readers
            )
        return total

    def admits(self, sizes: Sequence[int]) -> bool:
        """Whether tiles of `sizes` pass whole through every reshape, so that their loops need no division."""
        return all(analysis.admits(self._root_tile(stage, sizes)) for stage, analysis in self._analyses)

    def _root_tile(self, stage: Stage, sizes: Sequence[int]) -> list[int]:
        given = {axis[stage]: size for axis, size in zip(self.axes, sizes, strict=True)}
        return [given.get(d, size) for d, size in enumerate(stage.hero.dims)]


def tile_sizes(fusion: Fusion, axes: Sequence[TileAxis], backend: Backend) -> list[int]:
    """Shrink the axes from the outermost in. At most one of them is left with a ragged last tile."""
    sizes = [extent(axis) for axis in axes]
    read = sum(bytes_read(value, fusion.instructions) for value in fusion.inputs)
    if read + sum(value.shape.bytes for value in fusion.results) <= _SMALL_BYTES:
        return sizes
    working_set, target = WorkingSet(fusion, axes), backend.config.target
    near = backend.tuning.tile_bytes or target.l1_bytes
    far = backend.tuning.tile_bytes or scratch_limit(target)
    inner = [result for result in fusion.results if result not in fusion.outputs]
    most_points = max(1, math.prod(sizes) // _ENOUGH_TILES)

    def fits(sizes: Sequence[int], minor: bool) -> bool:
        # Cutting rows short hurts the prefetchers more than the L2 cache does.
        limit = far if minor or math.prod(sizes) <= _ROWS else near
        return math.prod(sizes) <= most_points and working_set.bytes(sizes) <= limit

    def resized(number: int, size: int) -> list[int]:
        return [*sizes[:number], size, *sizes[number + 1 :]]

    for number, axis in enumerate(axes):
        least = max(least_tile(axis), min(sizes[number], _LEAST_MINOR_TILE) if _has_columns(axis) else 1)
        wide = resized(number, min(sizes[number], _WIDE_STRIP))
        if least > 1 and math.prod(wide) <= 2 * most_points and tile_bytes(inner, axes, wide) <= scratch_limit(target):
            least = wide[number]
        low, high = least, sizes[number]
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if fits(resized(number, middle), least > 1) else (low, middle - 1)
        choices = _near_divisors(extent(axis), low, least)
        sizes[number] = next((size for size in choices if working_set.admits(resized(number, size))), choices[0])
        if extent(axis) % sizes[number] or fits(sizes, least > 1):
            break
    return sizes


def _near_divisors(total: int, most: int, least: int) -> list[int]:
    """Tile sizes of at most `most`, best first: those that divide `total` and fill vectors lead."""
    if most >= total:
        return [total]
    dividing = [size for size in range(most, max(least - 1, most // 3), -1) if total % size == 0]
    full = [size for size in dividing if size % _ROWS == 0]
    return [*full, *(dividing if most < 2 * _ROWS else []), most // _ROWS * _ROWS or most]
