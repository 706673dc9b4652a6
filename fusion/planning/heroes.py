"""What the planner has to know about the ops that have emitters of their own."""

from __future__ import annotations

from enum import Enum

from emitters.heroes import nanokernel
from emitters.heroes.solo import is_cheap
from hlo.ir import Instruction


class OperandUse(Enum):
    FUSED = "computed by the hero's kernel, once for each element"
    CHEAP = "computed by the hero's kernel, perhaps several times for each element"
    STORED = "read from a buffer"


def has_own_emitter(op: Instruction) -> bool:
    """Whether `op` gets a kernel of its own, in place of a loop nest that other stages could share."""
    return op.kind == "hero" or nanokernel.claims(op)


def takes_epilogue(op: Instruction) -> bool:
    """Whether the kernel of `op` can also compute a second, elementwise stage that reads it index for index."""
    return nanokernel.claims(op)


def updated_operands(op: Instruction) -> tuple[Instruction, ...]:
    """The leading operands whose buffers become the results."""
    if op.opcode == "scatter":
        return op.operands[: len(op.shapes)]
    return op.operands[:1] if op.opcode == "dynamic_update_slice" else ()


def operand_use(op: Instruction, number: int) -> OperandUse:
    if op.kind == "hero" and (use := _hero_operand_use(op, number)):
        return use
    if nanokernel.claims(op) and nanokernel.stores_operand(op, number):
        return OperandUse.STORED
    return OperandUse.STORED if number < len(updated_operands(op)) else OperandUse.FUSED


def _hero_operand_use(op: Instruction, number: int) -> OperandUse | None:
    """Most programs have no such op, and so never import these emitters."""
    from emitters.heroes import decompose, linalg, scatter
    from emitters.heroes.nanokernel.attention_gradient import is_stored

    if op.opcode in ("sort", "ranks", *linalg.OPCODES) and not is_cheap(op.operands[number]):
        return OperandUse.STORED  # since it is read again, or by elements
    if op.opcode in ("dft", "csr_dot", *decompose.OPCODES):
        return OperandUse.STORED  # a loop of their own streams these better, and equal ops then share one kernel
    if op.opcode == "attention_gradient":
        return OperandUse.STORED if is_stored(op, number) or not is_cheap(op.operands[number]) else OperandUse.FUSED
    return OperandUse.STORED if op.opcode == "scatter" and not scatter.may_fuse(op, number) else None
