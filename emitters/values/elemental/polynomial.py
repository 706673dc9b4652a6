"""Evaluating the fitted polynomials, and sums and products that keep their rounding errors."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.values.builder import Value
from emitters.values.elemental.coefficients import COEFFICIENTS

# An estimate: up to this many terms, one chain of FMAs is short enough for neighbouring registers to hide its latency.
_ONE_CHAIN_TERMS = 10
_LEADING_TERMS = 3  # these set the rounding error, and Horner's rule is the most accurate


def numbers(name: str, x: Value) -> tuple[float, ...]:
    """The table entry for the type of `x`."""
    return COEFFICIENTS[x.dtype][name]


def polynomial(name: str, x: Value) -> Value:
    terms = numbers(name, x)
    if len(terms) <= _ONE_CHAIN_TERMS:
        return horner(terms, x)
    square, rest = x * x, terms[_LEADING_TERMS:]
    tail = horner(rest[1::2], square).multiply_add(x, horner(rest[::2], square))
    return horner([*terms[:_LEADING_TERMS], tail], x)


def horner(terms: Sequence[float | Value], x: Value) -> Value:
    total = x.like(terms[-1])
    for degree in reversed(range(len(terms) - 1)):
        total = (x.multiply_add if degree else x.fma)(total, terms[degree])
    return total


def odd_polynomial(name: str, x: Value, square: Value) -> Value:
    """x + x^3 P(x^2)"""
    return (x * square).fma(polynomial(name, square), x)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and exactly what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product, and exactly what it lacks."""
    product = a * b
    return product, a.fma(b, -product)
