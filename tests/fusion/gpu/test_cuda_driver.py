"""The native driver and device arrays, against the fake libcuda, which shows every call that they make."""

import ctypes
import gc
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.devices import launcher
from fusion.gpu.cuda import cards, dlpack, records, runtime
from fusion.gpu.loops import teams
from fusion.gpu.resources import find_ptxas
from tools.gpu_emulator.fake_cuda import FUNCTIONS
from tools.gpu_emulator.machine import UNITS

X = np.linspace(-1, 1, 80, dtype=np.float32)


def on_cuda(function, *arguments):
    """Without `iterate`, loops are the driver's."""
    return fusion.compile(jax.jit(function).lower(*arguments), target="cuda", disable=["iterate"])


def assert_right(results, function, *arguments):
    for got, wanted in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("trips", [3, 201, 203])
def test_a_counted_loop_reads_nothing_back_and_its_carries_rotate(driver, trips):
    def function(a, b, c):
        return lax.fori_loop(0, trips, lambda i, v: (v[1], v[2], v[0][::-1] * 0.5 + v[1] * 0.5 + i % 3), (a, b, c))

    fake, arguments = driver(), (X, X * 2, X[::-1] * 3)
    assert_right(on_cuda(function, *arguments)(*arguments), function, *arguments)
    assert fake.calls.count("cuMemcpyDtoHAsync_v2") == 3  # the results
    assert trips == 3 or (fake.calls.count("cuGraphLaunch") > 1 and fake.calls.count("cuStreamEndCapture") == 1)


def test_two_carries_trade_places_after_an_odd_number_of_trips(driver):
    def function(a, b, n):
        return lax.fori_loop(0, n, lambda _, v: (v[1] + 1, v[0]), (a, b))

    fake, executable = driver(), on_cuda(function, X, X, np.int32(0))
    for n in map(np.int32, (0, 3, 4)):
        fake.calls.clear()
        assert_right(executable(X, -X, n), function, X, -X, n)
        assert fake.calls.count("cuMemcpyDtoHAsync_v2") == n + 1 + 2


def test_a_large_coupled_loop_is_one_cooperative_launch_that_the_card_can_hold(driver, monkeypatch):
    def function(x):
        return lax.while_loop(lambda x: x.max() < 3, lambda x: x[::-1] * 2, x)

    monkeypatch.setattr(teams, "_team", lambda *_: teams.LoopTeam.GRID)
    fake, x = driver(), np.tile(X, 40)
    executable = fusion.compile(jax.jit(function).lower(x), target="cuda")
    assert executable.artifact.device_code.description["kernels"][-1]["grid"][0] > UNITS
    for _ in range(2):  # the second finds the barrier's counter as the first left it
        assert_right(executable(x), function, x)
    assert fake.calls.count("cuLaunchCooperativeKernel") == fake.calls.count("cuMemcpyDtoHAsync_v2") == 2
    fake.attributes[launcher._COOPERATES] = 0
    with pytest.raises(fusion.FusionError, match="cannot make a cooperative launch"):
        fusion.compile(jax.jit(function).lower(x), target="cuda")(x)


def chain(x):
    for _ in range(5):
        x = jnp.cumsum(x[::-1]) * 0.02
    return x


def test_a_run_of_launches_is_recorded_when_its_addresses_come_again(driver):
    fake, executable = driver(), on_cuda(chain, X)
    module = executable._on(0)
    card = module.card
    arena, *buffers = (cards.Allocation(card, size) for size in (executable.temp_bytes, *[X.nbytes] * 12))

    def call(number):
        fake.calls.clear()
        given, result = X * number, np.empty_like(X)
        card.upload(buffers[number].address, given)
        module.enqueue([buffers[number].address, buffers[0].address], arena.address)
        card.download(result, buffers[0].address)
        card.wait()
        assert_right([result], chain, given)
        made = Counter(fake.calls)
        return bool(made["cuLaunchKernel"]), made["cuGraphLaunch"], made["cuGraphExecDestroy"]

    plain, recorded, replayed = (True, 0, 0), (True, 1, 0), (False, 1, 0)
    assert [*map(call, (1, 2, 1, 2, 1))] == [plain, plain, recorded, recorded, replayed]
    assert [*map(call, range(3, 10))] == [plain] * 6 + [(True, 0, 1)]  # the graph of 2 was used longest ago
    assert [call(1), call(2)] == [replayed, plain]
    executable = module = card = arena = buffers = None
    gc.collect()
    assert fake.is_clean


def test_calls_from_several_threads_may_overlap(driver):
    driver()
    executable = on_cuda(chain, X)
    with ThreadPoolExecutor(3) as pool:
        for scale, results in enumerate(pool.map(lambda n: executable(X * n), range(6))):
            assert_right(results, chain, X * scale)


class Foreign:
    """Another library's array on a card, which is written on its own time: when a stream is given."""

    def __init__(self, fake, array, ordinal=0, offset=0):
        self.address, self.array, self.ordinal = fake.memory.allocate(array.nbytes + offset) + offset, array, ordinal
        self.view = fake.memory.blocks[self.address - offset][offset:].view(array.dtype).reshape(array.shape)

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, *, stream):
        assert stream > 2
        ctypes.memmove(self.address, self.array.ctypes.data, self.array.nbytes)
        return self.view.__dlpack__()


def test_device_arrays_make_no_trip_through_the_host(driver):
    def function(x, y, scale):
        return x * y * scale, x > 0, x.astype(jnp.bfloat16)

    fake, scale = driver(devices=2), np.float32(3)
    executable = on_cuda(function, X, X, scale)
    first = executable(Foreign(fake, X, 1), Foreign(fake, X + 1, 1, offset=4), scale)
    second = executable(first[0], first[0], scale)
    assert (fake.calls.count("cuMemcpyHtoDAsync_v2"), fake.calls.count("cuMemcpyDtoHAsync_v2")) == (2, 0)
    assert [each.__dlpack_device__() for each in second] == [(2, 1)] * 3
    np.testing.assert_allclose(np.asarray(second[0]), (X * (X + 1) * 3) ** 2 * 3, rtol=1e-6)
    capsules = [each.__dlpack__(stream=7, max_version=(1, 0)) for each in first]
    del first, second
    gc.collect()
    tensors = [dlpack.Tensor.of(capsule) for capsule in capsules]
    assert [(t.device_type, t.device_id, t.code, t.bits) for t in tensors] == [
        (2, 1, 2, 32),
        (2, 1, 6, 8),
        (2, 1, 4, 16),
    ]
    executable(Foreign(fake, X, 1), X, scale)  # so that anything that was freed is gone
    assert all(fake.memory.holds(tensor.data, 80) for tensor in tensors)


def test_a_device_array_specialises_a_program_with_dynamic_shapes(driver):
    fake, (size,) = driver(), jax.export.symbolic_shape("n")
    exported = jax.export.export(jax.jit(jnp.negative))(jax.ShapeDtypeStruct((size,), np.float32))
    (result,) = fusion.compile(exported, target="cuda")(Foreign(fake, X))
    assert isinstance(result, dlpack.DeviceArray) and np.array_equal(result, -X)


def test_a_device_array_that_does_not_fit_is_refused(driver):
    fake, square = driver(devices=2), X[:64].reshape(8, 8)
    executable, turned = on_cuda(jnp.add, square, square), Foreign(fake, square)
    turned.view = turned.view.T
    for arguments, message in (
        ((square, turned), "argument 1 is on the device and not row-major"),
        ((Foreign(fake, X), square), r"argument 0 of \w+ must be f32\[8,8\], but is f32\[80\]"),
        ((Foreign(fake, square), Foreign(fake, square, 1)), "several cards"),
    ):
        with pytest.raises(fusion.FusionError, match=message):
            executable(*arguments)


@pytest.fixture
def cuda_h():
    header = Path(find_ptxas() or "/nowhere/bin/ptxas").parents[1] / "include/cuda.h"
    if not header.exists():
        pytest.skip("there is no cuda.h: the cuda extra has one")
    return header.read_text()


def test_every_constant_is_as_nvidias_header_defines_it(cuda_h):
    ours = {
        "CUDA_ERROR_OUT_OF_MEMORY": launcher._OUT_OF_MEMORY,
        "CUDA_ERROR_NO_DEVICE": launcher._NO_DEVICE,
        "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK": launcher._MOST_THREADS,
        "CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X": launcher._MOST_COLUMNS,
        "CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y": launcher._MOST_ROWS,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": launcher._MAJOR,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": launcher._MINOR,
        "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": launcher._MOST_SHARED_BYTES,
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": launcher._UNITS,
        "CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH": launcher._COOPERATES,
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": launcher._MOST_DYNAMIC_BYTES,
        "CU_STREAM_NON_BLOCKING": cards._NON_BLOCKING,
        "CU_STREAM_CAPTURE_MODE_RELAXED": runtime._CAPTURE_MODE_RELAXED,
        "CU_STREAM_CAPTURE_STATUS_NONE": 0,
    }
    assert {name: int(re.search(rf"\s{name} += (\w+)", cuda_h)[1], 0) for name in ours} == ours


def test_every_driver_call_is_as_nvidias_header_declares_it(cuda_h):
    macros = re.findall(r"#define (cu\w+) +(?:__CUDA_API_PT[SD][ZS]\()?(cu\w+)", cuda_h)
    exported = {"cuGraphInstantiateWithFlags": "cuGraphInstantiate"} | {symbol: name for name, symbol in macros}
    narrow = r"(unsigned int|int|CUdevice|CUresult|CU\w+(_attribute|Mode)) \w+"
    used = launcher._SIGNATURES | cards.SIGNATURES
    assert {*used, *records.NATIVE_CALLS} == set(FUNCTIONS)
    for symbol, (_, *arguments) in FUNCTIONS.items():
        assert dict(macros).get(symbol, symbol) == symbol  # and not an older version of it
        declared = re.search(rf"CUDAAPI {exported.get(symbol, symbol)}\((.*?)\);", cuda_h, re.DOTALL)[1].split(",")
        sizes = [4 if re.fullmatch(narrow, each.strip()) else 8 for each in declared if each != "void"]
        assert [*map(ctypes.sizeof, arguments)] == [*map(ctypes.sizeof, used.get(symbol, arguments))] == sizes, symbol
