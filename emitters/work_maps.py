"""Which elements each work item writes and reads, as indexing maps `(group, item)[place in the tile] -> element`.

They come from the plan alone, so a test can show that each element is written once without running anything.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from emitters.cpu.chain import Chain
from emitters.cpu.nest import Nest
from emitters.heroes.concatenate import InTurn
from emitters.heroes.scan import Scan
from emitters.ir.accesses import trace
from emitters.ir.plan import KernelPlan
from hlo.ir import Instruction
from indexing.expr import Constraint, Expr, Index, Variable, substitute, variable
from indexing.map import IndexingMap
from indexing.reads import delinearize, identity_index


class WorkMap(NamedTuple):
    array: Instruction
    written: bool
    map: IndexingMap


def work_maps(plan: KernelPlan) -> list[WorkMap]:
    """The maps for the fusion's inputs and outputs. An emitter with loops of its own kind has none."""
    schedule, fusion = plan.schedule, plan.fusion
    if hasattr(schedule, "thread_maps"):  # a GPU's schedule states its own
        return schedule.thread_maps(plan)
    found: list[WorkMap] = []
    if isinstance(schedule, Chain):
        found += _chain_maps(schedule, plan)
    if isinstance(schedule, InTurn):
        group = identity_index([plan.work.groups])[0]
        for number, nests in enumerate(schedule.parts):
            turn = [] if schedule.band else [Constraint(group, number, number)]
            found += _inner_maps(nests, plan, schedule.bound(group), turn)
    for part in schedule if isinstance(schedule, tuple) else ():
        if isinstance(part, Nest):
            dims = (part.groups, part.work.items)
            group, item = identity_index(dims)
            found += _nest_maps(part, plan, dims, group, item, {}, [])
        elif isinstance(part, Scan):
            found += _scan_maps(part, plan)
    return [each for each in dict.fromkeys(found) if each.array in (fusion.outputs if each.written else fusion.inputs)]


def _chain_maps(chain: Chain, plan: KernelPlan) -> Iterator[WorkMap]:
    position = delinearize(identity_index([plan.work.groups])[0], chain.counts)
    outer = {v.atom: p for v, p in zip(chain.positions, position, strict=True) if isinstance(v.atom, Variable)}
    cases = [(chain.tiles, list[Constraint]())]
    if chain.ragged:
        number, ragged = chain.ragged
        along, last = position[number], chain.counts[number] - 1
        cases = [(chain.tiles, [Constraint(along, 0, last - 1)]), (ragged, [Constraint(along, last, last)])]
    for tiles, constraints in cases:
        yield from _inner_maps([tile.nest for tile in tiles], plan, outer, constraints)


def _inner_maps(
    nests: Sequence[Nest], plan: KernelPlan, outer: Mapping[Variable, Expr], constraints: list[Constraint]
) -> Iterator[WorkMap]:
    """Of nests that run whole inside one work group."""
    for nest in nests:
        dims = (plan.work.groups, nest.groups * nest.work.items)
        group, item = delinearize(identity_index(dims)[1], [nest.groups, nest.work.items])
        yield from _nest_maps(nest, plan, dims, group, item, outer, constraints)


def _nest_maps(
    nest: Nest,
    plan: KernelPlan,
    dims: Sequence[int],
    group: Expr,
    item: Expr,
    outer: Mapping[Variable, Expr],
    constraints: list[Constraint],
) -> Iterator[WorkMap]:
    spans = [1 if axis.unrolled or axis.reduced else axis.block or axis.steps for axis in nest.axes]
    extents = [axis.size if axis.unrolled or axis.reduced else axis.tile for axis in nest.axes]
    blocks, steps = delinearize(group, [axis.blocks for axis in nest.axes]), delinearize(item, spans)
    point, constraints = dict(outer), list(constraints)
    for d, (axis, within) in enumerate(zip(nest.axes, identity_index(extents, "s"), strict=True)):
        point[axis.variable] = (blocks[d] * spans[d] + steps[d]) * axis.tile + within
        constraints.append(Constraint(point[axis.variable], 0, axis.size - 1))
    for write in nest.writes:
        for target in write.targets:
            yield WorkMap(target, True, IndexingMap.of(dims, substitute(write.at, point), extents, constraints))
        stored = {*plan.fusion.inputs, *plan.fusion.results} - {
            write.value,
            *(t for w in nest.writes for t in w.targets),
        }
        for array, index in trace(write.evaluations, stored).loads:
            yield _read(array, substitute(index, point), dims, extents, constraints)


def _scan_maps(scan: Scan, plan: KernelPlan) -> Iterator[WorkMap]:
    """A work item is one vector, and a group takes its items in order."""
    work = scan.work
    dims, lane = (work.groups, work.items), variable("s0", 0, scan.lanes - 1)
    group, item = identity_index(dims)
    outer, strip = delinearize(group, [scan.outer, scan.strips])
    if scan.inner == 1:
        step, inner = item * scan.lanes + lane, strip
    else:
        step, vector = delinearize(item, [scan.length, scan.span])
        inner = (strip * scan.span + vector) * scan.lanes + lane
    constraints = [Constraint(step, 0, scan.length - 1), Constraint(inner, 0, scan.inner - 1)]
    index = scan.index(outer, step, inner)
    yield WorkMap(scan.op, True, IndexingMap.of(dims, index, [scan.lanes], constraints))
    for array, at in trace([(scan.op.operands[0], index, None)], {*plan.fusion.inputs, *plan.fusion.results}).loads:
        yield _read(array, at, dims, [scan.lanes], constraints)


def _read(
    array: Instruction, index: Index, dims: Sequence[int], extents: Sequence[int], constraints: list[Constraint]
) -> WorkMap:
    inside = [Constraint(expr, 0, size - 1) for expr, size in zip(index, array.dims, strict=True)]
    return WorkMap(array, False, IndexingMap.of(dims, index, extents, [*constraints, *inside]))


def write_counts(maps: Sequence[WorkMap], output: Instruction) -> np.ndarray:
    """How often each element of `output` is written, with every run-time offset at its least."""
    counts = np.zeros(output.dims, np.int64)
    for found in (each.map for each in maps if each.written and each.array is output):
        free = found.variables[: len(found.dimensions) + len(found.ranges)]
        sizes = [v.high - v.low + 1 for v in free]
        grid = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
        values = {v: v.low + (grid[free.index(v)] if v in free else 0) for v in found.variables}
        inside = np.ones(grid.shape[1], bool)
        for expr, low, high in found.constraints:
            inside &= (low <= expr.evaluate(values)) & (expr.evaluate(values) <= high)
        flat = sum(
            (e.evaluate(values) * s for e, s in zip(found.results, output.shape.strides, strict=True)), 0 * grid[0]
        )
        np.add.at(counts.reshape(-1), flat[inside], 1)
    return counts
