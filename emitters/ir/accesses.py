"""A dry run of the evaluator: what a loop body would load, test and compute, with nothing emitted."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from emitters.ir.reductions import range_points
from hlo.dtypes import F64, DType
from hlo.ir import Instruction
from hlo.opcodes import OPCODES
from indexing.expr import ZERO, Constraint, Expr, Index, Variable
from indexing.reads import Read, live_reads


@dataclass
class Accesses:
    """Each entry's weight is the share of iterations that need it, once the loops are split at its conditions."""

    loads: dict[tuple[Instruction, Index], float] = field(default_factory=dict)
    conditions: dict[Constraint, None] = field(default_factory=dict)
    positions: dict[Expr, None] = field(default_factory=dict)  # indices that an iota turns into values
    work: dict[Index, float] = field(default_factory=dict)  # vector instructions spent at each index
    size: int = 0  # vector instructions in the whole body, whatever their weight
    dtypes: set[DType] = field(default_factory=set)  # of everything that is not the same in every iteration


def op_cost(instruction: Instruction) -> int:
    """Roughly how many vector instructions one evaluation takes."""
    cost = OPCODES[instruction.opcode].cost
    if instruction.kind == "reduction":
        body = instruction.attributes.get("body")
        cost = sum(OPCODES[op.opcode].cost for op in body.instructions) if body else 1
    elif instruction.opcode == "convert" and instruction.dtype.is_narrow_float:
        cost = 5
    elif cost >= OPCODES["exp"].cost and instruction.dtype is F64:  # its polynomials are twice as long
        cost = cost * 7 // 4
    return cost


def read_share(instruction: Instruction, read: Read) -> float:
    """The share of an instruction's elements that make this read."""
    if not read.conditions or instruction.kind == "reduction":
        return 1.0
    return min(1.0, instruction.operands[read.number].shape.size / max(1, instruction.shape.size))


def stride_along(offset: Expr, along: Expr) -> int:
    """How far `offset` moves with the first step of a variable. This guides schedules, and proves nothing."""
    if all(isinstance(atom, Variable) for atom, _ in offset.terms):
        return abs(offset.coefficient(along.atom))
    origin = dict.fromkeys(offset.variables, ZERO)
    return abs((offset.substitute({**origin, along.atom: ZERO + 1}) - offset.substitute(origin)).offset)


def trace(values: Iterable[tuple[Instruction, Index, Index | None]], stored: Container[Instruction]) -> Accesses:
    """Follow each (instruction, index, ranges) down to `stored`. With ranges, it is one step of a reduction."""
    found = Accesses()
    seen: set[tuple[Instruction, Index]] = set()
    stack = [(op, index, ranges, 1.0) for op, index, ranges in values][::-1]
    while stack:
        op, index, ranges, weight = stack.pop()
        if (op, index) in seen:
            continue
        seen.add((op, index))
        if any(expr.terms for expr in (*index, *(ranges or ()))):
            found.dtypes.add(op.dtype)
        if op in stored or (op.opcode == "constant" and op.shape.size > 1):
            found.loads[op, index] = weight
            found.size += 1
            continue
        points = [ranges] if ranges is not None else range_points(op) if op.kind == "reduction" else [()]
        if cost := op_cost(op) * len(points):
            at = (*index, *(ranges or ()))
            found.work[at] = found.work.get(at, 0) + cost * weight
            found.size += cost
        if op.opcode == "iota":
            found.positions[index[op["dimension"]]] = None
        for read in (read for point in points for read in live_reads(op, index, point)):
            found.conditions.update(dict.fromkeys(read.conditions))
            stack.append((op.operands[read.number], read.index, None, weight * read_share(op, read)))
    return found
