"""The time of HLO ops on one thread, before they have a schedule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from emitters.ir.accesses import op_cost
from emitters.ir.reductions import fold_length
from emitters.ir.target import Target
from emitters.model.machines import machine_of
from hlo.ir import Computation, Instruction
from hlo.passes.simplify.induction import constant_trips

UNKNOWN_TRIPS = 10
_AMX_SPEEDUP = 16  # of a product of narrow operands
_WINDOWED = ("dynamic_slice", "slice", "gather", "dynamic_update_slice", "scatter")  # they skip most of operand 0


def touched(op: Instruction) -> Instruction:
    """The value whose elements an op computes: an update in place touches only what it writes."""
    return op.operands[1] if op.opcode == "dynamic_update_slice" else op.operands[-1] if op.opcode == "scatter" else op


def op_cycles(op: Instruction, target: Target) -> float:
    """With its data in the L1 cache, and without the loop bodies or branches that it calls."""
    if op.kind == "hero" or op.opcode in ("gather", "custom_call"):
        return _scalar_steps(op) * machine_of(target).scalar_step
    if op.kind == "control" or not op.shapes:
        return 0
    each: float = op_cost(op) or op.opcode == "dynamic_slice"
    if op.kind == "reduction":
        narrow = 4 / min(4, op.operands[0].dtype.bytes)
        each = fold_length(op) / (_AMX_SPEEDUP if narrow > 1 and "amx-tile" in target.features else narrow)
    return touched(op).shape.size * each / target.lanes(op.dtype) / machine_of(target).issue_width


def _scalar_steps(op: Instruction) -> float:
    """For an op whose work does not follow from elementwise code. A foreign call is taken for a solver."""
    if op.opcode in ("gather", "scatter"):
        return touched(op).shape.size
    shapes = (*op.shapes, *(operand.shape for operand in op.operands))
    size = max((shape.size for shape in shapes), default=0)
    match op.opcode:
        case "sort" | "ranks" | "top_k" | "fft" | "dft":
            return size * math.log2(1 + max(op.operands[0].dims, default=0))
        case "custom_call" | "cholesky" | "potrf" | "getrf" | "triangular_solve":
            return size * min((d for operand in op.operands for d in operand.dims[-2:]), default=1)
        case "syevj" | "gesvj" | "geqrf" | "orgqr":
            return size * op.operands[0].dims[1]
        case "csr_dot":
            return op.operands[0].shape.size * op.dims[1]
    return size


def bytes_read(array: Instruction, instructions: Iterable[Instruction]) -> int:
    """How much of an array these touch: only a row, if it is what a scan reads or stacks."""
    readers = (op for op in instructions if array in op.operands)
    parts = (touched(op) if op.opcode in _WINDOWED and array not in op.operands[1:] else array for op in readers)
    return min(array.shape.bytes, sum(part.shape.bytes for part in parts))


def trips_of(loop: Instruction) -> int:
    """A guess, if the number is not known."""
    trips = constant_trips(loop)
    return UNKNOWN_TRIPS if trips is None else trips


def repeated(instructions: Iterable[Instruction]) -> Iterator[tuple[Instruction, float]]:
    """The instructions and those of their loops and branches, each with how often it is likely to run."""
    pending = [(op, 1.0) for op in instructions]
    while pending:
        op, times = pending.pop()
        yield op, times
        if op.opcode in ("while", "case"):
            times *= trips_of(op) if op.opcode == "while" else 1 / len(op["branches"])
            pending += [(each, times) for computation in op.computations() for each in computation.instructions]


def likely_cycles(instructions: Iterable[Instruction], target: Target) -> float:
    """An op on less than a vector takes as long as one on a whole vector."""
    return sum(
        own * times * max(1, target.lanes(op.dtype) / touched(op).shape.size)
        for op, times in repeated(instructions)
        if (own := op_cycles(op, target)) and op.shapes and touched(op).shape.size
    )


def longest_cycles(entry: Computation, target: Target) -> float:
    """If each op waits for the one before, and each parameter comes from the L3 cache whenever it is read.

    It is infinite if a loop has no known number of trips.
    """
    machine, known = machine_of(target), dict[Computation, float]()

    def longest(op: Instruction) -> float:
        inside = [known[inner] for inner in op.computations()]
        if op.opcode == "while":
            trips = constant_trips(op)
            return math.inf if trips is None else (trips + 1) * (machine.float_latency + sum(inside))
        if math.inf in inside or op.kind == "source" or (op.kind == "control" and op.opcode != "custom_call"):
            return max(inside, default=0)
        read = sum(bytes_read(operand, [op]) for operand in op.operands if operand.kind == "source")
        return machine.float_latency + op_cycles(op, target) + read / machine.l3.bytes_per_cycle

    pending = [entry]
    while pending:
        instructions = pending[-1].instructions
        if missing := [inner for op in instructions for inner in op.computations() if inner not in known]:
            pending += dict.fromkeys(missing)
        else:
            known[pending.pop()] = sum(map(longest, instructions))
    return known[entry]
