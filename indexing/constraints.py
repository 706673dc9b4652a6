"""Normal forms of constraints, and solving an equality for one variable."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence

from indexing.expr import Constraint, Division, Expr, FloorDiv, Mod, Variable, linear_sum, of_atom


def normalize(constraint: Constraint) -> Constraint:
    """The same set of points, with no offset, common factor, leading minus or outer floordiv."""
    expr, low, high = with_remainders(constraint.expr), constraint.low, constraint.high
    while expr.terms:
        low, high = low - expr.offset, high - expr.offset
        factor = math.gcd(*(scale for _, scale in expr.terms))
        sign = 1 if expr.terms[0][1] > 0 else -1
        low, high = (low, high) if sign > 0 else (-high, -low)
        low, high = -(-low // factor), high // factor
        expr = linear_sum((of_atom(atom), scale // factor * sign) for atom, scale in expr.terms)
        if not isinstance(atom := expr.atom, FloorDiv):
            break
        expr, low, high = atom.dividend, low * atom.divisor, (high + 1) * atom.divisor - 1
    return Constraint(expr, max(low, expr.low), min(high, expr.high))


def with_remainders(expr: Expr) -> Expr:
    """x - (x floordiv c) * c is x mod c, at any depth and whatever constant x holds."""
    inner = {
        atom: folded % atom.divisor if isinstance(atom, Mod) else folded // atom.divisor
        for atom, _ in expr.terms
        if isinstance(atom, Division) and (folded := with_remainders(atom.dividend)) is not atom.dividend
    }
    expr = expr.substitute(inner) if inner else expr
    for atom, scale in expr.terms:
        if isinstance(atom, FloorDiv) and scale % atom.divisor == 0:
            x, times = atom.dividend, scale // atom.divisor
            shorter = linear_sum([(expr, 1), (of_atom(atom), -scale), (x, times), (x % atom.divisor, -times)])
            if len(shorter.terms) < len(expr.terms):
                return with_remainders(shorter)
    return expr


def merge(constraints: Iterable[Constraint]) -> list[Constraint]:
    """One normal constraint for each expression, in a fixed order, without those that always hold."""
    merged: dict[Expr, Constraint] = {}
    for constraint in map(normalize, constraints):
        expr, low, high = merged.get(constraint.expr, constraint)
        merged[expr] = Constraint(expr, max(low, constraint.low), min(high, constraint.high))
    return sorted((c for c in merged.values() if not c.always), key=lambda c: c.expr.order)


def solutions(constraints: Sequence[Constraint], unknowns: Container[Variable]) -> Iterator[tuple[Variable, Expr]]:
    """Values that the equalities force on `unknowns`, in other variables. Those with no division come first."""
    found = []
    for expr, low, high in constraints:
        if low != high:
            continue
        zero = _without_exact_division(expr - low, constraints)
        for atom, scale in zero.terms:
            if isinstance(atom, Variable) and atom in unknowns:
                rest = zero - of_atom(atom) * scale
                if atom not in rest.variables:
                    found.append((abs(scale), atom.low - atom.high, atom, (-rest if scale > 0 else rest) // abs(scale)))
    for *_, unknown, value in sorted(found, key=lambda solution: solution[:2]):
        yield unknown, value


def _without_exact_division(zero: Expr, constraints: Sequence[Constraint]) -> Expr:
    """Multiply an equality through by a divisor whose remainder a constraint fixes."""
    for atom, scale in zero.terms:
        if isinstance(atom, FloorDiv):
            remainder = (atom.dividend % atom.divisor).atom
            for expr, low, high in constraints:
                if remainder is not None and expr.atom is remainder and low == high:
                    rest = zero - of_atom(atom) * scale
                    return rest * atom.divisor + (atom.dividend - low) * scale
    return zero
