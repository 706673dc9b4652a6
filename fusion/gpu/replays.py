"""Grouping launches into runs that need no decision from the host, so that each can be recorded once and replayed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from emitters.ir.schedule import forks
from fusion.gpu.loops.layout import LoopLaunch
from fusion.gpu.loops.teams import LoopTeam
from fusion.planning.program import Adopt, Call, Copy, Operation, Switch, While

# Estimates. A graph's launch costs the host about as much as two or three of a kernel. A long graph delays its first
# kernel while it is recorded, and LLVM's time grows faster than a function's size.
_LEAST_LAUNCHES = 4
_MOST_LAUNCHES = 128


@dataclass(frozen=True, eq=False)
class Replay:
    """Operations whose launches depend on the addresses of their buffers and on nothing else."""

    operations: tuple[Operation, ...]


def with_replays(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """The same work, with each run of launches as a `Replay`. A counted loop replays several trips at once."""
    grouped: list = []
    run: list[Operation] = []
    total = 0.0

    def close_run() -> None:
        grouped.extend([Replay(tuple(run))] if total >= _LEAST_LAUNCHES else run)
        run.clear()

    for operation in (part for whole in operations for part in _in_blocks(whole)):
        count = count_launches([operation])
        if total + count > _MOST_LAUNCHES:
            close_run()
            total = 0
        if count <= _MOST_LAUNCHES:
            run.append(operation)
            total += count
        elif isinstance(operation, While):
            grouped.append(
                replace(operation, condition=with_replays(operation.condition), body=with_replays(operation.body))
            )
        elif isinstance(operation, Switch):
            grouped.append(replace(operation, branches=tuple(map(with_replays, operation.branches))))
        else:
            grouped.append(operation)
    close_run()
    return tuple(grouped)


def count_launches(operations: Sequence[Operation]) -> float:
    """How many launches and copies the operations make, or infinity if they cannot be recorded as one graph."""
    total = 0.0
    for operation in operations:
        if isinstance(operation, Call):
            total += min(len(forks(operation.plan.schedule)), _MOST_LAUNCHES)  # one call is never split
        elif isinstance(operation, LoopLaunch) and operation.team is LoopTeam.GRID:
            return math.inf  # not every kind of graph may hold a cooperative launch
        elif isinstance(operation, Copy | LoopLaunch):
            total += 1
        elif isinstance(operation, While) and operation.trips is not None:
            total += operation.trips and operation.trips * count_launches(operation.body)
        elif not isinstance(operation, Adopt):
            return math.inf
    return total


def _in_blocks(loop: Operation) -> Iterator[Operation]:
    """A long counted loop as a loop over blocks of trips, and the rest. A block leaves every address as it found it."""
    if isinstance(loop, While) and loop.trips and count_launches([loop]) > _MOST_LAUNCHES:
        period = math.lcm(*map(len, loop.cycles))
        size = int(_MOST_LAUNCHES / (count_launches(loop.body) * period)) * period
        if size > 1:
            block = replace(loop, trips=size, restored=frozenset())
            yield While((), loop.predicate, (block,), trips=loop.trips // size)
            yield replace(loop, trips=loop.trips % size)
            return
    yield loop
