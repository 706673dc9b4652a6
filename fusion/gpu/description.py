"""A program as plain data that `launcher.Runner` follows: its arrays, its kernels and the order of their launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from emitters.gpu.target import ALIGNMENT
from fusion.devices.launcher import FORMAT
from fusion.gpu.outlining import Prototype
from fusion.planning.planned import Planned
from fusion.planning.program import (
    ARENA_ALIGNMENT,
    Adopt,
    Buffer,
    Call,
    Copy,
    Loop,
    Operation,
    Place,
    Program,
    Space,
    Switch,
)
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from indexing.rounding import round_up

_ARENA, _CONSTANTS, _TABLE = 0, 1, 2

# For each launch of each call: the number of its prototype, and the buffers that it takes.
Launches = Mapping[Call, Sequence[tuple[int, Sequence[Buffer]]]]


def resident(program: Program) -> Program:
    """The program for a device: what a CPU keeps on its stack or in its code joins the arena and the constant pool."""
    arena, pool, places = round_up(program.arena_bytes, ARENA_ALIGNMENT), list(program.pool), dict(program.places)
    for buffer, place in program.places.items():
        if place.within is Space.STACK:
            places[buffer] = Place(Space.ARENA, arena)
            arena += round_up(buffer.bytes, ARENA_ALIGNMENT)
        elif place.within is Space.GLOBAL:
            end = round_up(pool[-1][0] + pool[-1][1].array.nbytes, ARENA_ALIGNMENT) if pool else 0
            places[buffer] = Place(Space.POOL, end)
            pool.append((end, program.globals[place.position]))
    return replace(program, places=places, arena_bytes=arena, pool=tuple(pool), globals=())


def launches_of(planned: Planned, prototypes: Sequence[Prototype]) -> Launches:
    found: dict[Call, list[tuple[int, list[Buffer]]]] = {call: [] for each in planned.kernels for call in each.calls}
    for number, prototype in enumerate(prototypes):
        for call in planned.kernels[prototype.kernel].calls:
            found[call].append((number, [call.arguments[n] for n in prototype.arguments]))
    return found


def describe(planned: Planned, prototypes: Sequence[Prototype]) -> tuple[dict[str, Any], bytes]:
    """The description and the constants."""
    program, entry, target = resident(planned.program), planned.module.entry, planned.config.target
    if site := next(iter(program.foreign_sites), None):
        raise UnsupportedError(f"the custom call {site['target']} cannot run on target {target.name}", site)
    constants, buffers, steps = program.pool_bytes(), [], _Steps(planned, prototypes)
    for place in program.places.values():
        if isinstance(place.within, Buffer):
            found = {"buffer": steps.buffers[place.within], "offset": place.position}
        elif place.within is Space.TABLE:
            found = {"space": _TABLE + place.position, "offset": 0}
        else:
            found = {"space": _ARENA if place.within is Space.ARENA else _CONSTANTS, "offset": place.position}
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
        "kernels": [*map(asdict, prototypes)],
        "buffers": buffers,
        "operations": steps.of(program.operations),
    }
    return description, constants


def _array(value: Instruction) -> dict[str, Any]:
    dtype = value.dtype.numpy
    return {"dtype": dtype.name, "itemsize": dtype.itemsize, "shape": list(value.dims), "bytes": value.shape.bytes}


class _Steps:
    def __init__(self, planned: Planned, prototypes: Sequence[Prototype]) -> None:
        self.buffers = {buffer: number for number, buffer in enumerate(planned.program.places)}
        self.launches = launches_of(planned, prototypes)

    def of(self, operations: Sequence[Operation]) -> list[dict[str, Any]]:
        steps = []
        for operation in operations:
            if isinstance(operation, Call):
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
        assert isinstance(operation, Loop)
        return {
            "do": "loop",
            "condition": self.of(operation.condition),
            "predicate": numbers[operation.predicate],
            "body": self.of(operation.body),
            "cycles": [[numbers[buffer] for buffer in cycle] for cycle in operation.cycles],
            "restored": sorted([numbers[buffer], buffer.bytes] for buffer in operation.restored),
            **({} if operation.trips is None else {"trips": operation.trips}),
        }
