"""Independent kernels that are each too small for threads, and that together are not, run side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from emitters.ir.target import Config
from emitters.model.machines import machine_of
from emitters.model.threads import dealt_loops
from fusion.planning.kernels import SharedKernel
from fusion.planning.program import Call, MemorySpace, Operation, Program, ProgramBuffer
from hlo.frozen import frozen

_MOST_CALLS = 128  # each is compared with all the others


@frozen(eq=False)
class Wave:
    """Calls of which none writes what another reads or writes. `cycles` is their mean."""

    calls: tuple[Call, ...]
    cycles: int


class _Bytes(NamedTuple):
    memory: ProgramBuffer | MemorySpace
    start: int
    stop: int
    written: bool


def in_waves(program: Program, kernels: Sequence[SharedKernel], config: Config) -> Iterator[Operation | Wave]:
    """The program's own operations. Inside a loop, buffers trade addresses, so it is left alone."""
    has_use = config.threaded and config.threads > 1 and len(program.operations) > 1
    serial = {call: time for k in kernels if has_use and (time := _serial_cycles(k, config)) for call in k.calls}
    least = 2 * machine_of(config.target).thread_cycles

    def pays(calls: Sequence[Call]) -> bool:
        """All but the longest call are what other threads can take off it."""
        times = [serial[call] for call in calls]
        return sum(times) - max(times) >= least

    for is_serial, group in groupby(program.operations, lambda each: isinstance(each, Call) and each in serial):
        if not is_serial:
            yield from group
            continue
        run = [call for call in group if isinstance(call, Call)]
        for start in range(0, len(run), _MOST_CALLS):
            calls = run[start : start + _MOST_CALLS]
            levels = _levels(calls, program) if pays(calls) else []
            if not any(map(pays, levels)):
                yield from calls
                continue
            for level in levels:
                yield from (
                    [Wave(tuple(level), sum(map(serial.__getitem__, level)) // len(level))] if pays(level) else level
                )


def _levels(calls: Sequence[Call], program: Program) -> list[list[Call]]:
    """Each call is one level after the last that writes what it touches, or reads what it writes."""
    levels: list[list[Call]] = []
    touched: dict[ProgramBuffer | MemorySpace, list[tuple[int, _Bytes]]] = defaultdict(list)
    for call in calls:
        own = list(_touched(call, program))
        after = (
            number + 1
            for new in own
            for number, old in touched[new.memory]
            if (new.written or old.written) and new.start < old.stop and old.start < new.stop
        )
        level = max(after, default=0)
        levels += [[]] * (level == len(levels))
        levels[level].append(call)
        for new in own:
            touched[new.memory].append((level, new))
    return levels


def _serial_cycles(kernel: SharedKernel, config: Config) -> int | None:
    """None for a kernel that takes threads itself, or whose time is unknown."""
    loops = dealt_loops(kernel.plan.schedule, config)
    if kernel.inline or not loops or any(distribution for _, distribution in loops):
        return None
    return int(sum(time for time, _ in loops))


def _touched(call: Call, program: Program) -> Iterator[_Bytes]:
    inputs, overwritten = len(call.plan.fusion.inputs), set(call.plan.aliases.values())
    for number, buffer in enumerate(call.arguments):
        base, start = buffer, 0
        while isinstance(host := program.places[base].within, ProgramBuffer):
            base, start = host, start + program.places[base].position
        start += program.places[base].position if host is MemorySpace.ARENA else 0
        memory = host if host is MemorySpace.ARENA else base
        yield _Bytes(memory, start, start + buffer.bytes, number >= inputs or number in overwritten)
