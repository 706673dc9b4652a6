"""The arithmetic of cumulative sums, products, maxima and the like, which every backend's scan shares."""

from __future__ import annotations

import math

from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.monoid import commutative_opcodes
from hlo.dtypes import F32, F64
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Expr, Index
from indexing.reads import delinearize

SHORT_CHAIN = 32  # roundings in a row that need no remedy


@frozen
class Scan:
    """The array seen as [outer, length, inner]."""

    op: Instruction

    @property
    def outer(self) -> int:
        return math.prod(self.op.dims[: self.op["dimension"]])

    @property
    def length(self) -> int:
        return self.op.dims[self.op["dimension"]]

    @property
    def inner(self) -> int:
        return math.prod(self.op.dims[self.op["dimension"] + 1 :])

    @property
    def carries(self) -> int:
        return 1 + is_compensated(self.op)

    def index(self, outer: Expr, step: Expr, inner: Expr) -> Index:
        dims, axis = self.op.dims, self.op["dimension"]
        step = self.length - 1 - step if self.op["reverse"] else step
        return (*delinearize(outer, dims[:axis]), step, *delinearize(inner, dims[axis + 1 :]))

    def combine(self, earlier: Value, later: Value) -> Value:
        return elemental.call(self.op["body"], [later, earlier] if self.op["reverse"] else [earlier, later])[0]

    def start(self, init: Value) -> list[Value]:
        """A carry is the total so far. That of a long float sum has its rounding error too, as in Kahan summation."""
        return [init, init.like(0)] if is_compensated(self.op) else [init]

    def total(self, carry: list[Value], later: Value) -> Value:
        return self.combine(carry[0], later - carry[1] if carry[1:] else later)

    def advance(self, carry: list[Value], later: Value) -> list[Value]:
        if not carry[1:]:
            return [self.combine(carry[0], later)]
        addend = later - carry[1]
        total = carry[0] + addend
        error = total - carry[0] - addend
        return [total, (abs(error) < math.inf).select(error, 0)]


def is_compensated(op: Instruction) -> bool:
    return (
        op.dtype in (F32, F64)
        and op.dims[op["dimension"]] > SHORT_CHAIN
        and commutative_opcodes(op["body"]) == ("add",)
    )
