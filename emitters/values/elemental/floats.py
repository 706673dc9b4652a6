"""The float ops whose results are exact or rounded once."""

from __future__ import annotations

import math

import numpy as np

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_signed, as_unsigned, format_of, is_nan, with_sign
from emitters.values.elemental.conversion import E8M0, carrier, convert, round_off
from hlo import dtypes
from hlo.dtypes import F32


def floor(x: Value) -> Value:
    return x.builder.apply("math.floor", x)


def ceil(x: Value) -> Value:
    return x.builder.apply("math.ceil", x)


def trunc(x: Value) -> Value:
    return x.builder.apply("math.trunc", x)


def round_nearest_even(x: Value) -> Value:
    return x.builder.apply("math.roundeven", x)


def round_nearest_afz(x: Value) -> Value:
    half = x.dtype.numpy.type(0.5)
    return trunc(x + with_sign(float(np.nextafter(half, 0 * half)), x))


def sqrt(x: Value) -> Value:
    return x.builder.apply("math.sqrt", x)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def sign(x: Value) -> Value:
    return (abs(x) > 0).select(with_sign(1, x), x * 0)  # a subnormal that counts as zero must give zero


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def divide(x: Value, y: Value) -> Value:
    if y.known is not None:
        mantissa, exponent = math.frexp(y.known)
        if abs(mantissa) == 0.5 and abs(exponent) < format_of(x.dtype).bias - 1:
            return x * (1 / float(y.known))
    return x / y


def maximum(x: Value, y: Value) -> Value:
    """NaN wins, and +0 is greater than -0."""
    x, y = (y, x) if x.known is not None else (x, y)
    if y.known is None or math.isnan(y.known):
        return x.builder.apply("arith.maximumf", x, y)
    return (x <= y).select(y, x) if y.known == 0 and not np.signbit(y.known) else y.max(x)


def minimum(x: Value, y: Value) -> Value:
    x, y = (y, x) if x.known is not None else (x, y)
    if y.known is None or math.isnan(y.known):
        return x.builder.apply("arith.minimumf", x, y)
    return (x >= y).select(y, x) if y.known == 0 and np.signbit(y.known) else y.min(x)


# The ops below depend on the format, so they take narrow floats as they are.


def total_order_key(x: Value) -> Value:
    """An integer that orders floats as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    if x.dtype is E8M0:
        return as_unsigned(x)
    bits, width = as_signed(x), 8 * x.dtype.bytes
    if x.dtype.bits < 8:
        bits = bits << 8 - x.dtype.bits
    key = bits ^ (bits >> width - 1 & bits.dtype.integer_range[1])
    if not format_of(x.dtype).has_negative_zero:  # its one NaN has the sign bit set
        return key.eq(-1).select(key.dtype.integer_range[0], (key < 0).select(key + 1, key))
    return key


def next_after(x: Value, y: Value) -> Value:
    """Works on the bits, so that it steps through subnormals even while they are flushed."""
    dtype, form = x.dtype, format_of(x.dtype)
    start, goal = as_unsigned(x), as_unsigned(y)
    if dtype is E8M0:
        result = start.eq(goal).select(goal, (start < goal).select(start + 1, start - 1))
    else:
        size, goal_size = start & form.sign_bit - 1, goal & form.sign_bit - 1
        shrinks = (size > goal_size) | ((start ^ goal) & form.sign_bit).ne(0)
        result = shrinks.select(start - 1, start + 1)
        if not form.has_negative_zero:
            result = result.eq(form.sign_bit).select(0, result)
        result = size.eq(0).select(goal & form.sign_bit | 1, result)
        result = (start.eq(goal) | (size | goal_size).eq(0)).select(goal, result)
    if form.nan is not None:
        wide = carrier(dtype)
        result = (is_nan(convert(x, wide)) | is_nan(convert(y, wide))).select(form.nan, result)
    return result.bitcast(dtype)


def reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Round to nearest even. What the narrower exponent can't hold as a normal number becomes zero or infinity."""
    dtype, form = x.dtype, format_of(x.dtype)
    if form.infinity is None:
        kept = exponent_bits if exponent_bits < form.exponent_bits else 8
        return convert(reduce_precision(convert(x, F32), kept, mantissa_bits), dtype)
    bits = as_unsigned(x)
    size = rounded = bits & form.sign_bit - 1
    if (dropped := form.mantissa_bits - mantissa_bits) > 0:
        rounded = round_off(size, dropped) & form.sign_bit - (1 << dropped)
    size, rounded = as_signed(size), as_signed(rounded)
    if exponent_bits < form.exponent_bits:
        bias = (1 << exponent_bits - 1) - 1
        rounded = (rounded >= form.bias + bias + 1 << form.mantissa_bits).select(form.infinity, rounded)
        rounded = (rounded < form.bias - bias + 1 << form.mantissa_bits).select(0, rounded)
    result = rounded.bitcast(dtypes.unsigned(dtype.bits)) | bits & form.sign_bit
    return (size > form.infinity).select(bits, result).bitcast(dtype)
