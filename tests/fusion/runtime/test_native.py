import ctypes
import mmap
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import new_context
from fusion.native.arena import CALL_HOST, IDLE_BYTES, emit_arenas
from fusion.native.libc import system_of
from fusion.native.loading import compile_modules, load_runtime
from fusion.runtime import native
from fusion.runtime.abi import OUT_OF_MEMORY
from fusion.targets import resolve_target

WORD = ctypes.c_int64
Task = ctypes.CFUNCTYPE(None, WORD, WORD)
Entry = ctypes.CFUNCTYPE(ctypes.c_int32, WORD, WORD, WORD, WORD)
NO_BUFFERS = np.zeros(8, np.int64)
TINY = float(np.finfo(np.float64).tiny)


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def fork_join(task, count, threads, table=NO_BUFFERS):
    keep = task if isinstance(task, int) else Task(lambda _, number: task(number))
    load_runtime()
    call = ctypes.CFUNCTYPE(None, WORD, WORD, WORD, WORD)(native.address("fusion_fork_join"))
    call(address(keep), table.ctypes.data, count, threads)


def program(entry, arena_bytes=0, strict_ieee=False):
    function = Entry(entry)
    load_runtime()
    return native.NativeProgram(address(function), arena_bytes, 1234, strict_ieee, function)


def keeps_subnormals():
    return TINY / 4 * 4 == TINY


def on_every_thread(threads, observe):
    """Tasks that can only finish together, so each has its own thread."""
    together, seen = threading.Barrier(threads, timeout=60), {}

    def task(number):
        together.wait()
        seen[number] = observe()

    fork_join(task, threads, threads)
    return [seen[number] for number in range(threads)]


def test_the_caller_starts_on_the_first_share_and_workers_persist():
    first = on_every_thread(7, threading.get_native_id)
    assert first[0] == threading.get_native_id() and len(set(first)) == 7
    assert set(on_every_thread(7, threading.get_native_id)) == set(first)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_call_uses_no_more_threads_than_it_asks_for(threads):
    on_every_thread(6, int)
    seen = set()
    fork_join(lambda _: (seen.add(threading.get_native_id()), time.sleep(0)), 300, threads)
    assert len(seen) <= threads


@pytest.mark.parametrize("stuck", [0, 10])
def test_a_stuck_thread_does_not_hold_up_the_rest_of_its_share(stuck):
    others, finished = threading.Semaphore(0), []

    def task(number):
        if number == stuck:
            finished.append(all(others.acquire(timeout=60) for _ in range(19)))
        else:
            others.release()

    fork_join(task, 20, 2)
    assert finished == [True]


@pytest.mark.parametrize(("callers", "most_threads"), [(8, 5), (1, 40)])
def test_overlapping_calls_each_run_every_task_once(callers, most_threads):
    text = """func.func @count(%counts: memref<64xi64>, %n: index) {
      %one = arith.constant 1 : i64
      %old = memref.atomic_rmw addi %one, %counts[%n] : (i64, memref<64xi64>) -> i64
      return
    }"""
    library = compile_modules([ir.Module.parse(text, new_context())], Config(resolve_target("host")))

    def caller(seed):
        counts, expected = np.zeros(64, np.int64), np.zeros(64, np.int64)
        for count, threads in np.random.default_rng(seed).integers([0, 1], [65, most_threads + 1], (1000, 2)).tolist():
            fork_join(library.address("count"), count, threads, counts)
            expected[:count] += 1
            assert (counts == expected).all()

    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(caller, range(callers)))


def test_a_fork_touches_cache_lines_in_proportion_to_its_threads():
    counting = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "fork_lines.py"))["CountingPool"]()
    for threads in (16, 48):
        lines = counting.count(threads)
        assert threads < lines.total <= 10 * threads and lines.by_one_thread <= 18 and lines.on_one_line <= 12


def test_a_task_may_fork():
    seen = []
    fork_join(lambda outer: fork_join(lambda inner: seen.append((outer, inner)), 3, 64), 3, 2)
    assert sorted(seen) == [(outer, inner) for outer in range(3) for inner in range(3)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_worker_goes_to_sleep():
    worker = on_every_thread(2, threading.get_native_id)[1]
    for _ in range(6000):
        with open(f"/proc/self/task/{worker}/stat") as file:
            if file.read().rpartition(")")[2].split()[0] == "S":
                return
        time.sleep(0.01)
    pytest.fail("the worker is still running")


@pytest.mark.parametrize("strict_ieee", [False, True, False])
def test_every_thread_runs_in_the_programs_mode_and_the_callers_is_restored(strict_ieee):
    seen = []
    program(lambda *_: seen.extend(on_every_thread(3, keeps_subnormals)) or 0, 0, strict_ieee).call(0)
    assert seen == [strict_ieee] * 3
    assert keeps_subnormals()


def test_strict_ieee_clears_the_callers_flushing():
    inner, seen = program(lambda *_: keeps_subnormals(), strict_ieee=True), []
    program(lambda *_: seen.extend([inner.call(0), keeps_subnormals()]) or 0).call(0)
    assert seen == [1, False]


@pytest.mark.parametrize("size", [1, 5000, (3 << 20) + 1])
def test_an_arena_is_aligned_and_reused_but_never_shared(size):
    arenas = []

    def entry(buffers, arena, constants, depth):
        arenas.append(arena)
        ctypes.memset(arena, 1, size)
        return compiled.call(buffers, depth - 1) if depth else buffers + constants

    compiled = program(entry, size)
    assert compiled.call(5, 0) == compiled.call(5, 40) == 1239
    assert arenas[0] == arenas[1] and not any(arena % 64 for arena in arenas)
    assert np.diff(sorted(arenas[1:])).min() >= size


def test_an_arena_that_cannot_be_had_is_a_status():
    assert program(lambda *_: 0, 1 << 60).call(0) == OUT_OF_MEMORY


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def filling(size, depth=0):
    """A program that writes all of its arena, and then calls itself until `depth` more calls are in progress."""

    def entry(_, arena, __, level):
        ctypes.memset(arena, 1, size)
        return compiled.call(0, level + 1) if level < depth else 0

    compiled = program(entry, size)
    return compiled


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_programs_that_run_in_turn_share_one_arena():
    before, programs = resident_bytes(), [filling((16 + n) << 20) for n in range(12)]
    assert not any(each.call(0) for each in programs)
    assert resident_bytes() - before < 64 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("size", "depth"), [(3 * IDLE_BYTES // 2, 0), (IDLE_BYTES // 2, 2)])
def test_idle_arenas_hold_a_bounded_amount(size, depth):
    before, compiled = resident_bytes(), filling(size, depth)
    assert compiled.call(0) == 0
    assert resident_bytes() - before < IDLE_BYTES + (32 << 20)


def test_scratch_takes_none_of_the_callers_stack():
    script = """
import threading, numpy as np, fusion
product = fusion.compile("x = f32[512,512] parameter(0)\\n"
    "ROOT y = f32[512,512] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}")
x = np.ones((512, 512), "f")
product(x)
threading.stack_size(48 << 10 if __import__("platform").machine() == "x86_64" else 128 << 10)
threading.Thread(target=lambda: print(product(x)[0][0, 0])).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "512.0\n"), done.stderr


def test_the_host_is_called_on_its_own_threads_stack():
    text = """llvm.func @where() -> i64 {
      %top = llvm.intr.stacksave : !llvm.ptr
      %word = llvm.ptrtoint %top : !llvm.ptr to i64
      llvm.return %word : i64
    }"""
    library = compile_modules([ir.Module.parse(text, new_context())], Config(resolve_target("host")))
    where, seen = ctypes.CFUNCTYPE(WORD)(library.address("where")), []
    hook = Entry(lambda *_: seen.append(where()) or 7)
    host = WORD(address(hook))

    def entry(_, arena, __, host):
        seen.append(arena - where())
        return Entry(WORD.from_address(arena + CALL_HOST).value)(host, 0, 0, arena)

    assert program(entry).call(0, ctypes.addressof(host)) == 7
    assert 0 < seen[0] < 1 << 20 and abs(where() - seen[1]) < 1 << 20


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="compares with this system's constants")
def test_the_c_librarys_constants_follow_the_target():
    host = resolve_target("host")
    system = system_of(host)
    assert system.anonymous == mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    assert (system.sig_block, system.sig_setmask) == (signal.SIG_BLOCK, signal.SIG_SETMASK)
    assert system.faults == (signal.SIGILL, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)
    assert system.clock_monotonic == time.CLOCK_MONOTONIC
    assert system.sc_nprocessors_onln == os.sysconf_names["SC_NPROCESSORS_ONLN"]
    for triple, flags in (("x86_64-unknown-linux-gnu", 0x22), ("x86_64-apple-darwin", 0x1002)):
        with new_context(), ir.Location.unknown():
            module = ir.Module.create()
            emit_arenas(module, Config(replace(host, triple=triple)))
            assert {flag for flag in (0x22, 0x1002) if f"constant {flag} : i64" in str(module)} == {flags}


def test_asking_for_huge_pages_keeps_the_contents():
    array = np.arange(1 << 20)
    load_runtime()
    ctypes.CFUNCTYPE(None, WORD, WORD)(native.address("fusion_advise_huge_pages"))(array.ctypes.data, array.nbytes)
    assert (array == np.arange(1 << 20)).all()


def test_the_pool_survives_a_fork_and_the_process_exits_while_it_is_busy():
    script = f"""
import os, runpy, threading, time
test = runpy.run_path({__file__!r})
test["on_every_thread"](3, int)
if not os.fork():
    os._exit(len(set(test["on_every_thread"](3, threading.get_native_id))))
print(os.waitstatus_to_exitcode(os.wait()[1]))
idle = test["address"](__import__("ctypes").CDLL(None).getpid)
threading.Thread(target=lambda: [test["fork_join"](idle, 1000, 3) for _ in range(10**6)], daemon=True).start()
time.sleep(0.01)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "3\n"), done.stderr
