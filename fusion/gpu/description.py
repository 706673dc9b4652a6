"""A program as plain data that `launcher.Runner` follows: its arrays, its kernels and the order of their launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from emitters.gpu.target import ALIGNMENT
from fusion.devices.launcher import FORMAT
from fusion.gpu.launches import Launches
from fusion.gpu.loops.layout import LoopLaunch
from fusion.planning.planned import Planned
from fusion.planning.program import (
    Adopt,
    Call,
    Copy,
    MemorySpace,
    Operation,
    ProgramBuffer,
    Switch,
    While,
)
from hlo.ir import Instruction

_ARENA, _CONSTANTS, _TABLE = 0, 1, 2

_LAUNCH_FIELDS = ("symbol", "arguments", "grid", "threads", "workgroup_bytes", "dynamic_bytes", "cooperative")


def describe(planned: Planned, launches: Launches) -> tuple[dict[str, Any], bytes]:
    """The description and the constants."""
    program, entry, target = launches.program, planned.module.entry, planned.config.target
    constants, buffers, steps = program.pool_bytes(), [], _Steps(launches)
    for place in program.places.values():
        if isinstance(place.within, ProgramBuffer):
            found = {"buffer": steps.buffers[place.within], "offset": place.position}
        elif place.within is MemorySpace.TABLE:
            found = {"space": _TABLE + place.position, "offset": 0}
        else:
            found = {"space": _ARENA if place.within is MemorySpace.ARENA else _CONSTANTS, "offset": place.position}
        assert found["offset"] % ALIGNMENT == 0
        buffers.append(found)
    description = {
        "format": FORMAT,
        "name": planned.module.name,
        "target": target.name,
        "arch": target.cpu,
        "parameters": [*map(_array, entry.parameters)],
        "results": [*map(_array, entry.roots)],
        "arena_bytes": program.arena_bytes,
        "constant_bytes": len(constants),
        "kernels": [{name: getattr(each, name) for name in _LAUNCH_FIELDS} for each in launches.prototypes],
        "buffers": buffers,
        "operations": steps.of(program.operations),
    }
    return description, constants


def _array(value: Instruction) -> dict[str, Any]:
    dtype = value.dtype.numpy
    return {"dtype": dtype.name, "itemsize": dtype.itemsize, "shape": list(value.dims), "bytes": value.shape.bytes}


class _Steps:
    def __init__(self, launches: Launches) -> None:
        self.buffers = {buffer: number for number, buffer in enumerate(launches.program.places)}
        self.launches = launches.of

    def of(self, operations: Sequence[Operation]) -> list[dict[str, Any]]:
        steps = []
        for operation in operations:
            if isinstance(operation, Call | LoopLaunch):
                steps += [
                    {"do": "launch", "kernel": kernel, "arguments": [self.buffers[buffer] for buffer in buffers]}
                    for kernel, buffers in self.launches[operation]
                ]
            elif not isinstance(operation, Copy | Adopt) or operation.target.bytes:
                steps.append(self._step(operation))
        return steps

    def _step(self, operation: Operation) -> dict[str, Any]:
        numbers = self.buffers
        match operation:
            case Copy(target, source) | Adopt(target, source):
                return {"do": "copy", "target": numbers[target], "source": numbers[source], "bytes": target.bytes}
            case Switch(index, branches):
                return {"do": "switch", "index": numbers[index], "branches": [*map(self.of, branches)]}
        assert isinstance(operation, While)
        return {
            "do": "loop",
            "condition": self.of(operation.condition),
            "predicate": numbers[operation.predicate],
            "body": self.of(operation.body),
            "cycles": [[numbers[buffer] for buffer in cycle] for cycle in operation.cycles],
            "restored": sorted([numbers[buffer], buffer.bytes] for buffer in operation.restored),
            **({} if operation.trips is None else {"trips": operation.trips}),
        }
