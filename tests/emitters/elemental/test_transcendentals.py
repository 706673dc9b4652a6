from functools import cache

import numpy as np
import pytest

from benchmarks.lanewise_kernels import Kernels, Loop, host_config
from benchmarks.ulp_sweep import BOUND, HAS_LONG_DOUBLE, REFERENCES, edge_values, errors, loop_of, samples
from emitters.values.elemental import apply
from hlo.dtypes import BF16, F16, F32, F64
from hlo.opcodes import OPCODES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WIDE = [F32, pytest.param(F64, marks=pytest.mark.skipif(not HAS_LONG_DOUBLE, reason="no wider reference"))]
SLOW_REFERENCES = ("erf", "erfc", "erf_inv", "lgamma", "digamma")


@cache
def kernels(dtype, lanes, strict_ieee=False):
    return Kernels({op: loop_of(op, dtype, lanes) for op in REFERENCES}, host_config(strict_ieee))


def inputs_for(op, dtype):
    edges = [grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * OPCODES[op].arity)]
    drawn = samples(op, dtype, 240 if dtype is F64 and op in SLOW_REFERENCES else 16_000, np.random.default_rng(1))
    return [np.concatenate(pair) for pair in zip(edges, drawn, strict=True)]


def assert_within_bound(op, inputs, got, strict_ieee):
    error = errors(op, inputs, got, strict_ieee)
    at = error.argmax()
    assert error[at] <= BOUND, f"{op}{[x[at] for x in inputs]} = {got[at]} is off by {error[at]} ULP"


@pytest.mark.parametrize("op", REFERENCES)
@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("strict_ieee", [False, True])
def test_the_error_is_within_the_bound(op, dtype, strict_ieee):
    inputs = inputs_for(op, dtype)
    assert_within_bound(op, inputs, kernels(dtype, 4, strict_ieee)(op, *inputs)[0], strict_ieee)


@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 1), (F32, 13), (F64, 1), (F64, 7)], ids=str)
def test_a_lane_does_not_depend_on_its_neighbours_or_their_number(dtype, lanes):
    for op in REFERENCES:
        inputs = inputs_for(op, dtype)
        tiny = np.finfo(dtype.numpy).smallest_normal
        inputs = [np.where(abs(x) < tiny, 0 * x, x) for x in inputs]
        (got,), (expected,) = kernels(dtype, lanes)(op, *inputs), kernels(dtype, 4)(op, *inputs)
        np.testing.assert_array_equal(got, expected, op)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_results_that_programs_rely_on_are_exact(dtype):
    def at(op, *columns):
        return kernels(dtype, 4)(op, *(np.array(column, dtype.numpy) for column in columns))[0].tolist()

    for op in ("exp", "cos", "cosh", "erfc"):
        assert at(op, [0]) == [1], op
    for op in ("tanh", "erf"):
        assert at(op, [-np.inf, -30, 30, np.inf]) == [-1, -1, 1, 1], op
    for op in ("log", "acos", "acosh", "lgamma"):
        assert at(op, [1]) == [0], op
    assert at("logistic", [-np.inf, 0, 50, np.inf]) == [0, 0.5, 1, 1]
    assert at("erfc", [-np.inf, np.inf]) == [2, 0]
    assert at("expm1", [-np.inf]) == [-1]
    assert at("cbrt", np.arange(-200, 200) ** 3) == list(range(-200, 200))
    pairs = [(x, y) for x in range(-40, 41) for y in range(24) if abs(x) ** y < 2**24]
    pairs += [(2, y) for y in range(-126, 128)]
    assert at("power", *zip(*pairs, strict=True)) == [x**y for x, y in pairs]
    for op in ("tanh", "erf", "logistic", "sin", "cos"):
        assert max(map(abs, at(op, np.linspace(-25, 25, 50_001)))) <= 1, op


def test_the_angles_nearest_to_a_multiple_of_half_pi():
    for dtype, angles in (
        (F32, [252.89821, 16367173 * 2.0**72]),
        (F64, [6381956970095103 * 2.0**797, 45.553093477052]),
    ):
        for op in ("sin", "cos", "tan") if dtype is F32 or HAS_LONG_DOUBLE else ():
            x = np.array(angles, dtype.numpy)
            assert_within_bound(op, [x], kernels(dtype, 4)(op, x)[0], False)


@pytest.mark.parametrize("strict_ieee", [False, True])
def test_powers_with_a_constant_exponent(strict_ieee):
    exponents = [0, 1, 2, 3, 4, 5, -1, -2, -3, 0.25, -0.25, 0.5, -0.5, 1.5, -1.5, 2.5]
    x = np.concatenate([inputs_for("exp", F32)[0], np.float32([2.0**-84.5, 2.0**-63.5, 2.0**83.9])])

    def body(value):
        return [apply("power", [value, value.builder.constant(y, F32)]) for y in exponents]

    results = Kernels({0: Loop(body, [F32], [F32] * len(exponents), 4)}, host_config(strict_ieee))(0, x)
    for y, got in zip(exponents, results, strict=True):
        assert_within_bound("power", [x, np.full_like(x, y)], got, strict_ieee)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_narrow_floats_round_the_f32_result(dtype):
    x, ops = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy), ("exp", "tanh", "sin", "log")
    narrow = Kernels({op: loop_of(op, dtype, 8) for op in ops}, host_config())
    for op in ops:
        expected = kernels(F32, 4)(op, x.astype(np.float32))[0].astype(dtype.numpy)
        np.testing.assert_array_equal(narrow(op, x)[0].astype(np.float32), expected.astype(np.float32), op)


@pytest.mark.parametrize("op", ["power", "atan2", "remainder"])
def test_a_scalar_may_meet_a_vector(op):
    def body(x, y):
        mixes = [(x.lane(0), y), (x, y.lane(0))]
        return [apply(op, pair) for mix in mixes for pair in (mix, [value.splat(3) for value in mix])]

    results = Kernels({0: Loop(body, [F32] * 2, [F32] * 4, 3)}, host_config(True))(0, *inputs_for("power", F32))
    np.testing.assert_array_equal(results[::2], results[1::2])
