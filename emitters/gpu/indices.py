"""Index arithmetic in 32 bits, which a GPU does in a fraction of the instructions."""

from __future__ import annotations

from emitters.values.builder import INDEX, Value
from emitters.values.indices import Indices, fits_32_bits
from hlo.dtypes import S32, U32, DType
from indexing.expr import Atom, Division, Expr, Mod, of_atom


class NarrowIndices(Indices):
    """Each sum whose bounds allow it is computed in 32 bits. Its constant is added last, to fold into an address."""

    def _sum(self, expr: Expr, dtype: DType) -> Value:
        if dtype is INDEX and expr.terms and not expr.offset and fits_32_bits(expr):
            return self._narrow(expr).to(INDEX)
        return super()._sum(expr, dtype)

    def _narrow(self, expr: Expr) -> Value:
        def make() -> Value:
            if not expr.terms:
                return self.builder.constant(expr.offset, S32)
            if expr.atom is not None:
                return self._narrow_atom(expr.atom)
            if expr.offset:
                return self._narrow(expr - expr.offset) + expr.offset
            atom, scale = expr.terms[-1]
            if len(expr.terms) == 1:
                return self._narrow(of_atom(atom)) * scale
            return self._narrow(expr - of_atom(atom) * scale) + self._narrow(of_atom(atom) * scale)

        return self.builder.cached((expr, "narrow"), make)

    def _narrow_atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Division):
            return self._term(atom, 1, INDEX).to(S32)
        lift = max(0, -(atom.dividend.low // atom.divisor))  # makes the division unsigned
        if (lift + 1) * atom.divisor >= 1 << 30:
            return self._term(atom, 1, INDEX).to(S32)
        dividend = self._narrow(atom.dividend + lift * atom.divisor).to(U32)
        if isinstance(atom, Mod):
            return (dividend % atom.divisor).to(S32)
        quotient = (dividend / atom.divisor).to(S32)
        return quotient - lift if lift else quotient


def is_multiple(expr: Expr, factor: int) -> bool:
    return expr.offset % factor == 0 and all(scale % factor == 0 for _, scale in expr.terms)
