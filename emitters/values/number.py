"""Real or complex arithmetic on values, for the kernels that serve both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from emitters.values.builder import Value


def multiply_add(x: Value, y: Value | float, addend: Value) -> Value:
    return x * y + addend if x.builder.config.strict_ieee else x.multiply_add(y, addend)


class Number:
    """One part for a real number, and two for a complex one."""

    __slots__ = ("parts",)

    def __init__(self, parts: Iterable[Value]) -> None:
        self.parts = tuple(parts)

    @property
    def re(self) -> Value:
        return self.parts[0]

    @property
    def im(self) -> Value:
        return self.parts[1]

    @property
    def is_real(self) -> bool:
        return len(self.parts) == 1

    def map(self, function: Callable[[Value], Value]) -> Number:
        return Number(map(function, self.parts))

    def splat(self, lanes: int) -> Number:
        return self.map(lambda part: part.splat(lanes))

    def lane(self, number: int) -> Number:
        return self.map(lambda part: part.lane(number))

    def of_real(self, value: Value) -> Number:
        """`value` as a number with as many parts as this one."""
        return Number([value] if self.is_real else [value, value.like(0)])

    def where(self, condition: Value, otherwise: Number) -> Number:
        return Number(condition.select(x, y) for x, y in zip(self.parts, otherwise.parts, strict=True))

    @staticmethod
    def join(numbers: Sequence[Number]) -> Number:
        return Number(Value.join(lanes) for lanes in zip(*(number.parts for number in numbers), strict=True))

    @staticmethod
    def each(parts: Sequence[Value], count: int) -> list[Number]:
        """The `count` numbers that these are the parts of, in order."""
        size = len(parts) // count
        return [Number(parts[start : start + size]) for start in range(0, len(parts), size)]

    def conjugate(self) -> Number:
        return self if self.is_real else Number([self.re, -self.im])

    def __add__(self, other: Number) -> Number:
        return Number(x + y for x, y in zip(self.parts, other.parts, strict=True))

    def __sub__(self, other: Number) -> Number:
        return Number(x - y for x, y in zip(self.parts, other.parts, strict=True))

    def scaled(self, factor: Value | float) -> Number:
        return self.map(lambda part: part * factor)

    def plus_scaled(self, other: Number, factor: Value | float) -> Number:
        return Number(multiply_add(y, factor, x) for x, y in zip(self.parts, other.parts, strict=True))

    def __mul__(self, other: Number) -> Number:
        if self.is_real:
            return self.scaled(other.re)
        return Number([-(self.im * other.im), self.re * other.im]).plus_scaled(self, other.re)

    def minus_product(self, x: Number, y: Number) -> Number:
        result = self.plus_scaled(x, -y.re)
        return result if self.is_real else result.plus_scaled(Number([x.im, -x.re]), y.im)

    def reciprocal(self) -> Number:
        if self.is_real:
            return Number([1.0 / self.re])
        size = abs(self.re).max(abs(self.im))  # keeps the squares in range
        unit = self.map(lambda part: part / size)
        return unit.conjugate().scaled(1.0 / (multiply_add(unit.re, unit.re, unit.im * unit.im) * size))

    def __truediv__(self, other: Number) -> Number:
        return Number([self.re / other.re]) if self.is_real else self * other.reciprocal()

    def magnitude(self) -> Value:
        """The sum of the parts' sizes, by which LAPACK picks pivots."""
        return abs(self.re) if self.is_real else abs(self.re) + abs(self.im)
