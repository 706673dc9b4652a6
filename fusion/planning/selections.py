"""Rewrites for selections: a sort of which few ranks are read, and the top k of long rows in two levels, for threads.

The results are exact, so a split may follow the count of threads.
"""

from __future__ import annotations

import math

from emitters.ir.target import Config
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite, substituted
from hlo.shape import Shape

# Each part sorts its candidates a few times, however short it is. Estimates for when that is lost in its scan.
_LEAST_PART, _PART_FOR_EACH_KEPT = 1 << 16, 1024


def form_ranks(computation: Computation) -> Computation:
    """A sort that only slices read, as for a median, gives just the ranks that they span."""
    new: dict[Instruction, Instruction] = {}
    for op in computation.instructions:
        if op.opcode != "sort" or not op.shapes[0].size:
            continue
        values, axis = [op] if len(op.shapes) == 1 else computation.users[op], op["dimension"]
        readers = [reader for value in values for reader in computation.users[value]]
        if any(value in computation.roots for value in values) or {reader.opcode for reader in readers} != {"slice"}:
            continue
        from emitters.heroes.sort.keys import keys_of

        first, stop = min(x["starts"][axis] for x in readers), max(x["limits"][axis] for x in readers)
        if not 0 < stop - first < op.dims[axis] or not keys_of(op):
            continue
        shapes = [shape.with_dims((*op.dims[:axis], stop - first, *op.dims[axis + 1 :])) for shape in op.shapes]
        ranks = ops.results(
            Instruction("ranks", shapes, op.operands, {**op.attributes, "first": first}, op.name, op.source)
        )
        for reader in readers:
            bounds = {
                name: tuple(at - first * (d == axis) for d, at in enumerate(reader[name]))
                for name in ("starts", "limits")
            }
            new[reader] = reader.replace([ranks[reader.operands[0].attributes.get("index", 0)]], **bounds)
    return substituted(computation, new) if new else computation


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
