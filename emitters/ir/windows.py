"""The part of each array that one tile touches, as rows of consecutive elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from emitters.ir.target import CACHE_LINE
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Expr, Variable, linear_sum, of_atom, variable

# A vector load may reach this many elements beyond those that it wants, on either side.
SLACK = 64
_MOST_WASTE = 2  # a window holds at most this many cache lines for each one that is touched


def tile_number(count: int) -> Expr:
    return variable("tile", 0, count - 1)


class Span(NamedTuple):
    """Within one tile a variable takes `extent` values from `start`, as far as they are below `size`."""

    start: Expr
    extent: int
    size: int


class TileAccess(NamedTuple):
    """A load or a store. One that is not `certain` may fall outside its array, and is then selected away."""

    array: Instruction
    shape: Shape
    offset: Expr
    spans: Mapping[Variable, Span]
    written: bool
    certain: bool


@frozen
class Extent:
    """The positions `base + k + sum(scale * value)`, for `k` up to `spread` and for the values of each span."""

    base: Expr
    terms: tuple[tuple[int, Span], ...]
    spread: int

    @property
    def length(self) -> int:
        return 1 + self.spread + sum(abs(scale) * (span.extent - 1) for scale, span in self.terms)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest position, over all tiles."""
        reaches = [scale * (span.size - 1) for scale, span in self.terms]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.base.low + low, self.base.high + high + self.spread

    @property
    def first(self) -> Expr:
        """The first position of a tile that is not ragged, in terms of `tile_number`."""
        ends = [(span.start + (span.extent - 1) * (scale < 0), scale) for scale, span in self.terms]
        return self.base + linear_sum(ends)


@frozen
class Window:
    """`rows` that are `stride` elements apart, and the `run` of each. A window of one row has no stride.

    It is `exact` if a copy can stand in for the array: it holds all that is read, or just what is written.
    """

    array: Instruction
    shape: Shape
    written: bool
    stride: int
    rows: Extent
    run: Extent
    exact: bool = False

    @property
    def size(self) -> int:
        return self.rows.length * self.run.length

    @property
    def bytes(self) -> int:
        return self.size * self.shape.dtype.bytes

    @property
    def run_bytes(self) -> int:
        return self.run.length * self.shape.dtype.bytes

    @property
    def first(self) -> Expr:
        return self.rows.first * self.stride + self.run.first


@frozen
class Transfers:
    """What moves for each of `tiles`: into scratch if `staged`, and otherwise only into the cache."""

    tiles: int
    windows: tuple[Window, ...]
    staged: bool

    @property
    def bytes(self) -> int:
        return sum(window.bytes for window in self.windows)

    @property
    def scratch_bytes(self) -> int:
        return 2 * sum((w.size + 2 * SLACK) * w.shape.dtype.bytes for w in self.windows) if self.staged else 0


def find_windows(accesses: Iterable[TileAccess]) -> list[Window]:
    """One for each array whose accesses are affine, move from tile to tile, and lie close together."""
    by_array: dict[Instruction, list[TileAccess]] = {}
    for access in accesses:
        by_array.setdefault(access.array, []).append(access)
    return [window for own in by_array.values() if (window := _window(own)) and not window.first.is_constant]


def _window(accesses: Sequence[TileAccess]) -> Window | None:
    forms = {_affine_form(access) for access in accesses}
    first, form = accesses[0], forms.pop()
    if forms or form is None or any(access.written != first.written for access in accesses):
        return None
    base, terms = form
    if not first.shape.size or not all(span.size for _, span in terms):
        return None
    constants = sorted({access.offset.offset for access in accesses})
    gaps = {b - a for a, b in pairwise(constants)}
    strides = {abs(scale) for scale, span in terms if span.extent > 1} | gaps
    options = [_split(first, base, terms, constants, stride) for stride in (0, *sorted(strides - {1}))]
    options = [w for w in options if not w.stride or w.run.length < w.stride]
    window = min(options, key=lambda w: w.rows.length * max(w.run_bytes, CACHE_LINE))
    touched = len(constants) * math.prod(span.extent for _, span in terms)
    spacing = min(min(strides, default=1), CACHE_LINE // first.shape.dtype.bytes)
    if window.size > _MOST_WASTE * touched * spacing:
        return None
    low, high = window.run.bounds
    inside = all(access.certain for access in accesses) and low >= 0 and high < (window.stride or first.shape.size)
    inside &= window.rows.bounds[1] * window.stride + high < first.shape.size  # no access need reach the last corner
    # No element is stored twice, so as many stores as the window has elements fill it.
    return replace(window, exact=inside and (not first.written or window.size == touched))


def _affine_form(access: TileAccess) -> tuple[Expr, tuple[tuple[int, Span], ...]] | None:
    """The offset, less its constant, as a part that no loop changes and a multiple of each loop's variable."""
    fixed, terms = [], []
    for atom, scale in access.offset.terms:
        if isinstance(atom, Variable):
            terms.append((scale, access.spans[atom]))
        elif atom.variables:
            return None
        else:
            fixed.append((of_atom(atom), scale))
    return linear_sum(fixed), tuple(sorted(terms, key=lambda term: term[0]))


def _split(
    access: TileAccess, base: Expr, terms: Sequence[tuple[int, Span]], constants: Sequence[int], stride: int
) -> Window:
    def steps_rows(scale: int) -> bool:
        return bool(stride) and scale % stride == 0

    fixed = linear_sum((of_atom(atom), scale // stride) for atom, scale in base.terms if steps_rows(scale))
    tops = [offset // stride if stride else 0 for offset in constants]
    lefts = [offset - top * stride for offset, top in zip(constants, tops, strict=True)]
    down = tuple((scale // stride, span) for scale, span in terms if steps_rows(scale))
    along = tuple(term for term in terms if not steps_rows(term[0]))
    rows = Extent(fixed + min(tops), down, max(tops) - min(tops))
    run = Extent(base - fixed * stride + min(lefts), along, max(lefts) - min(lefts))
    return Window(access.array, access.shape, access.written, stride, rows, run)
