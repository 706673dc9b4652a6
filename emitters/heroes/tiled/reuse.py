"""Whether a stage reads its operands in a way that tiles help."""

from __future__ import annotations

from collections.abc import Callable

from emitters.ir.accesses import stride_along
from emitters.ir.fusion import Stage
from emitters.ir.hero import is_wide_concatenate, stage_hero
from emitters.ir.statement import stage_loads
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Expr
from indexing.reads import identity_index, offset_in

_STENCIL_POINTS = 3


def reuse_in(stage: Stage, shape_of: Callable[[Instruction], Shape]) -> str | None:
    hero, result = stage_hero(stage), shape_of(stage.results[0])
    if is_wide_concatenate(hero):
        return None
    if any(op.kind == "reduction" for op in stage.instructions):
        return "a reduction"
    relaid = any(shape_of(value).layout for value in (*stage.inputs, *stage.results))
    if not relaid and not any(op.opcode in ("transpose", "broadcast", "slice", "pad") for op in stage.instructions):
        return None
    point = identity_index(result.dims)
    along = [point[d] for d in result.minor_to_major if result.dims[d] > 1]
    shifts: dict[tuple[Instruction, Expr], set[int]] = {}
    for array, index in stage_loads(stage):
        offset = offset_in(shape_of(array), index)
        if along and stride_along(offset, along[0]) > 1 and any(stride_along(offset, v) == 1 for v in along[1:]):
            return "a transpose"
        if array.shape.size >= result.size and hero.opcode != "concatenate":
            shifts.setdefault((array, offset - offset.offset), set()).add(offset.offset)
    return "a stencil" if any(len(points) >= _STENCIL_POINTS for points in shifts.values()) else None
