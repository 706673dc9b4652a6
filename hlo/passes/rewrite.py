"""The walk that every pass shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlo.ir import Computation, Instruction, map_computations
from hlo.provenance import Source

Rule = Callable[[Instruction], Instruction | Sequence[Instruction] | None]


def rewrite(computation: Computation, rule: Rule) -> Computation:
    """Rebuild one computation, operands first.

    `rule` sees each instruction with its operands already rewritten. It returns a replacement, or one value for
    each result, or None to keep the instruction. New instructions inherit the source line of the one they replace.
    """
    new: dict[Instruction, Any] = {}
    for old in computation.instructions:
        if old.opcode == "get_tuple_element" and not isinstance(new[old.operands[0]], Instruction):
            new[old] = new[old.operands[0]][old["index"]]
            continue
        operands = tuple(new[operand] for operand in old.operands)
        current = old if operands == old.operands else old.replace(operands)
        result = None if old.opcode == "parameter" else rule(current)
        if result is None:
            new[old] = current
            continue
        values = [result] if isinstance(result, Instruction) else list(result)
        if current.source:
            inherit_source(values, current.source, current.serial)
        new[old] = values[0] if isinstance(result, Instruction) or len(old.shapes) == 1 else values
    effects = tuple(_producer(new[effect]) for effect in computation.effects if new[effect])
    roots = tuple(new[root] for root in computation.roots)
    if roots == computation.roots and effects == computation.effects:
        return computation
    return Computation(computation.name, computation.parameters, roots, effects)


def substituted(computation: Computation, replacements: Mapping[Instruction, Instruction]) -> Computation:
    """Each key gives way to its value, which may be built on any instructions that do not need that key."""
    new: dict[Instruction, Instruction] = {}
    stack = [*computation.roots, *computation.effects]
    while stack:
        op = stack[-1]
        needs = [replacements[op]] if op in replacements else op.operands
        if missing := [need for need in needs if need not in new]:
            stack += missing
        elif stack.pop() not in new:
            operands = tuple(new[need] for need in needs)
            new[op] = operands[0] if op in replacements else op if operands == op.operands else op.replace(operands)
    roots, effects = (tuple(new[op] for op in each) for each in (computation.roots, computation.effects))
    return Computation(computation.name, computation.parameters, roots, effects)


def with_carries(
    loop: Instruction,
    body: Computation,
    parameters: Sequence[Instruction],
    inits: Sequence[Instruction],
    roots: Sequence[Instruction],
) -> Instruction:
    """The loop with a new body and more carries behind its own. The condition ignores them."""
    for number, parameter in enumerate(parameters, len(body.parameters)):
        parameter.attributes = {"number": number}
    condition, operands = loop["condition"], [*loop.operands, *inits]
    return loop.replace(
        operands,
        [operand.shape for operand in operands],
        body=replace(body, parameters=(*body.parameters, *parameters), roots=(*body.roots, *roots)),
        condition=replace(condition, parameters=(*condition.parameters, *(carry.replace() for carry in parameters))),
    )


def everywhere(
    computation: Computation,
    transform: Callable[[Computation], Computation],
    inside: Sequence[str] | None = None,
) -> Computation:
    """Apply `transform` to the computations that `computation` calls, innermost first, and then to itself.

    `inside` limits the descent to the computations of those opcodes.
    """
    done: dict[Computation, Computation] = {}

    def convert(inner: Computation) -> Computation:
        if inner not in done:
            done[inner] = transform(rewrite(inner, descend))
        return done[inner]

    def descend(instruction: Instruction) -> Instruction | None:
        if (inside is not None and instruction.opcode not in inside) or not any(instruction.computations()):
            return None
        attributes = map_computations(instruction.attributes, convert)
        return None if attributes == instruction.attributes else instruction.replace(**attributes)

    return convert(computation)


def rewrite_opcodes(
    computation: Computation, opcodes: Sequence[str], rule: Rule, inside: Sequence[str] | None = None
) -> Computation:
    """Apply `rule` to the instructions with these opcodes, at any depth. With none of them, this only looks."""

    def transform(inner: Computation) -> Computation:
        return rewrite(inner, lambda op: rule(op) if op.opcode in opcodes else None)

    seen, pending = {computation}, [computation]
    while pending:
        for op in pending.pop().instructions:
            if op.opcode in opcodes:
                return everywhere(computation, transform, inside)
            if op.attributes and op.kind in ("reduction", "hero", "control"):
                pending += set(op.computations()) - seen
                seen.update(op.computations())
    return computation


def _producer(value: Instruction | list[Instruction]) -> Instruction:
    first = value if isinstance(value, Instruction) else value[0]
    while first.opcode == "get_tuple_element" or first.kind == "movement":  # a rule may rearrange a result
        first = first.operands[0]
    return first


def inherit_source(values: Sequence[Instruction], source: Source, mark: int) -> None:
    """Give `source` to the instructions behind `values` that were made after serial number `mark` and have none."""
    stack = list(values)
    while stack:
        instruction = stack.pop()
        if instruction.serial > mark and not instruction.source:
            instruction.source = source
            stack.extend(instruction.operands)
