"""The time that a schedule takes on one thread, from how often each of its leaves runs."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from emitters.ir.schedule import Compute, Loop, Path, Primitive, Role, Schedule, Where, is_folding, loops_of, nodes
from emitters.ir.statement import Statement
from emitters.ir.target import Target
from emitters.model.machines import machine_of


class Phase(NamedTuple):
    """One statement or primitive over all its points: its cycles with everything in the L1 cache, and its bytes."""

    compute: float
    traffic: float


def cycles(schedule: Schedule, target: Target) -> float:
    rate = machine_of(target).streamed_bytes
    return sum(max(phase.compute, phase.traffic / rate) for phase in phases(schedule, target).values())


def phases(schedule: Schedule, target: Target) -> dict[Statement | Primitive, Phase]:
    """A primitive's own estimate includes its traffic."""
    points: Counter[Statement] = Counter()
    compute: dict[Statement | Primitive, float] = {}
    for leaf, path in nodes(schedule):
        if isinstance(leaf, Primitive):
            compute[leaf] = compute.get(leaf, 0) + _runs(path) * leaf.cycles
        elif isinstance(leaf, Compute) and (leaf.statement.ranges is None or is_folding(path)):
            statement, runs, each = leaf.statement, _runs(path), leaf.cycles
            if each is None:
                lanes = math.prod(loop.count for loop in loops_of(path, Role.LANE))
                each = (statement.accesses.size + len(statement.writes)) / machine_of(target).issue_width / lanes
            points[statement] += runs  # type: ignore[assignment]
            compute[statement] = compute.get(statement, 0) + runs * each
    return {
        key: Phase(own, traffic(key, points[key]) if isinstance(key, Statement) else 0) for key, own in compute.items()
    }


def traffic(statement: Statement, points: float) -> float:
    """The bytes that so many points load and store. No access counts for more than its whole array."""
    loads = [(array, weight) for (array, _), weight in statement.accesses.loads.items()]
    stores = [(target, 1.0) for write in statement.writes for target in write.targets]
    return sum(min(array.shape.size, points * weight) * array.dtype.bytes for array, weight in (*loads, *stores))


def _runs(path: Path) -> float:
    """How often a leaf is reached, lanes included, if the positions of a loop cover their reach evenly."""
    total = 1.0
    for node in path:
        if isinstance(node, Loop | Where):
            first, count = (node.start, node.count) if isinstance(node, Loop) else (node.position, 1)
            reach, bounds = range(first.low, first.high + count), node.bounds
            if isinstance(node, Where) or node.role is not Role.LANE:
                total *= len(range(max(reach.start, bounds.start), min(reach.stop, bounds.stop))) / len(reach)
            total *= count
    return total
