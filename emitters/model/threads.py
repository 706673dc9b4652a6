"""How many threads a loop over work groups pays for."""

from __future__ import annotations

import math

from emitters.ir.schedule import Schedule, forks, group_count
from emitters.ir.target import Config, Target
from emitters.model import costs
from emitters.model.machines import FULL_TREES, machine_of
from hlo.frozen import frozen

MAX_CHUNKS_PER_THREAD = 32  # an estimate


@frozen
class Distribution:
    threads: int
    chunks_per_thread: int
    cyclic: bool

    @property
    def chunks(self) -> int:
        return self.threads * self.chunks_per_thread


def has_use_for_threads(cycles: float, target: Target) -> bool:
    """Whether work of this length may fork for itself."""
    return cycles > 2 * machine_of(target).thread_cycles


def distribute(groups: int, cycles_per_group: int, uneven: bool, config: Config) -> Distribution | None:
    """How to deal out a loop's groups, or None if one thread is faster."""
    machine, cycles = machine_of(config.target), groups * cycles_per_group
    threads = min(config.threads, groups, cycles // machine.thread_cycles)
    if not config.threaded or threads < 2:
        return None
    # More threads make the fork dearer, most of all those that add a level to its tree.
    even = math.isqrt(int(cycles / machine.member_cycles))
    choices = {min(threads, count) for count in (threads, max(even, 2), *FULL_TREES[1:])}
    threads = min(sorted(choices), key=lambda count: cycles / count + machine.fork_cycles(count))
    chunks = min(-(-groups // threads), cycles // threads // machine.chunk_cycles, MAX_CHUNKS_PER_THREAD)
    return Distribution(threads, max(chunks, 1), uneven and chunks > 1)


def dealt_loops(schedule: Schedule, config: Config) -> list[tuple[float, Distribution | None]]:
    """For each loop over work groups, its cycles on one thread and how it is dealt out."""
    loops = ((group_count(loop), costs.cycles((loop,), config.target)) for loop in forks(schedule))
    return [(time, distribute(groups, int(time / groups), False, config)) for groups, time in loops]
