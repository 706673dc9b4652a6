"""Teams of threads that each take one task, such as a row, a signal or a matrix, and share workgroup memory for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import GpuTarget
from emitters.ir.building import allocate, below, counter, groups, loop
from emitters.ir.schedule import Primitive, Role, Schedule, Storage
from emitters.values.site import Site
from hlo.ir import Instruction
from indexing.expr import Constraint, Expr


@dataclass(frozen=True)
class Teams:
    """A group has `slots` teams of `members` threads. If they are `interleaved`, neighbours are in different teams."""

    tasks: int
    members: int
    slots: int
    interleaved: bool = False

    @staticmethod
    def of(gpu: GpuTarget, tasks: int, members: int = 1, task_bytes: int = 0, interleaved: bool = False) -> Teams:
        """`members` is a power of two. Groups are as large as memory allows, while there are enough for the device."""
        slots, least = max(1, gpu.threads // members), max(1, gpu.subgroup // members)
        while slots > least and (slots * task_bytes > gpu.roomy_bytes or tasks < slots * gpu.units):
            slots //= 2
        while slots * task_bytes > gpu.workgroup_bytes and slots > 1:  # the subgroup must stay full
            slots, members = slots // 2, members * 2
        return Teams(tasks, members, slots, interleaved)

    @property
    def group(self) -> Expr:
        return counter("group", -(-self.tasks // self.slots))

    @property
    def slot(self) -> Expr:
        return counter("team", self.slots)

    @property
    def member(self) -> Expr:
        return counter("member", self.members)

    @property
    def task(self) -> Expr:
        return self.group * self.slots + self.slot

    @property
    def is_real(self) -> Constraint:
        return below(self.task, self.tasks)

    def spread(self, count: int) -> tuple[Expr, tuple[Constraint, ...]]:
        """The positions that `Team.each` gives, and where they and the task exist."""
        position = counter("step", -(-count // self.members)) * self.members + self.member
        return position, (self.is_real, below(position, count))

    def schedule(self, core: Primitive, shared: Sequence[Instruction] = ()) -> Schedule:
        outer, inner = (self.member, self.slot) if self.interleaved else (self.slot, self.member)
        threads = loop(Role.THREAD, outer, *loop(Role.THREAD, inner, core), stride=inner.high + 1)
        return groups([self.group], *allocate(Storage.WORKGROUP, shared, *threads))


class Team:
    """One team in a kernel. One past the last task repeats it, so that it meets every barrier, and stores nothing."""

    def __init__(self, teams: Teams, kernel: GpuKernel, site: Site) -> None:
        self.kernel, self.members, self._tasks = kernel, teams.members, teams.tasks
        self._own, self.slot, self.member = site.each((teams.task, teams.slot, teams.member))
        self.task = kernel.indices.clamped(self._own, 0, teams.tasks - 1)

    @contextmanager
    def each(self, count: int) -> Iterator[Expr]:
        """The members share out `range(count)`, with neighbours at neighbouring positions."""
        kernel, steps = self.kernel, -(-count // self.members)
        with kernel.loop(0, steps) as step, kernel.within(step * self.members + self.member, count) as position:
            yield position

    def storing(self) -> AbstractContextManager[Expr]:
        """Around stores to global memory."""
        return self.kernel.within(self._own, self._tasks)
