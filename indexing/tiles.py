"""Symbolic tiles: the part of each instruction that one tile of a fusion's root reads.

The root's tile has sizes `t0, t1, ...` and begins at `o0, o1, ...`, which are multiples of those sizes. Every other
tile is written in the same variables, so one analysis serves all the tile sizes that its constraints admit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hlo.errors import FusionError, UnsupportedError
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction
from indexing.analysis import MAX_MAPS_PER_INSTRUCTION, propagate
from indexing.expr import (
    ZERO,
    Atom,
    Division,
    Expr,
    FloorDiv,
    Index,
    Mod,
    Variable,
    constant,
    linear_sum,
    runtime_value,
    variable,
    variable_atom,
)
from indexing.map import IndexingMap

# A value that is read through more tiles than this is cheaper to store than to recompute. An estimate.
MAX_TILES_PER_INSTRUCTION = MAX_MAPS_PER_INSTRUCTION // 4


class TileRefusal(NamedTuple):
    instruction: Instruction
    reason: str

    def __str__(self) -> str:
        return f"{self.instruction.name} ({self.instruction.opcode}): {self.reason}"


@frozen
class SymbolicTile:
    """Along each axis, `size` elements from `offset` on, `stride` apart. It may hang over the edges of its array."""

    offsets: Index
    sizes: Index
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return f"offsets {list(self.offsets)} sizes {list(self.sizes)} strides {list(self.strides)}"


@frozen
class Aligned:
    """An axis that a reshape splits into rows of `row`: a tile is whole rows, or an even part of one."""

    size: Expr
    row: int

    def holds(self, values: Mapping[Any, int]) -> bool:
        size = self.size.evaluate(values)
        return size % self.row == 0 or self.row % size == 0

    def __str__(self) -> str:
        return f"{self.size} divides or is a multiple of {self.row}"


@frozen
class Contiguous:
    """Axes that a reshape merges: a tile spans several rows only if it leaves no gap between them."""

    rows: Expr
    width: Expr
    row: int

    def holds(self, values: Mapping[Any, int]) -> bool:
        return self.rows.evaluate(values) == 1 or self.width.evaluate(values) >= self.row

    def __str__(self) -> str:
        return f"{self.rows} is 1 or {self.width} is at least {self.row}"


@frozen
class TileAnalysis:
    """The tiles of each instruction, which hold for the root tile sizes that meet all of `constraints`."""

    dims: tuple[int, ...]
    tiles: Mapping[Instruction, tuple[SymbolicTile, ...]]
    constraints: tuple[Aligned | Contiguous, ...]

    def admits(self, sizes: Sequence[int]) -> bool:
        """A size may be up to twice its dimension, so that it can be rounded up to a power of two."""
        values = self._values(sizes)
        in_bounds = all(atom.low <= value <= atom.high for atom, value in values.items())
        return in_bounds and all(constraint.holds(values) for constraint in self.constraints)

    def place(
        self, tile: SymbolicTile, offsets: Sequence[int], sizes: Sequence[int], runtime: Mapping[Any, int] | None = None
    ) -> tuple[range, ...]:
        """The positions of `tile` along each axis. `runtime` gives the `RuntimeValue`s in its offsets."""
        values = {**self._values(sizes), **(runtime or {})}
        values.update(zip((variable_atom(f"o{d}", 0, n - 1) for d, n in enumerate(self.dims)), offsets, strict=True))
        axes = zip(tile.offsets, tile.sizes, tile.strides, strict=True)
        return tuple(range(o := at.evaluate(values), o + n.evaluate(values) * step, step) for at, n, step in axes)

    def bytes(self, instruction: Instruction, sizes: Sequence[int]) -> int:
        """The memory that the tiles of `instruction` take."""
        values = self._values(sizes)
        elements = sum(
            math.prod(min(size.evaluate(values), n) for size, n in zip(tile.sizes, instruction.dims, strict=False))
            for tile in self.tiles[instruction]
        )
        return elements * sum(shape.dtype.bytes for shape in instruction.shapes)

    def _values(self, sizes: Sequence[int]) -> dict[Any, int]:
        if len(sizes) != len(self.dims):
            raise FusionError(f"a tile of {list(self.dims)} has {len(self.dims)} sizes, not {len(sizes)}")
        return {
            variable_atom(f"t{d}", 1, 2 * n): size for d, (n, size) in enumerate(zip(self.dims, sizes, strict=True))
        }


def analyze_tiles(computation: Computation, root: int = 0) -> TileAnalysis | TileRefusal:
    """Derive every instruction's tiles from a tile of one root."""
    start = computation.roots[root]
    if 0 in start.dims:
        return TileRefusal(start, "it has no elements")
    tiler = _Tiler(start.dims)
    tiles = {start: {tiler.tile(IndexingMap.identity(start.dims)): None}}
    if refusal := _refuse_opcode(start):
        return refusal
    try:
        for user, operand, found in propagate(computation, root):
            if refusal := _refuse_opcode(operand):
                return refusal
            try:
                tiles.setdefault(operand, {})[tiler.tile(found)] = None
            except _NotATile as error:
                return TileRefusal(user, str(error))
            if len(tiles[operand]) > MAX_TILES_PER_INSTRUCTION:
                return TileRefusal(operand, f"it is read through more than {MAX_TILES_PER_INSTRUCTION} tiles")
    except UnsupportedError as error:
        return TileRefusal(start, str(error))
    return TileAnalysis(start.dims, {op: tuple(found) for op, found in tiles.items()}, tuple(tiler.constraints))


def _refuse_opcode(op: Instruction) -> TileRefusal | None:
    if op.opcode == "scatter":
        return TileRefusal(op, "which updates reach a tile is known only at run time")
    if op.opcode in ("while", "case", "custom_call"):
        return TileRefusal(op, "it has no indexing map")
    return None


class _NotATile(Exception):
    pass


class _Extent(NamedTuple):
    """The values of an expression over one tile lie among `first + stride * (0, ..., steps)`."""

    first: Expr
    steps: Expr
    stride: int = 1
    aligned: bool = False  # `first` is a multiple of `steps + 1`, and the stride is 1


class _Tiler:
    def __init__(self, dims: Sequence[int]) -> None:
        self.constraints: dict[Aligned | Contiguous, None] = {}
        self._tiles: dict[IndexingMap, SymbolicTile] = {}
        self._root = [
            _Extent(variable(f"o{d}", 0, size - 1), variable(f"t{d}", 1, 2 * size) - 1, aligned=True)
            for d, size in enumerate(dims)
        ]

    def tile(self, found: IndexingMap) -> SymbolicTile:
        if found not in self._tiles:
            ranges = (_Extent(constant(low), constant(high - low)) for low, high in found.ranges)
            known: dict[Atom, _Extent | None] = dict(zip(found.variables, (*self._root, *ranges), strict=False))
            for atom, source in zip(found.variables[len(known) :], found.sources, strict=True):
                fixed = source and all(expr.is_constant for expr in source.at)
                known[atom] = _Extent(runtime_value(*source, atom.low, atom.high), ZERO) if source and fixed else None
            extents = [self._extent(expr, known) for expr in found.results]
            offsets, sizes = tuple(e.first for e in extents), tuple(e.steps + 1 for e in extents)
            self._tiles[found] = SymbolicTile(offsets, sizes, tuple(e.stride for e in extents))
        return self._tiles[found]

    def _extent(self, expr: Expr, known: Mapping[Atom, _Extent | None]) -> _Extent:
        parts = [(self._atom_extent(atom, known), scale) for atom, scale in expr.terms]
        if expr.atom is not None:
            return parts[0][0]
        ends = ((part.first if scale > 0 else part.first + part.steps, scale) for part, scale in parts)
        moving = sorted(
            ((abs(scale), part.steps) for part, scale in parts if part.steps is not ZERO), key=lambda m: m[0]
        )
        stride, steps = math.gcd(*(scale for scale, _ in moving)) or 1, ZERO
        for scale, count in moving:
            # A gap that no tile size could close, as in a strided window, is simply covered.
            if steps.low + 1 < scale // stride <= steps.high + 1:
                self.constraints[Contiguous(count + 1, steps + 1, scale // stride)] = None
            steps += count * (scale // stride)
        return _Extent(linear_sum(ends, expr.offset), steps, stride)

    def _atom_extent(self, atom: Atom, known: Mapping[Atom, _Extent | None]) -> _Extent:
        if isinstance(atom, Variable):
            if (extent := known[atom]) is None:
                raise _NotATile("it reads at runtime indices that vary within a tile")
            return extent
        assert isinstance(atom, Division)
        inner, divisor = self._extent(atom.dividend, known), atom.divisor
        if inner.steps is ZERO:
            return _Extent(inner.first % divisor if isinstance(atom, Mod) else inner.first // divisor, ZERO)
        if inner.first.is_constant and inner.steps.is_constant:
            return _Extent(constant(atom.low), constant(atom.high - atom.low))
        if inner.aligned:
            self.constraints[Aligned(inner.steps + 1, divisor)] = None
            if isinstance(atom, Mod):
                return _Extent(inner.first % divisor, inner.steps % divisor, aligned=True)
            return _Extent(inner.first // divisor, inner.steps // divisor, aligned=True)
        if isinstance(atom, FloorDiv):
            return _Extent(inner.first // divisor, (inner.steps * inner.stride + divisor - 1) // divisor)
        raise _NotATile(f"a tile of its result is no rectangle in its operand, which it reads at {atom}")
