"""The launch of a loop, and where each of its buffers lies.

A *unit* is a buffer that the loop names and that lies in no other such buffer. One that nothing outside uses can lie
anywhere. One that a coupled loop shares with the rest of the program moves only if it is copied in and out.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from emitters.gpu.target import ALIGNMENT, THREADS, GpuTarget
from fusion.gpu.loops.teams import LoopTeam, executed
from fusion.gpu.outlining import Prototype
from fusion.planning.program import Call, Copy, MemorySpace, Operation, Program, ProgramBuffer, While, buffers_of, walk
from indexing.rounding import round_up

# Estimates.
_REPLICATED_BYTES = 16  # of a value that every thread of a team computes for itself
_REGISTER_BYTES = 256  # of a value of a thread that is a team. It can be expected to end up in registers
_LOCAL_BYTES = 1024  # of its larger ones. The driver reserves local memory for every thread that the card can hold
_LEAST_ROOM, _MOST_ROOM = 6 << 10, 96 << 10  # of workgroup memory. What is left of it is the L1 cache
_MOST_THREADS = 512  # in a group, which leaves each 128 registers
_MOST_SPILLED_BYTES = 256 << 20

# For each launch of a call: its prototype, and the buffers that it takes.
Steps = Mapping[Call, Sequence[tuple[Prototype, Sequence[ProgramBuffer]]]]


@dataclass(eq=False)
class LoopLaunch:
    """The operation that launches a loop on `arguments`, and then on an area of `area_bytes` if it needs one.

    Each thread has its own copy of the `private` units. `shared` has offsets into workgroup memory, and `spilled` into
    a team's `spill_bytes` of the area. The area of a grid is its barrier's counter, which must start at zero.
    """

    loop: While
    team: LoopTeam
    units: Mapping[ProgramBuffer, ProgramBuffer]
    written: set[ProgramBuffer]
    groups: int = 1
    threads: int = 1
    arguments: list[ProgramBuffer] = field(default_factory=list)
    private: list[ProgramBuffer] = field(default_factory=list)
    shared: dict[ProgramBuffer, int] = field(default_factory=dict)
    spilled: dict[ProgramBuffer, int] = field(default_factory=dict)
    workgroup_bytes: int = 0
    spill_bytes: int = 0

    @property
    def teams(self) -> int:
        return (self.groups * (self.threads if self.team is LoopTeam.THREAD else 1)) if self.loop.parallel else 1

    @property
    def area_bytes(self) -> int:
        return ALIGNMENT if self.team is LoopTeam.GRID else self.teams * self.spill_bytes


def written_by(operation: Operation) -> Sequence[ProgramBuffer]:
    if isinstance(operation, Call):
        plan, arguments = operation.plan, operation.arguments
        return [*(arguments[n] for n in plan.aliases.values()), *arguments[len(plan.fusion.inputs) :]]
    if isinstance(operation, While):
        counter = [operation.parallel.counter] if operation.parallel else []
        return [*counter, *(buffer for cycle in operation.cycles for buffer in cycle)]
    return [operation.target] if isinstance(operation, Copy) else []


def hosts_of(buffer: ProgramBuffer, program: Program) -> list[ProgramBuffer]:
    """The buffer, the one that it lies in, and so on."""
    chain = [buffer]
    while isinstance(host := program.places[chain[-1]].within, ProgramBuffer):
        chain.append(host)
    return chain


class Layouts:
    def __init__(self, program: Program, steps: Steps, gpu: GpuTarget) -> None:
        self.program, self.steps, self.gpu = program, steps, gpu
        self._uses = self._uses_of_roots(program.operations)

    def _root(self, buffer: ProgramBuffer) -> ProgramBuffer:
        return hosts_of(buffer, self.program)[-1]

    def _uses_of_roots(self, operations: Sequence[Operation]) -> Counter[ProgramBuffer]:
        return Counter(self._root(buffer) for operation in walk(operations) for buffer in buffers_of(operation))

    def of(self, loop: While, team: LoopTeam) -> LoopLaunch:
        operations = [operation for operation, _ in executed(loop)]
        named = dict.fromkeys(buffer for operation in operations for buffer in _named(operation))
        units = {b: next(x for x in reversed(hosts_of(b, self.program)) if x in named) for b in named}
        launch = LoopLaunch(loop, team, units, {units[b] for each in operations for b in written_by(each)})
        steps = [step for each in operations if isinstance(each, Call) for step in self.steps[each]]
        self._size(launch, [step for step, _ in steps])
        self._place(launch, operations, {units[b] for step, buffers in steps if step.copies_async for b in buffers})
        if launch.spill_bytes:  # the teams then take several trips each
            each = launch.spill_bytes * launch.teams // launch.groups
            resident = self.gpu.units * min(self.gpu.unit_groups, self.gpu.unit_threads // launch.threads)
            launch.groups = max(1, min(launch.groups, resident, _MOST_SPILLED_BYTES // each))
        return launch

    def _size(self, launch: LoopLaunch, steps: Sequence[Prototype]) -> None:
        gpu, parallel = self.gpu, launch.loop.parallel
        launch.workgroup_bytes = max((step.workgroup_bytes for step in steps), default=0)
        widest = round_up(max((step.threads for step in steps), default=1), gpu.subgroup)
        most = max((math.prod(step.grid) * step.threads for step in steps), default=1)
        if launch.team is LoopTeam.THREAD:
            if parallel:  # few elements are spread over all the multiprocessors
                launch.threads = gpu.subgroup * (4 if parallel.trips.total >= 16 * gpu.subgroup * gpu.units else 1)
                launch.groups = -(-parallel.trips.total // launch.threads)
        elif parallel:
            launch.groups, launch.threads = parallel.trips.total, widest
        else:
            units = gpu.units if launch.team is LoopTeam.GRID else 1
            limit = (
                THREADS
                if any(step.is_joint and step.workgroup_bytes > _LEAST_ROOM for step in steps)
                else _MOST_THREADS
            )
            launch.threads = max(widest, min(limit, round_up(-(-most // units), widest)))
            joint = (math.prod(step.grid) for step in steps if step.is_joint)
            launch.groups = min(units, max(-(-most // launch.threads), *joint, 1))

    def _place(self, launch: LoopLaunch, operations: Sequence[Operation], in_global: set[ProgramBuffer]) -> None:
        """`cp.async` reads global memory alone, so its arrays stay `in_global`."""
        loop, places = launch.loop, self.program.places
        units = [unit for unit in dict.fromkeys(launch.units.values()) if places[unit].within is not MemorySpace.GLOBAL]
        roots = {unit: self._root(unit) for unit in units}
        if loop.parallel:
            own = movable = {unit for unit in units if roots[unit] in loop.parallel.private or not unit.bytes}
        else:
            inside, siblings = self._uses_of_roots([loop]), Counter(roots.values())
            own = {u for u, root in roots.items() if inside[root] == self._uses[root]}
            own &= {u for u, root in roots.items() if places[root].within in (MemorySpace.STACK, MemorySpace.ARENA)}
            movable = own | {unit for unit in launch.written if siblings[roots[unit]] == 1}
        ordered = sorted(movable - in_global, key=lambda unit: (unit.bytes, unit.number))
        if launch.team is LoopTeam.THREAD:
            local = 0
            for unit in ordered:
                local += unit.bytes * (unit.bytes > _REGISTER_BYTES)
                launch.private += [unit] * (local <= _LOCAL_BYTES)
        else:
            launch.private = self._replicated(launch, operations, [u for u in ordered if u.bytes <= _REPLICATED_BYTES])
        moved, room = set(launch.private), self._room(launch)
        for unit in ordered:
            if unit not in moved and launch.workgroup_bytes + _padded(unit) <= room:
                launch.shared[unit] = launch.workgroup_bytes
                launch.workgroup_bytes += _padded(unit)
        moved.update(launch.shared)
        for unit in units:
            if unit in own and unit not in moved and loop.parallel:
                launch.spilled[unit] = launch.spill_bytes
                launch.spill_bytes += _padded(unit)
            elif unit not in own or unit not in moved:
                launch.arguments.append(unit)

    def _room(self, launch: LoopLaunch) -> int:
        """Workgroup memory that lets all the groups be resident at once, if they can be."""
        gpu = self.gpu
        if launch.team is not LoopTeam.GROUP:
            return 0
        resident = min(-(-launch.groups // gpu.units), gpu.unit_groups, gpu.unit_threads // launch.threads)
        return min(gpu.workgroup_bytes, max(_LEAST_ROOM, _MOST_ROOM // resident))

    def _replicated(
        self, launch: LoopLaunch, operations: Sequence[Operation], small: Iterable[ProgramBuffer]
    ) -> list[ProgramBuffer]:
        """The units that only copies and single threads write, and only along with others of their kind."""
        found, changed = dict.fromkeys(small), True
        calls = [(each, {launch.units[b] for b in written_by(each)}) for each in operations if isinstance(each, Call)]
        while changed:
            changed = False
            for call, written in calls:
                alone = all(step.threads == 1 for step, _ in self.steps[call]) and written <= found.keys()
                for unit in () if alone else written & found.keys():
                    del found[unit]
                    changed = True
        return list(found)


def _named(operation: Operation) -> Sequence[ProgramBuffer]:
    counted = isinstance(operation, While) and operation.trips is not None
    return written_by(operation) if counted else buffers_of(operation)


def _padded(unit: ProgramBuffer) -> int:
    return round_up(unit.bytes, ALIGNMENT)
