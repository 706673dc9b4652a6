"""Short ways to build schedules. A counter with one value is a constant, and gets no loop."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.ir.schedule import Allocate, Barrier, Loop, Node, Role, Schedule, Storage, Where
from hlo.dtypes import DType
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Constraint, Expr, Variable, variable, variable_atom


def counter(name: str, count: int) -> Expr:
    """A variable for a loop of `count` steps from zero."""
    return variable(name, 0, count - 1)


def loop(role: Role, counter: Expr, *body: Node, stride: int = 1) -> Schedule:
    if not isinstance(own := counter.atom, Variable):
        return body
    return (Loop(own, role, own.high + 1, body, stride=stride),)


def loops(role: Role, counters: Sequence[Expr], *body: Node) -> Schedule:
    """A loop for each counter, the first outermost."""
    for counter in reversed(counters):
        body = loop(role, counter, *body)
    return body


def groups(counters: Sequence[Expr], *body: Node) -> Schedule:
    """One fork or launch, even if it has only one group."""
    if all(counter.is_constant for counter in counters):
        return (Loop(variable_atom("group", 0, 0), Role.GROUP, 1, body),)
    return loops(Role.GROUP, counters, *body)


def share(counter: Expr, number: Expr, *body: Node) -> Schedule:
    """A serial loop over the values of `counter` that fall to `number`, when they are dealt out evenly in runs."""
    if not isinstance(own := counter.atom, Variable):
        return body
    start, stop = share_bounds(counter, number)
    return (Loop(own, Role.SERIAL, -(-(counter.high + 1) // (number.high + 1)), body, start, stop),)


def share_bounds(counter: Expr, number: Expr) -> tuple[Expr, Expr]:
    total, shares = counter.high + 1, number.high + 1
    return number * total // shares, (number + 1) * total // shares


def where(counter: Expr, position: Expr, *body: Node) -> Schedule:
    """The body with `counter` at `position`, if that is one of its values."""
    if counter.is_constant and position is counter:
        return body
    own = counter.atom if isinstance(counter.atom, Variable) else variable_atom("only", counter.low, counter.low)
    return (Where(own, position, range(counter.low, counter.high + 1), body),)


def workspace(name: str, dtype: DType, *dims: int) -> Instruction:
    """An array that is no value of the fusion."""
    return Instruction("parameter", Shape(dtype, dims), name=name)


def allocate(storage: Storage, arrays: Sequence[Instruction], *body: Node) -> Schedule:
    """Allocate each array whole, in row-major order, around the body."""
    for array in reversed(arrays):
        body = (Allocate(array, storage, Shape(array.dtype, array.dims), body),)
    return body


def in_turn(*phases: Schedule) -> Schedule:
    """The phases in order, with a barrier between each and the next."""
    return tuple(node for phase in phases if phase for node in (Barrier(), *phase))[1:]


def below(position: Expr, size: int) -> Constraint:
    return Constraint(position, 0, size - 1)
