"""Scalar computations, such as reducers and comparators, run in every lane at once."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.values.builder import Value
from emitters.values.elemental.table import apply
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction

_KEEP_THE_ONE_ELEMENT = frozenset({"broadcast", "reshape", "transpose", "reverse", "slice"})


def _is_lanewise(instruction: Instruction) -> bool:
    if len(instruction.shapes) != 1 or instruction.shape.size != 1 or instruction.dtype.is_complex:
        return False
    return instruction.kind in ("source", "elementwise") or instruction.opcode in _KEEP_THE_ONE_ELEMENT


def is_lanewise(computation: Computation) -> bool:
    """Whether `call` can evaluate `computation`."""
    return all(map(_is_lanewise, computation.instructions))


def call(computation: Computation, arguments: Sequence[Value]) -> list[Value]:
    """The roots of `computation`, each with as many lanes as the widest argument."""
    builder = arguments[0].builder
    values = dict(zip(computation.parameters, arguments, strict=True))
    for instruction in computation.instructions:
        if instruction in values:
            continue
        if not _is_lanewise(instruction):
            raise UnsupportedError(f"{computation.name} must hold only elementwise ops on scalars", instruction)
        operands = [values[operand] for operand in instruction.operands]
        if instruction.kind == "source":
            number = 0 if instruction.opcode == "iota" else instruction["value"].array.reshape(())
            values[instruction] = builder.constant(number, instruction.dtype)
        elif instruction.kind == "elementwise":
            values[instruction] = apply(instruction.opcode, operands, instruction.dtype, instruction.attributes)
        else:
            values[instruction] = operands[0]
    lanes = max(argument.lanes for argument in arguments)
    return [values[root].splat(lanes) for root in computation.roots]
