import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from benchmarks.lanewise_kernels import Kernels, Loop, host_config
from emitters.values.elemental import apply, convert
from hlo.dtypes import BF16, BY_NAME, F4E2M1FN, F16, F32, F64, PRED, S4, S32, S64, U4, U64
from tests.emitters.elemental.comparing import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REAL = [dtype for dtype in BY_NAME.values() if not dtype.is_complex]
NARROW = [dtype for dtype in REAL if dtype.is_narrow_float]
E8M0 = BY_NAME["f8e8m0fnu"]


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}").view(dtype.numpy)


def converted(x, source, targets, lanes, config):
    loop = Loop(lambda value: [convert(value, dtype) for dtype in targets], [source], targets, lanes)
    return Kernels({0: loop}, config)(0, x)


@pytest.mark.parametrize(("strict_ieee", "lanes"), [(False, 13), (True, 1)])
def test_every_narrow_float_widens_exactly(strict_ieee, lanes):
    loops = {dtype: Loop(lambda x: convert(x, F32), [dtype], [F32], lanes) for dtype in NARROW}
    kernels = Kernels(loops, host_config(strict_ieee))
    for dtype in NARROW:
        assert_same(kernels(dtype, every_value(dtype))[0], every_value(dtype).astype(np.float32), dtype)


@pytest.mark.parametrize(("strict_ieee", "lanes"), [(False, 13), (True, 1)])
def test_f32_narrows_as_ml_dtypes_does_at_and_around_every_tie(strict_ieee, lanes):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    for dtype, got in zip(NARROW, converted(x, F32, NARROW, lanes, host_config(strict_ieee)), strict=True):
        bits = f"u{dtype.bytes}"
        expected = x.astype(dtype.numpy)
        differ = got.view(bits) != expected.view(bits)
        assert_same(got[differ], expected[differ], dtype)


def nearest(number, dtype):
    """An exact number rounded once. What is not finite or out of range is left to ml_dtypes."""
    if isinstance(number, float) and (number == 0 or not math.isfinite(number)):
        return number
    info = ml_dtypes.finfo(dtype.numpy)
    exponent = abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]
    if exponent > 1000:
        return float(number)
    step = Fraction(2) ** (max(exponent - 1, info.minexp) - info.nmant)
    return math.copysign(float(round(Fraction(number) / step) * step), number)


def awkward_values(dtype):
    """Ties of each width, and their nearest neighbours, at which rounding twice goes wrong."""
    if dtype.bits <= 8:
        return np.array([False, True]) if dtype is PRED else every_value(dtype)
    places = (1, 2, 3, 4, 5, 8, 11, 24)
    if dtype.is_integer:
        tops = [top for top in (7, 14, 15, 26, 30, 31, 54, 62, 63) if top < dtype.bits]
        x = [(1 << top) + (1 << top >> p) + d for top in tops for p in (*places, 53, 64) for d in (-1, 0, 1)]
        return np.array([n % 2**64 for n in (0, 1, *x, *(-n for n in x), -1)], np.uint64).astype(dtype.numpy)
    x = [2.0**top * (1 + 2.0**-p) for top in (-130, -15, -7, 0, 4) for p in places]
    x += [
        0,
        0.5,
        2.0**-134,
        2.0**-25,
        1e30,
        1e300,
        np.inf,
        np.nan,
        *(2.0**n for n in (3, 7, 8, 15, 16, 31, 32, 63, 64)),
    ]
    bits = np.array([*x, *(-n for n in x)]).astype(dtype.numpy).view(f"u{dtype.bytes}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(dtype.numpy)


@pytest.mark.parametrize("source", REAL, ids=str)
def test_every_conversion_rounds_once_saturates_or_wraps(source):
    x = awkward_values(source)
    numbers = x.astype(np.float64).tolist() if source.is_float else [int(number) for number in x]
    for dtype, got in zip(REAL, converted(x, source, REAL, 4, host_config(strict_ieee=True)), strict=True):
        low, high = dtype.integer_range
        if dtype is PRED:
            assert got.tolist() == [number != 0 for number in numbers]
        elif dtype.is_integer and source.is_float:
            assert got.tolist() == [0 if math.isnan(n) else int(min(max(n, low), high)) for n in numbers], dtype
        elif dtype.is_integer:
            assert got.tolist() == [(number - low) % (1 << dtype.bits) + low for number in numbers], dtype
        elif dtype is not E8M0 or (source.is_float and source is not F64):
            rounded = numbers if dtype is E8M0 else [nearest(number, dtype) for number in numbers]
            assert_same(got, np.array(rounded, np.float64).astype(dtype.numpy), dtype)


@pytest.mark.parametrize("strict_ieee", [False, True])
@pytest.mark.parametrize("lanes", [1, 4])
def test_a_small_f64_becomes_the_least_power_of_two(strict_ieee, lanes):
    least, below_a_tie = 2.0**-127, np.nextafter(1.5, 0)
    codes = {1e-300: 0, 1e-46: 0, least: 0, below_a_tie * least: 0, 1.5 * least: 1, below_a_tie: 127, 1.5: 128}
    codes |= {below_a_tie * 2.0**127: 254} | dict.fromkeys([1.5 * 2.0**127, 1e300, np.inf, np.nan, 0, -1e-300, -1], 255)
    (got,) = converted(np.array(list(codes)), F64, [E8M0], lanes, host_config(strict_ieee=strict_ieee))
    assert got.view(np.uint8).tolist() == list(codes.values())


def test_a_constant_converts_as_a_variable_does():
    cases = [(-0.0, F32, BF16), (1e10, F32, S32), (-1, S32, U64), (2**53 + 1, S64, F64), (-3, S4, F16), (9, S32, S4)]
    cases += [(True, PRED, F16), (2, S32, PRED), (0.1, F64, BF16), (-0.0, F32, BY_NAME["f8e4m3fnuz"])]

    def loop(number, source, dtype):
        return Loop(lambda x: [convert(x, dtype), convert(x.like(number), dtype)], [source], [dtype] * 2, 2)

    kernels = Kernels({number: loop(*case) for number, case in enumerate(cases)}, host_config())
    for number, (value, source, _) in enumerate(cases):
        variable, constant = kernels(number, np.array([value], source.numpy))
        assert variable.tobytes() == constant.tobytes(), cases[number]


def test_bitcasts_among_four_bit_types_keep_the_low_bits():
    def body(x):
        return [apply("bitcast_convert", [x], dtype) for dtype in (U4, F4E2M1FN)]

    def back(x):
        return apply("bitcast_convert", [x], S4)

    kernels = Kernels({0: Loop(body, [S4], [U4, F4E2M1FN], 8), 1: Loop(back, [F4E2M1FN], [S4], 8)}, host_config())
    unsigned, real = kernels(0, every_value(S4))
    assert unsigned.view(np.uint8).tolist() == real.view(np.uint8).tolist() == list(range(16))
    assert kernels(1, real)[0].tolist() == [*range(8), *range(-8, 0)]
