"""The top k of a few long rows in two levels, for threads. The result is exact, so the split may follow their count."""

from __future__ import annotations

import math

from emitters.ir.target import Config
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite
from hlo.shape import Shape

# Each part sorts its candidates a few times, however short it is. Estimates for when that is lost in its scan.
_LEAST_PART, _PART_FOR_EACH_KEPT = 1 << 16, 1024


def split_long_selections(computation: Computation, config: Config) -> Computation:
    def rule(op: Instruction) -> list[Instruction] | None:
        if op.opcode != "top_k" or not op.shape.size:
            return None
        *batch, length = op.operands[0].dims
        parts = min(-(-config.threads // math.prod(batch)), length // max(_LEAST_PART, _PART_FOR_EACH_KEPT * op["k"]))
        return _in_parts(op, parts) if parts > 1 else None

    is_wanted = config.threaded and any(op.opcode == "top_k" for op in computation.instructions)
    return rewrite(computation, rule) if is_wanted else computation


def _in_parts(op: Instruction, parts: int) -> list[Instruction]:
    """The best of each part, and what is left over, compete in order of position, so ties fall as they would."""
    (source,), k = op.operands, op["k"]
    (*batch, length), axis = source.dims, source.shape.rank - 1
    step, rest = divmod(length, parts)

    def best(values: Instruction) -> list[Instruction]:
        dims = (*values.dims[:-1], k)
        return ops.results(op.replace([values], [Shape(source.dtype, dims), Shape(S32, dims)]))

    def with_number(array: Instruction, opcode: str, number: int) -> Instruction:
        return ops.elementwise(opcode, array, ops.full(array.shape, number))

    values, within = best(ops.reshape(ops.slice_along(source, axis, 0, length - rest), (*batch, parts, step)))
    positions = ops.elementwise("add", within, with_number(ops.iota(within.shape, axis), "multiply", step))
    values, positions = (ops.reshape(each, (*batch, parts * k)) for each in (values, positions))
    if rest:
        values = ops.concatenate([values, ops.slice_along(source, axis, length - rest, length)], axis)
        last = with_number(ops.iota(Shape(S32, (*batch, rest)), axis), "add", length - rest)
        positions = ops.concatenate([positions, last], axis)
    winners, chosen = best(values)
    along = {
        "offset_dims": (),
        "collapsed_slice_dims": (axis,),
        "operand_batching_dims": tuple(range(axis)),
        "start_indices_batching_dims": tuple(range(axis)),
        "start_index_map": (axis,),
        "index_vector_dim": axis + 1,
        "slice_sizes": (1,) * (axis + 1),
    }
    return [winners, Instruction("gather", chosen.shape, [positions, chosen], along, op.name)]
