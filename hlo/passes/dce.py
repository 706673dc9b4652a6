"""Dead code: the carries, results and arguments of control flow that nothing needs.

A computation lists only its live instructions, so everything else that is dead is gone already.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlo import ops
from hlo.ir import Computation, Instruction

_CALLERS = ("while", "case", "fusion", "optimization_barrier")


class _Needs(NamedTuple):
    """Bit masks of the inputs that each result depends on, and of those that side effects depend on."""

    results: list[int]
    effects: int

    def of(self, live: Iterable[int]) -> int:
        mask = self.effects
        for number in live:
            mask |= self.results[number]
        return mask


def eliminate_dead_code(computation: Computation) -> Computation:
    """Trim every while, case, fusion and barrier, at any depth, to the results that are used."""
    return _Eliminator().trim(computation, range(len(computation.parameters)), range(len(computation.roots)))


def _bits(mask: int) -> list[int]:
    numbers = []
    while mask:
        numbers.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return numbers


class _Eliminator:
    def __init__(self) -> None:
        self._needs: dict[Computation, _Needs] = {}

    def _parameters_needed(self, computation: Computation) -> _Needs:
        if computation in self._needs:
            return self._needs[computation]
        masks = {parameter: 1 << number for number, parameter in enumerate(computation.parameters)}
        effects, is_effect = 0, set(computation.effects)
        for op in computation.instructions:
            if op.opcode == "parameter":
                continue
            needed: Iterable[Instruction] = op.operands
            if op.opcode in _CALLERS:
                needed = [op.operands[n] for n in _bits(self._operands_needed(op, [0] if len(op.shapes) == 1 else []))]
            elif op.opcode == "get_tuple_element" and (caller := op.operands[0]).opcode in _CALLERS:
                needed = [caller.operands[n] for n in _bits(self._operands_needed(caller, [op["index"]]))]
            mask = 0
            for operand in needed:
                mask |= masks[operand]
            masks[op] = mask
            if op in is_effect:
                effects |= mask
        self._needs[computation] = _Needs([masks[root] for root in computation.roots], effects)
        return self._needs[computation]

    def _operands_needed(self, op: Instruction, live: Sequence[int]) -> int:
        if op.opcode == "optimization_barrier":
            return sum(1 << number for number in live)
        if op.opcode == "fusion":
            return self._parameters_needed(op["body"]).of(live)
        if op.opcode == "case":
            mask = 1
            for branch in op["branches"]:
                mask |= self._parameters_needed(branch).of(live) << 1
            return mask
        body = self._parameters_needed(op["body"])
        mask, visited = self._parameters_needed(op["condition"]).of([0]) | body.effects, 0
        for carry in live:
            mask |= 1 << carry
        while mask != visited:
            mask, visited = mask | body.of(_bits(mask & ~visited)), mask
        return mask

    def trim(self, computation: Computation, parameters: Sequence[int], roots: Sequence[int]) -> Computation:
        """`computation` with only those parameters and roots."""
        whole = len(parameters) == len(computation.parameters) and len(roots) == len(computation.roots)
        if whole and not any(op.opcode in _CALLERS for op in computation.instructions):
            return computation
        live = {*computation.effects, *(computation.roots[number] for number in roots)}
        used: dict[Instruction, set[int]] = {}
        kept: dict[Instruction, tuple[list[int], list[int]]] = {}  # each caller's operands and results
        for op in reversed(computation.instructions):
            if op not in live:
                continue
            if op.opcode in _CALLERS:
                results = [0] if len(op.shapes) == 1 else sorted(used.get(op, ()))
                operands = _bits(self._operands_needed(op, results))
                kept[op] = operands, operands if op.opcode == "while" else results
                live.update(op.operands[number] for number in operands)
            else:
                if op.opcode == "get_tuple_element":
                    used.setdefault(op.operands[0], set()).add(op["index"])
                live.update(op.operands)

        new = {}
        for position, number in enumerate(parameters):
            old = computation.parameters[number]
            new[old] = old if position == number else old.replace(number=position)
        new_parameters = tuple(new.values())
        values: dict[Instruction, dict[int, Instruction]] = {}
        for op in computation.instructions:
            if op not in live or op in new:
                continue
            if op in kept:
                operands, results = kept[op]
                new[op] = self._trim_caller(op, [new[op.operands[n]] for n in operands], operands, results)
                values[op] = dict(zip(results, ops.results(new[op]), strict=True))
            elif op.opcode == "get_tuple_element" and op.operands[0] in kept:
                new[op] = values[op.operands[0]][op["index"]]
            else:
                inputs = tuple([new[operand] for operand in op.operands])
                new[op] = op if inputs == op.operands else op.replace(inputs)
        new_roots = tuple(new[computation.roots[number]] for number in roots)
        return Computation(computation.name, new_parameters, new_roots, tuple(new[e] for e in computation.effects))

    def _trim_caller(
        self, op: Instruction, inputs: list[Instruction], operands: list[int], results: list[int]
    ) -> Instruction:
        shapes = [op.shapes[number] for number in results]
        if op.opcode == "optimization_barrier":
            return op.replace(inputs, shapes)
        if op.opcode == "case":
            arguments = [number - 1 for number in operands[1:]]
            return op.replace(inputs, shapes, branches=tuple(self.trim(b, arguments, results) for b in op["branches"]))
        body = self.trim(op["body"], operands, results)
        if op.opcode == "fusion":
            return op.replace(inputs, shapes, body=body)
        return op.replace(inputs, shapes, body=body, condition=self.trim(op["condition"], operands, [0]))
