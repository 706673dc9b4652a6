"""The ledger of buffer assignment: the buffers, when each is in use, and the places that are already settled."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from fusion.planning.arena import Lifetime, pack
from fusion.planning.program import ARENA_ALIGNMENT, MemorySpace, Operation, Place, Program, ProgramBuffer
from hlo.dtypes import U8
from hlo.ir import Instruction, Literal
from hlo.shape import Shape
from indexing.rounding import round_up

# Up to this size a value is cheaper to copy than to reach through a rotating pointer, and may live in registers.
# 64 was a little slower on an ODE solver, HMC and NUTS, and 1,024 on the last two.
SMALL_BYTES = 256

# Buffers on the stack share no space, so past this many bytes the arena's reuse keeps more of them in the cache.
_STACK_BYTES = 64 << 10

_PRIVATE_BYTES = 6 << 20  # on one of the runtime's stacks, beside the scratch of a kernel

_NEVER = 0


def is_small(buffer: ProgramBuffer) -> bool:
    return buffer.bytes <= SMALL_BYTES


class Ledger:
    """Time counts the operations in the order of the text, from 1, so a loop's interval contains its body's."""

    def __init__(self) -> None:
        self.now = _NEVER
        self.places: dict[ProgramBuffer, Place] = {}
        self.first_use: dict[ProgramBuffer, int] = {}
        self.last_use: dict[ProgramBuffer, int] = {}
        self.foreign_sites: list[Instruction] = []
        self._holes: list[Lifetime] = []
        self._stack: set[ProgramBuffer] = set()
        self._constants: dict[Literal, ProgramBuffer] = {}
        self._globals: list[Literal] = []
        self._pool: list[tuple[int, Literal]] = []
        self._pool_bytes = 0

    def new(self, like: Shape | ProgramBuffer, registers: bool = False) -> ProgramBuffer:
        """A buffer with no place yet. With `registers`, a small one is meant for the stack."""
        element_bytes = like.dtype.bytes if isinstance(like, Shape) else like.element_bytes
        buffer = ProgramBuffer(len(self.last_use), like.bytes, element_bytes)
        self.last_use[buffer] = _NEVER
        if registers and is_small(buffer):
            self._stack.add(buffer)
        return buffer

    def external(self, shape: Shape, position: int) -> ProgramBuffer:
        buffer = self.new(shape)
        self.places[buffer] = Place(MemorySpace.TABLE, position)
        return buffer

    def constant(self, instruction: Instruction) -> ProgramBuffer:
        literal = instruction["value"]
        if literal not in self._constants:
            buffer = self._constants[literal] = self.new(instruction.shape)
            if is_small(buffer):
                self.places[buffer] = Place(MemorySpace.GLOBAL, len(self._globals))
                self._globals.append(literal)
            else:
                self.places[buffer] = Place(MemorySpace.POOL, self._pool_bytes)
                self._pool.append((self._pool_bytes, literal))
                self._pool_bytes += round_up(buffer.bytes, ARENA_ALIGNMENT)
        return self._constants[literal]

    def in_registers(self, buffer: ProgramBuffer) -> bool:
        """Whether LLVM sees every access to the buffer."""
        place = self.places.get(buffer)
        return buffer in self._stack or (place is not None and place.within is MemorySpace.GLOBAL)

    def since(self, first: ProgramBuffer) -> dict[ProgramBuffer, None]:
        """`first` and the buffers that were made after it, but for constants."""
        later = itertools.islice(self.last_use, first.number, None)
        return dict.fromkeys(
            b for b in later if b not in self.places or isinstance(self.places[b].within, ProgramBuffer)
        )

    def use(self, buffers: Iterable[ProgramBuffer]) -> None:
        """Time moves on by one operation, which needs `buffers`."""
        self.now += 1
        for buffer in buffers:
            self.first_use.setdefault(buffer, self.now)
            self.last_use[buffer] = self.now

    def lend(self, buffer: ProgramBuffer, start: int, end: int) -> None:
        """The buffer holds nothing from `start` to `end`, so temporaries may lie in it."""
        if start <= end and not is_small(buffer):
            self._holes.append(Lifetime(buffer, start, end))

    def can_merge(self, buffer: ProgramBuffer, host: ProgramBuffer) -> bool:
        """Whether `buffer` can be the next occupant of `host`."""
        if buffer in self.places or (buffer in self._stack and host not in self._stack):
            return False
        return self.first_use[buffer] > self.last_use[host]

    def merge(self, buffer: ProgramBuffer, host: ProgramBuffer, since: int) -> None:
        """`buffer` is the next occupant of `host`, which is not lent before `since`."""
        self.lend(host, max(self.last_use[host] + 1, since), self.first_use[buffer] - 1)
        self.places[buffer] = Place(host)
        self.first_use.setdefault(host, self.first_use[buffer])
        self.last_use[host] = self.last_use[buffer]

    def make_private(self, buffers: Collection[ProgramBuffer]) -> frozenset[ProgramBuffer] | None:
        """Place buffers that each thread needs for itself on its stack, if they fit, and give those that lie there.

        One of them is an arena for the larger ones.
        """
        places, lifetimes = self._lifetimes([buffer for buffer in buffers if buffer in self.first_use])
        packed, size = pack(lifetimes, [])
        if size > _PRIVATE_BYTES:
            return None
        arena = self.new(Shape(U8, (max(size, ARENA_ALIGNMENT),)))
        places[arena] = Place(MemorySpace.STACK)
        places |= {b: Place(arena, p.position) if p.within is MemorySpace.ARENA else p for b, p in packed.items()}
        self.places |= places
        self._holes = [hole for hole in self._holes if hole.buffer not in buffers]
        return frozenset(buffer for buffer, place in places.items() if place.within is MemorySpace.STACK)

    def finish(self, operations: Iterable[Operation]) -> Program:
        places, lifetimes = self._lifetimes(self.first_use)
        packed, arena_bytes = pack(lifetimes, self._holes)
        constants = tuple(self._pool), tuple(self._globals)
        everywhere = self.places | places | packed
        return Program(tuple(operations), everywhere, arena_bytes, *constants, tuple(self.foreign_sites))

    def _lifetimes(self, buffers: Iterable[ProgramBuffer]) -> tuple[dict[ProgramBuffer, Place], list[Lifetime]]:
        """Of the buffers with no place yet: places for those that need no packing, and the lifetimes of the rest."""
        places, lifetimes, stack_bytes = {}, [], 0
        for buffer in buffers:
            if buffer in self.places:
                continue
            if not buffer.bytes:
                places[buffer] = Place(MemorySpace.ARENA)
            elif buffer in self._stack and stack_bytes < _STACK_BYTES:
                places[buffer] = Place(MemorySpace.STACK)
                stack_bytes += buffer.bytes
            else:
                lifetimes.append(Lifetime(buffer, self.first_use[buffer], self.last_use[buffer]))
        return places, lifetimes
