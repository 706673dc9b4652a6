import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import fusion
from emitters.heroes.sort.network import comparators
from fusion.compiler import compile_module, plan
from fusion.options import Options
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Instruction, Module
from hlo.read import read_module
from hlo.shape import Shape


def draw(dims, dtype, seed=0):
    """Many ties, and for floats both zeros, infinities and NaN."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.choice(rng.integers(limits.min, limits.max, 1 + np.prod(dims) // 2, dtype, endpoint=True), dims)
    if dtype is np.bool_:
        return rng.random(dims) < 0.5
    pool = [*rng.standard_normal(1 + np.prod(dims) // 2), 0.0, -0.0, 0.0, -0.0, np.inf, -np.inf, np.nan]
    return rng.choice(pool, dims).astype(dtype)


SIDE_BY_SIDE, BITONIC = "sorting network with a row in each lane", "bitonic network"
RADIX, CHUNKED_RADIX = "radix sort", "unpack a chunk"
SELECTION, RANKS, MERGE = "select the best few", "select a run of ranks", "merge sort with the comparator itself"


def method_of(plan):
    """The core that writes the results."""
    return plan.schedule_lines()[-1].partition(" -> ")[0].strip()


def order(x, axis=-1):
    return np.argsort(x.astype(np.float64) if x.dtype.kind in "fV" else x, axis, kind="stable")


def run(function, *arrays, **options):
    with jax.enable_x64():
        lowered = jax.jit(function).lower(*arrays)
    kernels = plan(read_module(lowered), Options.resolve(**options)).kernels
    assert not any(kernel.plan.unproved_write() for kernel in kernels)
    methods = {method_of(kernel.plan) for kernel in kernels if kernel.plan.emitter == "sort"}
    return fusion.compile(lowered, **options)(*arrays), methods


def assert_same_bits(got, expected):
    assert got.shape == expected.shape and got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", range(1, 12))
def test_the_unrolled_network_sorts_all_zeros_and_ones(size):
    bits = np.arange(1 << size)[:, None] >> np.arange(size) & 1
    for low, high in comparators(size):
        bits[:, [low, high]] = np.sort(bits[:, [low, high]])
    assert (np.diff(bits) >= 0).all()


@pytest.mark.parametrize(
    ("dims", "axis", "dtype", "method", "options"),
    [
        ((1,), 0, np.float32, SIDE_BY_SIDE, {}),
        ((37, 5), 1, np.float64, SIDE_BY_SIDE, {}),
        ((3, 19, 7), 1, np.int8, SIDE_BY_SIDE, {}),
        ((2, 13), 1, np.float32, BITONIC, {}),
        ((3, 500), 1, ml_dtypes.bfloat16, BITONIC, {}),
        ((300, 2), 0, np.float32, BITONIC, {}),
        ((100,), 0, np.int64, BITONIC, {}),
        ((128,), 0, np.uint32, BITONIC, {"variant": "scalar"}),
        ((2, 9001), 1, np.float16, RADIX, {}),
        ((9001,), 0, np.bool_, RADIX, {}),
        ((3, 20001), 1, np.float64, RADIX, {"threads": 2}),
        ((100_003,), 0, np.float32, CHUNKED_RADIX, {"threads": 3}),
        ((2, 70_001), 1, np.int16, CHUNKED_RADIX, {"threads": 4}),
    ],
)
def test_sort_and_argsort_are_stable(dims, axis, dtype, method, options):
    x = draw(dims, dtype)
    (values, positions), methods = run(lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis)), x, **options)
    assert methods <= {method}
    np.testing.assert_array_equal(positions, order(x, axis))
    assert_same_bits(values, np.take_along_axis(x, order(x, axis), axis))


@pytest.mark.parametrize("arch", ["znver3", "znver5"])
def test_a_long_row_just_past_a_power_of_two_gets_no_network(arch):
    module = read_module(jax.jit(jnp.argsort).lower(np.zeros((4, 9001), np.float32)))
    (kernel,) = plan(module, Options.resolve(arch=arch)).kernels
    assert method_of(kernel.plan) == RADIX


@pytest.mark.parametrize("length", [6, 90, 5000])
def test_several_keys_carry_other_operands(length):
    a, b, c = draw((length,), np.int8) // 64, np.round(draw((length,), np.float64, 1)), draw((length,), np.float32, 2)
    results, methods = run(lambda *xs: lax.sort(xs, num_keys=2), a, b, c)
    assert MERGE not in methods
    for got, x in zip(results, (a, b, c), strict=True):
        assert_same_bits(got, x[np.lexsort((b, a))])


@pytest.mark.parametrize(
    ("dims", "k", "dtype", "method"),
    [
        ((20, 8), 2, np.float32, SIDE_BY_SIDE),
        ((2, 100), 30, np.int32, BITONIC),
        ((3, 1001), 10, ml_dtypes.bfloat16, SELECTION),
        ((2, 3003), 50, np.float32, SELECTION),
        ((2, 777), 1, np.int64, SELECTION),
        ((2, 9000), 4000, np.float32, RANKS),
        ((1, 9000), 8999, np.float32, RADIX),
    ],
)
def test_top_k_prefers_the_earlier_of_equals(dims, k, dtype, method):
    x = draw(dims, dtype)
    x[x != x], x[x == 0] = 1, 0
    x[-1] = x[-1][order(x[-1])]  # every element beats those before it
    (values, positions), methods = run(lambda x: lax.top_k(x, k), x)
    assert methods == {method}
    expected = order(~x if x.dtype.kind == "i" else -x)[:, :k]
    np.testing.assert_array_equal(positions, expected)
    assert_same_bits(values, np.take_along_axis(x, expected, 1))


@pytest.mark.parametrize(
    ("length", "first", "stop", "dtype", "method"),
    [
        (7, 3, 5, np.float32, SIDE_BY_SIDE),
        (70, 33, 35, np.float32, BITONIC),
        (9000, 3, 9, np.int32, SELECTION),
        (5001, 2500, 2501, np.float64, RANKS),
        (70_000, 69_000, 70_000, np.float32, RANKS),
        (3000, 700, 800, np.int8, RANKS),
    ],
)
def test_a_slice_of_a_sort_takes_only_its_ranks(length, first, stop, dtype, method):
    x = draw((4, length), dtype)
    x[1], x[2] = x[1, 0], np.where(np.arange(length) % 3, x[2, 0] * 0, x[2])  # all equal, and mostly one of the zeros
    x[3] = x[3][order(x[3])][::-1]
    positions = np.broadcast_to(np.arange(length, dtype=np.int32), x.shape)
    (values, places), methods = run(lambda *xs: [y[:, first:stop] for y in lax.sort(xs, num_keys=1)], x, positions)
    assert methods == {method}
    np.testing.assert_array_equal(places, order(x)[:, first:stop])
    assert_same_bits(values, np.take_along_axis(x, places, 1))


def test_a_median_needs_no_full_sort():
    x = np.random.default_rng(0).standard_normal((2, 4000)).astype(np.float32)
    (median,), methods = run(lambda x: jnp.median(x, 1), x)
    assert methods == {RANKS}
    np.testing.assert_allclose(median, np.median(x, 1), 1e-6)


def sort_by(compare, x):
    def build(x):
        attributes = {"dimension": 1, "comparator": ops.computation("less", [Shape(S32)] * 2, compare)}
        return Instruction("sort", x.shape, [x], attributes)

    module = Module("m", ops.computation("main", [Shape(S32, x.shape)], build))
    return compile_module(module, Options.resolve(threads=2))(x)[0]


def tens(x):
    return ops.elementwise("divide", x, ops.constant(10, S32))


@pytest.mark.parametrize("length", [2, 77, 40_000])
def test_any_comparator_sorts_stably(length):
    def by_difference(a, b):
        return ops.compare("LT", ops.elementwise("subtract", tens(a), tens(b)), ops.constant(0, S32))

    x = np.random.default_rng(0).integers(0, 1000, (3, length), np.int32)
    np.testing.assert_array_equal(sort_by(by_difference, x), np.take_along_axis(x, order(x // 10), 1))


@pytest.mark.parametrize(("direction", "swapped"), [("GT", False), ("LT", True)])
def test_a_descending_key_keeps_ties_in_order(direction, swapped):
    x = np.random.default_rng(0).integers(0, 1000, (2, 70), np.int32)
    got = sort_by(lambda a, b: ops.compare(direction, *map(tens, (b, a) if swapped else (a, b))), x)
    np.testing.assert_array_equal(got, np.take_along_axis(x, order(-(x // 10)), 1))


def test_a_comparator_that_is_no_order_still_permutes():
    x = np.random.default_rng(0).integers(0, 1000, (2, 333), np.int32)
    got = sort_by(lambda a, b: ops.compare("LT", tens(a), ops.elementwise("xor", a, b)), x)
    np.testing.assert_array_equal(np.sort(got), np.sort(x))


def test_a_comparator_with_a_loop_inside():
    def digits(x):
        def step(count, rest):
            return ops.elementwise("add", count, ops.constant(1, S32)), tens(rest)

        shapes, zero = [Shape(S32)] * 2, ops.constant(0, S32)
        condition = ops.computation("c", shapes, lambda _, rest: ops.compare("GT", rest, ops.constant(0, S32)))
        attributes = {"condition": condition, "body": ops.computation("b", shapes, step)}
        return ops.results(Instruction("while", shapes, [zero, x], attributes))[0]

    x = (10 ** np.random.default_rng(0).uniform(0, 5, (2, 37))).astype(np.int32)
    got = sort_by(lambda a, b: ops.compare("LT", digits(a), digits(b)), x)
    np.testing.assert_array_equal(got, np.take_along_axis(x, order(np.log10(x).astype(int)), 1))
