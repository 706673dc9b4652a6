"""The driver: a whole `Program` as one native function.

`i32 fusion_main(ptr buffers, ptr arena, ptr constants, ptr host)` takes a table of pointers, the parameters' and then
the results', and returns 0 on success. At a foreign site it calls the function that the first word of `host` points to,
as `i32 (ptr host, i32 site, ptr operands_then_results)`, and stops with the first status that is not 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder.value import Value
from fusion.native.arena import CALL_HOST
from fusion.native.copies import copy_kernel
from fusion.native.pointers import PointerBuilder, declare_function, define_global, pointer_type
from fusion.native.sequencer import Sequencer
from fusion.native.tasks import run_trips
from fusion.native.timers import RECORD, emit_timers
from fusion.planning.kernels import SharedKernel
from fusion.planning.program import (
    Call,
    Foreign,
    MemorySpace,
    Operation,
    Parallel,
    Program,
    ProgramBuffer,
    While,
    buffers_of,
    walk,
)
from fusion.planning.steps import Trips
from fusion.planning.waves import Wave, in_waves
from fusion.runtime.abi import MAIN
from hlo.dtypes import PRED, S32, S64, DType

# From this size a copy is a kernel, so that threads can share it. An estimate.
_KERNEL_COPY_BYTES = 128 << 10

# A longer run of calls is split into functions of this many, as LLVM's time grows faster than a function's size.
# It saves a quarter of the time to compile 1,500 calls.
_CALLS_PER_FUNCTION = 128


def emit_driver(
    program: Program, kernels: Sequence[SharedKernel], config: Config, profile: bool = False
) -> list[ir.Module]:
    """The driver and its copy kernels, in the current context."""
    with ir.Location.unknown():
        driver = _Driver(program, kernels, config, profile)
        driver.emit()
    return [driver.module, *driver.copy_kernels.values()]


def timed_launches(program: Program) -> list[Call | Foreign]:
    """What a profiled driver times, in the order of its table."""
    return [operation for operation in walk(program.operations) if isinstance(operation, Call | Foreign)]


class _Driver:
    """What the driver's functions share."""

    def __init__(self, program: Program, kernels: Sequence[SharedKernel], config: Config, profile: bool) -> None:
        self.program, self.kernels, self.config, self.profile = program, kernels, config, profile
        self.symbols = {call: kernel.symbol for kernel in kernels for call in kernel.calls}
        self.timers = {launch: number for number, launch in enumerate(timed_launches(program) if profile else ())}
        self.module = ir.Module.create()
        self.copy_kernels: dict[str, ir.Module] = {}
        self.part_numbers = itertools.count()

    def emit(self) -> None:
        program, module = self.program, self.module
        for kernel in self.kernels:
            declare_function(module, kernel.symbol, len(kernel.alignments))
        for buffer, place in program.places.items():
            if place.within is MemorySpace.GLOBAL:
                data = program.globals[place.position].array.tobytes() or b"\0"
                define_global(module, f"constant_{place.position}", data, program.alignments[buffer], constant=True)
        if self.profile:
            emit_timers(module, len(self.timers), self.config)
        status = [ir.IntegerType.get_signless(32)]
        _Function(self, PointerBuilder(module, MAIN, [pointer_type()] * 4, self.config, status)).emit_main()

    def copy_kernel(self, size: int, exchange: bool) -> str:
        name = f"{'exchange' if exchange else 'copy'}.{size}"
        if name not in self.copy_kernels:
            self.copy_kernels[name] = copy_kernel(name, size, self.config, exchange)
            declare_function(self.module, name, 2)
        return name


class _Function(Sequencer):
    """`fusion_main` or a part of it. The first three arguments are the same for both."""

    def __init__(self, driver: _Driver, builder: PointerBuilder) -> None:
        super().__init__(builder, driver.program)
        self.driver = driver
        self.status: ir.Value = None
        self.foreign_table: ir.Value = None

    def emit_main(self) -> None:
        builder, program = self.builder, self.driver.program
        private = {
            b for o in walk(program.operations) if isinstance(o, While) and o.parallel for b in o.parallel.private
        }
        self._allocate(b for b, place in self.places.items() if place.within is MemorySpace.STACK and b not in private)
        sites = [site for site in walk(program.operations) if isinstance(site, Foreign)]
        self.foreign_table = builder.alloca(8 * max((len(s.operands + s.results) for s in sites), default=0), 8)
        self.status = builder.alloca(4, 4)
        builder.store(self.status, builder.constant(0, S32).raw)
        self._sequence(list(in_waves(program, self.driver.kernels, self.driver.config)))
        builder.finish(builder.load(self.status, S32).raw)

    def _allocate(self, buffers: Iterable[ProgramBuffer]) -> None:
        for buffer in buffers:
            self.addresses[buffer] = self.builder.alloca(buffer.bytes, self.driver.program.alignments[buffer])

    def _succeeded(self) -> Value:
        return self.builder.load(self.status, S32).eq(0)

    def _may_fail(self, operation: Operation | Wave) -> bool:
        if isinstance(operation, Wave) or not self.driver.program.foreign_sites:
            return False
        return any(isinstance(each, Foreign) for each in walk([operation]))

    def _sequence(self, operations: Sequence[Operation | Wave]) -> None:
        """What follows a foreign site runs only if all went well. The guards follow each other and do not nest."""
        with ExitStack() as guard:
            for plain, group in itertools.groupby(operations, lambda o: isinstance(o, Call) and not o.inline):
                run = list(group)
                if plain and len(run) > _CALLS_PER_FUNCTION:
                    for start in range(0, len(run), _CALLS_PER_FUNCTION):
                        self._outline(run[start : start + _CALLS_PER_FUNCTION])
                    continue
                for operation in run:
                    self._operation(operation)
                    if operation is not operations[-1] and self._may_fail(operation):
                        guard.close()
                        guard.enter_context(self.builder.when(self._succeeded()))

    def _outline(self, calls: Sequence[Operation | Wave]) -> None:
        driver, name = self.driver, f"{MAIN}.{next(self.driver.part_numbers)}"
        bases = (self._base(buffer)[0] for call in calls if isinstance(call, Call) for buffer in call.arguments)
        passed = {base: self.addresses[base] for base in bases if base in self.addresses}
        arguments = [*self.builder.arguments[:3], *passed.values()]
        builder = PointerBuilder(driver.module, name, [pointer_type()] * len(arguments), driver.config)
        builder.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        builder.function.attributes["no_inline"] = ir.UnitAttr.get()
        part = _Function(driver, builder)
        part.addresses.update(zip(passed, builder.arguments[3:], strict=True))
        part._sequence(calls)
        builder.finish()
        self.builder.op("func.call", arguments, [], {"callee": ir.FlatSymbolRefAttr.get(name)})

    def _operation(self, operation: Operation | Wave) -> None:
        if isinstance(operation, Wave):
            self._side_by_side(operation)
        elif isinstance(operation, Foreign):
            self._foreign(operation)
        elif isinstance(operation, While) and operation.parallel:
            self._in_parallel(operation.body, operation.parallel)
        else:
            super()._operation(operation)

    def _in_parallel(self, body: Sequence[Operation], parallel: Parallel) -> None:
        def prepare(part: _Function) -> Callable[[Value], None]:
            part._allocate(sorted(parallel.private, key=lambda buffer: buffer.number))

            def emit_trip(number: Value) -> None:
                part.builder.store(part._address(parallel.counter), number.raw)
                part._sequence(body)

            return emit_trip

        self._fork(body, parallel.trips, prepare)

    def _side_by_side(self, wave: Wave) -> None:
        branches = [(call,) for call in wave.calls]
        trips = Trips(len(branches), wave.cycles)
        self._fork(wave.calls, trips, lambda part: lambda number: part._switch(number, 0, branches))

    def _fork(
        self, operations: Sequence[Operation], trips: Trips, prepare: Callable[[_Function], Callable[[Value], None]]
    ) -> None:
        """`prepare` gets a function that sees the buffers of `operations`, and gives what emits one trip there."""
        bases = (self._base(buffer)[0] for operation in walk(operations) for buffer in buffers_of(operation))
        passed = {base: self.addresses[base] for base in bases if base in self.addresses}

        def enter(builder: PointerBuilder) -> Callable[[Value], None]:
            part = _Function(self.driver, builder)
            part.addresses.update(zip(passed, builder.arguments[3:], strict=False))
            return prepare(part)

        name = f"{MAIN}.{next(self.driver.part_numbers)}"
        run_trips(self.builder, name, trips, [*self.builder.arguments[:3], *passed.values()], enter)

    def _call(self, call: Call) -> None:
        arguments = [self._address(buffer) for buffer in call.arguments]
        with self._timed(call):
            self.builder.call(self.driver.symbols[call], arguments)

    @contextmanager
    def _timed(self, launch: Call | Foreign) -> Iterator[None]:
        builder, timers = self.builder, self.driver.timers
        start = builder.clock() if timers else None
        yield
        if start is not None:
            arguments = [builder.constant(timers[launch], S64).raw, start.raw, builder.clock().raw]
            builder.op("func.call", arguments, [], {"callee": ir.FlatSymbolRefAttr.get(RECORD)})

    def _copy(self, target: ir.Value, source: ir.Value, size: int) -> None:
        if size < _KERNEL_COPY_BYTES:
            self.builder.memcpy(target, source, size)
        else:
            self.builder.call(self.driver.copy_kernel(size, exchange=False), [target, source])

    def _adopt(self, target: ir.Value, source: ir.Value, size: int) -> None:
        self.builder.memcpy(target, source, size)

    def _exchange(self, first: ir.Value, second: ir.Value, size: int) -> None:
        self.builder.call(self.driver.copy_kernel(size, exchange=True), [first, second])

    def _read(self, buffer: ProgramBuffer, dtype: DType) -> Value:
        return self.builder.load(self._address(buffer), dtype)

    def _foreign(self, site: Foreign) -> None:
        builder, (_, arena, _, host) = self.builder, self.builder.arguments
        for number, buffer in enumerate(site.operands + site.results):
            builder.store(builder.offset(self.foreign_table, 8 * number), self._address(buffer))
        arguments = [host, builder.constant(site.site, S64).raw, self.foreign_table, arena]
        call_host = builder.load_entry(arena, CALL_HOST // 8)
        with self._timed(site):
            builder.store(self.status, builder.call(call_host, arguments, [builder.type(S32)]).result)

    def _condition(self, loop: While) -> Value:
        builder, evaluate = self.builder, super()._condition
        if not self._may_fail(loop):
            return evaluate(loop)
        stop = [builder.constant(False, PRED)]
        (proceed,) = builder.branch(self._succeeded(), stop, lambda: [evaluate(loop)], lambda: stop)
        return self._succeeded().select(proceed, stop[0])
