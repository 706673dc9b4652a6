"""The verifier: arity, attributes and types from the opcode table, and each op's rule for its shapes."""

from __future__ import annotations

from hlo.errors import FusionError
from hlo.ir import Computation, Instruction, Module
from hlo.opcodes import NOTES, OPCODES
from hlo.shape_rules import RuleError, check_shapes, require


def verify(module: Module | Computation) -> None:
    """Raise a `FusionError` that names the first instruction that breaks a rule."""
    entry = module.entry if isinstance(module, Module) else module
    seen, pending = {entry}, [entry]
    while pending:
        computation = pending.pop()
        _verify_computation(computation)
        for instruction in computation.instructions:
            for inner in instruction.computations():
                if inner not in seen:
                    seen.add(inner)
                    pending.append(inner)


def _verify_computation(computation: Computation) -> None:
    numbers = {parameter: number for number, parameter in enumerate(computation.parameters)}
    if len(numbers) != len(computation.parameters):
        raise FusionError(f"{computation.name} lists a parameter twice")
    roots, effects = set(computation.roots), set(computation.effects)
    for instruction in computation.instructions:
        try:
            _verify_instruction(instruction)
            if instruction.opcode == "parameter" or instruction in numbers:
                require(instruction in numbers, f"it is not a parameter of {computation.name}, which uses it")
                number = numbers[instruction]
                require(instruction.attributes.get("number") == number, f"it must be parameter number {number}")
            if instruction in roots:
                require(len(instruction.shapes) == 1, "a root must have one result")
            if instruction not in effects and instruction.kind == "control":
                has_effects = instruction.attributes.get("has_side_effect") or any(
                    inner.effects for inner in instruction.computations()
                )
                require(not has_effects, f"it has side effects, but {computation.name} does not list it")
        except RuleError as error:
            raise FusionError(str(error), instruction) from None
        except (IndexError, TypeError, ValueError, AttributeError) as error:
            raise FusionError(f"its operands or attributes are malformed: {error}", instruction) from error


def _verify_instruction(instruction: Instruction) -> None:
    opcode, operands = OPCODES.get(instruction.opcode), instruction.operands
    if opcode is None:
        raise RuleError("there is no such opcode")
    if opcode.arity not in (None, len(operands)):
        raise RuleError(f"it takes {opcode.arity} operands, not {len(operands)}")
    if instruction.attributes.keys() - NOTES != set(opcode.attributes):
        raise RuleError(f"its attributes must be {sorted(opcode.attributes)}, not {sorted(instruction.attributes)}")
    hash(tuple(value for name, value in instruction.attributes.items() if name != "value"))
    if opcode.kind in ("source", "elementwise", "movement") and len(instruction.shapes) != 1:
        raise RuleError(f"it must have one result, not {len(instruction.shapes)}")
    for shape in instruction.shapes:
        if min(shape.dims, default=0) < 0 or (shape.layout and sorted(shape.layout) != list(range(shape.rank))):
            raise RuleError(f"{shape} is not a valid shape")
    if opcode.name != "get_tuple_element":
        for operand in operands:
            if len(operand.shapes) != 1:
                raise RuleError(f"its operand {operand.name} has {len(operand.shapes)} results, and one must be picked")
        if operands and not opcode.takes(operands[0].dtype):
            raise RuleError(f"it is not defined for {operands[0].dtype}")
    check_shapes(instruction)
