"""Interned quasi-affine expressions, simplified as they are built.

An expression is a sum of atoms with integer coefficients, plus a constant. Variables carry their bounds, so every
expression knows its own, and equal expressions are one object. Division rounds down.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from indexing.interning import intern, keep, recall


class Atom:
    """A term that is not a sum. `order` sorts atoms the same way in every run. A static one holds no runtime value."""

    __slots__ = ("__weakref__", "high", "is_static", "low", "order", "variables")
    is_static: bool
    low: int
    high: int
    order: tuple[Any, ...]
    variables: frozenset[Variable]


class Variable(Atom):
    __slots__ = ("name",)

    def __init__(self, name: str, low: int, high: int) -> None:
        self.name, self.low, self.high = name, low, high
        self.order = (0, name.rstrip("0123456789"), len(name), name, low, high)
        self.variables, self.is_static = frozenset([self]), True

    def __repr__(self) -> str:
        return self.name


class RuntimeValue(Atom):
    """The element of instruction `source` at `index`, clamped to the bounds: a dynamic start or a gather index."""

    __slots__ = ("index", "source")

    def __init__(self, source: Any, index: Index, low: int, high: int) -> None:
        self.source, self.index, self.low, self.high = source, index, low, high
        self.order = (3, source.serial, tuple(e.order for e in index), low, high)
        self.variables, self.is_static = variables_of(index), False

    def __repr__(self) -> str:
        return f"{self.source.name}[{', '.join(map(str, self.index))}]"


class Division(Atom):
    __slots__ = ("dividend", "divisor")
    keyword = ""

    def __init__(self, dividend: Expr, divisor: int) -> None:
        self.dividend, self.divisor, self.variables = dividend, divisor, dividend.variables
        self.order, self.is_static = (1, dividend.order, divisor, self.keyword), dividend.is_static

    def __repr__(self) -> str:
        bare = isinstance(self.dividend.atom, Variable | RuntimeValue | Extremum)
        return f"{self.dividend if bare else f'({self.dividend})'} {self.keyword} {self.divisor}"


class FloorDiv(Division):
    __slots__ = ()
    keyword = "floordiv"

    def __init__(self, dividend: Expr, divisor: int) -> None:
        super().__init__(dividend, divisor)
        self.low, self.high = dividend.low // divisor, dividend.high // divisor


class Mod(Division):
    __slots__ = ()
    keyword = "mod"

    def __init__(self, dividend: Expr, divisor: int) -> None:
        super().__init__(dividend, divisor)
        self.low, self.high = 0, divisor - 1


class Extremum(Atom):
    """`min` or `max` of two expressions. Only parsed maps have one."""

    __slots__ = ("keyword", "operands")

    def __init__(self, keyword: str, left: Expr, right: Expr) -> None:
        pick = min if keyword == "min" else max
        self.keyword, self.operands, self.variables = keyword, (left, right), left.variables | right.variables
        self.low, self.high = pick(left.low, right.low), pick(left.high, right.high)
        self.order, self.is_static = (2, keyword, left.order, right.order), left.is_static and right.is_static

    def __repr__(self) -> str:
        return f"{self.keyword}({self.operands[0]}, {self.operands[1]})"


class Expr:
    """Build these with `constant`, `variable` and the operators, never directly.

    `atom` is the atom that is this whole expression, if there is one.
    """

    __slots__ = ("__weakref__", "atom", "high", "is_static", "low", "offset", "terms", "variables")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], offset: int) -> None:
        self.terms, self.offset = terms, offset
        self.atom = terms[0][0] if len(terms) == 1 and terms[0][1] == 1 and not offset else None
        low, high, is_static = offset, offset, True
        variables: frozenset[Variable] = frozenset()
        for atom, scale in terms:
            low += scale * (atom.low if scale > 0 else atom.high)
            high += scale * (atom.high if scale > 0 else atom.low)
            variables = variables | atom.variables if variables else atom.variables
            is_static = is_static and atom.is_static
        self.low, self.high, self.variables, self.is_static = low, high, variables, is_static

    @property
    def order(self) -> tuple[Any, ...]:
        return tuple((atom.order, scale) for atom, scale in self.terms), self.offset

    @property
    def is_constant(self) -> bool:
        return not self.terms

    def coefficient(self, atom: Atom | None) -> int:
        for term, scale in self.terms:
            if term is atom:
                return scale
        return 0

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones included."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Division):
                yield from atom.dividend.atoms()
            elif isinstance(atom, RuntimeValue | Extremum):
                for expr in atom.index if isinstance(atom, RuntimeValue) else atom.operands:
                    yield from expr.atoms()

    def __add__(self, other: Expr | int) -> Expr:
        if not isinstance(other, Expr):
            return intern(Expr, self.terms, self.offset + other) if other else self
        return linear_sum(((self, 1), (other, 1)))

    __radd__ = __add__

    def __sub__(self, other: Expr | int) -> Expr:
        return linear_sum(((self, 1), (other, -1))) if isinstance(other, Expr) else self + -other

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    def __neg__(self) -> Expr:
        return self * -1

    def __mul__(self, factor: int) -> Expr:
        if factor == 1:
            return self
        terms = tuple([(atom, scale * factor) for atom, scale in self.terms]) if factor else ()
        return intern(Expr, terms, self.offset * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Expr:
        return recall(key := (self, "//", divisor)) or keep(key, _floordiv(self, divisor), self.is_static)

    def __mod__(self, divisor: int) -> Expr:
        return recall(key := (self, "%", divisor)) or keep(key, _mod(self, divisor), self.is_static)

    def substitute(self, values: Mapping[Any, Expr]) -> Expr:
        """Replace the atoms that are keys of `values`, and simplify."""
        if not self.terms:
            return self
        if (atom := self.atom) is not None:
            return _substitute(atom, values)
        return linear_sum([(_substitute(atom, values), scale) for atom, scale in self.terms], self.offset)

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value, given an integer or a NumPy array for each variable and runtime value."""
        total = self.offset
        for atom, scale in self.terms:
            if isinstance(atom, Division):
                dividend = atom.dividend.evaluate(values)
                total = total + scale * (dividend % atom.divisor if isinstance(atom, Mod) else dividend // atom.divisor)
            elif isinstance(atom, Extremum):
                left, right = (operand.evaluate(values) for operand in atom.operands)
                total = total + scale * (left + right + (1 if atom.keyword == "max" else -1) * abs(left - right)) // 2
            else:
                total = total + scale * values[atom]
        return total

    def __repr__(self) -> str:
        text = ""
        for atom, scale in self.terms:
            shown = abs(scale) if text else scale
            term = f"({atom})" if isinstance(atom, Division) and shown != 1 else str(atom)
            term = term if shown == 1 else f"-{term}" if shown == -1 else f"{term} * {shown}"
            text += f" {'+' if scale > 0 else '-'} {term}" if text else term
        if not text:
            return str(self.offset)
        return f"{text} {'+' if self.offset > 0 else '-'} {abs(self.offset)}" if self.offset else text


Index = tuple[Expr, ...]


class Constraint(NamedTuple):
    """`low <= expr <= high`."""

    expr: Expr
    low: int
    high: int

    @property
    def always(self) -> bool:
        return self.low <= self.expr.low and self.expr.high <= self.high

    @property
    def never(self) -> bool:
        return self.expr.high < self.low or self.high < self.expr.low or self.high < self.low

    def __repr__(self) -> str:
        return f"{self.expr} in [{self.low}, {self.high}]"


def constant(value: int) -> Expr:
    return intern(Expr, (), value)


ZERO = constant(0)


def of_atom(atom: Atom) -> Expr:
    return recall(atom) or keep(atom, intern(Expr, ((atom, 1),), 0), atom.is_static)


def variable(name: str, low: int, high: int) -> Expr:
    """A variable with inclusive bounds. One that can take a single value is that constant."""
    return constant(low) if low == high else of_atom(variable_atom(name, low, high))


def variable_atom(name: str, low: int, high: int) -> Variable:
    return intern(Variable, name, low, high)


def runtime_value(source: Any, index: Index, low: int, high: int) -> Expr:
    return constant(low) if low == high else of_atom(intern(RuntimeValue, source, index, low, high))


def extremum(keyword: str, left: Expr, right: Expr) -> Expr:
    """`min` or `max`, or one operand where the bounds decide."""
    gap = left - right
    if gap.high <= 0 or gap.low >= 0:
        return left if (gap.high <= 0) == (keyword == "min") else right
    left, right = sorted((left, right), key=lambda expr: (expr.is_constant, expr.order))
    return of_atom(intern(Extremum, keyword, left, right))


def variables_of(exprs: Iterable[Expr]) -> frozenset[Variable]:
    return frozenset().union(*[expr.variables for expr in exprs])


def substitute(index: Iterable[Expr], values: Mapping[Variable, Expr]) -> Index:
    return tuple([expr.substitute(values) for expr in index])


def linear_sum(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of each expression times its factor, plus `offset`."""
    parts = tuple(parts)
    if found := recall(key := (offset, parts)):
        return found
    scales: dict[Atom, int] = {}
    is_static = True
    for expr, factor in parts:
        is_static = is_static and expr.is_static
        offset += expr.offset * factor
        for atom, scale in expr.terms:
            scales[atom] = scales.get(atom, 0) + scale * factor
    terms = [term for term in scales.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: term[0].order)
    total = intern(Expr, tuple(terms), offset)
    return keep(key, _rejoin_digits(total) if len(terms) > 1 else total, is_static)


def _rejoin_digits(total: Expr) -> Expr:
    """(x floordiv c) * c + x mod c is x, and ((x floordiv c) mod b) * c + x mod c is x mod (b * c)."""
    for atom, scale in total.terms:
        if not isinstance(atom, Mod):
            continue
        x, c = atom.dividend, atom.divisor
        above = [other for other, s in total.terms if isinstance(other, Division) and s == scale * c]
        if not above:
            continue
        quotient = x // c
        if any(isinstance(term, FloorDiv) and s == 1 and term in above for term, s in quotient.terms):
            return linear_sum([(total, 1), (of_atom(atom), -scale), (quotient, -scale * c), (x, scale)])
        for other in above:
            # A remainder drops the inner `mod`s that make no difference to it, and its quotient keeps them.
            if isinstance(other, FloorDiv) and other.divisor == c and (other.dividend % c).atom is atom:
                pair = [(of_atom(atom), -scale), (of_atom(other), -scale * c)]
                return linear_sum([(total, 1), *pair, (other.dividend, scale)])
            if isinstance(other, Mod) and other is not atom and (quotient % other.divisor).atom is other:
                rest = intern(Expr, tuple(t for t in total.terms if t[0] not in (atom, other)), total.offset)
                whole = x % (c * other.divisor)
                if not whole.coefficient(other):
                    return linear_sum([(rest, 1), (whole, scale)])
    return total


def _split(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(quotient, rest) with expr = quotient * divisor + rest, where no term of rest is a multiple of divisor."""
    quotient = tuple((atom, scale // divisor) for atom, scale in expr.terms if scale % divisor == 0)
    rest = tuple(term for term in expr.terms if term[1] % divisor)
    return intern(Expr, quotient, expr.offset // divisor), intern(Expr, rest, expr.offset % divisor)


def _common_factor(expr: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """(g, big, small) with expr = big * g + small and 0 <= small < g, for the largest g that divides `divisor`."""
    factors, running = set(), divisor
    for _, scale in sorted(expr.terms, key=lambda term: -abs(term[1])):
        running = math.gcd(running, scale)
        factors |= {running, math.gcd(divisor, scale)}
    for factor in sorted(factors - {1}, reverse=True):
        big, small = _split(expr, factor)
        carry = small.low // factor
        if carry == small.high // factor:
            return factor, big + carry, small - carry * factor
    return None


def _floordiv(expr: Expr, divisor: int) -> Expr:
    if divisor == 1:
        return expr
    quotient, rest = _split(expr, divisor)
    if rest.low // divisor == rest.high // divisor:
        return quotient + rest.low // divisor
    if found := _common_factor(rest, divisor):
        return quotient + found[1] // (divisor // found[0])
    for atom, scale in rest.terms:
        if isinstance(atom, FloorDiv) and scale == 1:
            merged = linear_sum([(rest, atom.divisor), (of_atom(atom), -atom.divisor), (atom.dividend, 1)])
            return quotient + merged // (atom.divisor * divisor)
    inner = rest.atom
    if isinstance(inner, Mod) and inner.divisor % divisor == 0:
        return quotient + inner.dividend // divisor % (inner.divisor // divisor)
    return quotient + of_atom(intern(FloorDiv, rest, divisor))


def _mod(expr: Expr, divisor: int) -> Expr:
    rest = _split(expr, divisor)[1]
    if rest.low // divisor == rest.high // divisor:
        return rest - rest.low // divisor * divisor
    if found := _common_factor(rest, divisor):
        factor, big, small = found
        return big % (divisor // factor) * factor + small
    for atom, scale in rest.terms:
        if isinstance(atom, Mod) and scale * atom.divisor % divisor == 0:
            return linear_sum([(rest, 1), (of_atom(atom), -scale), (atom.dividend, scale)]) % divisor
    return of_atom(intern(Mod, rest, divisor))


def _substitute(atom: Atom, values: Mapping[Any, Expr]) -> Expr:
    if atom in values:
        return values[atom]
    if isinstance(atom, Division):
        dividend = atom.dividend.substitute(values)
        return dividend % atom.divisor if isinstance(atom, Mod) else dividend // atom.divisor
    if isinstance(atom, Extremum):
        return extremum(atom.keyword, *(operand.substitute(values) for operand in atom.operands))
    if isinstance(atom, RuntimeValue):
        return runtime_value(atom.source, tuple(e.substitute(values) for e in atom.index), atom.low, atom.high)
    return of_atom(atom)
