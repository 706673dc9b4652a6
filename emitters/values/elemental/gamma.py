"""The logarithm of the gamma function, and its derivative."""

from __future__ import annotations

import math

from emitters.values.builder import Value
from emitters.values.elemental.bits import nan_where
from emitters.values.elemental.floats import round_nearest_even
from emitters.values.elemental.logarithm import log_of_normal, precise_log
from emitters.values.elemental.polynomial import numbers, odd_polynomial, polynomial, two_product, two_sum
from emitters.values.elemental.rare import rarely

_STIRLING = 6.5  # where the series takes over from the recurrence


def lgamma(x: Value) -> Value:
    reflected = x < -0.5
    a = reflected.select(-x, x)
    whole = round_nearest_even(a)
    z = a - whole

    # Gamma(a) is Gamma(2 + z) times or over a short product.
    product = (whole < 1).select(abs(z.fma(z, z)), whole.eq(1).select(a, 1))
    for factor in range(2, int(_STIRLING)):
        product = (whole > factor).select(product * (z + factor), product)
    large = a > _STIRLING
    log_high, log_low = precise_log(large.select(a, product))

    # Both ranges come to first * second + third + small.
    inverse = 1 / a
    series = inverse.fma(polynomial("stirling", inverse * inverse), math.log(2 * math.pi) / 2)
    weight = large.select(-0.5, (whole < 2).select(x.like(-1), 1))
    first, second = large.select(a, z), large.select(log_high - 1, numbers("lgamma_slope", x)[0])
    small = log_low.fma(weight, large.select(a.fma(log_low, series), z * z * polynomial("lgamma", z)))
    lead, lead_low = two_product(first, second)
    high, low = two_sum(lead, log_high * weight)
    low = low + lead_low + small
    direct = (lead < math.inf).select(high + low, lead)

    def with_reflection() -> list[Value]:
        """|Gamma(-a)| Gamma(a) = pi / |a sin(pi a)|"""
        sine_high, sine_low = precise_log(abs(a * odd_polynomial("sin_pi", z, z * z)))
        total, error = two_sum(high, sine_high)
        return [reflected.select(z.eq(0).select(math.inf, -(total + (error + low + sine_low))), direct)]

    (result,) = rarely(reflected, [direct], with_reflection)
    return (x.eq(0) | abs(x).eq(math.inf)).select(math.inf, result)


def digamma(x: Value) -> Value:
    """NaN at the poles, as in XLA."""
    reflected = x <= 0
    a = abs(x)
    # The reflection needs digamma(1 + a). Below 1, the recurrence needs the same.
    stepped = reflected | (a < 1)
    root, value, slope = numbers("digamma_root", x)
    d = a - stepped.select(x.like(root - 1), root)
    near = d.fma(slope, (d * d).fma(polynomial("digamma", d), value))

    centre = a + stepped.select(x.like(0.5), -0.5)
    large = centre > 1.5
    inverse = 1 / large.select(centre, a)
    square = inverse * inverse
    far = (centre < math.inf).select(square.fma(polynomial("digamma_tail", square), log_of_normal(centre)), a)
    base = large.select(far, near)
    direct = stepped.select(base - inverse, base)

    def with_reflection() -> list[Value]:
        """digamma(-a) = digamma(1 + a) + pi cot(pi a)"""
        z = a - round_nearest_even(a)
        inverse = 1 / z
        rest = z.fma(polynomial("cot_pi", z * z), z.fma(-inverse, 1) * inverse)
        result = (abs(inverse) < math.inf).select(inverse + rest + base, inverse)
        return [reflected.select(nan_where(z.eq(0), result), direct)]

    return rarely(reflected, [direct], with_reflection)[0]
