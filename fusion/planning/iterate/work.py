"""Rough counts of work, in operations on one f32 element, by which loops are given their form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from fusion.planning.iterate.independence import callees
from fusion.planning.iterate.stacks import counters
from hlo.ir import Instruction
from hlo.opcodes import OPCODES
from indexing.reads import range_sizes

_UNKNOWN_TRIPS = 10
_HERO_COST = 16  # for each element of a sort, a scan or a factorisation
_PRODUCT_SPEEDUP = 2  # a multiply-add of a product costs this much less than other ops
OPERATIONS_PER_VECTOR_CYCLE = 2


def trips_of(loop: Instruction) -> int:
    trips = counters(loop)[0]
    return _UNKNOWN_TRIPS if trips is None else trips


def touched(op: Instruction) -> Instruction:
    """The value whose elements an op computes: an update in place touches only what it writes."""
    return op.operands[1] if op.opcode == "dynamic_update_slice" else op.operands[-1] if op.opcode == "scatter" else op


def own_work(op: Instruction) -> float:
    if op.kind == "control" or op.opcode in ("parameter", "constant"):
        return 0
    shape = touched(op).shape
    each: float = _HERO_COST if op.kind == "hero" else OPCODES[op.opcode].cost or (op.opcode == "dynamic_slice")
    if op.kind == "reduction":
        each = math.prod(range_sizes(op)) / (_PRODUCT_SPEEDUP if op.opcode in ("dot", "convolution") else 1)
    return shape.size * each * (2 if shape.dtype.bytes > 4 else 1)


def repeated(instructions: Iterable[Instruction]) -> Iterator[tuple[Instruction, float]]:
    """The instructions and all that they call, each with how often it runs."""
    pending = [(op, 1.0) for op in instructions]
    while pending:
        op, times = pending.pop()
        yield op, times
        if inner := callees(op):
            times *= trips_of(op) if op.opcode == "while" else 1 / len(inner)
            pending += [(each, times) for computation in inner for each in computation.instructions]


def work(instructions: Iterable[Instruction]) -> float:
    return sum(own_work(op) * times for op, times in repeated(instructions))
