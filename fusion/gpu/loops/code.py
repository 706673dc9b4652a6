"""The kernel of a loop: the driver's own sequencing, which every thread of a team follows.

Every decision is the whole team's, so all its threads reach each barrier. A barrier stands only where a step touches
memory that one since the last barrier wrote, or writes what one read, and where control flow joins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from mlir import ir

from emitters.gpu.target import ALIGNMENT
from emitters.values.builder import Value
from fusion.gpu.llvm_exits import DYNAMIC_MEMORY
from fusion.gpu.loops.layout import LoopLaunch, Steps, hosts_of, written_by
from fusion.gpu.loops.teams import LoopTeam
from fusion.gpu.outlining import Prototype
from fusion.native.pointers import PointerBuilder, pointer_type
from fusion.native.sequencer import CountingSequencer
from fusion.planning.program import Call, Copy, MemorySpace, Operation, Program, ProgramBuffer, While
from hlo import dtypes
from hlo.dtypes import S32, S64, DType

GROUP, THREAD, _GROUPS = (f"nvvm.read.ptx.sreg.{name}.x" for name in ("ctaid", "tid", "nctaid"))

_MOST_UNROLLED = 64  # turns of one thread, so that an array of as many elements has only constant indices
_MOST_UNROLLED_OPS = 8000  # an estimate of what the instruction cache holds
_ADD, _MONOTONIC, _ACQUIRE_RELEASE = "1 : i64", "2 : i64", "6 : i64"  # of LLVM's atomics


def write_loop(
    builder: PointerBuilder,
    launch: LoopLaunch,
    program: Program,
    steps: Steps,
    step_function: Callable[[Prototype], str],
    constant: Callable[[int], str],
) -> None:
    """The two functions give the symbol of a step, and of one of the program's small constants."""
    team = _TEAMS[launch.team](builder, launch)
    _LoopSequencer(team, program, steps, step_function, constant).finish()


class _Thread:
    """A team of one. `number` tells it from the others of the launch."""

    def __init__(self, builder: PointerBuilder, launch: LoopLaunch) -> None:
        self.builder, self.launch = builder, launch
        self.group, self.thread = self._register(GROUP, launch.groups), self._register(THREAD, launch.threads)

    def _register(self, name: str, stop: int) -> Value:
        bounds = {"range": self.builder.attribute(f"#llvm.constant_range<i32, 0, {stop}>")}
        return Value(self.builder, self.builder.op(name, [], [self.builder.type(S32)], bounds).result, S32)

    @property
    def number(self) -> Value:
        return self.group * self.launch.threads + self.thread

    def barrier(self) -> None:
        """Each member then sees all that the others have written."""

    def alone(self, count: int, emit: Callable[[Value], None], size: int = 1) -> None:
        """This thread takes all of `range(count)`, each with about `size` operations."""
        if count == 1 or (count <= _MOST_UNROLLED and count * size <= _MOST_UNROLLED_OPS):
            for position in range(count):
                emit(self.builder.constant(position, S32))
        else:
            with self.builder.loop(0, count) as turn:
                emit(turn.to(S32))

    def share_out(self, count: int, emit: Callable[[Value], None]) -> None:
        """The members share out `range(count)`. A subgroup takes 32 neighbours that start at a multiple of that."""
        self.alone(count, emit)

    def jointly(self, groups: int, threads: int, emit: Callable[[Value, Value], None]) -> None:
        """Groups whose threads meet."""
        raise AssertionError("the kernels of one thread have no barrier")


class _Group(_Thread):
    @property
    def number(self) -> Value:
        return self.group

    def barrier(self) -> None:
        self.builder.op("nvvm.barrier0")

    def share_out(self, count: int, emit: Callable[[Value], None]) -> None:
        builder, threads = self.builder, self.launch.threads
        whole, rest = divmod(count, threads)
        if whole:
            with builder.loop(0, whole) as turn:
                emit(turn.to(S32) * threads + self.thread)
        if rest:
            with builder.when(self.thread < rest):
                emit(self.thread + whole * threads)

    def _turns(self) -> tuple[Value | int, Value | int]:
        return 0, 1

    def jointly(self, groups: int, threads: int, emit: Callable[[Value, Value], None]) -> None:
        builder, (first, step) = self.builder, self._turns()
        with builder.loop(first, groups, step) as group:  # type: ignore[arg-type]
            with builder.when(self.thread < threads):
                emit(group.to(S32), self.thread)
            builder.op("nvvm.barrier0")  # the next group, or step, has the same workgroup memory


class _Grid(_Group):
    """The launch may have fewer groups than were planned, since all must be resident. That changes no result."""

    def __init__(self, builder: PointerBuilder, launch: LoopLaunch) -> None:
        super().__init__(builder, launch)
        self.groups, self.awaited = self._register(_GROUPS, launch.groups + 1), builder.alloca(8, 8)
        builder.store(self.awaited, builder.constant(0, S64).raw)

    def barrier(self) -> None:
        """As `grid.sync()` of CUDA's cooperative groups, on a counter that only grows."""
        builder, counter = self.builder, self.builder.arguments[-1]
        word, scope = builder.type(S64), {"syncscope": ir.StringAttr.get("device")}
        relaxed = scope | {"ordering": builder.attribute(_MONOTONIC), "alignment": builder.attribute("8 : i64")}
        awaited = builder.load(self.awaited, S64) + self.groups.to(S64)
        builder.store(self.awaited, awaited.raw)

        def fence() -> None:
            builder.op("llvm.fence", [], [], scope | {"ordering": builder.attribute(_ACQUIRE_RELEASE)})

        def is_early(_: list[Value]) -> Value:
            return Value(builder, builder.op("llvm.load", [counter], [word], relaxed).result, S64) < awaited

        super().barrier()
        with builder.when(self.thread.eq(0)):
            fence()
            operands = [counter, builder.constant(1, S64).raw]
            builder.op("llvm.atomicrmw", operands, [word], relaxed | {"bin_op": builder.attribute(_ADD)})
            builder.while_([], is_early, lambda _: [])
            fence()
        super().barrier()

    def share_out(self, count: int, emit: Callable[[Value], None]) -> None:
        threads = self.launch.threads
        with self.builder.loop(self.group * threads + self.thread, count, self.groups * threads) as at:  # type: ignore[arg-type]
            emit(at.to(S32))

    def _turns(self) -> tuple[Value | int, Value | int]:
        return self.group, self.groups


_TEAMS = {LoopTeam.THREAD: _Thread, LoopTeam.GROUP: _Group, LoopTeam.GRID: _Grid}


class _LoopSequencer(CountingSequencer):
    def __init__(
        self,
        team: _Thread,
        program: Program,
        steps: Steps,
        step_function: Callable[[Prototype], str],
        constant: Callable[[int], str],
    ) -> None:
        super().__init__(builder := team.builder, program)
        self.team, self.program, self.steps, self.step_function = team, program, steps, step_function
        self.launch = launch = team.launch
        self.pending: dict[ProgramBuffer, bool] = {}  # units touched since the last barrier, and if written
        self.given = dict(zip(launch.arguments, builder.arguments, strict=False))
        self.private = {unit: builder.alloca(unit.bytes, ALIGNMENT) for unit in launch.private}
        self.addresses = self.given | self.private
        for unit in launch.units.values():
            if self.places[unit].within is MemorySpace.GLOBAL:
                self.addresses[unit] = builder.address_of(constant(self.places[unit].position))
        if launch.shared:
            name = {"global_name": ir.FlatSymbolRefAttr.get(DYNAMIC_MEMORY)}
            shared = builder.op("llvm.mlir.addressof", [], [ir.Type.parse("!llvm.ptr<3>")], name).result
            start = builder.op("llvm.addrspacecast", [shared], [pointer_type()]).result
            self.addresses |= {unit: builder.offset(start, offset) for unit, offset in launch.shared.items()}
        if launch.spilled:
            start = builder.offset(builder.arguments[-1], team.number.to(S64) * launch.spill_bytes)
            self.addresses |= {unit: builder.offset(start, offset) for unit, offset in launch.spilled.items()}

    def finish(self) -> None:
        builder, launch, loop = self.builder, self.launch, self.launch.loop
        if loop.parallel:
            counter = loop.parallel.counter
            with builder.loop(self.team.number, loop.parallel.trips.total, launch.teams) as trip:
                self._touch([], [counter])
                self._by(counter)(1, lambda _: builder.store(self._address(counter), trip.to(S32).raw))
                self._sequence(loop.body)
        else:
            moved = [unit for unit in launch.arguments if self.addresses[unit] is not self.given[unit]]
            for unit in moved:
                self._move(self.addresses[unit], self.given[unit], unit, self._by(unit))
            if moved:
                self.team.barrier()
            self._loop(loop)
            for unit in moved:
                self._move(self.given[unit], self.addresses[unit], unit, self._from(unit))
        builder.finish()

    # Barriers

    def _touch(self, read: Iterable[ProgramBuffer], written: Iterable[ProgramBuffer]) -> None:
        units = self.launch.units
        touched = {units[buffer]: False for buffer in read} | {units[buffer]: True for buffer in written}
        touched = {u: writes for u, writes in touched.items() if u in self.launch.written and u not in self.private}
        if any((a or b) and self._overlap(x, y) for x, a in touched.items() for y, b in self.pending.items()):
            self._settle()
        self.pending |= {unit: writes or self.pending.get(unit, False) for unit, writes in touched.items()}

    def _overlap(self, first: ProgramBuffer, second: ProgramBuffer) -> bool:
        """Within a trip, a rotation only permutes buffers that are all live, and so apart."""
        if any(unit in self.launch.shared or unit in self.launch.spilled for unit in (first, second)):
            return first is second
        first, second = (hosts_of(unit, self.program)[-1] for unit in (first, second))
        a, b = self.places[first], self.places[second]
        packed = a.within is MemorySpace.ARENA and b.within is MemorySpace.ARENA
        return first is second or (packed and -second.bytes < b.position - a.position < first.bytes)

    def _settle(self) -> None:
        if self.pending:
            self.team.barrier()
            self.pending = {}

    # Operations

    def _address(self, buffer: ProgramBuffer) -> ir.Value:
        base, offset = self._base(buffer)
        return self.builder.offset(self.addresses[base], offset)

    def _sequence(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if isinstance(operation, Copy):
                target, source = operation.target, operation.source
                self._touch([source], [target])
                by = self.team.alone if self._is_private(target) else self._from(source)
                self._move(self._address(target), self._address(source), target, by)
            else:
                self._operation(operation)
        self._settle()

    def _loop(self, loop: While) -> None:
        self._settle()
        super()._loop(loop)

    def _read(self, buffer: ProgramBuffer, dtype: DType) -> Value:
        self._touch([buffer], [])
        value = self.builder.load(self._address(buffer), dtype)
        self._settle()
        return value

    def _call(self, call: Call) -> None:
        for step, buffers in self.steps[call]:
            written = [buffer for buffer in written_by(call) if buffer in buffers]
            self._touch(buffers, written)
            self._step(step, [*map(self._address, buffers)], bool(written) and all(map(self._is_private, written)))

    def _step(self, step: Prototype, addresses: Sequence[ir.Value], replicated: bool) -> None:
        """Unless its threads meet, any subgroup of the team can stand for any of the step's."""
        groups, threads, team = math.prod(step.grid), step.threads, self.team

        def run(group: Value, thread: Value) -> None:
            self.builder.call(self.step_function(step), [*addresses, group.raw, thread.raw])

        if step.is_joint:
            team.jointly(groups, threads, run)
            if self.launch.team is LoopTeam.GROUP:
                self.pending = {}
        elif replicated or self.launch.team is LoopTeam.THREAD:
            team.alone(groups, lambda group: run(group, group.like(0)), step.size)
        else:
            team.share_out(groups * threads, lambda at: run(at / threads, at % threads))

    # Copies

    def _is_private(self, buffer: ProgramBuffer) -> bool:
        return self.launch.units[buffer] in self.private

    def _by(self, target: ProgramBuffer) -> Callable[[int, Callable[[Value], None]], None]:
        return self.team.alone if self._is_private(target) else self.team.share_out

    def _from(self, source: ProgramBuffer) -> Callable[[int, Callable[[Value], None]], None]:
        """One member copies all of a private unit, which an index that varies would keep out of registers."""
        if not self._is_private(source):
            return self.team.share_out
        return lambda count, emit: self.team.share_out(1, lambda _: self.team.alone(count, emit))

    def _move(
        self,
        target: ir.Value,
        source: ir.Value,
        like: ProgramBuffer,
        by: Callable[[int, Callable[[Value], None]], None],
    ) -> None:
        self._in_words([target, source], like.bytes, like.element_bytes, 1, by)

    def _in_words(
        self,
        pair: Sequence[ir.Value],
        size: int,
        widest: int,
        targets: int,
        by: Callable[[int, Callable[[Value], None]], None],
    ) -> None:
        """The first of the `pair` gets the contents of the other, and with two `targets` the other gets the first's."""
        builder, word = self.builder, dtypes.unsigned(8 * math.gcd(size, widest, 8))

        def move(at: Value) -> None:
            places = [builder.offset(pointer, at.to(S64) * word.bytes) for pointer in pair]
            for place, value in zip(
                places, [builder.load(each, word) for each in places[::-1][:targets]], strict=False
            ):
                builder.store(place, value.raw)

        if size:
            by(size // word.bytes, move)

    def _copy(self, target: ir.Value, source: ir.Value, size: int) -> None:
        self._in_words([target, source], size, 8, 1, self.team.share_out)
        self.team.barrier()

    _adopt = _copy

    def _exchange(self, first: ir.Value, second: ir.Value, size: int) -> None:
        self._in_words([first, second], size, 8, 2, self.team.share_out)
        self.team.barrier()
