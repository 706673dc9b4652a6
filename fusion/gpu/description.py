"""A program as plain data that `launcher.Runner` follows: its arrays, its kernels and the order of their launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from emitters.gpu.target import ALIGNMENT
from fusion.gpu.launcher import FORMAT
from fusion.gpu.outlining import Prototype
from fusion.planning.program import ARENA_ALIGNMENT, Adopt, Buffer, Call, Copy, Loop, Operation, Space, Switch
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from indexing.rounding import round_up

if TYPE_CHECKING:
    from fusion.compiler import Planned

_ARENA, _CONSTANTS, _TABLE = 0, 1, 2


def describe(planned: Planned, prototypes: Sequence[Prototype]) -> tuple[dict[str, Any], bytes]:
    """The description and the constants. What a CPU keeps on its stack or in its code joins the arena and the pool."""
    program, entry, target = planned.program, planned.module.entry, planned.config.target
    if site := next(iter(program.foreign_sites), None):
        raise UnsupportedError(f"the custom call {site['target']} cannot run on target {target.name}", site)
    arena, constants, buffers = round_up(program.arena_bytes, ARENA_ALIGNMENT), bytearray(program.pool_bytes()), []
    steps = _Steps(planned, prototypes)
    for buffer, place in program.places.items():
        if isinstance(place.within, Buffer):
            found = {"buffer": steps.buffers[place.within], "offset": place.position}
        elif place.within is Space.TABLE:
            found = {"space": _TABLE + place.position, "offset": 0}
        elif place.within is Space.STACK:
            found = {"space": _ARENA, "offset": arena}
            arena += round_up(buffer.bytes, ARENA_ALIGNMENT)
        elif place.within is Space.GLOBAL:
            constants += bytes(-len(constants) % ARENA_ALIGNMENT)
            found = {"space": _CONSTANTS, "offset": len(constants)}
            constants += program.globals[place.position].array.tobytes()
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
        "arena_bytes": arena,
        "constant_bytes": len(constants),
        "kernels": [*map(asdict, prototypes)],
        "buffers": buffers,
        "operations": steps.of(program.operations),
    }
    return description, bytes(constants)


def _array(value: Instruction) -> dict[str, Any]:
    dtype = value.dtype.numpy
    return {"dtype": dtype.name, "itemsize": dtype.itemsize, "shape": list(value.dims), "bytes": value.shape.bytes}


class _Steps:
    def __init__(self, planned: Planned, prototypes: Sequence[Prototype]) -> None:
        self.prototypes = prototypes
        self.buffers = {buffer: number for number, buffer in enumerate(planned.program.places)}
        self.kernels = {call: number for number, kernel in enumerate(planned.kernels) for call in kernel.calls}

    def of(self, operations: Sequence[Operation]) -> list[dict[str, Any]]:
        return [self._step(op) for op in operations if not isinstance(op, Copy | Adopt) or op.target.bytes]

    def _step(self, operation: Operation) -> dict[str, Any]:
        numbers = self.buffers
        match operation:
            case Call():
                kernel = self.kernels[operation]
                arguments = [numbers[operation.arguments[n]] for n in self.prototypes[kernel].arguments]
                return {"do": "launch", "kernel": kernel, "arguments": arguments}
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
        }
