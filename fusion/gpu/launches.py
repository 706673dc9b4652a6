"""A program as a device runs it: every buffer in device memory, and each launch with its prototype and its buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from emitters.gpu.target import ALIGNMENT, gpu_of
from fusion.gpu.loops.layout import Layouts, LoopLaunch, Steps
from fusion.gpu.loops.teams import LoopTeam, choose_teams, executed
from fusion.gpu.outlining import Prototype
from fusion.planning.planned import Planned
from fusion.planning.program import (
    ARENA_ALIGNMENT,
    Call,
    Copy,
    MemorySpace,
    Place,
    Program,
    ProgramBuffer,
    Switch,
    While,
    walk,
)
from hlo import ops
from hlo.dtypes import U8
from hlo.errors import UnsupportedError
from indexing.rounding import round_up
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class Launches:
    """`of` has, for each operation that the host launches, the number of each prototype and the buffers for it.

    `steps` has the launches that the emitters wrote, some of which `loops` have taken in.
    """

    program: Program
    prototypes: tuple[Prototype, ...]
    of: Mapping[Call | LoopLaunch, Sequence[tuple[int, Sequence[ProgramBuffer]]]]
    steps: Steps
    loops: Mapping[LoopLaunch, Prototype]


def find_launches(planned: Planned, outlined: Sequence[Prototype]) -> Launches:
    program, gpu = planned.program, gpu_of(planned.config)
    if site := next(iter(program.foreign_sites), None):
        raise UnsupportedError(f"the custom call {site['target']} cannot run on target {gpu.name}", site)
    steps: dict[Call, list] = {call: [] for each in planned.kernels for call in each.calls}
    for prototype in outlined:
        for call in planned.kernels[prototype.kernel].calls:
            steps[call].append((prototype, [call.arguments[n] for n in prototype.arguments]))
    layouts, teams = Layouts(program, steps, gpu), choose_teams(planned)
    inside = {loop: layouts.of(loop, teams[loop]) for loop in walk(program.operations) if loop in teams}

    first = max((buffer.number for buffer in program.places), default=0) + 1
    area = ProgramBuffer(first, max((each.area_bytes for each in inside.values()), default=0), ALIGNMENT)
    counter, zero = ProgramBuffer(first + 1, ALIGNMENT, ALIGNMENT), ProgramBuffer(first + 2, ALIGNMENT, ALIGNMENT)
    if area.bytes:
        places = {
            area: Place(MemorySpace.STACK),
            counter: Place(area),
            zero: Place(MemorySpace.GLOBAL, len(program.globals)),
        }
        constants = *program.globals, ops.constant([0] * ALIGNMENT, U8)["value"]
        program = replace(program, places={**program.places, **places}, globals=constants)
    program = replace(program, operations=_with_launches(program.operations, inside, Copy(counter, zero)))

    found: dict[Call | LoopLaunch, list] = {op: steps[op] for op in walk(program.operations) if isinstance(op, Call)}
    launched, loops = {prototype for each in found.values() for prototype, _ in each}, {}
    for number, launch in enumerate(inside.values()):
        buffers, size = [*launch.arguments, *[area] * bool(launch.area_bytes)], launch.workgroup_bytes
        gpu.check(symbol := f"loop{number}", WorkDimensions(launch.groups, launch.threads), size, len(buffers))
        sizes = (launch.groups, 1), launch.threads, size, size
        loops[launch] = Prototype(
            symbol, -1, tuple(range(len(buffers))), *sizes, cooperative=launch.team is LoopTeam.GRID
        )
        found[launch] = [(loops[launch], buffers)]

    ordered = [*(each for each in outlined if each in launched), *loops.values()]
    numbers = {prototype: number for number, prototype in enumerate(ordered)}
    numbered = {operation: [(numbers[p], buffers) for p, buffers in own] for operation, own in found.items()}
    # A kernel that is also a step has its workgroup memory where the steps do.
    taken = {step for loop in inside for op, _ in executed(loop) if isinstance(op, Call) for step, _ in steps[op]}
    prototypes = (replace(each, dynamic_bytes=each.workgroup_bytes) if each in taken else each for each in ordered)
    private = {buffer for loop in inside if loop.parallel for buffer in loop.parallel.private}
    return Launches(_resident(program, private), tuple(prototypes), numbered, steps, loops)


def _with_launches(operations: Sequence, inside: Mapping[While, LoopLaunch], clear: Copy) -> tuple:
    """`clear` zeroes the counter of a grid's barrier."""
    rewritten: list = []
    for operation in operations:
        if isinstance(operation, Switch):
            branches = tuple(_with_launches(branch, inside, clear) for branch in operation.branches)
            operation = replace(operation, branches=branches)
        elif isinstance(operation, While) and operation in inside:
            operation = inside[operation]
            rewritten += [clear] * (operation.team is LoopTeam.GRID)
        elif isinstance(operation, While):
            condition, body = (_with_launches(part, inside, clear) for part in (operation.condition, operation.body))
            operation = replace(operation, condition=condition, body=body)
        rewritten.append(operation)
    return tuple(rewritten)


def _resident(program: Program, private: set[ProgramBuffer]) -> Program:
    """What a CPU keeps on its stack or in its code joins the arena and the constant pool."""
    arena, pool, places = round_up(program.arena_bytes, ARENA_ALIGNMENT), list(program.pool), dict(program.places)
    for buffer, place in program.places.items():
        if place.within is MemorySpace.STACK:
            places[buffer] = Place(MemorySpace.ARENA, arena)
            arena += 0 if buffer in private else round_up(buffer.bytes, ARENA_ALIGNMENT)
        elif place.within is MemorySpace.GLOBAL:
            end = round_up(pool[-1][0] + pool[-1][1].array.nbytes, ARENA_ALIGNMENT) if pool else 0
            places[buffer] = Place(MemorySpace.POOL, end)
            pool.append((end, program.globals[place.position]))
    return replace(program, places=places, arena_bytes=arena, pool=tuple(pool), globals=())
