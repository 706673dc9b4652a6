import ctypes
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.compiler import compile_module
from fusion.native.loading import load_runtime
from fusion.runtime import native
from fusion.runtime.profile import print_report
from hlo.read import read_module

WORD = ctypes.c_void_p


def compiled(function, *arguments, **options):
    return fusion.compile(jax.jit(function).lower(*arguments), **options)


def call_natively(executable, arrays, host=None):
    load_runtime()
    call = ctypes.CFUNCTYPE(ctypes.c_int32, WORD, WORD, WORD)(native.address("fusion_call"))
    return call(executable.handle, (WORD * len(arrays))(*(array.ctypes.data for array in arrays)), host)


@pytest.fixture(scope="module")
def double():
    return compiled(lambda x: x.at[0, 0].set(7) * 2, np.zeros((5, 9), np.float32))


def test_any_view_of_an_array_works_and_stays_untouched(double):
    x = np.arange(45, dtype=np.float32).reshape(5, 9)
    expected = x * 2
    expected[0, 0] = 14
    misaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(5, 9)
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for view in (x, misaligned, strided, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), jnp.asarray(x)):
        np.testing.assert_array_equal(double(view)[0], expected)
        np.testing.assert_array_equal(view, np.arange(45).reshape(5, 9))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), r"takes 1 arguments \(f32\[5,9\]\), but got 0"),
        ((np.zeros((9, 5), np.float32),), r"must be f32\[5,9\], but is f32\[9,5\]"),
        ((np.zeros((5, 9)),), r"must be f32\[5,9\], but is f64\[5,9\]"),
        ((None,), "argument 0 is not an array of numbers"),
        (([[1], [2, 3]],), "argument 0 is not an array"),
    ],
)
def test_wrong_arguments_are_named(double, arguments, message):
    with pytest.raises(fusion.FusionError, match=message):
        double(*arguments)


def test_an_unknown_option_is_named():
    with pytest.raises(fusion.FusionError, match="unknown option thread"):
        fusion.compile("", thread=2)


def test_scalars_complex_empty_and_repeated_results():
    table = np.arange(1000, dtype=np.int32) ** 2

    def function(s, z, empty, h):
        return s + 1, z * z, empty + 1, h, h, jnp.asarray(table), z

    arguments = np.int32(4), np.array([1 + 2j, 3j], np.complex64), np.zeros((0, 3), np.float32)
    arguments += (np.ones(70_001, ml_dtypes.bfloat16),)
    results = compiled(function, *arguments)(*arguments)
    for result, expected in zip(results, function(*arguments), strict=True):
        np.testing.assert_array_equal(result, np.asarray(expected), strict=True)
    assert not np.shares_memory(results[3], arguments[3])


def test_kernels_describe_themselves(double):
    assert {kernel.emitter for kernel in double.kernels} <= {"loop", "dynamic_update_slice", "scatter"}
    assert all("func.func" in kernel.mlir and kernel.work_dimensions.groups >= 1 for kernel in double.kernels)


def test_identical_kernels_are_compiled_once_and_long_programs_are_split():
    def function(x):
        for _ in range(300):
            x = lax.optimization_barrier(jnp.roll(x, 1) + 1)
        return x

    x = np.arange(100, dtype=np.int32)
    executable = compiled(function, x)
    assert len(executable.kernels) == 1
    assert executable.temp_bytes <= x.nbytes
    np.testing.assert_array_equal(executable(x)[0], x + 300)


def test_a_target_that_this_machine_lacks_compiles_but_does_not_run():
    target = "avx2" if fusion.Options().config().target.triple.startswith(("aarch64", "arm64")) else "neon"
    executable = compiled(jnp.negative, np.zeros(64, np.float32), target=target)
    assert "vector" in executable.kernels[0].mlir
    with pytest.raises(fusion.FusionError, match="cannot run on this machine"):
        executable(np.zeros(64, np.float32))


def test_dynamic_shapes_are_specialized_at_the_call():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    executable = fusion.compile(jax.export.export(jax.jit(lambda x: x * x.shape[0]))(shape))
    for rows in (2, 5, 2):
        np.testing.assert_array_equal(executable(np.ones((rows, 3), np.float32))[0], np.full((rows, 3), rows))
    with pytest.raises(fusion.FusionError):
        executable(np.ones((2, 4), np.float32))


@pytest.mark.parametrize("returned", [True, False])
def test_a_failed_allocation_is_a_python_error(returned):
    def function(x):
        huge = lax.optimization_barrier(jnp.full((1 << 23, 1 << 23), x))
        return huge if returned else huge[5, 7]

    with pytest.raises(MemoryError, match="out of memory") as caught:
        compiled(function, np.float32(1))(np.float32(1))
    assert isinstance(caught.value, fusion.FusionError)


def test_threads_compile_and_call_at_once():
    x = np.arange(5000, dtype=np.int32)
    sources = [jax.jit(lambda x, n=n: lax.optimization_barrier(x * n)[::-1] + x).lower(x).as_text() for n in range(4)]

    def work(n):
        executable = fusion.compile(sources[n])
        return all((executable(x)[0] == (x * n)[::-1] + x).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_log_and_profile(capsys):
    x = np.ones(4096, np.float32)
    executable = compiled(lambda x: lax.fori_loop(0, 5, lambda _, v: v[::-1] + 1, x), x, log=True, profile=True)
    log = capsys.readouterr().err
    assert "compiled" in log
    assert all(kernel.name in log for kernel in executable.kernels)
    executable(x)
    executable(x)
    assert 10 in [row.calls for row in executable.profile() if row.seconds > 0]
    del executable
    print_report()
    assert "us a call" in capsys.readouterr().err


def test_importing_the_package_imports_nothing_else():
    code = "import sys, fusion; assert not {'numpy', 'hlo', 'mlir'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_donated_buffer_is_updated_in_place():
    x, row = np.zeros((64, 1024), np.float32), np.ones((1, 1024), np.float32)
    lowered = jax.jit(lambda x, row: (lax.dynamic_update_slice(x, row + x[3], (5, 0)), x[5])).lower(x, row)
    executable = compile_module(read_module(lowered), fusion.Options(), donated={0: 0})
    assert executable.temp_bytes <= row.nbytes
    updated, old = executable(x, row)
    assert (updated.sum(), old.sum(), x.sum()) == (1024, 0, 0)
    assert call_natively(executable, [x, row, x, old]) == 0
    np.testing.assert_array_equal(x, updated)
    assert old.sum() == 0


def test_a_failing_foreign_call_stops_every_loop_around_it():
    def step(_, x):
        return jax.ffi.ffi_call("step", jax.ShapeDtypeStruct((), np.int32), has_side_effect=True)(x)

    def function(x):
        return step(0, lax.fori_loop(0, 3, lambda _, x: step(0, lax.fori_loop(0, 4, step, x)), x))

    lowered = jax.jit(function).lower(np.int32(0))
    with pytest.raises(fusion.FusionError, match="step"):
        fusion.compile(lowered)
    executable = compile_module(read_module(lowered), fusion.Options(), foreign=True)
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, WORD, ctypes.c_int32, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32)))
    def host(_, site, table):
        seen.append(table[0][0])
        table[1][0] = table[0][0] + 1
        return 9 if seen[-1] == failing else 0

    for failing, status, calls in ((-1, 0, 16), (6, 9, 7), (4, 9, 5), (15, 9, 16)):  # noqa: B007
        seen.clear()
        assert call_natively(executable, [np.zeros(1, np.int32), np.zeros(1, np.int32)], ctypes.byref(host)) == status
        assert seen == list(range(calls))


def guarded(array, at_end):
    """A copy that begins or ends at a page that may not be touched."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(WORD(memory.ctypes.data + offset), WORD(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + (size - array.nbytes) * at_end)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    ("dtype", "lengths"),
    [(np.float32, (1, 3, 7, 9, 15, 17, 33, 32771)), (np.int8, (15, 31, 33, 63, 65)), (ml_dtypes.bfloat16, (7, 17, 31))],
)
def test_nothing_is_touched_outside_a_buffer(dtype, lengths):
    def each(x):
        update = lax.dynamic_update_slice(x, x[:1] + 1, (x.size * x[0].astype(np.int32),))
        return x + x[::-1], jnp.concatenate([x[::2], x]), jnp.pad(x, (2, 1)), x.max(), update, x

    def function(*arrays):
        return [result for x in arrays for result in each(x)]

    inputs = [(np.arange(1, length + 1) % 50).astype(dtype) for length in lengths]
    executable = compiled(function, *inputs)
    expected = [np.asarray(result) for result in jax.jit(function)(*inputs)]
    for at_end in (False, True):
        results = [guarded(np.zeros_like(result), at_end) for result in expected]
        assert call_natively(executable, [guarded(x, at_end) for x in inputs] + results) == 0
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
