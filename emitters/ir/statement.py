"""What is computed and stored at each point of an iteration space, before any loop is chosen."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

from emitters.ir.accesses import Accesses, trace
from emitters.ir.fusion import Stage, producer
from emitters.ir.reductions import folds
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Atom, Expr, Index, RuntimeValue, Variable
from indexing.reads import identity_index, range_sizes

SINGLE_VECTOR = 32  # a statement of at most this many points is one vector, with no loop


@frozen
class Write:
    """Compute `value` at `index`, and store it in each of `targets` at `at`.

    If `ranges` is not None, `value` is a reduction that loops step through. A reduction with several results has its
    live `get_tuple_element`s as targets.
    """

    value: Instruction
    index: Index
    targets: tuple[Instruction, ...]
    at: Index
    ranges: Index | None = None

    @property
    def evaluations(self) -> list[tuple[Instruction, Index, Index | None]]:
        """What a point evaluates, as `trace` takes it: the value, and the dynamic starts that say where it goes."""
        starts = (atom for expr in self.at for atom in expr.atoms() if isinstance(atom, RuntimeValue))
        return [(self.value, self.index, self.ranges), *((start.source, start.index, None) for start in starts)]


@frozen(eq=False)
class Statement:
    """`writes`, in terms of `identity_index(dims)`. At each point all their loads come before all their stores.

    Values in `stored` are loaded, and all others are computed.
    """

    dims: tuple[int, ...]
    writes: tuple[Write, ...]
    stored: Container[Instruction]

    @staticmethod
    def storing(value: Instruction, target: Instruction, stored: Container[Instruction]) -> Statement:
        """All of `value`, into the buffer of `target`."""
        index = identity_index(value.dims)
        ranges = identity_index(range_sizes(value), "r") if value not in stored and folds(value) else None
        return Statement(value.dims, (Write(value, index, (target,), index, ranges),), stored)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def ranges(self) -> Index | None:
        """The variables that its reductions share, if it has any."""
        return self.writes[0].ranges

    @cached_property
    def targets(self) -> tuple[Instruction, ...]:
        return tuple(dict.fromkeys(target for write in self.writes for target in write.targets))

    @cached_property
    def accesses(self) -> Accesses:
        return trace([each for write in self.writes for each in write.evaluations], self.stored)

    def variables_at(self, point: Sequence[Expr], ranges: Sequence[Expr] = ()) -> dict[Variable, Expr]:
        """The substitution that takes its own variables to `point` and `ranges`."""
        pairs = zip(self.variables, (*point, *ranges), strict=False)
        return {own: expr for own, expr in pairs if isinstance(own, Variable)}

    @cached_property
    def variables(self) -> tuple[Atom | None, ...]:
        """Of each dimension and then each range. One of size 1 has none."""
        return tuple(own.atom for own in (*identity_index(self.dims), *(self.ranges or ())))


_statements: WeakKeyDictionary[Stage, Statement] = WeakKeyDictionary()


def statement_of(stage: Stage) -> Statement:
    """All of a stage's results. It is kept, so that the planner and every emitter share one trace of it."""
    if stage not in _statements:
        dims = stage.hero.dims
        _statements[stage] = Statement(dims, stage_writes(stage, identity_index(dims)), stage.stored)
    return _statements[stage]


def stage_writes(stage: Stage, index: Index) -> tuple[Write, ...]:
    """What the stage stores at `index`."""
    if not folds(stage.hero):
        return tuple(Write(result, index, (result,), index) for result in stage.results)
    ranges = identity_index(range_sizes(stage.hero), "r")
    return tuple(
        Write(hero, index, tuple(result for result in stage.results if producer(result) is hero), index, ranges)
        for hero in stage.heroes
    )


def stage_loads(stage: Stage) -> list[tuple[Instruction, Index]]:
    """Each input with each index that it is read at, in terms of the results' `identity_index`."""
    return list(statement_of(stage).accesses.loads)
