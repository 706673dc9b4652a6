"""Who runs each loop of a program: the host by launches, or a team inside one launch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum

from emitters.gpu.target import GpuTarget, gpu_of
from emitters.ir.schedule import forks, group_count
from emitters.model.work import UNKNOWN_TRIPS
from fusion.gpu.loops import rates
from fusion.planning.counts import kernel_cost
from fusion.planning.planned import Planned
from fusion.planning.planner import ITERATE
from fusion.planning.program import Call, Copy, Operation, Switch, While, buffers_of, walk
from hlo.ir import Instruction

# Estimates.
_MOST_STEPS = 256  # in a loop that could stay with the host: each step is a copy of its kernel
_GRID_SLOWDOWN = 1.5  # of a kernel's work with one group on each multiprocessor, which hides less latency


class LoopTeam(Enum):
    """With parallel trips there is a thread or a group for each. The value is for the loop's description."""

    THREAD = "thread"
    GROUP = "group"
    GRID = "cooperative launch"


def choose_teams(planned: Planned) -> dict[While, LoopTeam]:
    """For each outermost loop that runs inside a launch."""
    gpu, found = gpu_of(planned.config), dict[While, LoopTeam]()
    pending = list(planned.program.operations) if gpu.has_loop_kernels and ITERATE not in planned.config.disable else []
    while pending:
        operation = pending.pop()
        if isinstance(operation, While) and (team := _team(operation, gpu)):
            found[operation] = team
        else:
            pending += _parts(operation)
    return found


def describe_teams(planned: Planned) -> dict[Instruction, str]:
    """For each `while`, where it runs."""
    loops = [each for each in walk(planned.program.operations) if isinstance(each, While)]
    words = {
        loop: "the host launches each trip, and reads " + ("its condition" if loop.trips is None else "nothing back")
        for loop in loops
    }
    for outer, team in choose_teams(planned).items():
        text = f"one launch, with a {team.value} for each" if outer.parallel else f"all in one {team.value}"
        words |= {loop: text for loop in walk([outer]) if isinstance(loop, While)}
    return {loop.instruction: text for loop, text in words.items() if loop.instruction}


def executed(operation: Operation, times: float = 1) -> Iterator[tuple[Operation, float]]:
    """The operation and all that run in it, each with about how often."""
    yield operation, times
    if isinstance(operation, While):
        times *= UNKNOWN_TRIPS if operation.trips is None else operation.trips
    elif isinstance(operation, Switch):
        times /= len(operation.branches)
    for inner in _parts(operation):
        yield from executed(inner, times)


def _parts(operation: Operation) -> Sequence[Operation]:
    """A counted loop's condition never runs."""
    if isinstance(operation, While):
        return operation.body if operation.trips is not None else operation.condition + operation.body
    return [inner for branch in operation.branches for inner in branch] if isinstance(operation, Switch) else ()


def _team(loop: While, gpu: GpuTarget) -> LoopTeam | None:
    threads = loop.instruction and loop.instruction.attributes.get("team")
    if loop.parallel:
        return LoopTeam.THREAD if threads == 1 else LoopTeam.GROUP
    inner = list(executed(loop))
    if any(isinstance(each, While) and each.parallel for each, _ in inner):
        return None
    if len({buffer for each, _ in inner for buffer in buffers_of(each)}) >= gpu.max_arguments and threads != 1:
        return None
    if threads == 1:
        return LoopTeam.THREAD
    if not 0 < sum(isinstance(each, Call) for each, _ in inner) <= _MOST_STEPS:
        return None
    seconds: dict[LoopTeam | None, float] = dict.fromkeys((None, LoopTeam.GROUP, LoopTeam.GRID), 0)
    for operation, times in inner:
        for team, each in zip(seconds, _seconds(operation, gpu), strict=True):
            seconds[team] += times * each
    return min(seconds, key=seconds.__getitem__)


def _seconds(operation: Operation, gpu: GpuTarget) -> tuple[float, float, float]:
    """Of an operation without its parts: as launches, in one group, and in a cooperative launch."""
    if isinstance(operation, Call):
        cost, counts = kernel_cost(operation.plan), [*map(group_count, forks(operation.plan.schedule))]
        work, is_scalar = max(cost.bytes * rates.UNIT_BYTE, cost.flops * rates.UNIT_FLOP), cost.written_bytes <= 8
    elif isinstance(operation, Copy):
        size = operation.target.bytes
        work, counts, is_scalar = 2 * size * rates.UNIT_BYTE, [math.ceil(size / 4096)], size <= 8
    else:
        decisions = 1 if isinstance(operation, Switch) else 0
        if isinstance(operation, While) and operation.trips is None:
            decisions = UNKNOWN_TRIPS
        return decisions * rates.READ_BACK, decisions * rates.GROUP_STEP, decisions * rates.GRID_STEP
    spread = work / max(1, min(sum(counts), gpu.units))
    barriers = 0 if is_scalar and work < rates.GROUP_STEP else len(counts)  # every thread computes a counter for itself
    return (
        spread + len(counts) * rates.LAUNCH,
        work + sum(counts) * 2 * rates.GROUP_STEP,
        spread * _GRID_SLOWDOWN + barriers * rates.GRID_STEP,
    )
