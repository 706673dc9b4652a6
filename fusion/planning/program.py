"""A module as steps on buffers, and where each buffer lies: what the driver runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property

from emitters.ir.plan import KernelPlan
from fusion.planning.steps import Trips
from hlo.frozen import frozen
from hlo.ir import Instruction, Literal
from indexing.rounding import power_of_two_above

ARENA_ALIGNMENT = 64


@frozen(eq=False)
class ProgramBuffer:
    """Bytes that hold a value, and then each value that overwrites it in place."""

    number: int
    bytes: int
    element_bytes: int

    def __repr__(self) -> str:
        return f"b{self.number}"


class MemorySpace(Enum):
    """What the position of a `Place` counts."""

    TABLE = "table"  # an entry of the caller's pointers: the parameters, then the results
    ARENA = "arena"  # bytes into the arena
    POOL = "pool"  # bytes into the constant pool
    GLOBAL = "global"  # an entry of `Program.globals`, whose contents LLVM can fold
    STACK = "stack"  # nothing: the buffer is an alloca of its own, which LLVM can keep in registers


@frozen
class Place:
    """Where a buffer lies: in a space, or `position` bytes into another buffer that has no use for them meanwhile."""

    within: MemorySpace | ProgramBuffer
    position: int = 0

    def __str__(self) -> str:
        if isinstance(self.within, ProgramBuffer):
            return f"{self.within}+{self.position}"
        return "stack" if self.within is MemorySpace.STACK else f"{self.within.value}[{self.position}]"


@frozen(eq=False)
class Call:
    """A kernel on its arguments. `plan.aliases` includes the optional aliases that were taken."""

    plan: KernelPlan
    arguments: tuple[ProgramBuffer, ...]
    inline: bool = False


@frozen
class Copy:
    target: ProgramBuffer
    source: ProgramBuffer


@frozen
class Adopt:
    """A donated parameter becomes its result. That is no work, unless the caller passed two different buffers."""

    target: ProgramBuffer
    source: ProgramBuffer


@frozen(eq=False)
class Foreign:
    site: int
    operands: tuple[ProgramBuffer, ...]
    results: tuple[ProgramBuffer, ...]


@frozen(eq=False)
class Parallel:
    """How the trips of a loop run on several threads. Each thread has its own copy of the `private` stack buffers.

    The condition is not run: `counter` gets the number of each trip.
    """

    trips: Trips
    counter: ProgramBuffer
    private: frozenset[ProgramBuffer]


@frozen(eq=False)
class While:
    """While `condition` leaves true in `predicate`, run `body`.

    After each iteration, each buffer in one of `cycles` takes the address that the next one had. After the last, the
    buffers have their own addresses back, and the contents of those in `restored` are moved there. `trips` is the
    number of iterations, if that is a constant.
    """

    condition: tuple[Operation, ...]
    predicate: ProgramBuffer
    body: tuple[Operation, ...]
    cycles: tuple[tuple[ProgramBuffer, ...], ...] = ()
    restored: frozenset[ProgramBuffer] = frozenset()
    trips: int | None = None
    parallel: Parallel | None = None
    instruction: Instruction | None = None  # the `while` that it comes from


@frozen(eq=False)
class Switch:
    """Run the branch that the s32 in `index` picks, or the last if it picks none."""

    index: ProgramBuffer
    branches: tuple[tuple[Operation, ...], ...]


Operation = Call | Copy | Adopt | Foreign | While | Switch


def walk(operations: Sequence[Operation]) -> Iterator[Operation]:
    """The operations and all that are nested in them, in the order of the text."""
    stack = list(reversed(operations))
    while stack:
        operation = stack.pop()
        yield operation
        if isinstance(operation, While):
            stack.extend(reversed(operation.condition + operation.body))
        elif isinstance(operation, Switch):
            stack.extend(inner for branch in reversed(operation.branches) for inner in reversed(branch))


def buffers_of(operation: Operation) -> tuple[ProgramBuffer, ...]:
    """Those that it names itself, without those of the operations in it."""
    match operation:
        case Call(arguments=arguments):
            return arguments
        case Copy(target, source) | Adopt(target, source):
            return target, source
        case Foreign(_, operands, results):
            return *operands, *results
        case While(predicate=predicate, cycles=cycles):
            return predicate, *(buffer for cycle in cycles for buffer in cycle)
    return (operation.index,)


@frozen(eq=False)
class Program:
    """`pool` has the offset of each large constant, and `foreign_sites` the custom call of each site."""

    operations: tuple[Operation, ...]
    places: Mapping[ProgramBuffer, Place]
    arena_bytes: int
    pool: tuple[tuple[int, Literal], ...]
    globals: tuple[Literal, ...]
    foreign_sites: tuple[Instruction, ...]

    @cached_property
    def alignments(self) -> dict[ProgramBuffer, int]:
        """The alignment that each buffer is sure to have, wherever a loop has rotated it to."""
        known = {buffer: _own_alignment(buffer, place) for buffer, place in self.places.items()}
        limited: dict[ProgramBuffer, list[ProgramBuffer]] = {buffer: [] for buffer in known}
        for buffer, place in self.places.items():
            if isinstance(place.within, ProgramBuffer):
                limited[place.within].append(buffer)
        for loop in walk(self.operations):
            for cycle in loop.cycles if isinstance(loop, While) else ():
                for number, buffer in enumerate(cycle):
                    limited[buffer].append(cycle[number - 1])
        work = list(known)
        while work:
            buffer = work.pop()
            for other in limited[buffer]:
                if known[other] > known[buffer]:
                    known[other] = known[buffer]
                    work.append(other)
        return known

    def pool_bytes(self) -> bytes:
        parts, end = list[bytes | memoryview](), 0
        for offset, literal in self.pool:
            parts += [bytes(offset - end), literal.array.reshape(-1).view("u1").data]
            end = offset + literal.array.nbytes
        return b"".join(parts)

    def __str__(self) -> str:
        lines = [f"arena {self.arena_bytes} bytes"]
        ordered = sorted(self.places, key=lambda buffer: buffer.number)
        lines += [f"{buffer}: {buffer.bytes} bytes at {self.places[buffer]}" for buffer in ordered]
        return "\n".join([*lines, *_lines(self.operations, "")]) + "\n"


def _own_alignment(buffer: ProgramBuffer, place: Place) -> int:
    if place.within is MemorySpace.TABLE:
        return buffer.element_bytes
    if place.within in (MemorySpace.STACK, MemorySpace.GLOBAL):
        return min(power_of_two_above(buffer.bytes), ARENA_ALIGNMENT)
    return ARENA_ALIGNMENT


def _names(buffers: Sequence[ProgramBuffer]) -> str:
    return ", ".join(map(repr, buffers))


def _lines(operations: Sequence[Operation], indent: str) -> Iterator[str]:
    inner = indent + "  "
    for operation in operations:
        match operation:
            case Call(plan, arguments, inline):
                in_place = [arguments[number] for number in plan.aliases.values()]
                suffix = f" overwrites {_names(in_place)}" if in_place else ""
                yield f"{indent}{'inline' if inline else 'call'} {plan.fusion.name}({_names(arguments)}){suffix}"
            case Copy(target, source):
                yield f"{indent}copy {source} to {target}"
            case Adopt(target, source):
                yield f"{indent}adopt {source} as {target}"
            case Foreign(site, operands, results):
                yield f"{indent}foreign {site}({_names(operands)}) writes {_names(results)}"
            case While(body=body, parallel=Parallel(trips, counter)):
                yield f"{indent}for {counter} below {trips.total}, in parallel"
                yield from _lines(body, inner)
            case While(condition, predicate, body, cycles, restored):
                yield f"{indent}loop"
                yield from _lines(condition, inner)
                yield f"{inner}leave unless {predicate}"
                yield from _lines(body, inner)
                yield from (f"{inner}rotate {_names(cycle)}" for cycle in cycles)
                if restored:
                    yield f"{indent}restore {_names([b for cycle in cycles for b in cycle if b in restored])}"
            case Switch(index, branches):
                for number, branch in enumerate(branches):
                    yield f"{indent}case {index} = {number if number + 1 < len(branches) else 'other'}"
                    yield from _lines(branch, inner)
