"""Scheduling a nest: its lanes, its unrolling, where its loops are cut, and its work groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from emitters.cpu.nest.axis import Axis
from emitters.cpu.nest.cost import nest_cost
from emitters.cpu.nest.nest import Nest
from emitters.cpu.nest.space import IterationSpace, iteration_space
from emitters.cpu.nest.unroll import tuned_choices, unroll
from emitters.ir.backend import Backend
from emitters.ir.schedule import Compute
from emitters.ir.statement import SINGLE_VECTOR, Statement
from emitters.ir.target import Target, Variant
from emitters.model.costs import traffic
from emitters.model.machines import machine_of
from emitters.values.monoid import Monoid
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Index, Variable
from indexing.reads import identity_index
from indexing.rounding import power_of_two_above

_NARROW = 16  # axes with at most this many points between them may be unrolled, or share a vector with the next
_SCALAR_BLOCK = (4, 4)  # the most rows and columns that scalar code folds at once
_BODY_BUDGET = 3000  # vector instructions that unrolling and cutting may grow a nest to
_GROUP_CYCLES = 3000  # the least work worth handing to a thread in one piece
_MOST_GROUPS = 256
_TRANSPOSE_BLOCK_BYTES = 256  # of each row that one work group of a transpose touches


def plan_nest(
    statement: Statement,
    shape_of: Callable[[Instruction], Shape],
    backend: Backend,
    tiles: bool = False,
    part: tuple[Index, tuple[int, ...]] | None = None,
) -> Nest | None:
    """The loops follow the layout of the statement's first target. None if it has no points.

    With `tiles` a vector may be a square, for a transpose, and may run along a reduced axis. A `part` is the origin
    and the dims of the points that one work group takes. Its code is worth more, since every group runs it.
    """
    config, dims, ranges = backend.config, part[1] if part else statement.dims, statement.ranges or ()
    if 0 in dims:
        return None
    local, target = identity_index(dims), shape_of(statement.targets[0])
    point = tuple(a + b for a, b in zip(part[0], local, strict=True)) if part else local
    order = [local[d] for d in reversed(target.minor_to_major)] if target.rank == len(dims) else local
    axes = [Axis(e.atom, e in ranges) for e in (*order, *ranges) if isinstance(e.atom, Variable)]
    vectors = config.variant != Variant.SCALAR
    if not axes or (vectors and not ranges and math.prod(dims) <= SINGLE_VECTOR):
        return Nest(tuple(replace(axis, tile=axis.size) for axis in axes), Compute(statement, point, ranges))

    space = iteration_space(axes, statement, (*point, *ranges), shape_of)
    repeats = backend.repeats * statement.size // math.prod(dims)
    width = min((config.lanes(dtype) for dtype in space.dtypes), default=1)
    regroups = tiles and all(Monoid.of(w.value).regroups for w in statement.writes if w.ranges is not None)
    if not vectors:
        space = _side_by_side(space)
    choices = dict.fromkeys(_choices(space, width, tiles, regroups)) if vectors else [space.axes]
    (instructions, _), chosen = min(
        ((nest_cost(space, c, width, backend, repeats), c) for c in tuned_choices(choices, width, backend.tuning)),
        key=lambda pair: sum(pair[0]),
    )
    machine, points = machine_of(config.target), math.prod(axis.size for axis in chosen)
    compute = instructions / machine.issue_width
    cycles = max(compute, traffic(statement, points) / machine.streamed_bytes)
    scheduled = _cut(space, unroll(space, chosen, width, cycles * repeats, backend))
    leaf = Compute(statement, space.point[: len(dims)], space.point[len(dims) :], compute / points)
    return Nest(_block(space, scheduled, cycles if config.threaded and not part else 0, config.target), leaf)


def _choices(space: IterationSpace, width: int, tiles: bool, regroups: bool) -> Iterator[tuple[Axis, ...]]:
    """The ways to lay vectors over the axes that are worth costing."""
    axes = space.axes
    kept = [number for number, axis in enumerate(axes) if not axis.reduced]
    reduced = [number for number, axis in enumerate(axes) if axis.reduced]
    contiguous = [
        n for n, a in enumerate(axes) if any(abs(s.offset.coefficient(a.variable)) == 1 for s in space.streams)
    ]
    longest = sorted(kept, key=lambda number: -axes[number].size)[:2]
    factors = (1, 2, 4, 8) if reduced else (1,)

    def laid(lanes: dict[int, int]) -> Iterator[tuple[Axis, ...]]:
        chosen = [
            replace(a, tile=min(a.size, lanes[n]) if not a.reduced else lanes[n]) if n in lanes else a
            for n, a in enumerate(axes)
        ]
        yield _unroll_branches(space, chosen)
        narrow = [n for n in kept if n not in lanes and axes[n].size <= _NARROW]
        if not reduced:  # an outer axis is worth unrolling only for the work that its steps would share
            narrow = [n for n in narrow if n > min(lanes, default=0) or space.shares_work(axes[n].variable)]
        while math.prod(axes[n].size for n in narrow) > max(1, min(_NARROW, _BODY_BUDGET // space.live)):
            narrow.pop(0)
        if narrow:
            yield _unroll_branches(space, [replace(a, unrolled=n in narrow) for n, a in enumerate(chosen)])

    for number in dict.fromkeys([*kept[-1:], *longest, *(n for n in contiguous if n in kept)]):
        for factor in factors:
            yield from laid({number: width * factor})
    for first in range(len(kept) - 1):  # whole narrow rows, several to a vector
        row = math.prod(axes[n].size for n in kept[first + 1 :])
        if row <= _NARROW * 2:
            whole = {n: axes[n].size for n in kept[first + 1 :]}
            for rows in {width // math.gcd(width, row), max(1, 2 * width // row)}:
                if rows * row <= 8 * width:
                    yield from laid({first: rows, **whole})
    if len(kept) > 1 and reduced:  # a register block, for products
        for rows, columns in ((4, 1), (4, 2), (2, 4)):
            yield from laid({kept[-2]: rows, kept[-1]: columns * width})
    if tiles and kept and not reduced:
        last = axes[kept[-1]].variable
        crossing = [s.offset for s in space.streams if abs(s.offset.coefficient(last)) > 1]
        for number in kept[:-1]:
            if any(abs(offset.coefficient(axes[number].variable)) == 1 for offset in crossing):
                yield from laid({number: min(width, 16), kept[-1]: min(width, 16)})
    for number in dict.fromkeys([*reduced[-1:], *(n for n in contiguous if n in reduced)]) if regroups else ():
        cover = power_of_two_above(axes[number].size)
        for rows, factor in ((1, 1), (1, 2), (1, 4), (2, 2), (4, 1), (4, 2), (min(width, 8), 1)):
            yield from laid({number: min(cover, width * factor), **({kept[-1]: rows} if kept and rows > 1 else {})})
    yield from laid({})


def _side_by_side(space: IterationSpace) -> IterationSpace:
    """Scalar code folds a block of neighbouring columns at once, or it would fetch a cache line for each element."""
    kept = [number for number, axis in enumerate(space.axes) if not axis.reduced]
    if not kept or not space.axes[-1].reduced or space.live * math.prod(_SCALAR_BLOCK) > _BODY_BUDGET:
        return space
    column, depth = space.axes[kept[-1]].variable, space.axes[-1].variable
    offsets = (stream.offset for stream in space.streams)
    if not any(abs(each.coefficient(column)) == 1 and abs(each.coefficient(depth)) > _NARROW for each in offsets):
        return space
    for number, most in zip(reversed(kept), reversed(_SCALAR_BLOCK), strict=False):
        axis = space.axes[number]
        factor = max(factor for factor in range(1, most + 1) if axis.size % factor == 0)
        if 1 < factor < axis.size and (axis.variable is column or space.shares_work(axis.variable)):
            space = space.split(number, factor)
            axes = list(space.axes)
            axes[number + 1] = replace(axes[number + 1], unrolled=True)
            space = replace(space, axes=tuple(axes))
    return space


def _unroll_branches(space: IterationSpace, axes: list[Axis]) -> tuple[Axis, ...]:
    """Unroll the short axes that an interior pad alternates along, since no cut can settle those conditions."""
    for number, axis in enumerate(axes):
        alternates = any(
            c.expr.variables == {axis.variable} and not c.expr.coefficient(axis.variable) for c in space.conditions
        )
        copies = math.prod(other.size for other in axes if other.unrolled) * axis.size
        if alternates and axis.tile == 1 and not axis.reduced and copies <= min(_NARROW, _BODY_BUDGET // space.live):
            axes[number] = replace(axis, unrolled=True)
    return tuple(axes)


def _cut(space: IterationSpace, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Cut each loop where a condition changes, so that most iterations test nothing."""
    result = list(axes)
    bodies = math.prod(axis.size for axis in axes if axis.unrolled)
    for number, axis in reversed(list(enumerate(axes))):
        cut = replace(axis, cuts=() if axis.unrolled else space.cuts(axis))
        pieces = len(cut.pieces())
        # Cutting between the operands of a concatenate adds no code, since each piece keeps only its own.
        if cut.cuts and bodies * pieces * space.live <= max(_BODY_BUDGET, 3 * space.size):
            result[number], bodies = cut, bodies * pieces if pieces > 6 else bodies * 2
    return tuple(result)


def _block(space: IterationSpace, axes: tuple[Axis, ...], cycles: float, target: Target) -> tuple[Axis, ...]:
    """Deal out the outer loops, which take `cycles`. A transpose gets square blocks, which stay in the cache."""
    result = list(axes)
    loops = [number for number, axis in enumerate(axes) if not axis.reduced and not axis.unrolled]
    tiled = [number for number in loops if axes[number].tile > 1 and axes[number].steps > 1]
    largest = max(space.streams, key=lambda stream: stream.shape.bytes).shape
    if len(tiled) == 2 and not any(axis.reduced for axis in axes) and largest.bytes > target.l1_bytes:
        for number in loops[: loops.index(tiled[1]) + 1]:
            steps = _TRANSPOSE_BLOCK_BYTES // (axes[number].tile * largest.dtype.bytes) if number in tiled else 1
            result[number] = replace(axes[number], block=max(1, steps))
        return tuple(result)
    wanted = min(_MOST_GROUPS, int(cycles // _GROUP_CYCLES))
    for number in loops:
        if wanted < 2:
            break
        axis = axes[number]
        result[number] = replace(axis, block=_even_block(axis.steps, wanted))
        wanted = wanted // result[number].blocks if 4 * result[number].blocks < _MOST_GROUPS else 1
    return tuple(result)


def _even_block(steps: int, wanted: int) -> int:
    """Steps for each of about `wanted` blocks: a divisor of `steps` if one is near."""
    least = -(-steps // wanted)
    return next(
        (block for block in range(least, min(2 * least, least + 64)) if steps % block == 0 and block < steps), least
    )
