"""Column reductions. Neighbouring threads fold neighbouring columns, so their loads coalesce.

The threads that share a column then lie in different subgroups, and meet in workgroup memory.
"""

from __future__ import annotations

import math

from emitters.gpu.rows import runs_along_rows
from emitters.gpu.sweep import widest_vector
from emitters.gpu.target import gpu_of
from emitters.ir.accesses import op_cost
from emitters.ir.building import groups, loop, where
from emitters.ir.fusion import Stage
from emitters.ir.reductions import fold_length, folds
from emitters.ir.schedule import Carry, Compute, Role, Schedule
from emitters.ir.statement import statement_of
from emitters.ir.target import Config
from emitters.values.monoid import Monoid
from indexing.expr import variable
from indexing.reads import delinearize, range_sizes

_SLOTS = 32  # vectors of columns in a group
# Estimates: one thread is enough for a shorter column, and more results than this fill a device unaided.
_LEAST_LENGTH = 32
_MOST_RESULTS = 1 << 19


def plan_columns(stage: Stage, config: Config) -> Schedule | None:
    hero, statement, gpu = stage.hero, statement_of(stage), gpu_of(config)
    if (team := gpu.threads // _SLOTS) < 2:
        return None
    if not folds(hero) or fold_length(hero) < _LEAST_LENGTH or not _SLOTS <= hero.shape.size <= _MOST_RESULTS:
        return None
    monoids = [Monoid.of(each) for each in stage.heroes]
    if not all(monoid.regroups for monoid in monoids) or runs_along_rows(stage):
        return None
    dtypes = [dtype for monoid in monoids for dtype in monoid.dtypes]
    lanes = widest_vector(dtypes, sum(map(op_cost, stage.instructions)), config)
    lanes = math.gcd(lanes, next(n for n in reversed(hero.dims) if n > 1))
    while hero.shape.size < lanes * _SLOTS:
        lanes //= 2
    if gpu.threads * lanes * sum(dtype.bytes for dtype in dtypes) > gpu.workgroup_bytes // 2:
        return None
    vectors, length = hero.shape.size // lanes, fold_length(hero)
    sizes = {"group": -(-vectors // _SLOTS), "slot": _SLOTS, "vector": vectors, "element": lanes}
    sizes |= {"member": team, "step": -(-length // team), "position": length}
    group, slot, vector, within, member, step, position = (variable(name, 0, n - 1) for name, n in sizes.items())
    point = delinearize(vector * lanes + within, hero.dims)
    down = where(position, step * team + member, Compute(statement, point, delinearize(position, range_sizes(hero))))
    fold = Carry(loop(Role.THREAD, member, *loop(Role.REDUCE, step, *down), stride=_SLOTS), Compute(statement, point))
    columns = where(vector, group * _SLOTS + slot, *loop(Role.LANE, within, fold))
    return groups([group], *loop(Role.THREAD, slot, *columns))
