"""Stencils on grids that exceed the cache, tiled in time with overlapped tiles.

A thread copies a window of the grids, makes several trips on it, and writes back the part that the window's ends have
not spoilt. Every window runs the same body, which is the loop's own on a smaller grid. The first window of an axis
joins its first rows to its last, so that the real ends are at the window's ends and the spoilt part is in its middle.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emitters.ir.target import Config, Target
from emitters.model.machines import machine_of
from emitters.model.work import bytes_read, likely_cycles, touched, trips_of
from fusion.planning.iterate.independence import callees, changing_carries
from fusion.planning.iterate.stacks import allocate, is_write_only, with_invariants
from fusion.planning.iterate.stencils import MOST_EDGE, Part, Stencil, shrink_body
from fusion.planning.iterate.trips import parallel_loop
from hlo import ops
from hlo.dtypes import S32
from hlo.frozen import frozen
from hlo.ir import Instruction, copied, post_order
from hlo.passes.expand.array import Array
from hlo.passes.simplify.induction import constant_trips
from hlo.shape import Shape
from indexing.rounding import round_up

_STEPS = (4, 8, 16, 32, 64)
_MOST_OTHER_BYTES = 4096  # of the carries that every window computes for itself
_LEAST_BANDS = 8
# Fitted to heat, wave and Burgers equations on a Zen 5.
_CACHE_SHARE = 0.6  # of the L2 cache, for a window with its temporaries
_ROW_BYTES = 2048  # of a window, if rows are cut too: shorter ones defeat the prefetchers
_COPY_COST = 1.5  # a window's copies take this much longer than a steady stream would
_LEAST_GAIN = 1.4

_Half = tuple[Array | int, Array | int, int]  # its start in the whole array, that in the window, and its rows


@frozen
class _Bands:
    """One axis. Each window has `halo` rows on both sides of the `pitch` that it writes."""

    axis: int
    stencil: Stencil
    extent: int
    pitch: int
    halo: int

    @property
    def window(self) -> int:
        return self.pitch + 2 * self.halo

    @property
    def count(self) -> int:
        return -(-self.extent // self.pitch)

    def reads(self, band: Array, size: int) -> list[_Half]:
        """The halves of a window of an array with `size` rows."""
        half, cut = self.window // 2, self.extent - self.window
        origin = self._origin(band)
        return [(origin, 0, half), ((band > 0).where(origin, cut) + half, half, size - cut - half)]

    def writes(self, band: Array, size: int) -> list[_Half]:
        """The same for what is written back. The last band starts early, and writes some rows again."""
        half, inner = self.pitch // 2, band > 0
        start, origin = self._start(band, size), self._origin(band)
        first, second = inner.where(start, 0), inner.where(start + half, size - half)
        return [(first, first - origin, half), (second, second - inner.where(origin, self.extent - self.window), half)]

    def _start(self, band: Array, size: int) -> Array:
        return (band * self.pitch - self.pitch // 2).apply("minimum", size - self.pitch // 2 * 3)

    def _origin(self, band: Array) -> Array:
        return (self._start(band, self.extent) - self.halo).apply("maximum", 0)


def with_time_tiles(loop: Instruction, config: Config) -> tuple[Instruction, str] | None:
    """The loop, which may have more carries behind, and its form in words."""
    body, condition, changing = loop["body"], loop["condition"], changing_carries(loop)
    largest = max((loop.shapes[n] for n in changing), key=lambda shape: shape.size, default=Shape(S32))
    grids = [n for n in changing if _is_like(loop.shapes[n], largest)]
    others = sum(loop.shapes[n].bytes for n in changing if n not in grids)
    rotates = any(body.roots[n].opcode == "parameter" for n in grids)  # so that it needs no spare grid
    spare, machine = 0 if rotates else largest.bytes, machine_of(config.target)
    streamed = sum(bytes_read(carry, body.users[carry]) for carry in body.parameters)
    if machine.level_of(streamed + spare, config.target) is machine.l2:
        return None
    tested = any(condition.users[p := condition.parameters[n]] or p in condition.roots for n in grids)
    stacks = any(is_write_only(loop, n) for n in grids)
    if tested or stacks or others > _MOST_OTHER_BYTES or any(map(callees, body.instructions)):
        return None
    long = [d for d, size in enumerate(largest.dims) if size > 4 * MOST_EDGE]
    stencils = [(d, stencil) for d in long[:2] if (stencil := Stencil.of(body, grids, d))]
    if not stencils or not (choice := _choose(loop, grids, stencils, streamed, spare, config.target)):
        return None
    steps, axes = choice
    if not (small := shrink_body(loop, [a.stencil for a in axes], [a.extent - a.window for a in axes])):
        return None
    window, count = "x".join(str(a.window) for a in axes), math.prod(a.count for a in axes)
    form = f"it is a stencil, tiled in time: {count} windows of {window} each make {steps} trips"
    return _Tiler(loop, grids, axes, steps, *small).tiled(config.target), form


def _is_like(shape: Shape, largest: Shape) -> bool:
    """The grids of a staggered scheme differ by a row or two."""
    same_rank = shape.rank == largest.rank > 0
    return same_rank and all(
        abs(a - b) <= min(2, b // MOST_EDGE) for a, b in zip(shape.dims, largest.dims, strict=True)
    )


def _choose(
    loop: Instruction, grids: list[int], stencils: list[tuple[int, Stencil]], streamed: int, spare: int, target: Target
) -> tuple[int, list[_Bands]] | None:
    """The trips of a window and the axes that are cut, if the model finds that faster than whole sweeps."""
    machine, known, body = machine_of(target), constant_trips(loop), loop["body"]
    rate = machine.level_of(streamed + spare, target).bytes_per_cycle
    traffic = streamed + sum(touched(body.roots[n]).shape.bytes for n in grids if body.roots[n].opcode != "parameter")
    cached = max(likely_cycles(body.instructions, target), traffic / machine.l2.bytes_per_cycle)
    shared = likely_cycles(post_order(root for n, root in enumerate(body.roots) if n not in grids), target)
    parts = (sum(shape.bytes for shape in loop.shapes) + spare) / (_CACHE_SHARE * target.l2_bytes)
    moved = sum(shape.bytes for shape in loop.shapes) + sum(loop.shapes[n].bytes for n in grids)
    copies = _COPY_COST * moved * (1 / rate + 1 / machine.l2.bytes_per_cycle)
    best, least = None, max(cached, traffic / rate) / _LEAST_GAIN
    for wanted in (steps for steps in _STEPS if steps <= 2 * trips_of(loop)):
        steps = math.ceil(known / math.ceil(known / wanted)) if known else wanted
        for axes in _windows(loop, grids, stencils, steps, parts, target):
            repeated = math.prod(a.count * a.window / a.extent for a in axes)
            cost = repeated * (cached + copies / steps) + shared * math.prod(a.count for a in axes)
            if cost < least:
                best, least = (steps, axes), cost
    return best


def _windows(
    loop: Instruction, grids: list[int], stencils: list[tuple[int, Stencil]], steps: int, parts: float, target: Target
) -> Iterator[list[_Bands]]:
    """The ways to cut the grids so that a window is one of so many `parts`."""
    shapes = [loop.shapes[n] for n in grids]

    def bands(axis: int, stencil: Stencil, pieces: float) -> _Bands | None:
        sizes = [shape.dims[axis] for shape in shapes]
        extent, slack = max(sizes), max(sizes) - min(sizes)
        unit = target.lanes(shapes[0].dtype) if axis == shapes[0].rank - 1 else 1
        halo = round_up(steps * stencil.radius + slack, unit)
        if (most := int(extent / pieces) - 2 * halo) < 1:
            return None
        found = _Bands(axis, stencil, extent, round_up(math.ceil(extent / math.ceil(extent / most)), 2 * unit), halo)
        apart = (found.count - 1) * found.pitch <= extent - slack  # so that only the last two bands overlap
        wide = found.pitch >= 2 * max(halo, stencil.depth + slack, MOST_EDGE)
        return found if apart and wide and found.count > 2 else None

    for axis, stencil in stencils[:1]:
        if alone := bands(axis, stencil, max(parts, _LEAST_BANDS)):
            yield [alone]
    if len(stencils) > 1:
        row = shapes[0].bytes // math.prod(shapes[0].dims[: stencils[1][0] + 1])
        square = math.sqrt(parts * shapes[0].dims[stencils[1][0]] / shapes[0].dims[stencils[0][0]])
        for pieces in (square, square / 2, square / 4, 2.5):
            if pieces * _ROW_BYTES / 2 <= row * shapes[0].dims[stencils[1][0]] and (
                inner := bands(*stencils[1], pieces)
            ):
                share = inner.window / inner.extent
                if outer := bands(*stencils[0], max(parts * share, _LEAST_BANDS)):
                    yield [outer, inner]


class _Tiler:
    """`roots` are those of the changing carries on one window, and `leaves` the parameters that they read."""

    def __init__(
        self,
        loop: Instruction,
        grids: list[int],
        axes: list[_Bands],
        steps: int,
        roots: dict[int, Instruction],
        leaves: dict[Part, Instruction],
    ) -> None:
        self.loop, self.grids, self.axes, self.steps, self.roots, self.leaves = loop, grids, axes, steps, roots, leaves

    def tiled(self, target: Target) -> Instruction:
        """Each trip of the new loop is up to `steps` of the old one's."""
        loop, body = self.loop, self.loop["body"]
        computed = list(dict.fromkeys(value for value, _ in self.leaves if value.opcode != "parameter"))
        hoisted = {value: ops.parameter(-1, value.shape, value.name) for value in computed}
        steps, *roots = self._advanced()
        shared = [steps, *(hoisted.get(value, value) for value, _ in self.leaves)]
        each = likely_cycles(body.instructions, target) * self.steps / self.axes[0].count
        written = self._bands([allocate(body.parameters[n]) for n in self.grids], shared, [], each)
        for n, grid in zip(self.grids, written, strict=True):
            roots[n] = grid
        outside = copied(computed, dict(zip(body.parameters, loop.operands, strict=True)))
        return with_invariants(
            loop, replace(body, roots=tuple(roots)), dict(zip(hoisted.values(), outside, strict=True))
        )

    def _advanced(self) -> list[Instruction]:
        """How many trips the windows make, and the carries other than the grids after those."""
        loop, carries = self.loop, self.loop["body"].parameters
        shapes = [Shape(S32), *loop.shapes]

        def going(step: Instruction, *values: Instruction) -> Instruction:
            (test,) = copied(loop["condition"].roots, dict(zip(loop["condition"].parameters, values, strict=True)))
            return ops.elementwise("and", (Array(step) < self.steps).instruction, test)

        def advance(step: Instruction, *values: Instruction) -> list[Instruction]:
            new = copied(loop["body"].roots, dict(zip(carries, values, strict=True)))
            return [(Array(step) + 1).instruction, *(values[n] if n in self.grids else v for n, v in enumerate(new))]

        inner = {
            "condition": ops.computation("steps", shapes, going),
            "body": ops.computation("count", shapes, advance),
        }
        steps, *values = ops.results(loop.replace([ops.constant(0, S32), *carries], shapes, **inner, form=""))
        return [steps, *(value if n in self.roots else carries[n] for n, value in enumerate(values))]

    def _bands(
        self, grids: Sequence[Instruction], shared: Sequence[Instruction], bands: Sequence[Instruction], each: float = 0
    ) -> Sequence[Instruction]:
        """The new `grids`, once the windows in the given `bands` of the first axes have been written into them."""
        if len(bands) == len(self.axes):
            return self._window(grids, shared, [Array(band) for band in bands])
        operands, axis = [*grids, *shared, *bands], self.axes[len(bands)]

        def step(band: Instruction, *values: Instruction) -> list[Instruction]:
            first, second = len(grids), len(grids) + len(shared)
            written = self._bands(values[:first], values[first:second], [*values[second:], band])
            return [(Array(band) + 1).instruction, *written, *values[first:]]

        body = ops.computation("band", [Shape(S32), *(operand.shape for operand in operands)], step)
        return ops.results(parallel_loop(self.loop, body, operands, axis.count, each, True))[1 : 1 + len(grids)]

    def _window(
        self, grids: Sequence[Instruction], shared: Sequence[Instruction], bands: list[Array]
    ) -> list[Instruction]:
        steps, *wholes = shared
        carries, inits = self.loop["body"].parameters, []
        for ((_, dimensions), like), whole in zip(self.leaves.items(), wholes, strict=True):
            halves = {
                d: a.reads(b, whole.dims[d])
                for a, b, d in zip(self.axes, bands, dimensions, strict=True)
                if d is not None
            }
            inits.append(_copy(allocate(like), whole, halves, 1) if halves else whole)
        numbers = [carries.index(value) if value in carries else -1 for value, _ in self.leaves]
        shapes = [Shape(S32), Shape(S32), *(init.shape for init in inits)]

        def advance(step: Instruction, limit: Instruction, *values: Instruction) -> list[Instruction]:
            new = copied(list(self.roots.values()), dict(zip(self.leaves.values(), values, strict=True)))
            roots = dict(zip(self.roots, new, strict=True))
            return [(Array(step) + 1).instruction, limit, *map(roots.get, numbers, values)]

        small = self.loop.replace(
            [ops.constant(0, S32), steps, *inits],
            shapes,
            condition=ops.computation("steps", shapes, lambda step, limit, *_: ops.compare("LT", step, limit)),
            body=ops.computation("window", shapes, advance),
            form="",
            repeats=trips_of(self.loop) * math.prod(axis.count for axis in self.axes),
        )
        results = dict(zip(numbers, ops.results(small)[2:], strict=True))
        return [
            _copy(
                grid,
                results[n],
                {a.axis: a.writes(b, grid.dims[a.axis]) for a, b in zip(self.axes, bands, strict=True)},
                0,
            )
            for n, grid in zip(self.grids, grids, strict=True)
        ]


def _copy(target: Instruction, source: Instruction, halves: dict[int, list[_Half]], side: int) -> Instruction:
    """`side` says which of the two starts of a half is that in the target."""
    for chosen in itertools.product(*halves.values()):
        block = [dict(zip(halves, chosen, strict=True)).get(d, (0, 0, size)) for d, size in enumerate(source.dims)]
        to, origin = (
            [ops.constant(at, S32) if isinstance(at := part[n], int) else at.instruction for part in block]
            for n in (side, 1 - side)
        )
        piece = Instruction("dynamic_slice", source.shape.with_dims(part[2] for part in block), [source, *origin])
        target = Instruction("dynamic_update_slice", target.shape, [target, piece, *to])
    return target
