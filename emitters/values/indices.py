"""Turning symbolic indices into values.

An index that mentions `lane(n)` stands for n elements at once. Each expression splits into a part that all lanes
share, a part that is a constant for each lane, and a rest that has to be computed in vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from emitters.values.builder import INDEX, Builder, Value
from hlo.dtypes import PRED, S32, S64, DType
from hlo.ir import Instruction
from indexing.expr import (
    Atom,
    Constraint,
    Division,
    Expr,
    Index,
    Mod,
    RuntimeValue,
    Variable,
    constant,
    linear_sum,
    of_atom,
    variable,
)
from indexing.interning import keep, recall

_LANE = "lane"


def lane(count: int) -> Expr:
    """The number of each lane in a vector of `count`."""
    return variable(_LANE, 0, count - 1)


def lanes_of(exprs: Iterable[Expr | Atom]) -> int:
    for expr in exprs:
        for candidate in expr.variables:
            if candidate.name == _LANE:
                return candidate.high + 1
    return 1


def static_values(expr: Expr) -> np.ndarray | None:
    """The value in each lane (or the one value), if it is known while compiling."""
    total = np.array([expr.offset])
    for atom, scale in expr.terms:
        values = _static_atom(atom)
        if values is None:
            return None
        total = total + scale * values
    return total


def static_elements(table: Instruction, index: Index) -> np.ndarray | None:
    """What each lane reads from a constant, if that is known while compiling."""
    positions = []
    for expr, size in zip(index, table.dims, strict=True):
        if (values := static_values(expr)) is None:
            return None
        positions.append(values.clip(0, size - 1))
    return np.atleast_1d(table["value"].array[tuple(positions)])


def _static_atom(atom: Atom) -> np.ndarray | None:
    if isinstance(atom, Variable):
        return np.arange(atom.high + 1) if atom.name == _LANE else None
    if isinstance(atom, Division):
        values = static_values(atom.dividend)
        return None if values is None else values % atom.divisor if isinstance(atom, Mod) else values // atom.divisor
    assert isinstance(atom, RuntimeValue)
    values = static_elements(atom.source, atom.index) if atom.source.opcode == "constant" else None
    return None if values is None else np.array([min(max(int(n), atom.low), atom.high) for n in values])


class LaneParts(NamedTuple):
    uniform: Expr
    static: np.ndarray  # one entry for each lane, or a single one
    varying: Expr


def split_by_lane(expr: Expr) -> LaneParts:
    if found := recall(key := (expr, "lanes")):
        return found
    uniform: list[tuple[Expr, int]] = []
    varying: list[tuple[Expr, int]] = []
    static = np.array([expr.offset])
    for atom, scale in expr.terms:
        if (values := _static_atom(atom)) is not None:
            static = static + scale * values
        else:
            (varying if lanes_of([atom]) > 1 else uniform).append((of_atom(atom), scale))
    static.flags.writeable = False
    return keep(key, LaneParts(linear_sum(uniform), static, linear_sum(varying)), expr.is_static)


class Indices:
    """Computes expressions in one function. `element` gives the value behind a runtime index.

    Scalars have the `index` type. Vectors have `bits` bits, and more only for a sum that might not fit.
    """

    def __init__(self, builder: Builder, element: Callable[[Instruction, Index], Value], bits: int) -> None:
        self.builder, self._element, self.bits = builder, element, bits
        self._count = 0

    def bind(self, value: Value, low: int, high: int) -> Expr:
        """A variable for a scalar that is known to lie within inclusive bounds."""
        self._count += 1
        expr = variable(f"i{self._count}", low, high)
        if not expr.is_constant:
            self.builder.memo[expr.atom, INDEX] = value.to(INDEX)
        return expr

    def clamped(self, expr: Expr, low: int, high: int) -> Expr:
        """An expression that all lanes share, brought within bounds."""
        if low <= expr.low and expr.high <= high:
            return expr
        least, most = min(max(expr.low, low), high), max(min(expr.high, high), low)
        if least == most:
            return constant(least)

        def make() -> Expr:
            value = self.value(expr)
            value = value.max(low) if expr.low < low else value
            value = value.min(high) if expr.high > high else value
            return self.bind(value, least, most)

        return self.builder.cached((expr, low, high, "clamped"), make)

    def value(self, expr: Expr) -> Value:
        if lanes_of([expr]) == 1:
            return self._value(expr, INDEX)
        return self._value(expr, S32 if self.bits == 32 and fits_32_bits(expr) else S64)

    def holds(self, conditions: Iterable[Constraint]) -> Value:
        """Whether all of `conditions` hold, in each lane."""
        found = [self.builder.cached((each, "holds"), partial(self._holds, each)) for each in conditions]
        result = found[0]
        for other in found[1:]:
            result &= other
        return result

    def _holds(self, condition: Constraint) -> Value:
        expr, low, high = condition
        if (values := static_values(expr)) is not None:
            return self.builder.constant((low <= values) & (values <= high), PRED)
        value = self.value(expr)
        if expr.low >= low:
            return value <= high
        return value >= low if expr.high <= high else (value >= low) & (value <= high)

    def _value(self, expr: Expr, dtype: DType) -> Value:
        found = self.builder.memo.get((expr, dtype))
        if found is None:
            found = self.builder.memo[expr, dtype] = self._sum(expr, dtype)
        return found

    def _sum(self, expr: Expr, dtype: DType) -> Value:
        builder = self.builder
        if dtype is not INDEX:
            uniform, static, varying = split_by_lane(expr)
            parts = [self._term(atom, scale, dtype) for atom, scale in varying.terms]
            if uniform.terms:
                parts.append(self._value(uniform, INDEX).to(dtype))
            if static.any() or not parts:
                parts.append(builder.constant(static, dtype))
            return sum(parts[1:], parts[0])
        if not expr.terms:
            return builder.index(expr.offset)
        if expr.offset:
            return self._value(expr - expr.offset, INDEX) + expr.offset
        atom, scale = expr.terms[-1]  # the innermost loop comes last, so the rest of the sum can be hoisted
        last = self._term(atom, scale, INDEX)
        return last if len(expr.terms) == 1 else self._value(expr - of_atom(atom) * scale, INDEX) + last

    def _term(self, atom: Atom, scale: int, dtype: DType) -> Value:
        value = self.builder.cached((atom, dtype), lambda: self._atom(atom, dtype))
        return value if scale == 1 else value * scale

    def _atom(self, atom: Atom, dtype: DType) -> Value:
        if isinstance(atom, RuntimeValue):
            value = self._element(atom.source, atom.index)
            least, most = value.dtype.integer_range  # clamp in the index's own type, where nothing can overflow
            value = value.max(atom.low) if least < atom.low else value
            return (value.min(atom.high) if most > atom.high else value).to(dtype)
        assert isinstance(atom, Division), f"{atom} is not bound here"
        lift = max(0, -(atom.dividend.low // atom.divisor))  # makes the division unsigned
        dividend = self._value(atom.dividend + lift * atom.divisor, dtype)
        name = "arith.remui" if isinstance(atom, Mod) else "arith.divui"
        result = self.builder.apply(name, dividend, dividend.like(atom.divisor))
        return result - lift if lift and not isinstance(atom, Mod) else result


def fits_32_bits(expr: Expr) -> bool:
    sums = [expr, *(atom.dividend for atom in expr.atoms() if isinstance(atom, Division))]
    reach = max(abs(e.offset) + sum(abs(s) * max(-a.low, a.high) for a, s in e.terms) for e in sums)
    return reach < 1 << 30
