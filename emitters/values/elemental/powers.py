"""Powers, cube roots and the remainder of floats."""

from __future__ import annotations

import math

from emitters.values.builder import Value
from emitters.values.elemental.bits import (
    as_signed,
    as_unsigned,
    flip,
    format_of,
    is_nan,
    nan_where,
    sign_bit,
    with_sign,
)
from emitters.values.elemental.exponential import LN2, Exponent
from emitters.values.elemental.floats import sqrt, trunc
from emitters.values.elemental.integers import repeated_product
from emitters.values.elemental.logarithm import precise_log
from emitters.values.elemental.polynomial import horner, numbers, polynomial
from emitters.values.elemental.rare import rarely
from hlo.dtypes import F32, S32, U64


def power(x: Value, y: Value) -> Value:
    if y.known is not None and (result := _constant_power(x, float(y.known))) is not None:
        return result
    high, low = precise_log(abs(x))
    logarithm = high + low
    estimate = y * logarithm
    k = Exponent.nearest(estimate)
    ln2_high, ln2_low = numbers("ln2", x)
    whole = k.value()
    r_high, r_low = y.fma(high, whole * -ln2_high), y.fma(low, whole * -ln2_low)
    r = r_high + r_low
    mantissa = (r * r).fma(polynomial("expm1", r), r_low) + r_high + 1
    form = format_of(x.dtype)
    least = 1 << form.mantissa_bits
    ordinary = (as_unsigned(x) - least <= form.largest - least) & (abs(estimate) < (form.bias - 2) * LN2)
    return rarely(~ordinary, [mantissa * k.power()], lambda: [_any_power(x, y, logarithm, mantissa)])[0]


def _any_power(x: Value, y: Value, logarithm: Value, mantissa: Value) -> Value:
    """Finish a power whose base may be negative, zero or not finite, and whose result may be out of range."""
    a, form = abs(x), format_of(x.dtype)
    estimate = y * a.eq(0).select(-math.inf, (a < math.inf).select(logarithm, a))
    limit = (form.bias + form.mantissa_bits + 3) * LN2
    clamped = estimate.max(-limit).min(limit)
    result = Exponent.nearest(clamped).scale(clamped.eq(estimate).select(mantissa, 1))
    whole, half = trunc(y).eq(y), y * 0.5
    result = (whole & trunc(half).ne(half)).select(flip(result, sign_bit(x)), result)
    result = nan_where(is_nan(estimate) | (x < 0) & (a < math.inf) & ~whole, result)
    return (y.eq(0) | x.eq(1) | a.eq(1) & abs(y).eq(math.inf)).select(1, result)


def _constant_power(x: Value, exponent: float) -> Value | None:
    """The powers that take a few multiplications, divisions and roots, and stay within the bound."""
    if exponent in (0, 1, 2, 3, 4):
        return repeated_product(x, int(exponent))
    if exponent in (-1, -2):
        return repeated_product(1 / x, int(-exponent))
    if abs(exponent) not in (0.25, 0.5, 1.5):
        return None
    root = sqrt(x.eq(-math.inf).select(math.inf, x + 0))  # unlike sqrt, pow takes -0 to +0 and -inf to +inf
    if exponent == 1.5:
        return abs(x) * root
    if exponent == -1.5:  # x^1.5 is out of the normal range for some results that are in it
        return 1 / root / abs(x) if x.builder.config.strict_ieee else 4 / (abs(x) * 4 * root)
    root = sqrt(root) if abs(exponent) == 0.25 else root
    return root if exponent > 0 else 1 / root


def cbrt(x: Value) -> Value:
    form, size = format_of(x.dtype), abs(x)
    tiny = size < 2.0**-30  # scaled up, so that neither it nor the last residual is subnormal
    a = tiny.select(size * 2.0**90, size)

    # A float's bits are nearly linear in its logarithm, which gives a^(-1/3) within 4%.
    unused = x.dtype.bits - 32
    top = (as_unsigned(a) >> unused).to(S32) if unused else as_signed(a)
    guess = top.to(F32).fma(-1 / 3, (form.bias - 0.05) * 4 / 3 * 2 ** (form.mantissa_bits - unused)).to(S32)
    inverse = (guess.to(U64) << unused if unused else guess).bitcast(x.dtype)
    for _ in range(2 if unused else 1):
        error = (a * inverse).fma(-(inverse * inverse), 1)
        inverse = (inverse * error).fma(horner((1 / 3, 2 / 9, 14 / 81), error), inverse)

    square = inverse * inverse
    root = a * square
    root = (root * root).fma(root, -a).fma(square * (-1 / 3), root)
    return ((size > 0) & (size < math.inf)).select(with_sign(tiny.select(root * 2.0**-30, root), x), x)


def remainder(x: Value, y: Value) -> Value:
    """Exact, with the sign of `x`."""
    form, b = format_of(x.dtype), abs(y)
    size = abs(x).splat(max(x.lanes, y.lanes))
    shrink = 2.0 ** (3 - form.mantissa_bits)

    def too_long(a: Value) -> Value:
        return a * (shrink / 2) > b

    def shorten() -> list[Value]:
        """Long division: take off multiples of `b` times a power of two, until one more step will do."""
        normal = (b < form.least_normal).select(b * 2.0**form.mantissa_bits, b)
        mantissa = as_unsigned(normal) & (1 << form.mantissa_bits) - 1 | form.bias << form.mantissa_bits

        def step(state: list[Value]) -> list[Value]:
            (a,) = state
            leading = (as_unsigned(a) & (form.infinity or 0)).bitcast(x.dtype)
            return [too_long(a).select(_short_remainder(a, (leading * shrink * mantissa.bitcast(x.dtype)).max(b)), a)]

        start = nan_where(b.eq(0) | size.eq(math.inf), size)
        return x.builder.while_([start], lambda state: too_long(state[0]).any(), step)

    (a,) = rarely(too_long(size), [size], shorten)
    return with_sign((a < b).select(a, _short_remainder(a, b)), x)


def _short_remainder(a: Value, b: Value) -> Value:
    """For a quotient that fits the mantissa. Rounding may make it one too large, which leaves a negative rest."""
    quotient = trunc(a / b)
    negative = as_signed(quotient.fma(-b, a)) < 0  # the sign survives even if the rest is flushed
    return negative.select(quotient - 1, quotient).fma(-b, a)
