"""Sending calls to XLA's own thread, so that Python runs ahead of them and Ctrl-C need not wait.

XLA runs an executable on the calling thread if it counts under 1,000 flops in it, and it counts none in a custom call.
That saves two switches of thread, so a call that is provably short is left so. Any other is given flops to count.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from fusion.jax_backend import stablehlo
from hlo.ir import Computation, Instruction
from hlo.opcodes import OPCODES
from hlo.passes.simplify.induction import constant_trips

# From here on the two switches of thread, some 20 us, are lost in the noise of a call.
SHORT_NANOSECONDS = 500_000

# Estimates for two cores with AVX-512, in nanoseconds.
_PER_OP = 1
_PER_VECTOR_OP = 0.008  # for each element, and each unit of `Opcode.cost`
_PER_MULTIPLY_ADD = 0.005
_PER_SCALAR_STEP = 0.5  # of a sort, a scatter or a library's solver
_PER_BYTE = 0.02  # read from an argument or written to a result

COUNTED_FLOPS = 2048


def nanoseconds(entry: Computation, donated: Collection[int]) -> float:
    """An estimate of the longest that a call can take, which is infinite if a loop has no known trip count."""
    times: dict[Computation, float] = {}
    pending = [entry]
    while pending:
        instructions = pending[-1].instructions
        if missing := [inner for op in instructions for inner in op.computations() if inner not in times]:
            pending += dict.fromkeys(missing)
        else:
            times[pending.pop()] = sum(_time(op, times) for op in instructions)
    written = sum(root.shape.bytes for number, root in enumerate(entry.roots) if number not in donated)
    return times[entry] + _PER_BYTE * written


def _time(op: Instruction, of_callees: dict[Computation, float]) -> float:
    inside = [of_callees[inner] for inner in op.computations()]
    if op.opcode == "while":
        trips = constant_trips(op)
        return math.inf if trips is None else (trips + 1) * (_PER_OP + sum(inside))
    if math.inf in inside or (op.kind == "control" and op.opcode != "custom_call"):
        return max(inside, default=0)
    return 0 if op.kind == "source" else _PER_OP + _own_time(op)


def _own_time(op: Instruction) -> float:
    size = max((shape.size for shape in (*op.shapes, *(operand.shape for operand in op.operands))), default=0)
    if op.opcode in ("dynamic_slice", "slice", "gather"):  # they read no more than they give
        return op.shape.size * (_PER_SCALAR_STEP if op.opcode == "gather" else _PER_VECTOR_OP)
    if op.opcode == "dynamic_update_slice":
        return op.operands[1].shape.bytes * _PER_BYTE
    if op.opcode == "scatter":
        return op.operands[-1].shape.size * _PER_SCALAR_STEP
    read = _PER_BYTE * sum(operand.shape.bytes for operand in op.operands if operand.kind == "source")
    if op.opcode == "dot":
        return read + _PER_MULTIPLY_ADD * op.shape.size * math.prod(
            op.operands[0].dims[d] for d in op["lhs_contracting"]
        )
    if op.opcode == "convolution":
        weights = op.operands[1]
        return read + _PER_MULTIPLY_ADD * op.shape.size * weights.shape.size / max(1, weights.dims[op["rhs_dims"][0]])
    if op.opcode in ("reduce_window", "select_and_scatter"):
        return read + _PER_VECTOR_OP * size * math.prod(op["window_dimensions"])
    if op.opcode in ("sort", "fft", "top_k"):
        return _PER_SCALAR_STEP * size * math.log2(size + 1)
    if op.opcode in ("custom_call", "cholesky", "potrf", "getrf", "triangular_solve"):  # cubic in a matrix's order
        return _PER_SCALAR_STEP * size * min((d for each in op.operands for d in each.dims[-2:]), default=1)
    if op.opcode == "csr_dot":
        return _PER_SCALAR_STEP * op.operands[0].shape.size * op.dims[1]
    if op.opcode in ("syevj", "gesvj", "geqrf", "orgqr"):
        return _PER_SCALAR_STEP * size * op.operands[0].dims[1]
    if op.opcode == "cumulative":
        return _PER_SCALAR_STEP * size
    return read + _PER_VECTOR_OP * size * max(OPCODES[op.opcode].cost, op.kind == "reduction")


def add_flops_to_count(main: Any, key: int) -> None:
    """Add a branch that is never taken. An all-reduce has flops but, unlike arithmetic, no code for XLA to compile."""
    f32, scalar = ir.F32Type.get(), ir.RankedTensorType.get([], ir.F32Type.get())
    array, flag = ir.RankedTensorType.get([COUNTED_FLOPS], f32), ir.DenseElementsAttr.get(np.array(False))
    create = ir.Operation.create
    with ir.InsertionPoint(stablehlo.terminator(stablehlo.body_of(main))):
        never = create("stablehlo.constant", [flag.type], attributes={"value": flag}).result
        opaque = create("stablehlo.optimization_barrier", [never.type], [never]).result
        branch = create("stablehlo.if", [], [opaque], regions=2)
    untaken, taken = (ir.InsertionPoint(region.blocks.append()) for region in branch.regions)
    source = stablehlo.create_call([], [array], untaken)
    groups = {"replica_groups": ir.DenseIntElementsAttr.get(np.zeros((1, 1), np.int64))}
    total = create("stablehlo.all_reduce", [array], [source.result], groups, regions=1, ip=untaken)
    reducer = total.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(reducer):
        create("stablehlo.return", [], [create("stablehlo.add", [scalar], list(reducer.arguments)).result])
    for call in (source, stablehlo.create_call([total.result], [], untaken)):  # these keep it from being dead code
        stablehlo.bind_call(call, key, True, {})
    for at in (untaken, taken):
        create("stablehlo.return", ip=at)
