"""Row reductions, and chains of stages around them such as softmax and layer normalisation.

A team of threads takes a row through every stage. After a reduction each member has the result, and what a stage
hands on along the row stays in the private memory of the thread that computed it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from emitters.gpu.sweep import widest_vector
from emitters.gpu.target import gpu_of
from emitters.ir.accesses import op_cost, stride_along
from emitters.ir.building import groups, loop, where
from emitters.ir.fusion import Stage
from emitters.ir.plan import Refusal
from emitters.ir.reductions import fold_length, folds
from emitters.ir.schedule import Allocate, Carry, Compute, Role, Schedule, Storage
from emitters.ir.statement import stage_loads, statement_of
from emitters.ir.target import Config
from emitters.ir.tile_axes import TileAxis, extent
from emitters.values.monoid import Monoid
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Expr, Index, variable
from indexing.reads import delinearize, identity_index, linearize, offset_in, range_sizes
from indexing.rounding import power_of_two_above

# Estimates.
_STEPS = 4  # vectors for each thread: enough loads in flight, and as many as are unrolled by choice
_MOST_PRIVATE_STEPS = 8
_MOST_PRIVATE_BYTES = 256
_LEAST_STRIDED_LENGTH = 64  # a team shares a fold that strides through memory only if it is this long,
_MOST_STRIDED_ROWS = 1024  # and the results are too few to fill the device


def runs_along_rows(stage: Stage) -> bool:
    """Whether the largest array that a reduction reads is denser along the reduced range than along the results."""
    loads = stage_loads(stage)
    if not loads:
        return True
    array, index = max(loads, key=lambda load: load[0].shape.size)

    def stride(point: Index) -> float:
        last = next((expr for expr in reversed(point) if expr.terms), None)
        return (last and stride_along(offset_in(array.shape, index), last)) or math.inf

    along_range = stride(identity_index(range_sizes(stage.hero), "r"))
    return along_range < stride(identity_index(stage.hero.dims))


def plan_rows(stages: Sequence[Stage], axes: Sequence[TileAxis], config: Config) -> Schedule | Refusal:
    """A group has `slots` teams of `team` threads. At each step a thread takes `lanes` of its row's elements."""
    reducing = [stage for stage in stages if folds(stage.hero)]
    if not reducing or not all(stage.hero.shape.size for stage in stages):
        return Refusal("it has no long reduction")
    rows, length = math.prod(map(extent, axes)), fold_length(reducing[0].hero)
    for stage in stages:
        if refusal := _misfit(stage, rows, length):
            return refusal
    private = _handed_on(stages, axes, rows)
    if isinstance(private, Refusal):
        return private

    arrays = [value for stage in stages for value in (*stage.inputs, *stage.results) if value.shape.size >= length]
    cost = sum(op_cost(op) for stage in stages for op in stage.instructions)
    lanes = widest_vector([array.dtype for array in arrays] or [reducing[0].hero.dtype], cost, config)
    lanes = math.gcd(lanes, next(n for n in reversed(range_sizes(reducing[0].hero)) if n > 1))
    vectors, width, most = length // lanes, gpu_of(config).subgroup, gpu_of(config).threads
    team = max(min(power_of_two_above(vectors), width), min(power_of_two_above(vectors // _STEPS), most))
    slots, steps = min(most // team, max(power_of_two_above(rows), width // team)), -(-vectors // team)
    kept = steps * lanes * sum(max(4, value.dtype.bytes) for value in private)
    if private and (steps > _MOST_PRIVATE_STEPS or kept > _MOST_PRIVATE_BYTES):
        return Refusal(f"rows of {length} do not fit in the registers of a team")

    sizes = {"group": -(-rows // slots), "slot": slots, "row": rows}
    sizes |= {"member": team, "step": steps, "vector": vectors, "element": lanes}
    group, slot, row, member, step, vector, within = (variable(name, 0, n - 1) for name, n in sizes.items())
    column, unrolled = vector * lanes + within, bool(private) or steps <= _STEPS

    def along_row(leaf: Compute, role: Role) -> Schedule:
        body = where(vector, step * team + member, *loop(Role.LANE, within, leaf))
        return loop(Role.THREAD, member, *loop(Role.UNROLL if unrolled else role, step, *body))

    body: Schedule = ()
    for stage in stages:
        statement, once = statement_of(stage), _index(stage, axes, row, ZERO)
        if stage.hero.shape.size > rows:
            body += along_row(Compute(statement, _index(stage, axes, row, column)), Role.SERIAL)
        elif folds(stage.hero):
            folding = along_row(Compute(statement, once, delinearize(column, range_sizes(stage.hero))), Role.REDUCE)
            body += (Carry(folding, Compute(statement, once)),)
        else:
            body += (Compute(statement, once),)
    for value in reversed([r for stage in stages for r in stage.results if any(r in each.stored for each in stages)]):
        dims, place = ((steps, lanes), (step, within)) if value in private else ((1,), (ZERO,))
        body = (Allocate(value, Storage.REGISTERS, Shape(value.dtype, dims), body, slot=place),)
    return groups([group], *loop(Role.THREAD, slot, *where(row, group * slots + slot, *body), stride=team))


def _index(stage: Stage, axes: Sequence[TileAxis], row: Expr, column: Expr) -> Index:
    dims, along = stage.hero.dims, _along_row(stage, axes)
    found = dict(zip(along, delinearize(column, [dims[d] for d in along]), strict=True))
    found.update(zip((axis[stage] for axis in axes), delinearize(row, [*map(extent, axes)]), strict=True))
    return tuple(found[d] for d in range(len(dims)))


def _misfit(stage: Stage, rows: int, length: int) -> Refusal | None:
    hero = stage.hero
    if not folds(hero):
        fits = hero.shape.size in (rows, rows * length)
        return None if fits else Refusal(f"{hero.name} has neither one element for each row, nor a whole row")
    if not all(Monoid.of(each).regroups for each in stage.heroes):
        return Refusal(f"{hero.name} must fold its elements in order")
    if hero.shape.size != rows or fold_length(hero) != length:
        return Refusal(f"{hero.name} does not reduce the same rows as the other stages")
    along = hero.opcode in ("reduce", "dot") and runs_along_rows(stage)  # windows overlap, and so are better apart
    if not along and (length < _LEAST_STRIDED_LENGTH or rows > _MOST_STRIDED_ROWS):
        return Refusal(f"{hero.name} does not reduce along memory")
    return None


def _along_row(stage: Stage, axes: Sequence[TileAxis]) -> list[int]:
    return [d for d in range(len(stage.hero.dims)) if all(axis[stage] != d for axis in axes)]


def _handed_on(stages: Sequence[Stage], axes: Sequence[TileAxis], rows: int) -> tuple[Instruction, ...] | Refusal:
    """The row-long results that later stages read, if each thread reads only what it has itself computed."""

    def column(stage: Stage, index: Index) -> Expr:
        along = _along_row(stage, axes)
        return linearize([index[d] for d in along], [stage.hero.dims[d] for d in along])

    makers = {result: stage for stage in stages for result in stage.results if result.shape.size > rows}
    found = []
    for stage in stages:
        sizes = range_sizes(stage.hero)
        own = column(stage, identity_index(stage.hero.dims))
        own = linearize(identity_index(sizes, "r"), sizes) if folds(stage.hero) else own
        for array, index in stage_loads(stage):
            if array in makers:
                if own.is_constant or column(makers[array], index) is not own:
                    return Refusal(f"{stage.hero.name} reads elements of {array.name} that other threads compute")
                found.append(array)
    return tuple(dict.fromkeys(found))
