"""What a schedule says about its work: the work dimensions, and the elements that each work item reads and writes.

With thread loops an item is a thread. Otherwise it is one step of the serial loops. All other loops make up its tile.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emitters.ir.accesses import trace
from emitters.ir.building import below
from emitters.ir.schedule import (
    Access,
    Compute,
    Loop,
    Opaque,
    Path,
    Primitive,
    Repeats,
    Role,
    Schedule,
    Where,
    is_folding,
    loops_of,
    nodes,
)
from hlo.ir import Instruction
from indexing.expr import (
    Constraint,
    Expr,
    Index,
    RuntimeValue,
    Variable,
    linear_sum,
    substitute,
    variable,
    variables_of,
)
from indexing.map import IndexingMap
from indexing.reads import delinearize, identity_index
from indexing.work import WorkDimensions


class WorkMap(NamedTuple):
    """`(group, item)[place in the tile] -> element`."""

    array: Instruction
    written: bool
    map: IndexingMap


class _Placed(NamedTuple):
    """An access in terms of `d0` and `d1` within `dims`, and of `s0, ...` within `extents`."""

    array: Instruction
    at: Index
    dims: tuple[int, int]
    extents: list[int]
    constraints: list[Constraint]


def threads_in_group(schedule: Schedule) -> int:
    """The threads that its thread loops span, or 0 if it has none."""
    found = (node for node, _ in nodes(schedule) if isinstance(node, Loop) and node.role is Role.THREAD)
    return max((each.count * each.stride for each in found), default=0)


def work_dimensions(schedule: Schedule) -> WorkDimensions:
    """Those of the leaf that covers the most points, which is the last of several such."""
    threads, best, most = threads_in_group(schedule), WorkDimensions(), 0
    for leaf, path in nodes(schedule):
        if isinstance(leaf, Opaque):
            return leaf.work
        if isinstance(leaf, Compute) or (isinstance(leaf, Primitive) and leaf.tile):
            own = [counter.high + 1 for counter in leaf.tile] if isinstance(leaf, Primitive) else []
            points = math.prod([*own, *(min(n.count, len(n.bounds)) for n in loops_of(path, *Role))])
            if points >= most:
                tile = [*(each.count for each in _tile_loops(path, threads)), *own]
                best, most = WorkDimensions(*_dims(path, threads), tuple(tile)), points
    return best


def _dims(path: Path, threads: int) -> tuple[int, int]:
    groups, steps = (math.prod(each.count for each in loops_of(path, role)) for role in (Role.GROUP, Role.SERIAL))
    return groups, threads or steps


def _tile_loops(path: Path, threads: int) -> list[Loop]:
    return loops_of(path, Role.REDUCE, Role.UNROLL, Role.LANE, *[Role.SERIAL] * bool(threads))


def _placed(access: Access, path: Path, threads: int, written: bool) -> _Placed:
    dims, tile = _dims(path, threads), _tile_loops(path, threads)
    extents = [each.count for each in tile]
    group, item = identity_index(dims)
    steps = dict(zip(tile, identity_index(extents, "s"), strict=True))
    for role, position in ((Role.GROUP, group), (Role.SERIAL, None if threads else item)):
        if position is not None:
            own = loops_of(path, role)
            steps |= zip(own, delinearize(position, [each.count for each in own]), strict=True)
    bound = loops_of(path, Role.THREAD)
    steps |= {each: item // each.stride % each.count for each in bound}
    constraints = []
    if written and math.prod(each.count for each in bound) < threads:  # of threads that agree, the first stores
        constraints.append(Constraint(item - linear_sum((steps[each], each.stride) for each in bound), 0, 0))
    values: dict[Variable, Expr] = {}
    for node in path:
        if isinstance(node, Loop | Where):
            value = node.position.substitute(values) if isinstance(node, Where) else None
            if isinstance(node, Loop):
                value = node.start.substitute(values) + steps[node]
                if node.stop is not None:
                    constraints.append(Constraint(node.stop.substitute(values) - value, 1, node.count))
            assert value is not None
            values[node.variable] = value
            constraints.append(Constraint(value, node.bounds.start, node.bounds.stop - 1))
    free = variables_of([*access.index, *(each.expr for each in access.where)]) - values.keys()
    for each in sorted(free, key=lambda atom: atom.order):
        values[each] = variable(f"s{len(extents)}", 0, each.high)
        extents.append(each.high + 1)
    constraints += [each._replace(expr=each.expr.substitute(values)) for each in access.where]
    return _Placed(access.array, substitute(access.index, values), dims, extents, constraints)


def _writes(leaf: Compute | Primitive, path: Path) -> Sequence[Access]:
    if isinstance(leaf, Primitive):
        return leaf.writes
    values, writes = leaf.statement.variables_at(leaf.point), () if is_folding(path) else leaf.statement.writes
    return [Access(target, substitute(write.at, values)) for write in writes for target in write.targets]


def _reads(leaf: Compute | Primitive, path: Path, stored: Container[Instruction]) -> Iterator[Access]:
    if isinstance(leaf, Primitive):
        for value, index, where in leaf.reads:
            yield from (Access(*load, where) for load in trace([(value, index, None)], stored).loads)
    elif leaf.statement.ranges is None or is_folding(path):
        values = leaf.statement.variables_at(leaf.point, leaf.ranges)
        yield from (Access(array, substitute(index, values)) for array, index in leaf.statement.accesses.loads)


def _leaves(schedule: Schedule) -> Iterator[tuple[Compute | Primitive, Path]]:
    return ((leaf, path) for leaf, path in nodes(schedule) if isinstance(leaf, Compute | Primitive))


def work_maps(schedule: Schedule, inputs: Container[Instruction], outputs: Container[Instruction]) -> list[WorkMap]:
    threads, found = threads_in_group(schedule), []
    for leaf, path in _leaves(schedule):
        for written, accesses in ((True, _writes(leaf, path)), (False, _reads(leaf, path, inputs))):
            for access in accesses:
                if access.array in (outputs if written else inputs):
                    array, index, dims, extents, constraints = _placed(access, path, threads, written)
                    inside = [] if written else map(below, index, array.dims)
                    found.append(WorkMap(array, written, IndexingMap.of(dims, index, extents, [*constraints, *inside])))
    return list(dict.fromkeys(found))


def write_counts(schedule: Schedule, output: Instruction) -> np.ndarray:
    """How often each element of `output` is assigned, with every run-time offset at its least."""
    counts, threads = np.zeros(output.dims, np.int64), threads_in_group(schedule)
    for leaf, path in _leaves(schedule):
        if not isinstance(leaf, Primitive) or leaf.repeats is not Repeats.COMBINE:
            for access in _writes(leaf, path):
                if access.array is output:
                    _count(_placed(access, path, threads, True), counts)
    return counts


def unproved_write(schedule: Schedule, outputs: Sequence[Instruction], in_place: Container[int]) -> str | None:
    """What, if anything, stands against the claim that each element of each output is written exactly once.

    An output that is updated `in_place` may keep elements. Where the data chooses the elements, as in a scatter, the
    claim is that each update is applied exactly once.
    """
    claims = [(output, "written", write_counts(schedule, output), n in in_place) for n, output in enumerate(outputs)]
    applied: dict[Instruction, np.ndarray] = {}
    for leaf, path in _leaves(schedule):
        if isinstance(leaf, Primitive) and leaf.repeats is Repeats.COMBINE:
            updates = leaf.reads[0]
            counts = applied.setdefault(updates.array, np.zeros(updates.array.dims, np.int64))
            _count(_placed(updates, path, threads_in_group(schedule), True), counts)
    for array, verb, counts, optional in [*claims, *((a, "applied", c, False) for a, c in applied.items())]:
        if (wrong := (counts > 1) | (counts < (not optional))).any():
            first = tuple(int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape))
            return f"{array.name}{list(first)} is {verb} {counts[first]} times"
    return None


_POINTS_AT_ONCE = 1 << 22


def _count(placed: _Placed, counts: np.ndarray) -> None:
    (groups, items), exprs = placed.dims, (*placed.at, *(each.expr for each in placed.constraints))
    atoms = [counter.atom for counter in (*identity_index(placed.dims), *identity_index(placed.extents, "s"))]
    least = {atom: atom.low for expr in exprs for atom in expr.atoms() if isinstance(atom, RuntimeValue)}
    step = max(1, _POINTS_AT_ONCE // max(1, math.prod([items, *placed.extents])))
    for first in range(0, groups, step):
        sizes = (min(step, groups - first), items, *placed.extents)
        grid = np.indices(sizes, sparse=True)
        values = least | dict(zip(atoms, (grid[0] + first, *grid[1:]), strict=True))
        inside = np.ones(sizes, bool)
        for expr, low, high in placed.constraints:
            value = expr.evaluate(values)
            inside &= (low <= value) & (value <= high)
        index = [np.broadcast_to(expr.evaluate(values), sizes)[inside] for expr in placed.at]
        flat = np.ravel_multi_index(index, counts.shape) if index else np.zeros(inside.sum(), np.int64)
        np.add.at(counts.reshape(-1), flat, 1)
