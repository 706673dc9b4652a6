import itertools

import ml_dtypes
import numpy as np
import pytest

from benchmarks.lanewise_kernels import Kernels, Loop, host_config
from benchmarks.ulp_sweep import edge_values, samples
from emitters.values.elemental import apply
from hlo.dtypes import BF16, BY_NAME, F16, F32, F64, PRED, from_numpy
from hlo.opcodes import OPCODES
from tests.emitters.elemental.comparing import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [dtype for dtype in BY_NAME.values() if dtype.is_float]


def maximum(x, y):
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


def minimum(x, y):
    return -maximum(-x, -y)


REFERENCES = {
    "abs": np.abs,
    "negate": np.negative,
    "sign": lambda x: np.copysign(np.sign(x), x),
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
    "round_nearest_afz": lambda x: np.copysign(np.trunc(abs(x)) + (abs(x) % 1 >= 0.5), x),
    "sqrt": np.sqrt,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "remainder": np.fmod,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
}


def operands(dtype):
    if dtype.bits <= 8:
        edges = np.arange(1 << dtype.bits).astype(np.uint8).view(dtype.numpy)
    else:
        edges = edge_values(F64 if dtype is F64 else F32).astype(dtype.numpy)
    columns = [grid.ravel() for grid in np.meshgrid(edges, edges)]
    random = np.random.default_rng(0)
    drawn = [x.astype(dtype.numpy) for x in samples("add", F64 if dtype is F64 else F32, 4000, random)]
    patterns = np.frombuffer(random.bytes(2000 * dtype.bytes), dtype.numpy).reshape(2, -1)
    parts = [columns, drawn, patterns] if dtype.bits > 8 else [columns]
    x, y = (np.concatenate(column) for column in zip(*parts, strict=True))
    return x, y, x[::-1].copy()


def run(body, inputs, outputs, lanes=8, strict_ieee=True):
    loop = Loop(body, [from_numpy(x.dtype) for x in inputs], outputs, lanes)
    return Kernels({0: loop}, host_config(strict_ieee))(0, *inputs)


@pytest.mark.parametrize(("dtype", "lanes"), [*zip(FLOATS, itertools.cycle([3, 8, 5])), (F32, 1), (F16, 1)], ids=str)
def test_exact_ops_match_numpy(dtype, lanes):
    inputs = operands(dtype)
    wide = [x.astype(np.float64 if dtype is F64 else np.float32) for x in inputs]

    def body(*values):
        tests = [apply("compare", values[:2], attributes={"direction": direction}) for direction in ("LT", "NE")]
        return [*(apply(op, values[: OPCODES[op].arity]) for op in REFERENCES), *tests, apply("is_finite", values[:1])]

    *results, less, unequal, finite = run(body, inputs, [dtype] * len(REFERENCES) + [PRED] * 3, lanes)
    for (op, reference), got in zip(REFERENCES.items(), results, strict=True):
        expected = reference(*wide[: OPCODES[op].arity])
        kept = ~np.isnan(expected) if dtype.bits == 4 else ...  # with no NaN, it becomes a zero of either sign
        assert_same(got[kept], expected.astype(dtype.numpy)[kept], op)
    assert np.array_equal([less, unequal, finite], [wide[0] < wide[1], wide[0] != wide[1], np.isfinite(wide[0])])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_remainder_is_exact_while_subnormals_are_flushed(dtype):
    tiny = np.finfo(dtype.numpy).smallest_normal
    x, y, _ = operands(dtype)
    (got,) = run(lambda a, b: apply("remainder", [a, b]), [x, y], [dtype], strict_ieee=False)
    expected = np.fmod(x, y)
    normal = (abs(x) >= tiny) & (abs(y) >= tiny) & ~(abs(expected) < tiny)
    assert_same(got[normal], expected[normal], "remainder")


def test_constant_operands_keep_nan_and_the_sign_of_zero():
    x, constants = edge_values(F32), [0.0, -0.0, 0.5, 3.0, 2.0**127, -np.inf, np.nan]
    cases = list(itertools.product(["maximum", "minimum", "divide"], constants, [1, -1]))

    def body(value):
        return [apply(op, [value, value.builder.constant(y, F32)][::order]) for op, y, order in cases]

    for (op, y, order), got in zip(cases, run(body, [x], [F32] * len(cases)), strict=True):
        assert_same(got, REFERENCES[op](*[x, np.float32(y)][::order]), (op, y, order))


def test_fma_rounds_once():
    x = np.float32([1 + 2**-23])
    (got,) = run(lambda a, c: apply("fma", [a, a, c]), [x, -x * x], [F32])
    assert got == 2.0**-46


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_total_order_and_next_after_follow_the_bits(dtype):
    x, y, _ = operands(dtype)

    def body(a, b):
        return [
            apply("compare", [a, b], attributes={"direction": "LT", "total_order": True}),
            apply("next_after", [a, b]),
        ]

    less, stepped = run(body, [x, y], [PRED, dtype], strict_ieee=dtype.name == "f8e8m0fnu")
    a, b = x.astype(np.float64), y.astype(np.float64)
    ordered = ~np.isnan(a) & ~np.isnan(b)
    assert np.array_equal(less[ordered], ((a < b) | (a == b) & np.signbit(a) & ~np.signbit(b))[ordered])
    top_bit = 0 if dtype.name == "f8e8m0fnu" else y.view(f"u{dtype.bytes}") >> dtype.bits - 1
    against_nan = ~np.isnan(a) & np.isnan(b)
    assert np.array_equal(less[against_nan], np.broadcast_to(top_bit == 0, less.shape)[against_nan])
    assert_same(stepped, np.where((a == b) & ordered, y, np.nextafter(x, y)), "next_after")


@pytest.mark.parametrize(("source", "like"), [(F32, F16), (F32, BF16), (F64, F32), (F16, BY_NAME["f8e5m2"])], ids=str)
def test_reduce_precision_is_a_round_trip_that_loses_subnormals(source, like):
    info, x = ml_dtypes.finfo(like.numpy), operands(source)[0]
    attributes = {"exponent_bits": info.nexp, "mantissa_bits": info.nmant}
    (got,) = run(lambda value: apply("reduce_precision", [value], attributes=attributes), [x], [source])
    expected = x.astype(like.numpy).astype(source.numpy)
    if info.nexp < ml_dtypes.finfo(source.numpy).nexp:
        rounds_up_to_normal = float(info.smallest_normal) * (1 - 2.0 ** -(info.nmant + 2))
        expected = np.where(abs(x) < rounds_up_to_normal, 0 * x, expected)
    assert_same(got, expected, "reduce_precision")
