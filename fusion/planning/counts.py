"""The bytes that a kernel has to move and the arithmetic that it has to do, counted on its HLO."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from emitters.ir.plan import KernelPlan
from fusion.planning.kernels import SharedKernel
from fusion.planning.program import Call, Operation, Program, Switch, While
from fusion.runtime.artifact import Work
from hlo.dtypes import F32, F64, DType
from hlo.fourier import sides_of
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction
from hlo.opcodes import OPCODES
from indexing.reads import range_sizes

_FREE = ("copy", "convert", "bitcast_convert", "select", "compare", "is_finite")
_SELECTING = ("slice", "dynamic_slice", "gather")


@frozen
class Cost:
    """Each needed element counts once, however often it is loaded or recomputed. A transcendental is one flop."""

    read_bytes: int
    written_bytes: int
    flops: int
    transcendentals: int  # among the flops
    dtype: DType  # f32 or f64: whose peak bounds the flops

    @property
    def bytes(self) -> int:
        return self.read_bytes + self.written_bytes


def kernel_cost(plan: KernelPlan) -> Cost:
    fusion = plan.fusion
    needed: Counter[Instruction] = Counter()
    written = flops = transcendentals = 0
    in_place = {fusion.inputs[source] for source in plan.aliases.values()}
    updates = [op for op in fusion.instructions if op.opcode in ("dynamic_update_slice", "scatter")]
    partial = bool(updates) and plan.hero in updates and bool(in_place)
    for output in fusion.outputs:
        needed[output] = min(output.shape.size, _updated(plan.hero)) if partial else output.shape.size
        written += needed[output] * output.dtype.bytes
    for op in reversed(fusion.instructions):
        count = min(needed[op], op.shape.size)
        flops += _flops(op, count)
        transcendentals += _flops(op, count) if op.kind == "elementwise" and _is_transcendental(op) else 0
        for number, operand in enumerate(op.operands):
            overwritten = partial and op in updates and number < len(op.shapes)
            if overwritten:
                needed[operand] += count if op.opcode == "scatter" else 0
            elif op.kind == "elementwise" or (op.opcode in (*_SELECTING, "reshape", "transpose") and not number):
                needed[operand] += count
            else:
                needed[operand] += operand.shape.size
    read = sum(min(needed[value], value.shape.size) * value.dtype.bytes for value in fusion.inputs)
    return Cost(
        read, written, flops, transcendentals, F64 if any(op.dtype is F64 for op in fusion.instructions) else F32
    )


def program_work(program: Program, kernels: Sequence[SharedKernel]) -> Work:
    """A loop of unknown length counts once, and of several branches the one with the most flops counts."""
    costs = {call: cost for kernel in kernels for cost in [kernel_cost(kernel.plan)] for call in kernel.calls}

    def of(operations: Sequence[Operation], runs: int) -> Work:
        parts = [Work()]
        for each in operations:
            if isinstance(each, Call) and (cost := costs.get(each)):
                parts.append(Work(runs * cost.flops, runs * cost.transcendentals, runs * cost.bytes))
            elif isinstance(each, While):
                parts.append(of(each.condition + each.body, runs * (1 if each.trips is None else each.trips)))
            elif isinstance(each, Switch):
                parts.append(max(of(branch, runs) for branch in each.branches))
        return Work(*map(sum, zip(*parts, strict=True)))

    return of(program.operations, 1)


def _is_transcendental(op: Instruction) -> bool:
    return OPCODES[op.opcode].cost >= OPCODES["sqrt"].cost and op.opcode not in ("remainder", "next_after")


def _updated(op: Instruction) -> int:
    return op.operands[-1 if op.opcode == "scatter" else 1].shape.size


def _body_flops(body: Computation) -> int:
    return sum(_flops(op, op.shape.size) for op in body.instructions)


def _flops(op: Instruction, count: int) -> int:
    """For `count` elements of the result. Factorisations and transforms have their textbook counts."""
    if op.kind == "elementwise":
        return count * (1 + (op.opcode == "fma")) if op.dtype.is_float and op.opcode not in _FREE else 0
    match op.opcode:
        case "dot" | "convolution":
            return 2 * count * math.prod(range_sizes(op))
        case "reduce" | "reduce_window":
            return count * math.prod(range_sizes(op)) * _body_flops(op["body"])
        case "cumulative":
            return count * _body_flops(op["body"])
        case "scatter":
            return _updated(op) * _body_flops(op["body"])
        case "attention" | "attention_gradient":
            return _body_flops(op["body"])
        case "dft":
            signal = max(sides := sides_of(op), key=lambda side: side.length)
            return int(1.25 * sum(side.parts for side in sides) * math.prod(signal.dims) * math.log2(signal.length))
        case "cholesky" | "potrf" | "getrf":
            return (2 if op.opcode == "getrf" else 1) * op.shape.size * min(op.dims[-2:]) // 3
        case "syevj" | "gesvj" | "geqrf" | "orgqr":
            return (2 if op.opcode in ("geqrf", "orgqr") else 24) * op.operands[0].shape.size * op.operands[0].dims[1]
        case "csr_dot":
            return 2 * op.operands[0].shape.size * op.dims[1]
        case "triangular_solve":
            return op.shape.size * op.operands[0].dims[-1]
    return 0
