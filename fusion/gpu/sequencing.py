"""The driver of a GPU module: the CPU's driver, whose calls, copies and reads go to a stream.

`fusion_main` has the same arguments. Its pointers are the device's, and `host` starts with the functions of `Queue`.
Those note the first failure and do nothing after it, and a read then gives zero, which ends every loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Value, new_context
from fusion.gpu.launches import Launches
from fusion.gpu.loops.layout import LoopLaunch
from fusion.gpu.replays import Replay, count_launches, with_replays
from fusion.native.pointers import PointerBuilder, pointer_type
from fusion.native.sequencer import CountingSequencer
from fusion.native.system import WORD
from fusion.planning.program import (
    ARENA_ALIGNMENT,
    Adopt,
    Call,
    Copy,
    MemorySpace,
    Operation,
    ProgramBuffer,
    While,
    walk,
)
from fusion.runtime.abi import MAIN
from fusion.runtime.library import ObjectCode
from fusion.runtime.records import record
from fusion.targets import resolve_target
from fusion.toolchain import compile_objects
from fusion.toolchain.lowering import COLD
from hlo.dtypes import S32, S64, DType
from indexing.rounding import round_up

# launch(host, kernel, addresses), copy(host, target, source, bytes), read(host, source, bytes) -> value, and
# replay(host, number, function, key), which calls function(key, key[0], constants, host) or repeats its launches.
Queue = record("Queue", "launch copy read replay")


@dataclass(frozen=True)
class HostCode:
    """`keys` has the number of addresses that each replay depends on. `arena_bytes` includes what the driver needs.

    `launches` counts those of one call, and is infinite if the host has to read a value.
    """

    code: ObjectCode
    keys: tuple[int, ...]
    arena_bytes: int
    launches: float


def compile_driver(launches: Launches) -> HostCode:
    program = launches.program
    with new_context(), ir.Location.unknown():
        shared = _Shared(launches, Config(resolve_target("host")))
        shared.define(MAIN).finish(with_replays(program.operations))
        code = compile_objects([shared.module], shared.config)
    arena_bytes = shared.spare + round_up(shared.spare_bytes, ARENA_ALIGNMENT)
    return HostCode(code, tuple(shared.keys), arena_bytes, count_launches(program.operations))


class _Shared:
    """Two carries trade places through `spare_bytes` at offset `spare` of the arena."""

    def __init__(self, launches: Launches, config: Config) -> None:
        self.program, self.launches, self.config, self.module = (
            launches.program,
            launches.of,
            config,
            ir.Module.create(),
        )
        self.keys: list[int] = []
        self.spare, self.spare_bytes = self.program.arena_bytes, 0
        self.most_arguments = max((len(buffers) for each in launches.of.values() for _, buffers in each), default=0)

    def define(self, name: str) -> _DeviceSequencer:
        builder = PointerBuilder(
            self.module, name, [pointer_type()] * 4, self.config, [ir.IntegerType.get_signless(32)]
        )
        builder.function.attributes[COLD] = ir.UnitAttr.get()  # its time goes to the calls that it makes
        return _DeviceSequencer(self, builder)


class _DeviceSequencer(CountingSequencer):
    def __init__(self, shared: _Shared, builder: PointerBuilder) -> None:
        super().__init__(builder, shared.program)
        self.shared, self.host = shared, builder.arguments[3]
        self.launched = builder.alloca(WORD * shared.most_arguments, WORD)

    def finish(self, operations: Sequence[Operation]) -> None:
        self._sequence(operations)
        self.builder.finish(self.builder.constant(0, S32).raw)

    def _enqueue(self, name: str, *arguments: ir.Value | int) -> Value:
        builder = self.builder
        function = builder.load_entry(self.host, getattr(Queue, name).offset // WORD)
        raw = [builder.constant(each, S64).raw if isinstance(each, int) else each for each in arguments]
        return Value(builder, builder.call(function, [self.host, *raw], [builder.type(S64)]).result, S64)

    def _fill(self, table: ir.Value, addresses: Sequence[ir.Value]) -> ir.Value:
        for number, address in enumerate(addresses):
            self.builder.store(self.builder.offset(table, WORD * number), address)
        return table

    def _sequence(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if isinstance(operation, Replay):
                self._replay(operation)
            elif isinstance(operation, LoopLaunch):
                self._call(operation)
            else:
                self._operation(operation)

    def _call(self, call: Call | LoopLaunch) -> None:
        for kernel, buffers in self.shared.launches[call]:
            self._enqueue("launch", kernel, self._fill(self.launched, [*map(self._address, buffers)]))

    def _copy(self, target: ir.Value, source: ir.Value, size: int) -> None:
        if size:
            self._enqueue("copy", target, source, size)

    _adopt = _copy

    def _exchange(self, first: ir.Value, second: ir.Value, size: int) -> None:
        self.shared.spare_bytes = max(self.shared.spare_bytes, size)
        spare = self.builder.offset(self.builder.arguments[1], self.shared.spare)
        for target, source in ((spare, first), (first, second), (second, spare)):
            self._copy(target, source, size)

    def _read(self, buffer: ProgramBuffer, dtype: DType) -> Value:
        return self._enqueue("read", self._address(buffer), dtype.bytes).to(dtype)

    def _replay(self, replay: Replay) -> None:
        """The run becomes a function that finds every address that can change from call to call in its key."""
        shared, builder = self.shared, self.builder
        bases = dict.fromkeys(self._base(buffer)[0] for buffer in self._buffers(replay.operations))
        keyed = [base for base in bases if base in self.addresses or self.places[base].within is MemorySpace.TABLE]
        number = len(shared.keys)
        shared.keys.append(1 + len(keyed))
        part = shared.define(f"{MAIN}.{number}")
        part.builder.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        given = part.builder.arguments[0]
        part.addresses = {base: part.builder.load_entry(given, 1 + n) for n, base in enumerate(keyed)}
        part.finish(replay.operations)
        key = self._fill(
            builder.alloca(WORD * (1 + len(keyed)), WORD), [builder.arguments[1], *map(self._address, keyed)]
        )
        self._enqueue("replay", number, builder.function_address(part.builder), key)

    def _buffers(self, operations: Sequence[Operation]) -> list[ProgramBuffer]:
        found: list[ProgramBuffer] = []
        for operation in walk(operations):
            if isinstance(operation, Call | LoopLaunch):
                found += (buffer for _, buffers in self.shared.launches[operation] for buffer in buffers)
            elif isinstance(operation, Copy | Adopt):
                found += operation.target, operation.source
            elif isinstance(operation, While):
                found += (buffer for cycle in operation.cycles for buffer in cycle)
        return found
