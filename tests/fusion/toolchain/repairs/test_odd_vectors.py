import ctypes
import re

import numpy as np
import pytest
from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, new_context
from emitters.values.builder.memory import Memory, memref_type
from fusion.native.loading import compile_modules
from fusion.targets import resolve_target
from fusion.toolchain import compile_objects, stages
from hlo.dtypes import F32, F64, PRED, S16, U8

HOST = Config(resolve_target("host"))
CASES = [(F32, 3), (F32, 24), (F64, 7), (S16, 20), (U8, 6), (U8, 40), (PRED, 5), (PRED, 24)]
STEPS = 11


def picks(lanes):
    return [(5 * lane + 1) % (2 * lanes) for lane in range(lanes)]


def combine(a, b, is_pred):
    return a ^ b if is_pred else a + b


def kernel(dtype, lanes, config):
    """A loop with an accumulator, a value from before it and shuffles of several lengths, all of odd lengths."""
    module, size = ir.Module.create(), lanes * STEPS
    builder = Builder(module, f"f_{dtype}_{lanes}", [memref_type(dtype, size)], config)
    memory = Memory(builder, builder.arguments[0], dtype, size)
    invariant = memory.load(0, 2).shuffle([lane % 2 for lane in range(lanes)])

    def step(k, carried):
        mixed = carried[0].shuffle(picks(lanes), memory.load(k * lanes, lanes))
        return [combine(combine(carried[0], mixed, dtype is PRED), invariant, dtype is PRED)]

    (total,) = builder.fold(0, STEPS, 1, [builder.constant(0, dtype, lanes)], step)
    memory.store(0, total)
    memory.store(lanes, total.shuffle([lanes - 1, 0]))
    builder.finish()
    return module


def test_padded_vectors_keep_their_values():
    with new_context(), ir.Location.unknown():
        library = compile_modules([kernel(*case, HOST) for case in CASES], HOST)
    for dtype, lanes in CASES:
        data = np.random.default_rng(lanes).integers(0, 2 if dtype is PRED else 9, lanes * STEPS).astype(dtype.numpy)
        total, invariant = np.zeros(lanes, dtype.numpy), np.resize(data[:2], lanes)
        for row in data.reshape(STEPS, lanes):
            mixed = np.concatenate([total, row])[picks(lanes)]
            total = combine(combine(total, mixed, dtype is PRED), invariant, dtype is PRED)
        expected = np.concatenate([total, total[[-1, 0]], data[lanes + 2 :]])
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(f"f_{dtype}_{lanes}"))(data.ctypes.data)
        np.testing.assert_array_equal(data, expected)


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_other_targets_take_padded_vectors(target):
    config = Config(resolve_target(target))
    with new_context(), ir.Location.unknown():
        assert compile_objects([kernel(*case, config) for case in CASES], config).objects


def test_an_odd_accumulator_is_not_taken_apart():
    config = Config(resolve_target("avx2"))
    with new_context(), ir.Location.unknown():
        texts = dict(stages([kernel(F32, 24, config)], config))
    assert set(re.findall(r"phi <(\d+) x", texts["llvm"])) == {"32"}
    assert texts["asm"].count("vinsertps") < 8


@pytest.mark.parametrize("dtype, lanes", [(U8, 9), (S16, 5), (S16, 17), (F32, 3), (F32, 9)])
def test_the_last_lane_of_an_odd_load_survives_being_picked_and_spread(dtype, lanes):
    with new_context(), ir.Location.unknown():
        module, size = ir.Module.create(), 4 * lanes
        builder = Builder(module, "spread", [memref_type(dtype, size)], HOST)
        memory = Memory(builder, builder.arguments[0], dtype, size)
        picked = memory.load(0, lanes).shuffle(list(range(0, lanes, 2)))
        memory.store(lanes, picked.shuffle([-1 if lane % 2 else lane // 2 for lane in range(lanes + 1)]))
        builder.finish()
        library = compile_modules([module], HOST)
    data = np.arange(1, size + 1).astype(dtype.numpy)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("spread"))(data.ctypes.data)
    np.testing.assert_array_equal(data[lanes : 2 * lanes : 2], np.arange(1, lanes + 1, 2))
