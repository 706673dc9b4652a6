import ctypes
import random
from dataclasses import replace

import numpy as np
import pytest
from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, new_context
from emitters.values.builder.memory import Memory, memref_type
from fusion.native.loading import compile_modules
from fusion.targets import resolve_target
from fusion.toolchain import compile_objects
from hlo.dtypes import PRED, U8, U16

LENGTHS = [16, 32, 40, 64, 64, 64, 64, 128, 192]
MOST = max(LENGTHS)
STORED_WITH_POISON = 1414, 2738, 3645  # LLVM's pass for interleaved stores takes these for its own


def draw_picks(draw, lanes, choices):
    """A few runs, strides and repeats, with poison between them."""
    picks = [-1] * lanes
    for _ in range(draw.choice([1, 1, 2, 3, 6])):
        start, first = draw.randrange(lanes) & -draw.choice([1, 4, 16]), draw.choice([0, 63, draw.randrange(choices)])
        stride, repeats, gap = draw.choice([0, 1, 1, 2, 3, -1]), draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2, 3])
        for k, lane in enumerate(range(start, lanes, gap)[: draw.choice([2, 8, 16, 32, lanes])]):
            picks[lane] = (first + k // repeats * stride) % choices
    return picks


def draw_case(seed):
    draw = random.Random(seed)
    length, lanes = draw.choice(LENGTHS), draw.choice(LENGTHS)
    return draw.choice([U8, U8, PRED]), length, draw_picks(draw, lanes, length * draw.choice([1, 2]))


def kernel(seed, config):
    """The operands are computed, since LLVM would fold a shuffle into its loads."""
    (dtype, length, picks), module = draw_case(seed), ir.Module.create()
    builder = Builder(module, f"f{seed}", [memref_type(dtype, 3 * MOST)], config)
    memory = Memory(builder, builder.arguments[0], dtype, 3 * MOST)
    x, y = memory.load(0, length), memory.load(MOST, length)
    memory.store(2 * MOST, (x ^ y).shuffle(picks, x | y))
    builder.finish()
    return module


@pytest.mark.parametrize("without", [(), ("avx512vbmi", "avx512vbmi2")], ids=["host", "without vbmi"])
def test_shuffles_pick_their_bytes(without):
    host, seeds = resolve_target("host"), (*range(60), *STORED_WITH_POISON)
    config = Config(replace(host, features=host.features - set(without)))
    with new_context(), ir.Location.unknown():
        library = compile_modules([kernel(seed, config) for seed in seeds], config)
    for seed in seeds:
        dtype, length, picks = draw_case(seed)
        data = np.random.default_rng(seed).integers(0, 2 if dtype is PRED else 256, (3, MOST)).astype(dtype.numpy)
        x, y, known = data[0, :length], data[1, :length], np.flatnonzero(np.array(picks) >= 0)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(f"f{seed}"))(data.ctypes.data)
        np.testing.assert_array_equal(data[2, known], np.concatenate([x ^ y, x | y])[picks][known], f"seed {seed}")


@pytest.mark.parametrize("arch", ["skylake-avx512", "sapphirerapids", "znver5"])
def test_llvm_finishes_with_every_shuffle(arch):
    config = Config(resolve_target("avx512", arch))
    with new_context(), ir.Location.unknown():
        assert compile_objects([kernel(seed, config) for seed in range(100, 250)], config).objects


def chain(seed, config):
    """Shuffles of shuffles, some of them within lanes or of whole parts."""
    draw, module = random.Random(seed), ir.Module.create()
    dtype = draw.choice([U8, U8, U8, PRED, U16])
    builder = Builder(module, f"f{seed}", [memref_type(dtype, 3 * MOST)], config)
    memory, length = Memory(builder, builder.arguments[0], dtype, 3 * MOST), draw.choice(LENGTHS)

    def picks(lanes, length):
        kind = draw.random()
        if kind < 0.3 and lanes == length:
            near = [(lane & ~15) + pick if pick >= 0 else -1 for lane, pick in enumerate(draw_picks(draw, lanes, 16))]
            return [pick if pick < length else -1 for pick in near]
        if kind < 0.5:
            return [lane if lane < 2 * length else -1 for lane in range(lanes)]
        return draw_picks(draw, lanes, 2 * length)

    x, y = memory.load(0, length), memory.load(MOST, length)
    for _ in range(draw.choice([2, 3])):
        lanes, kind = draw.choice(LENGTHS), draw.random()
        x, y = x.shuffle(picks(lanes, x.lanes), y), y.shuffle(picks(lanes, x.lanes), x)
        if kind < 0.4:
            x = x ^ y
        elif kind < 0.6 and dtype is U8:
            x = (x.to(U16) * 3 >> 1).to(U8)
    memory.store(0, x)
    memory.store(MOST, y)
    builder.finish()
    return module


@pytest.mark.parametrize("arch", ["skylake-avx512", "znver5"])
def test_llvm_survives_chains_of_shuffles(arch):
    """The named seeds pad a mask of three registers, and narrow one load twice."""
    config = Config(resolve_target("avx512", arch))
    with new_context(), ir.Location.unknown():
        assert compile_objects([chain(seed, config) for seed in (*range(30), 1223, 2093, 2931)], config).objects
