"""One object file with a module's kernels, its driver, its constants and a copy of the runtime."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from emitters.cpu.passes.pool_calls import FORK_JOIN
from emitters.ir.target import Config
from emitters.values.builder import Value, new_context
from fusion.native.arena import emit_arenas
from fusion.native.modules import emit_program
from fusion.native.pointers import PointerBuilder, declare_function, define_global, pointer_type
from fusion.native.pool import POOL_BYTES, POOL_SYMBOL, emit_pool
from fusion.native.system import ACQUIRE, RELEASE, WORD, SystemBuilder
from fusion.planning.planned import Planned
from fusion.planning.program import ARENA_ALIGNMENT
from fusion.runtime.abi import MAIN, OUT_OF_MEMORY, ProgramRecord, float_mode, huge_bytes_for
from fusion.standalone.header import NO_AMX, THREADS_SYMBOL
from fusion.targets import REQUEST_AMX
from fusion.toolchain import lowering
from fusion.toolchain.batching import Batch, Symbols
from fusion.toolchain.codegen import LlvmModule
from hlo.dtypes import S32, S64

_UNSTARTED, _STARTING, _STARTED = range(3)
_AFFINITY_WORDS = 128  # room for 8,192 CPUs


def object_file(planned: Planned, symbol: str) -> bytes:
    """It defines `int symbol(void **buffers)` and weak symbols for what all the objects of a program share."""
    config = planned.config
    with new_context(), ir.Location.unknown():
        modules = [*emit_program(planned), _runtime(planned, symbol)]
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
    _limit_fork_join(module, config)
    record = ProgramRecord(0, 0, float_mode(config.target, config.strict_ieee), huge_bytes_for(program.arena_bytes))
    define_global(module, "program_record", bytes(record), ARENA_ALIGNMENT, constant=False)
    define_global(module, "constant_pool", program.pool_bytes() or b"\0", ARENA_ALIGNMENT, constant=True)
    declare_function(module, MAIN, 4)
    define_global(module, "threads_variable", b"FUSION_THREADS\0", 1, constant=True)
    start_pool = SystemBuilder(module, "start_pool", 0, config, S64)
    _emit_start_pool(start_pool)
    _emit_start_process(SystemBuilder(module, "start_process", 0, config, S32), start_pool)
    _emit_entry(SystemBuilder(module, symbol, 1, config, S32, public=True))
    return module


def _default_threads(b: SystemBuilder) -> Value:
    return b.global_word("fusion_default_threads_v1", linkage="weak")


def _limit_fork_join(module: ir.Module, config: Config) -> None:
    """A kernel asks for as many threads as its work can use, and gets no more than the program allows at that time."""
    ir.SymbolTable.set_symbol_name(ir.SymbolTable(module.operation)[FORK_JOIN], "unlimited_fork_join")
    limited = SystemBuilder(module, "limited_fork_join", 4, config)
    *job, wanted = limited.words
    chosen = limited.load(limited.global_word(THREADS_SYMBOL, linkage="weak"))
    allowed = (chosen > 0).select(chosen, limited.load(_default_threads(limited)))
    limited.call("unlimited_fork_join", *job, wanted.min(allowed))
    limited.finish()

    # The runtime takes words where kernels pass pointers. A linker does not mind, but within one module MLIR does.
    word = ir.IntegerType.get_signless(64)
    b = PointerBuilder(module, FORK_JOIN, [pointer_type(), pointer_type(), word, word], config)
    words = [b.op("llvm.ptrtoint", [pointer], [word]).result for pointer in b.arguments[:2]]
    b.op("func.call", [*words, *b.arguments[2:]], [], {"callee": ir.FlatSymbolRefAttr.get("limited_fork_join")})
    b.finish()


def _usable_cpus(b: SystemBuilder) -> Value:
    online = b.call("sysconf", b.system.sc_nprocessors_onln, result=S64)
    if not b.system.has_affinity:
        return online
    mask, size = b.local(_AFFINITY_WORDS), _AFFINITY_WORDS * WORD
    known = b.call("sched_getaffinity", 0, size, mask, result=S32).eq(0)
    return b.branch(
        known, [online], lambda: [b.call("__sched_cpucount", size, mask, result=S32).to(S64)], lambda: [online]
    )[0]


def _emit_start_pool(b: SystemBuilder) -> None:
    """() -> the pool's memory, or 0. It is never freed."""
    memory, cpus = b.call("calloc", 1, POOL_BYTES, result=S64), _usable_cpus(b)
    text = b.call("getenv", b.address_of("threads_variable"), result=S64)
    (asked,) = b.branch(text.ne(0), [cpus], lambda: [b.call("strtol", text, 0, 10, result=S64)], lambda: [cpus])
    b.store(_default_threads(b), (asked > 0).select(asked, cpus))
    with b.when(memory.ne(0)):
        b.call("fusion_reset_pool", memory, cpus)
    b.finish(memory.raw)


def _once(b: SystemBuilder, state: Value, set_up: Callable[[], Value]) -> Value:
    """The status of `set_up`, which the first caller runs while any others wait. One that fails is tried again."""
    zero = b.constant(0, S32)

    def first() -> list[Value]:
        status = set_up()
        b.store(state, status.eq(0).select(b.word(_STARTED), _UNSTARTED), RELEASE)
        return [status]

    def wait() -> list[Value]:
        b.pause()
        return [zero]

    def step(_: list[Value]) -> list[Value]:
        return b.branch(b.compare_and_swap(state, _UNSTARTED, _STARTING), [zero], first, wait)

    return b.while_([zero], lambda carried: carried[0].eq(0) & b.load(state, ACQUIRE).ne(_STARTED), step)[0]


def _emit_start_process(b: SystemBuilder, start_pool: SystemBuilder) -> None:
    """() -> status. The first object to be called starts the pool for all."""

    def set_up() -> Value:
        started = b.call("start_pool", result=S64).ne(0)
        with b.when(started):  # a child has none of its parent's workers
            b.call("pthread_atfork", 0, 0, b.function_address(start_pool))
        return started.select(b.constant(0, S32), OUT_OF_MEMORY)

    b.finish(_once(b, b.global_word(f"{POOL_SYMBOL}_state", linkage="weak"), set_up).raw)


def _emit_entry(b: SystemBuilder) -> None:
    """(buffers) -> status."""
    record = b.address_of("program_record")

    def set_up() -> Value:
        b.store(record + ProgramRecord.entry.offset, b.address_of(MAIN))
        b.store(record + ProgramRecord.constants.offset, b.address_of("constant_pool"))
        status = b.call("start_process", result=S32)
        if b.target.name != "amx":
            return status
        # Linux kills a process that touches a tile register without asking first.
        return b.call("syscall", *REQUEST_AMX, result=S64).eq(0).select(status, NO_AMX)

    def run() -> list[Value]:
        return [b.call("fusion_call", record, b.words[0], 0, result=S32)]

    status = _once(b, b.global_word("runtime_state"), set_up)
    b.finish(b.branch(status.eq(0), [status], run, lambda: [status])[0].raw)
