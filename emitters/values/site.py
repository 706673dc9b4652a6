"""Where the walk of a schedule stands: the value of each variable of the loops around it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property

from emitters.ir.schedule import Compute, Loop, Where
from emitters.values.indices import lane
from hlo.frozen import frozen
from indexing.expr import Constraint, Expr, Index, Variable, substitute
from indexing.reads import delinearize


@frozen
class Site:
    """`lanes` and `threads` are the loops around with those roles. Only threads that meet `storing` write memory."""

    bound: Mapping[Variable, Expr] = field(default_factory=dict)
    lanes: tuple[Loop, ...] = ()
    threads: tuple[Loop, ...] = ()
    storing: tuple[Constraint, ...] = ()

    def __call__(self, expr: Expr) -> Expr:
        """An expression of the schedule, as the kernel knows it here."""
        return expr.substitute(self._values)

    def each(self, exprs: Sequence[Expr]) -> Index:
        return substitute(exprs, self._values)

    def point_of(self, leaf: Compute) -> dict[Variable, Expr]:
        """The substitution for the variables of a leaf's statement."""
        return leaf.statement.variables_at(self.each(leaf.point), self.each(leaf.ranges))

    def condition(self, node: Where) -> Constraint:
        return Constraint(self(node.position), node.bounds.start, node.bounds.stop - 1)

    def binding(self, variable: Variable, value: Expr) -> Site:
        return replace(self, bound={**self.bound, variable: value})

    def in_lanes(self, loop: Loop) -> Site:
        return replace(self, lanes=(*self.lanes, loop))

    def unrolled(self, loop: Loop) -> list[Site]:
        return [self.binding(loop.variable, self(loop.start) + step) for step in range(loop.count)]

    @property
    def lane_count(self) -> int:
        return math.prod(loop.count for loop in self.lanes)

    @cached_property
    def _values(self) -> Mapping[Variable, Expr]:
        within = delinearize(lane(self.lane_count), [loop.count for loop in self.lanes])
        lanes = zip(self.lanes, within, strict=True)
        return {**self.bound, **{loop.variable: loop.start.substitute(self.bound) + step for loop, step in lanes}}
