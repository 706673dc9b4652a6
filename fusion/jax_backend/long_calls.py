"""Sending long calls to XLA's own thread, so that Python runs ahead of them and Ctrl-C need not wait.

XLA runs an executable on the calling thread if it counts under 1,000 flops in it, and it counts none in a custom call.
That saves short calls two switches of thread, so only a long one is given flops to count.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from fusion.jax_backend import stablehlo
from hlo import ops
from hlo.ir import Computation, Instruction

# Estimates, in multiply-adds of a matrix product. The limit is some tens of milliseconds, which hides the switches.
_LONG_WORK = 4e9
_WORK_PER_ELEMENT = 16
# So a loop with no constant bound is long once one trip alone takes about as long as the switches.
_UNKNOWN_TRIPS = 1000

_COUNTED_FLOPS = 2048


def is_long(computation: Computation) -> bool:
    work: dict[Computation, float] = {}
    pending = [computation]
    while pending:
        instructions = pending[-1].instructions
        callees = [inner for op in instructions if op.kind == "control" for inner in op.computations()]
        if missing := [inner for inner in callees if inner not in work]:
            pending += dict.fromkeys(missing)
        else:
            work[pending.pop()] = sum(_work(op, work) for op in instructions)
    return work[computation] >= _LONG_WORK


def _work(op: Instruction, of_callees: dict[Computation, float]) -> float:
    if op.kind == "control":
        inside = max((of_callees[inner] for inner in op.computations()), default=0)
        return inside * _trips(op["condition"]) if op.opcode == "while" else inside
    if op.opcode == "dot":
        return op.shape.size * math.prod(op.operands[0].dims[d] for d in op["lhs_contracting"])
    if op.opcode == "convolution":
        return op.shape.size * op.operands[1].shape.size / max(1, op.operands[1].dims[op["rhs_dims"][0]])
    if op.kind in ("source", "movement"):
        return 0
    return _WORK_PER_ELEMENT * op.operands[-1 if op.opcode == "scatter" else 0].shape.size


def _trips(condition: Computation) -> float:
    """Right for the loops of `scan` and `fori_loop`, which count from zero up to a constant."""
    (test,) = condition.roots
    counts = test.opcode == "compare" and test["direction"] == "LT" and test.operands[1].dtype.is_integer
    limit = ops.splat_value(test.operands[1]) if counts else None
    return _UNKNOWN_TRIPS if limit is None else max(0, int(limit))


def add_flops_to_count(main: Any, key: int) -> None:
    """Add a branch that is never taken. An all-reduce has flops but, unlike arithmetic, no code for XLA to compile."""
    f32, scalar = ir.F32Type.get(), ir.RankedTensorType.get([], ir.F32Type.get())
    array, flag = ir.RankedTensorType.get([_COUNTED_FLOPS], f32), ir.DenseElementsAttr.get(np.array(False))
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
