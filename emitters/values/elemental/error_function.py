"""erf, its complement and its inverse."""

from __future__ import annotations

import math

from emitters.values.builder import Value
from emitters.values.elemental.bits import at_most, with_sign
from emitters.values.elemental.exponential import LN2, Exponent, least_exponent
from emitters.values.elemental.floats import sqrt
from emitters.values.elemental.logarithm import log_of_normal
from emitters.values.elemental.polynomial import numbers, polynomial
from emitters.values.elemental.rare import rarely
from hlo.dtypes import F32, F64

_ERF_IS_ONE = {F32: 4, F64: 6}
_CENTRAL = 6.25  # erf_inv needs its tail beyond this w, which is for one uniform input in a thousand
_TAIL_MIDDLE = {F32: 3.25, F64: 4.25}


def erf(x: Value) -> Value:
    """Beyond 1, the eighth root of erfc is smooth enough for a short polynomial, so there is no exp and no division."""
    a = abs(x)
    root = polynomial("erf_tail", (a - 1).min(_ERF_IS_ONE[x.dtype] - 1))
    root = root * root
    root = root * root
    return (a > 1).select(with_sign(root.fma(-root, 1), x), x.fma(polynomial("erf", x * x), x))


def erfc(x: Value) -> Value:
    """exp(-a^2) (1 + p) / (1 + 2a), where p is small. The quotient's rounding error goes into the exponent."""
    a = at_most(abs(x), math.sqrt(-least_exponent(x) * LN2))
    v = a / (a + 4)
    twice = a + a
    inverse = 1 / (twice + 1)
    factor = inverse.fma(v * polynomial("erfc", v - 0.5), inverse)

    k = Exponent.nearest(a * a, -1 / LN2)
    whole = k.value()
    ln2_high, ln2_low = numbers("ln2", x)
    r = a.fma(-a, whole * -ln2_high) + whole.fma(-ln2_low, twice.fma(-inverse, 1 - inverse))
    mantissa = factor.fma((r * r).fma(polynomial("expm1", r), r), factor)
    result = k.scale(mantissa) if x.builder.config.strict_ieee else mantissa * k.power()
    return (x < 0).select(2 - result, result)


def erf_inv(x: Value) -> Value:
    """x times a smooth function of w = -log(1 - x^2)."""
    rest = x.fma(-x, 1)
    w = -log_of_normal(rest)
    excess = w.fma(polynomial("erf_inv", w - _CENTRAL / 2), numbers("erf_inv_start", x)[0])
    central = with_sign(x.fma(excess, x), x)  # the sum alone would turn -0 into +0
    in_tail = rest < math.exp(-_CENTRAL)

    def with_tail() -> list[Value]:
        root = sqrt(w)
        ratio = root + polynomial("erf_inv_tail", root - _TAIL_MIDDLE[x.dtype])
        ratio = (rest > 0).select(ratio, rest.eq(0).select(x.like(math.inf), math.nan))
        return [in_tail.select(x * ratio, central)]

    return rarely(in_tail, [central], with_tail)[0]
