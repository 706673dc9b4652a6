"""The rates of each kind of machine. Every estimate of time takes its numbers from here, in cycles."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from emitters.ir.target import Target
from hlo.frozen import frozen

FAN_OUT = 4  # of the thread pool's tree. A wake-up is a system call of some microseconds, so it is small
FULL_TREES = tuple((FAN_OUT**levels - 1) // (FAN_OUT - 1) for levels in range(1, 7))  # 1, 5, 21, ... threads
_MOST_L3_BYTES = 32 << 20  # a larger cache is shared with many other cores


class Level(NamedTuple):
    """Where a kernel's arrays live."""

    name: str
    bytes_per_cycle: float  # for one core
    cores: int  # that use up the bandwidth of the whole level; an estimate
    row_wait: float  # at the start of a row that is too short for the hardware to prefetch


@frozen
class Machine:
    """The defaults are fitted to `benchmarks/ladder.py` on a Zen 3, and serve every chip that has no table."""

    issue_width: float = 2.8  # vector instructions in a cycle
    window: int = 96  # waiting instructions, among which the core finds work of later steps by itself
    loop_cycles: float = 0.5
    load_latency: float = 7
    float_latency: float = 3
    integer_latency: float = 1.5
    scalar_step: float = 1  # a lookup, an exchange or a multiply-add that goes lane by lane
    streamed_bytes: float = 16  # in a cycle, where the level is not known

    l2: Level = Level("L2", 32, 256, 0)
    l3: Level = Level("L3", 12.5, 16, 24)
    memory: Level = Level("memory", 3.7, 6, 130)
    prefetch_cycles: float = 0.4  # for each line
    prefetch_issue: float = 0  # and more for each, which only a loop that waits for its data hides
    copy_cycles: float = 5  # for each line that is staged
    hidden_wait: float = 0.65  # the part of a row's wait that a prefetch hides
    contention: float = 0.1  # the part of the shorter of computation and transfer that still adds to the longer
    bursts: float = 1.15  # transfers are this much slower in stages that come and go than as a steady stream

    call_cycles: float = 20
    fork_join_cycles: float = 2500  # warm: 700 to 3,500, by how far apart the cores are
    member_cycles: float = 30  # that each thread of a fork adds, for its cache lines and its steals; an estimate
    thread_cycles: int = 6000  # the least work for which another thread pays, since its data has to move too
    moved_bytes: float = 6  # in a cycle, from one core's cache to another's: 4 to 13, by how far apart they are
    chunk_cycles: int = 4000  # claiming a chunk costs some tens of cycles, and at the end threads wait for at most one

    def fork_cycles(self, threads: int) -> float:
        """A fork and its join go down and up each level of the pool's tree."""
        levels = next(level for level, size in enumerate(FULL_TREES) if threads <= size)
        return levels * self.fork_join_cycles + (threads - 1) * self.member_cycles

    def level_of(self, footprint: float, target: Target) -> Level:
        if footprint <= 2 * target.l2_bytes:
            return self.l2
        return self.l3 if footprint <= 0.8 * min(target.l3_bytes, _MOST_L3_BYTES) else self.memory


_ZEN3 = Machine()
# Its own prefetchers follow short rows, and its loops take whole lines at a time, so a prefetch gains less.
_ZEN5 = replace(
    _ZEN3,
    l3=Level("L3", 18, 16, 3),
    memory=Level("memory", 8.3, 6, 12),
    prefetch_cycles=0,
    prefetch_issue=2.9,
    contention=0.02,
    bursts=1.06,
)
_TABLES = {"znver5": _ZEN5}


def machine_of(target: Target) -> Machine:
    return _TABLES.get(target.cpu, _ZEN3)
