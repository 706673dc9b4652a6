import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from benchmarks.lanewise_kernels import Kernels, Loop, assembly, host_config
from benchmarks.ulp_sweep import BOUND, REFERENCES, edge_values, errors, loop_of, samples
from emitters.values.builder import Value
from emitters.values.elemental import apply
from hlo.dtypes import F32, F64

HOST = host_config()
SSE2 = replace(HOST.target, cpu="x86-64", features=frozenset(["64bit", "sse", "sse2"]), vector_bytes=16)
ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "round_nearest_even": np.rint}

pytestmark = [
    pytest.mark.skipif("fma" not in HOST.target.features, reason="compares with x86's instruction"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def spread(dtype, rng, count):
    """Short significands, which make ties, and full ones, at every exponent."""
    info = np.finfo(dtype.numpy)
    bits = rng.integers(1, info.nmant + 1, count)
    significands = 1 + np.where(rng.random(count) < 0.5, rng.random(count), rng.integers(0, 4, count) * 2.0**-bits)
    exponents = rng.integers(info.minexp, info.maxexp - 2, count) // rng.choice([1, 2, 40], count)
    return (rng.choice([-1, 1], count) * np.ldexp(significands, exponents)).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_emulated_fma_gives_the_instructions_bits(dtype):
    rng, count = np.random.default_rng(0), 200_000
    a, b, c = (spread(dtype, rng, count) for _ in range(3))
    near = (-a * b * rng.choice([1, 2.0**24, 2.0**53, 2.0**-24, 2.0**-53], count)).astype(dtype.numpy)
    edges = [grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)[:40]] * 3)]
    inputs = [np.concatenate(parts) for parts in zip((a, b, c), (a, b, near), edges, strict=True)]
    loops = {"fma": Loop(Value.fma, [dtype] * 3, [dtype], 4)}
    (got,), (expected,) = (Kernels(loops, replace(HOST, target=t))("fma", *inputs) for t in (SSE2, HOST.target))
    normal = ~(abs(expected) <= np.finfo(dtype.numpy).tiny)
    np.testing.assert_array_equal(got[normal], expected[normal])
    assert (abs(got[~normal]) <= np.finfo(dtype.numpy).tiny).all()


@cache
def kernels(dtype):
    loops = {op: loop_of(op, dtype, 2) for op in (*REFERENCES, *ROUNDINGS)}
    return Kernels(loops, replace(HOST, target=SSE2))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_functions_keep_their_accuracy_on_sse2(dtype):
    rng = np.random.default_rng(1)
    for op in REFERENCES:
        inputs = samples(op, dtype, 4000 if dtype is F32 else 120, rng)
        assert errors(op, inputs, kernels(dtype)(op, *inputs)[0], False).max() <= BOUND, op
    x = np.concatenate([spread(dtype, rng, 1000), np.arange(-9, 9) / 4, [-0.0, np.inf]], dtype=dtype.numpy)
    for op, reference in ROUNDINGS.items():
        assert kernels(dtype)(op, x)[0].tobytes() == reference(x).tobytes(), op


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_sse2_calls_no_library(dtype):
    ops = ("exp", "sin", "log", "round_nearest_afz", *ROUNDINGS)
    loop = Loop(lambda x: [apply(op, [x]) for op in ops], [dtype], [dtype] * len(ops), 4)
    called = re.findall(r"^\tcallq\t\"?(\w+)", assembly(loop, replace(HOST, target=SSE2)), re.MULTILINE)
    assert called and all(name.startswith("emulated_") for name in called)
