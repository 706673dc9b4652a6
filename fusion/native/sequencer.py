"""What the drivers of all targets share: the addresses of buffers, branches, loops and the rotation of carries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mlir import ir

from emitters.values.builder.value import Value
from fusion.native.pointers import PointerBuilder, pointer_type
from fusion.planning.program import Adopt, Call, Copy, MemorySpace, Operation, Program, ProgramBuffer, Switch, While
from hlo.dtypes import PRED, S32, S64, DType


class Sequencer(ABC):
    """Emits operations into a function whose first arguments are the table of buffers, the arena and the constants.

    It computes addresses and never follows one, so the memory may be a device's.
    """

    def __init__(self, builder: PointerBuilder, program: Program) -> None:
        self.builder, self.places = builder, program.places
        self.addresses: dict[ProgramBuffer, ir.Value] = {}  # of the buffers on the stack and those that rotate

    @abstractmethod
    def _sequence(self, operations: Sequence[Operation]) -> None: ...

    @abstractmethod
    def _call(self, call: Call) -> None: ...

    @abstractmethod
    def _copy(self, target: ir.Value, source: ir.Value, size: int) -> None: ...

    @abstractmethod
    def _adopt(self, target: ir.Value, source: ir.Value, size: int) -> None:
        """Copy a donated parameter to its result, only if the caller passed two different buffers."""

    @abstractmethod
    def _exchange(self, first: ir.Value, second: ir.Value, size: int) -> None: ...

    @abstractmethod
    def _read(self, buffer: ProgramBuffer, dtype: DType) -> Value: ...

    def _base(self, buffer: ProgramBuffer) -> tuple[ProgramBuffer, int]:
        """The buffer with an address of its own that `buffer` lies in, and how far into it."""
        offset = 0
        while buffer not in self.addresses and isinstance(host := self.places[buffer].within, ProgramBuffer):
            buffer, offset = host, offset + self.places[buffer].position
        return buffer, offset

    def _address(self, buffer: ProgramBuffer) -> ir.Value:
        builder = self.builder
        table, arena, pool = builder.arguments[:3]
        base, offset = self._base(buffer)
        place = self.places[base]
        if base in self.addresses:
            return builder.offset(self.addresses[base], offset)
        if place.within is MemorySpace.TABLE:
            return builder.offset(builder.load_entry(table, place.position), offset)
        if place.within is MemorySpace.GLOBAL:
            return builder.address_of(f"constant_{place.position}")
        return builder.offset(arena if place.within is MemorySpace.ARENA else pool, place.position + offset)

    def _operation(self, operation: Operation) -> None:
        match operation:
            case Call():
                self._call(operation)
            case Copy(target, source):
                self._copy(self._address(target), self._address(source), target.bytes)
            case Adopt(target, source):
                to, origin = self._address(target), self._address(source)
                with self.builder.when(~self.builder.same(to, origin)):
                    self._adopt(to, origin, target.bytes)
            case While():
                self._loop(operation)
            case Switch(index, branches):
                self._switch(self._read(index, S32), 0, branches)
            case _:
                raise AssertionError(f"this driver cannot run {operation}")

    def _switch(self, index: Value, first: int, branches: Sequence[Sequence[Operation]]) -> None:
        """A binary search, in which an index out of range always takes the upper half."""
        if len(branches) == 1:
            self._sequence(branches[0])
            return
        builder, half = self.builder, len(branches) // 2
        lower = (index >= 0) & (index < first + half)
        choice = builder.op("scf.if", [lower.raw], [], None, 2)
        for region, (start, part) in enumerate([(first, branches[:half]), (first + half, branches[half:])]):
            with builder.inside(builder.block(choice, region)):
                self._switch(index, start, part)
                builder.op("scf.yield")

    def _loop(self, loop: While) -> None:
        builder, outer = self.builder, self.addresses
        rotating = [buffer for cycle in loop.cycles for buffer in cycle]
        homes = {buffer: self._address(buffer) for buffer in rotating}
        types = [pointer_type()] * len(rotating)
        op = builder.op("scf.while", list(homes.values()), types, None, 2)
        before, after = builder.block(op, 0, types), builder.block(op, 1, types)
        with builder.inside(before):
            self.addresses = outer | dict(zip(rotating, before.arguments, strict=True))
            builder.op("scf.condition", [self._condition(loop).raw, *before.arguments])
        with builder.inside(after):
            self.addresses = outer | dict(zip(rotating, after.arguments, strict=True))
            self._sequence(loop.body)
            builder.op("scf.yield", [self.addresses[b] for cycle in loop.cycles for b in (*cycle[1:], cycle[0])])
        self.addresses = outer
        final = dict(zip(rotating, op.results, strict=True))
        for cycle in loop.cycles:
            self._restore([(homes[b], final[b]) for b in cycle if b in loop.restored], cycle[0].bytes)

    def _condition(self, loop: While) -> Value:
        self._sequence(loop.condition)
        return self._read(loop.predicate, PRED)

    def _restore(self, strays: list[tuple[ir.Value, ir.Value]], size: int) -> None:
        """Move each value to its home from where it is. One that is in the way trades places with it."""
        builder = self.builder
        while strays:
            (home, current), *strays = strays
            clashes = [builder.same(other, home) for _, other in strays]
            in_the_way = builder.constant(False, PRED)
            for clash in clashes:
                in_the_way |= clash
            if clashes:
                with builder.when(in_the_way):
                    self._exchange(home, current, size)
            with builder.when(~(in_the_way | builder.same(current, home))):
                self._copy(home, current, size)
            strays = [(to, builder.choose(c, current, at)) for c, (to, at) in zip(clashes, strays, strict=True)]


class CountingSequencer(Sequencer):
    """It counts the trips of a counted loop itself, and never runs that loop's condition."""

    def __init__(self, builder: PointerBuilder, program: Program) -> None:
        super().__init__(builder, program)
        self.trips_left: dict[While, ir.Value] = {}

    def _loop(self, loop: While) -> None:
        if loop.trips is not None:
            self.trips_left[loop] = self.builder.alloca(S64.bytes, S64.bytes)
            self.builder.store(self.trips_left[loop], self.builder.constant(loop.trips, S64).raw)
        super()._loop(loop)

    def _condition(self, loop: While) -> Value:
        if loop.trips is None:
            return super()._condition(loop)
        left = self.builder.load(self.trips_left[loop], S64)
        self.builder.store(self.trips_left[loop], (left - 1).raw)
        return left > 0
