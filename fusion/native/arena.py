"""Generates `fusion_call`, which lends a compiled module a workspace and runs it there, in its floating-point mode.

A workspace is one mapping: a guard, a stack, a header and then the arena. The driver and its kernels run on that stack,
so their scratch never lies on the caller's. Idle workspaces wait in one pool for the process. Calls swap whole entries
of the pool, so there is no lock to contend for, and none that a fork could leave held.
"""

from __future__ import annotations

from mlir import ir

from emitters.cpu.passes.scratch import STACK_BYTES
from emitters.ir.target import Config
from emitters.values.builder import Value
from fusion.native.system import WORD, SystemBuilder
from fusion.runtime.abi import HUGE_ARENA_BYTES, HUGE_BUFFER_BYTES, HUGE_PAGE, OUT_OF_MEMORY, ProgramRecord
from hlo.dtypes import S32, S64

IDLE_WORKSPACES = 32  # a workspace that comes back when this many lie idle is unmapped
IDLE_BYTES = 256 << 20  # what the idle arenas hold beyond this goes back to the system

# The pool is a weak symbol, so that all the object files of a program share it. Its name has the version of its layout.
POOL_SYMBOL = "fusion_workspaces_v1"
_HELD_BYTES = IDLE_WORKSPACES * WORD  # after the entries: the sum of their `_RESIDENT`

# The header, in bytes from the arena. A workspace is named by the address of its arena.
CALL_HOST = -WORD  # `i32 (ptr host, i64 site, ptr table, ptr arena)`: the host's function, on the caller's stack
_CALLERS_STACK, _MAPPING, _CAPACITY, _RESIDENT = (-n * WORD for n in range(2, 6))
_HEADER_BYTES = 128

_GUARD_BYTES = HUGE_PAGE
_MARGIN_BYTES = _GUARD_BYTES + STACK_BYTES + HUGE_PAGE  # all but the arena, with room to align it


def emit_arenas(module: ir.Module, config: Config) -> None:
    _emit_advise_huge_pages(SystemBuilder(module, "fusion_advise_huge_pages", 2, config, public=True))
    _emit_call_on_stack(SystemBuilder(module, "call_on_stack", 7, config, S32))
    call_host = SystemBuilder(module, "call_host", 4, config, S32)
    _emit_call_host(call_host)
    _emit_map(SystemBuilder(module, "map_workspace", 1, config, S64), call_host)
    _emit_take(SystemBuilder(module, "take_workspace", 1, config, S64))
    _emit_give_back(SystemBuilder(module, "give_back_workspace", 2, config))
    _emit_call(SystemBuilder(module, "fusion_call", 3, config, S32, public=True))


def _field(b: SystemBuilder, program: Value, name: str) -> Value:
    return b.load(program + getattr(ProgramRecord, name).offset)


def _pool(b: SystemBuilder) -> Value:
    return b.global_word(POOL_SYMBOL, IDLE_WORKSPACES + 1, "weak")


def _unmap(b: SystemBuilder, arena: Value) -> None:
    b.call("munmap", b.load(arena + _MAPPING), b.load(arena + _CAPACITY) + _MARGIN_BYTES)


def _emit_advise_huge_pages(b: SystemBuilder) -> None:
    """(address, bytes): ask for huge pages for the whole ones within a buffer. Its contents stay as they are."""
    start, size = b.words
    if b.system.madv_hugepage is not None:
        with b.when(size >= HUGE_BUFFER_BYTES):
            first, end = (start + HUGE_PAGE - 1) & -HUGE_PAGE, (start + size) & -HUGE_PAGE
            b.call("madvise", first, end - first, b.system.madv_hugepage)
    b.finish()


def _emit_call_on_stack(b: SystemBuilder) -> None:
    """(top, old_top, function, four arguments) -> what the function returns. `old_top` gets the stack that is left."""
    top, old_top, function, *arguments = b.words
    b.store(old_top, b.switch_stack(top))
    b.finish(b.call_address(function, *arguments, result=S32).raw)


def _emit_call_host(b: SystemBuilder) -> None:
    """(host, site, table, arena) -> status. The host may run Python, which checks the bounds of its thread's stack."""
    host, site, table, arena = b.words
    top = b.load(arena + _CALLERS_STACK)
    b.finish(b.call("call_on_stack", top, b.local(), b.load(host), host, site, table, 0, result=S32).raw)


def _emit_map(b: SystemBuilder, call_host: SystemBuilder) -> None:
    """(huge bytes) -> a new workspace, or 0."""
    (huge_bytes,) = b.words
    capacity, system = huge_bytes.max(HUGE_ARENA_BYTES), b.system
    mapping = b.call("mmap", 0, capacity + _MARGIN_BYTES, system.read_write, system.anonymous, -1, 0, result=S64)
    arena = (mapping + _MARGIN_BYTES) & -HUGE_PAGE
    with b.when(mapping.ne(-1)):
        b.call("mprotect", mapping, _GUARD_BYTES, 0)
        if system.madv_hugepage is not None:
            with b.when(huge_bytes.ne(0)):
                b.call("madvise", arena, capacity, system.madv_hugepage)
        for field, value in ((_MAPPING, mapping), (_CAPACITY, capacity), (CALL_HOST, b.function_address(call_host))):
            b.store(arena + field, value)
    b.finish(mapping.ne(-1).select(arena, 0).raw)


def _emit_take(b: SystemBuilder) -> None:
    """(huge bytes) -> a workspace, or 0. A new one replaces an idle one that is too small, so their number stays."""
    (huge_bytes,) = b.words
    pool, zero = _pool(b), b.word(0)

    def try_entry(state: list[Value]) -> list[Value]:
        entry = pool + state[0] * WORD
        idle = b.load(entry)
        taken = b.branch(
            idle.ne(0), [zero], lambda: [b.compare_and_swap(entry, idle, 0).select(idle, 0)], lambda: [zero]
        )
        return [state[0] + 1, *taken]

    _, found = b.while_([zero, zero], lambda state: (state[0] < IDLE_WORKSPACES) & state[1].eq(0), try_entry)

    def if_it_fits() -> list[Value]:
        resident, fits = b.load(found + _RESIDENT), b.load(found + _CAPACITY) >= huge_bytes
        with b.when(resident.ne(0)):
            b.fetch_add(pool + _HELD_BYTES, -resident)
        with b.when(~fits):
            _unmap(b, found)
        return [fits.select(found, 0)]

    (arena,) = b.branch(found.ne(0), [zero], if_it_fits, lambda: [zero])
    b.finish(
        b.branch(arena.ne(0), [zero], lambda: [arena], lambda: [b.call("map_workspace", huge_bytes, result=S64)])[0].raw
    )


def _emit_give_back(b: SystemBuilder) -> None:
    """(workspace, huge bytes that the call used)"""
    arena, huge_bytes = b.words
    pool, used = _pool(b), b.load(arena + _RESIDENT).max(huge_bytes)
    with b.when(used.ne(0)):
        excess = (b.fetch_add(pool + _HELD_BYTES, used) + used - IDLE_BYTES).max(0).min(used)
        with b.when(excess.ne(0)):
            b.release_pages(arena + used - excess, excess)
            b.fetch_add(pool + _HELD_BYTES, -excess)
        b.store(arena + _RESIDENT, used - excess)

    def try_entry(state: list[Value]) -> list[Value]:
        return [state[0] + 1, b.compare_and_swap(pool + state[0] * WORD, 0, arena).to(S64)]

    _, kept = b.while_([b.word(0), b.word(0)], lambda state: (state[0] < IDLE_WORKSPACES) & state[1].eq(0), try_entry)
    with b.when(kept.eq(0)):
        b.fetch_add(pool + _HELD_BYTES, -b.load(arena + _RESIDENT))
        _unmap(b, arena)
    b.finish()


def _emit_call(b: SystemBuilder) -> None:
    """(program, buffers, host) -> status."""
    program, buffers, host = b.words
    huge_bytes, failure = _field(b, program, "huge_bytes"), b.constant(OUT_OF_MEMORY, S32)
    arena = b.call("take_workspace", huge_bytes, result=S64)

    def run() -> list[Value]:
        entry, constants, mode = (_field(b, program, name) for name in ("entry", "constants", "float_mode"))
        callers_mode = b.get_float_mode()
        b.change_float_mode(callers_mode, mode)
        stacks = arena - _HEADER_BYTES, arena + _CALLERS_STACK
        status = b.call("call_on_stack", *stacks, entry, buffers, arena, constants, host, result=S32)
        b.change_float_mode(mode, callers_mode)
        b.call("give_back_workspace", arena, huge_bytes)
        return [status]

    b.finish(b.branch(arena.ne(0), [failure], run, lambda: [failure])[0].raw)
