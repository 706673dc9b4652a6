"""Choosing a nest's axes so that its indices need no division, and its inner loop is as long as it can be."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from emitters.cpu.nest.axis import Axis
from emitters.ir.statement import Statement
from hlo.dtypes import DType
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Constraint, Division, Expr, Index, Variable, of_atom, substitute, variable_atom, variables_of
from indexing.reads import identity_index, offset_in


class Stream(NamedTuple):
    """One load or store in the loop body."""

    array: Instruction
    offset: Expr
    shape: Shape
    weight: float
    is_store: bool


@frozen
class IterationSpace:
    """A nest's axes before they are scheduled, with what its body does in terms of them."""

    axes: tuple[Axis, ...]
    statement: Statement
    point: Index  # the statement's own variables, and then those of its reductions
    streams: tuple[Stream, ...]
    conditions: tuple[Constraint, ...]
    positions: tuple[Expr, ...]
    work: tuple[tuple[frozenset[Variable], float], ...]  # vector instructions, by the variables that they depend on
    size: int
    dtypes: frozenset[DType]

    @cached_property
    def exprs(self) -> list[Expr]:
        return [*(stream.offset for stream in self.streams), *(c.expr for c in self.conditions), *self.positions]

    @cached_property
    def tangled(self) -> frozenset[Variable]:
        """The variables that something divides, or looks an index up with."""
        return frozenset(v for e in self.exprs for a, _ in e.terms if not isinstance(a, Variable) for v in a.variables)

    @cached_property
    def live(self) -> float:
        """The instructions in one body, once the loops are cut at every condition."""
        return sum(cost for _, cost in self.work) + sum(stream.weight for stream in self.streams)

    def cuts(self, axis: Axis) -> tuple[int, ...]:
        """The positions along `axis` where a condition starts or stops being certain."""
        found: set[int] = set()
        for expr, low, high in self.conditions:
            if scale := expr.coefficient(axis.variable):
                rest = expr - of_atom(axis.variable) * scale
                if axis.variable not in rest.variables and (rest.high - rest.low) * 4 < axis.size * abs(scale):
                    for edge in (low - rest.low, low - rest.high, high + 1 - rest.low, high + 1 - rest.high):
                        found.add(-(-edge // scale) if scale > 0 else edge // scale + 1)
        return tuple(sorted(position for position in found if 0 < position < axis.size))

    def shares_work(self, variable: Variable) -> bool:
        """Whether a fair part of the body moves with other axes but not with this one."""
        shared = sum(cost for variables, cost in self.work if variables and variable not in variables)
        shared += sum(s.weight for s in self.streams if s.offset.variables and variable not in s.offset.variables)
        return 4 * shared >= self.live

    def split(self, number: int, factor: int) -> IterationSpace:
        """Make two of an axis. The inner one has `factor` points, which must divide its size."""
        axis = self.axes[number]
        outer = variable_atom(axis.variable.name + "h", 0, axis.size // factor - 1)
        inner = variable_atom(axis.variable.name + "l", 0, factor - 1)
        halves = [replace(axis, variable=outer), replace(axis, variable=inner)]
        return self.with_axes(number, number + 1, halves, {axis.variable: of_atom(outer) * factor + of_atom(inner)})

    def with_axes(self, start: int, stop: int, axes: Sequence[Axis], values: Mapping[Variable, Expr]) -> IterationSpace:
        """Put `axes` in place of those from `start` to `stop`, whose variables become `values`."""

        def renamed(variables: frozenset[Variable]) -> frozenset[Variable]:
            return variables_of(values.get(v, of_atom(v)) for v in variables)

        return replace(
            self,
            axes=(*self.axes[:start], *axes, *self.axes[stop:]),
            point=substitute(self.point, values),
            streams=tuple(stream._replace(offset=stream.offset.substitute(values)) for stream in self.streams),
            conditions=tuple(c._replace(expr=c.expr.substitute(values)) for c in self.conditions),
            positions=substitute(self.positions, values),
            work=tuple((renamed(variables), cost) for variables, cost in self.work),
        )


def iteration_space(
    axes: Sequence[Axis], statement: Statement, point: Index, shape_of: Callable[[Instruction], Shape]
) -> IterationSpace:
    """`point` gives the statement's variables in terms of the axes."""
    found, writes = statement.accesses, statement.writes
    streams = [
        Stream(op, offset_in(shape_of(op), index), shape_of(op), weight, False)
        for (op, index), weight in found.loads.items()
    ]
    streams += [Stream(t, offset_in(shape_of(t), w.at), shape_of(t), 1.0, True) for w in writes for t in w.targets]
    work = tuple((variables_of(index), cost) for index, cost in found.work.items())
    own = (*identity_index(statement.dims), *(statement.ranges or ()))
    space = IterationSpace(
        tuple(axes), statement, own, tuple(streams), tuple(found.conditions), tuple(found.positions), work,
        found.size + len(writes), frozenset(found.dtypes),
    )  # fmt: skip
    if point != own:
        space = space.with_axes(0, 0, (), statement.variables_at(point))
    return _merge_axes(_split_axes(_merge_axes(space)))


def _split_axes(space: IterationSpace) -> IterationSpace:
    """Split an axis in two wherever a reshape or an interior pad divides its variable by a factor of its size."""
    while found := _divided_axis(space):
        space = space.split(*found)
    return space


def _divided_axis(space: IterationSpace) -> tuple[int, int] | None:
    if not space.tangled:
        return None
    for atom in (atom for expr in space.exprs for atom in expr.atoms() if isinstance(atom, Division)):
        for number, axis in enumerate(space.axes):
            scale = abs(atom.dividend.coefficient(axis.variable))
            if scale and atom.divisor % scale == 0:
                factor = atom.divisor // scale
                if 1 < factor < axis.size and axis.size % factor == 0:
                    return number, factor
    return None


def _merge_axes(space: IterationSpace) -> IterationSpace:
    """Merge neighbouring axes that every index walks as one."""
    for number in reversed(range(len(space.axes) - 1)):
        outer, inner = space.axes[number : number + 2]
        if outer.reduced == inner.reduced and all(_walk_as_one(expr, outer, inner) for expr in space.exprs):
            merged = variable_atom(outer.variable.name + "m", 0, outer.size * inner.size - 1)
            values = {outer.variable: of_atom(merged) // inner.size, inner.variable: of_atom(merged) % inner.size}
            space = space.with_axes(number, number + 2, [replace(outer, variable=merged)], values)
    return space


def _walk_as_one(expr: Expr, outer: Axis, inner: Axis) -> bool:
    # The index of a runtime value is not checked here: its own loads are among the streams.
    sums = [expr, *(atom.dividend for atom in expr.atoms() if isinstance(atom, Division))]
    return all(e.coefficient(outer.variable) == e.coefficient(inner.variable) * inner.size for e in sums)
