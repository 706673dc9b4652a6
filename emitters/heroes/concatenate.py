"""The concatenate emitter: iterate over the largest operand, and write every operand's part from the same index."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

from emitters.heroes.loop import needs_own_emitter
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.hero import find_hero, is_wide_concatenate
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.statement import Statement, stage_writes, statement_of
from hlo.ir import Instruction
from indexing.reads import identity_index

_MOST_SHARING = 16  # parts that one loop body writes; more streams than this defeat the prefetchers
_LONG_RUN_BYTES = 512  # a second pass over the result pays only if it writes runs at least this long


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    hero = find_hero(fusion)
    if hero.opcode != "concatenate":
        return Refusal(f"the hero {hero.name} is not a concatenate")
    if len(fusion.stages) > 1:
        return Refusal("the fusion has several stages")
    if refusal := needs_own_emitter(fusion):
        return refusal
    (stage,), wide = fusion.stages, is_wide_concatenate(hero)
    sizes = [operand.dims[hero["dimension"]] for operand in hero.operands]
    if not wide and (passes := _shared_passes(hero, sizes)):
        statements, how = [_pass(stage, hero, *each) for each in passes], "they share their loops"
    elif not wide and backend.cuts_loops:
        statements, how = [statement_of(stage)], "one loop is cut where they meet"
    else:
        starts = zip(sizes, accumulate(sizes, initial=0), strict=False)
        statements, how = [_pass(stage, hero, size, [start]) for size, start in starts], "each has its own loops"
    return KernelPlan(fusion, hero, backend.sweep(fusion, statements), f"{hero.name} joins {len(sizes)} arrays: {how}")


def _shared_passes(hero: Instruction, sizes: list[int]) -> list[tuple[int, list[int]]]:
    """Loops along the axis as (extent, where each part that it writes starts). No element tests its operand."""
    unit = math.gcd(*sizes)
    if sum(sizes) // unit <= _MOST_SHARING:  # unroll the whole axis in units of the gcd
        return [(unit, list(range(0, sum(sizes), unit)))]
    # Run along the largest operand, and start a new loop where a smaller one ends.
    ends, behind = list(pairwise([0, *sorted(set(sizes))])), math.prod(hero.dims[hero["dimension"] + 1 :])
    shortest = min(stop - start for start, stop in ends) * behind * hero.dtype.bytes
    if len(sizes) * len(ends) > _MOST_SHARING or shortest < _LONG_RUN_BYTES:
        return []
    parts = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return [(stop - start, [offset + start for offset, size in parts if size >= stop]) for start, stop in ends]


def _pass(stage: Stage, hero: Instruction, extent: int, starts: list[int]) -> Statement:
    """The epilogue needs no special care: each write asks for the result where only one operand can supply it."""
    axis = hero["dimension"]
    dims = (*hero.dims[:axis], extent, *hero.dims[axis + 1 :])
    indices = (tuple(e + start * (d == axis) for d, e in enumerate(identity_index(dims))) for start in starts)
    return Statement(dims, tuple(write for index in indices for write in stage_writes(stage, index)), stage.stored)


EMITTER = Emitter("concatenate", plan)
