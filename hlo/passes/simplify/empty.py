"""Ops with a zero-sized operand and a result that has elements. No emitter ever sees one."""

from __future__ import annotations

from hlo import ops
from hlo.ir import Instruction
from hlo.passes.simplify.graph import Outcome, RuleTable, ValueGraph


def _drop_empty_operands(op: Instruction, _: ValueGraph) -> Outcome:
    if not any(0 in operand.dims for operand in op.operands):
        return None
    count = len(op.shapes)
    match op.opcode:
        case "concatenate":
            return ops.concatenate([part for part in op.operands if 0 not in part.dims], op["dimension"])
        case "pad" | "reduce" | "reduce_window":
            return [ops.broadcast(fill, op.dims, ()) for fill in op.operands[count:]]
        case "dynamic_update_slice":
            return op.operands[0]
        case "scatter":
            return op.operands[:count] if 0 in op.operands[-1].dims else _scatter_at_origin(op)
        case "convolution" if op.dtype.is_float and 0 not in op.operands[1].dims:
            return _convolution_of_padding(op)
        case "gather" if 0 not in op.operands[0].dims:
            return _gather_at_origin(op)
    return [ops.full(shape, 0) for shape in op.shapes]


def _convolution_of_padding(op: Instruction) -> Instruction:
    """Zero, or NaN for a feature with a weight that is not finite."""
    weights = ops.convert(op.operands[1], op.dtype)
    products = ops.elementwise("multiply", weights, ops.full(weights.shape, 0))
    (sums,) = ops.reduce([products], [ops.constant(0, op.dtype)], op["rhs_dims"][1:], ops.reducer("add", op.dtype))
    return ops.broadcast(sums, op.dims, op["out_dims"][1:2])


def _zero_indices(indices: Instruction, vector_dim: int) -> Instruction:
    """Index vectors without components address the origin, as does one zero into a new unit dimension."""
    return ops.full(indices.shape.with_dims(1 if d == vector_dim else n for d, n in enumerate(indices.dims)), 0)


def _shifted(dimensions: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(d + 1 for d in dimensions)


def _gather_at_origin(op: Instruction) -> Instruction:
    operand, indices = op.operands
    return op.replace(
        [ops.reshape(operand, (1, *operand.dims)), _zero_indices(indices, op["index_vector_dim"])],
        collapsed_slice_dims=(0, *_shifted(op["collapsed_slice_dims"])),
        operand_batching_dims=_shifted(op["operand_batching_dims"]),
        start_index_map=(0,),
        slice_sizes=(1, *op["slice_sizes"]),
    )


def _scatter_at_origin(op: Instruction) -> list[Instruction]:
    count = len(op.shapes)
    inputs = [ops.reshape(operand, (1, *op.dims)) for operand in op.operands[:count]]
    scatter = op.replace(
        [*inputs, _zero_indices(op.operands[count], op["index_vector_dim"]), *op.operands[count + 1 :]],
        [shape.with_dims((1, *op.dims)) for shape in op.shapes],
        inserted_window_dims=(0, *_shifted(op["inserted_window_dims"])),
        input_batching_dims=_shifted(op["input_batching_dims"]),
        scatter_dims_to_operand_dims=(0,),
    )
    return [ops.reshape(result, op.dims) for result in ops.results(scatter)]


RULES: RuleTable = [("concatenate pad dynamic_update_slice gather scatter reduction fft", _drop_empty_operands)]
