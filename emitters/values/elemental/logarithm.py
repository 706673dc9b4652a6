"""log and the functions made from it. Each writes its argument as 2^e (1 + f), with f from -0.29 to 0.41."""

from __future__ import annotations

import math

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_signed, as_unsigned, bits_of, format_of, nan_where, with_sign
from emitters.values.elemental.exponential import LN2
from emitters.values.elemental.floats import sqrt
from emitters.values.elemental.polynomial import numbers, polynomial, two_product
from hlo.dtypes import F32

_HUGE = 2.0**60  # 1 is lost beside it, and its square is finite


def _exponent(x: Value) -> tuple[Value, Value]:
    """e as a float, and e in the place of the exponent field."""
    form = format_of(x.dtype)
    offset = as_signed(x) - bits_of(math.sqrt(0.5), x.dtype)
    field = offset & -1 << form.mantissa_bits
    if x.dtype is F32:
        return (offset >> form.mantissa_bits).to(F32), field
    # AVX2 has neither an arithmetic shift nor a conversion for 64-bit integers.
    shifted = as_unsigned(offset) >> form.mantissa_bits ^ bits_of(2.0**52 + 2048, x.dtype)
    return shifted.bitcast(x.dtype) - (2.0**52 + 2048), field


def _split(x: Value, may_be_subnormal: bool = True) -> tuple[Value, Value]:
    """e and f for a positive, finite `x`."""
    form = format_of(x.dtype)
    if may_be_subnormal and x.builder.config.strict_ieee:
        tiny = x < form.least_normal
        e, f = _split(tiny.select(x * 2.0**form.mantissa_bits, x), False)
        return tiny.select(e - form.mantissa_bits, e), f
    e, field = _exponent(x)
    return e, (as_signed(x) - field).bitcast(x.dtype) - 1


def _combine(e: Value, f: Value) -> Value:
    """log(1 + f) is 2 atanh(s) for s = f / (2 + f). Writing 2s as f - s f makes the leading term exact."""
    s = f / (f + 2)
    square = s * s
    return e.fma(LN2, s.fma(square.fma(polynomial("log", square), -f), f))


def _with_limits(x: Value, logarithm: Value) -> Value:
    outside = x.eq(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select((x < math.inf).select(logarithm, x), outside)


def log_of_normal(x: Value) -> Value:
    """For a positive, normal `x` alone."""
    return _combine(*_split(x, may_be_subnormal=False))


def log(x: Value) -> Value:
    return _with_limits(x, _combine(*_split(x)))


def _split_one_plus(x: Value) -> tuple[Value, Value]:
    """e and f for 1 + x, from `x` itself and not from the rounded sum."""
    e, field = _exponent(x + 1)
    four = (bits_of(4, x.dtype) - field).bitcast(x.dtype)  # 2^-e itself may be subnormal
    return e, (as_signed(x) - field).bitcast(x.dtype) + four.fma(0.25, -1)


def log1p(x: Value) -> Value:
    return with_sign(_with_limits(x + 1, _combine(*_split_one_plus(x))), x)


def _log1p_or_log_of_twice(moderate: Value, a: Value) -> Value:
    huge = a > _HUGE
    e, f = _split_one_plus(huge.select(a, moderate))
    return (a < math.inf).select(_combine(huge.select(e + 1, e), f), a)


def asinh(x: Value) -> Value:
    a = abs(x)
    return with_sign(_log1p_or_log_of_twice(a.fma(a / (1 + sqrt(a.fma(a, 1))), a), a), x)


def acosh(x: Value) -> Value:
    t = x - 1
    return nan_where(x < 1, _log1p_or_log_of_twice(t + sqrt(t.fma(t, t + t)), x))


def atanh(x: Value) -> Value:
    a = abs(x)
    twice = a + a
    inside = _combine(*_split_one_plus(twice.fma(a / (1 - a), twice))) * 0.5
    return with_sign((a < 1).select(inside, a.eq(1).select(a.like(math.inf), math.nan)), x)


def precise_log(x: Value) -> tuple[Value, Value]:
    """The log of a positive, finite `x` as a sum of two floats. It has as many extra bits as an exponent has."""
    e, f = _split(x)
    half = f * -0.5
    inverse = 1 / (1 - half)
    s = f * inverse  # log(1 + f) = s + s^3 / 12 + ...
    s_low = s.fma(half, f - s) * inverse
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    lead = cube.fma(1 / 12, s)
    low = square_low.fma(s, cube_low).fma(1 / 12, cube.fma(1 / 12, s - lead))
    low = cube.fma(polynomial("precise_log", square), s_low.fma(square.fma(0.25, 1), low))
    ln2_high, ln2_low = numbers("ln2", x)
    high = e.fma(ln2_high, lead)
    return high, e.fma(ln2_low, e.fma(ln2_high, -high) + lead) + low
