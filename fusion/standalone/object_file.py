"""One object file with a module's kernels, its driver, its constants and a private copy of the runtime."""

from __future__ import annotations

from mlir import ir

from emitters.cpu.passes.pool_calls import FORK_JOIN
from emitters.ir.target import Config
from emitters.values.builder import Value, new_context
from fusion.compiler import Planned
from fusion.native.arena import emit_arenas
from fusion.native.pointers import PointerBuilder, declare_function, define_global, pointer_type
from fusion.native.pool import POOL_BYTES, emit_pool
from fusion.native.system import ACQUIRE, RELEASE, SystemBuilder
from fusion.planning.program import ARENA_ALIGNMENT
from fusion.runtime.abi import MAIN, OUT_OF_MEMORY, ProgramRecord, float_mode, huge_bytes_for
from fusion.standalone.header import NO_AMX
from fusion.targets import REQUEST_AMX
from fusion.toolchain import lowering
from fusion.toolchain.batching import Batch, Symbols
from fusion.toolchain.codegen import LlvmModule
from hlo.dtypes import S32, S64

_UNSTARTED, _STARTING, _STARTED = range(3)


def object_file(planned: Planned, symbol: str) -> bytes:
    """It defines `int symbol(void **buffers)` and the weak pool of workspaces, so any number link into one program."""
    config = planned.config
    with new_context(), ir.Location.unknown():
        modules = [*planned.emit(), _runtime(planned, symbol)]
        for module in modules:
            lowering.verify(module, "as emitted")
        batch = Batch([Symbols.of(module) for module in modules])
        lowering.lower(batch.module, config)
        lowering.set_function_attributes(batch.module, config.target, {symbol}, batch.inlined)
        lowering.verify(batch.module, "after lowering")
        translated = LlvmModule(batch.module, config.target, batch.effort)
    try:
        translated.optimize()
        return translated.object_file()
    finally:
        translated.close()


def _runtime(planned: Planned, symbol: str) -> ir.Module:
    module, config, program = ir.Module.create(), planned.config, planned.program
    emit_arenas(module, config)
    emit_pool(module, config)
    _retype_fork_join(module, config)
    record = ProgramRecord(0, 0, float_mode(config.target, config.strict_ieee), huge_bytes_for(program.arena_bytes))
    define_global(module, "program_record", bytes(record), ARENA_ALIGNMENT, constant=False)
    define_global(module, "constant_pool", program.pool_bytes() or b"\0", ARENA_ALIGNMENT, constant=True)
    declare_function(module, MAIN, 4)
    start_pool = SystemBuilder(module, "start_pool", 0, config, S64)
    _emit_start_pool(start_pool)
    _emit_entry(SystemBuilder(module, symbol, 1, config, S32, public=True), start_pool)
    return module


def _retype_fork_join(module: ir.Module, config: Config) -> None:
    """The runtime takes words where kernels pass pointers. A linker does not mind, but within one module MLIR does."""
    ir.SymbolTable.set_symbol_name(ir.SymbolTable(module.operation)[FORK_JOIN], "fork_join_on_words")
    word = ir.IntegerType.get_signless(64)
    b = PointerBuilder(module, FORK_JOIN, [pointer_type(), pointer_type(), word, word], config)
    words = [b.op("llvm.ptrtoint", [pointer], [word]).result for pointer in b.arguments[:2]]
    b.op("func.call", [*words, *b.arguments[2:]], [], {"callee": ir.FlatSymbolRefAttr.get("fork_join_on_words")})
    b.finish()


def _emit_start_pool(b: SystemBuilder) -> None:
    """() -> the pool's memory, or 0. It is never freed."""
    memory = b.call("calloc", 1, POOL_BYTES, result=S64)
    with b.when(memory.ne(0)):
        b.call("fusion_reset_pool", memory, b.call("sysconf", b.system.sc_nprocessors_onln, result=S64))
    b.finish(memory.raw)


def _emit_entry(b: SystemBuilder, start_pool: SystemBuilder) -> None:
    """(buffers) -> status. The first call starts the runtime, and any that overlap it wait."""
    state, record = b.global_word("runtime_state"), b.address_of("program_record")

    def start(_: list[Value]) -> list[Value]:
        def set_up() -> list[Value]:
            b.store(record + ProgramRecord.entry.offset, b.address_of(MAIN))
            b.store(record + ProgramRecord.constants.offset, b.address_of("constant_pool"))
            started = b.call("start_pool", result=S64).ne(0)
            with b.when(started):  # a child has none of its parent's workers
                b.call("pthread_atfork", 0, 0, b.function_address(start_pool))
            return [started.select(zero, OUT_OF_MEMORY)]

        def first() -> list[Value]:
            if b.target.name == "amx":  # Linux kills a process that touches a tile register without asking first
                granted = b.call("syscall", *REQUEST_AMX, result=S64).eq(0)
                (status,) = b.branch(granted, [zero], set_up, lambda: [b.constant(NO_AMX, S32)])
            else:
                (status,) = set_up()
            b.store(state, status.eq(0).select(b.word(_STARTED), _UNSTARTED), RELEASE)
            return [status]

        def wait() -> list[Value]:
            b.pause()
            return [zero]

        return b.branch(b.compare_and_swap(state, _UNSTARTED, _STARTING), [zero], first, wait)

    def run() -> list[Value]:
        return [b.call("fusion_call", record, b.words[0], 0, result=S32)]

    zero = b.constant(0, S32)
    (status,) = b.while_([zero], lambda carried: carried[0].eq(0) & b.load(state, ACQUIRE).ne(_STARTED), start)
    b.finish(b.branch(status.eq(0), [status], run, lambda: [status])[0].raw)
