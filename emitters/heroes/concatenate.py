"""The concatenate emitter: iterate over the largest operand, and write every operand's part from the same index."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from emitters.cpu.nest import Nest, Write, emit_nest, plan_nest
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero, is_wide_concatenate
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config, Variant
from emitters.stages import foreign_op, plan_stage
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Variable, variable
from indexing.reads import identity_index
from indexing.work import WorkDimensions

_MOST_SHARING = 16  # parts that one loop body writes; more streams than this defeat the prefetchers
_LONG_RUN_BYTES = 512  # a second pass over the result pays only if it writes runs at least this long
_BAND_BYTES = 128 << 10  # of the result: it stays in the L2 cache while each operand adds its columns
_ENOUGH_PARTS = 8


class _Band(NamedTuple):
    dimension: int
    rows: int
    number: Expr


@dataclass(frozen=True)
class InTurn:
    """Very many operands, each with a nest of its own, in `parts` that are functions.

    A work group takes the rows numbered `band` through all the parts, or with no band takes one part.
    """

    parts: tuple[tuple[Nest, ...], ...]
    band: Expr | None

    def bound(self, group: Expr) -> dict[Variable, Expr]:
        return dict.fromkeys(self.band.variables, group) if self.band else {}


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    hero = find_hero(fusion)
    if hero.opcode != "concatenate":
        return Refusal(f"the hero {hero.name} is not a concatenate")
    if len(fusion.stages) > 1:
        return Refusal("the fusion has several stages")
    if refusal := foreign_op(fusion):
        return refusal
    if is_wide_concatenate(hero):
        return _plan_in_turn(fusion, hero, config)
    nests = tuple(_nest(fusion, hero, extent, starts, config) for extent, starts in _passes(hero))
    # Otherwise the operands lie end to end in one loop, which is cut where they meet.
    nests = nests or (plan_stage(fusion.stages[0], fusion.stored_shape, config, tiles=False),)
    return KernelPlan(fusion, hero, nests[0].work, nests)


def emit(plan: KernelPlan, kernel: KernelBuilder) -> None:
    if isinstance(plan.schedule, InTurn):
        _emit_in_turn(plan, plan.schedule, kernel)
        return
    for nest in plan.schedule:
        emit_nest(kernel, nest, kernel.outputs)


def _passes(hero: Instruction) -> list[tuple[int, list[int]]]:
    """Loops along the axis as (extent, where each part that it writes starts). No element tests its operand."""
    axis = hero["dimension"]
    sizes = [operand.dims[axis] for operand in hero.operands]
    unit = math.gcd(*sizes)
    if sum(sizes) // unit <= _MOST_SHARING:  # unroll the whole axis in units of the gcd
        return [(unit, list(range(0, sum(sizes), unit)))]
    # Run along the largest operand, and start a new loop where a smaller one ends.
    ends = list(pairwise([0, *sorted(set(sizes))]))
    shortest = min(stop - start for start, stop in ends) * math.prod(hero.dims[axis + 1 :]) * hero.dtype.bytes
    if len(sizes) * len(ends) > _MOST_SHARING or shortest < _LONG_RUN_BYTES:
        return []
    parts = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return [(stop - start, [offset + start for offset, size in parts if size >= stop]) for start, stop in ends]


def _nest(
    fusion: Fusion, hero: Instruction, extent: int, starts: list[int], config: Config, band: _Band | None = None
) -> Nest:
    """The epilogue needs no special care: each write asks for the result where only one operand can supply it."""
    axis, (stage,) = hero["dimension"], fusion.stages
    dims, origin = list(hero.dims), [ZERO] * hero.shape.rank
    dims[axis] = extent
    if band:
        dims[band.dimension], origin[band.dimension] = band.rows, band.number * band.rows
    point = identity_index(dims)
    indices = [tuple(e + origin[d] + start * (d == axis) for d, e in enumerate(point)) for start in starts]
    writes = [Write(result, index, (result,), index) for index in indices for result in stage.results]
    order = reversed(fusion.stored_shape(stage.results[0]).minor_to_major)
    return plan_nest([point[d] for d in order], (), writes, stage.stored, fusion.stored_shape, config)


def _plan_in_turn(fusion: Fusion, hero: Instruction, config: Config) -> KernelPlan:
    axis, band, count = hero["dimension"], None, 1
    outer = next((d for d in range(axis) if hero.dims[d] > 1), None)
    if outer is not None and hero.shape.bytes > _BAND_BYTES:
        most = max(1, hero.dims[outer] * _BAND_BYTES // hero.shape.bytes)
        rows = next(rows for rows in range(most, 0, -1) if hero.dims[outer] % rows == 0)
        count = hero.dims[outer] // rows
        band = _Band(outer, rows, variable("band", 0, count - 1))
    serial = replace(config, variant=min(config.variant, Variant.VECTOR))
    sizes = [operand.dims[axis] for operand in hero.operands]
    starts = accumulate(sizes, initial=0)
    nests = [_nest(fusion, hero, size, [start], serial, band) for size, start in zip(sizes, starts, strict=False)]
    step = min(_MOST_SHARING, -(-len(nests) // _ENOUGH_PARTS))
    parts = tuple(tuple(nests[first : first + step]) for first in range(0, len(nests), step))
    largest = max(nests, key=lambda nest: nest.cycles).work
    work = WorkDimensions(count if band else len(parts), largest.items, largest.tile)
    return KernelPlan(fusion, hero, work, InTurn(parts, band.number if band else None))


def _emit_in_turn(plan: KernelPlan, schedule: InTurn, kernel: KernelBuilder) -> None:
    cycles = sum(nest.cycles for part in schedule.parts for nest in part)
    banded = schedule.band is not None
    with kernel.work_groups(plan.work.groups, cycles if banded else cycles / len(schedule.parts), not banded) as group:
        for number, part in enumerate(schedule.parts):
            values = [(write.value, write.index, None) for nest in part for write in nest.writes]
            loads = trace(values, kernel.stored).loads
            inputs = list(dict.fromkeys(array for array, _ in loads if array in kernel.stored))
            turn = nullcontext() if banded else kernel.loop(group, group + 1, range(number, number + 1))
            with turn, kernel.subroutine(f"part{number}", inputs, group) as (inner, band):
                for nest in part:
                    emit_nest(inner, nest, inner.outputs, schedule.bound(band))


EMITTER = Emitter("concatenate", plan, emit)
