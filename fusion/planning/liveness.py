"""For one block: which values are the same bytes, when each dies, and which roots could inherit its buffer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusion.planning.steps import Block, Control, Launch, Step, View
from hlo.ir import Instruction


class Handover(NamedTuple):
    """A step's result could take over an operand's buffer. If it is `forced`, the only other way is a copy."""

    result: int
    operand: int
    forced: bool


def operands_of(step: Launch | Control) -> tuple[Instruction, ...]:
    return step.plan.fusion.inputs if isinstance(step, Launch) else step.instruction.operands


def results_of(step: Launch | Control) -> tuple[Instruction | None, ...]:
    return step.plan.fusion.outputs if isinstance(step, Launch) else step.results


def set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


class Liveness:
    """Values are looked up by `source`, so a view lives and dies with what it views.

    `last_use` is the number of a step, or one past the last for a root. `destinations` has a bit for each root that
    could be computed in a value's buffer, and `forced` one for each root that needs a copy if it is not.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self.inner = {step: [Liveness(b) for b in step.blocks] for step in block.steps if isinstance(step, Control)}
        self._parameter_numbers = {value: number for number, value in enumerate(block.computation.parameters)}
        self._sources: dict[Instruction, Instruction] = {}
        self.last_use: dict[Instruction, int] = {}
        for number, step in enumerate(block.steps):
            self._scan(number, step)
        self.roots = [self.source(root) for root in block.computation.roots]
        self.last_use.update(dict.fromkeys(self.roots, len(block.steps)))

        self.destinations: dict[Instruction, int] = {}
        for number, root in enumerate(self.roots):
            self.destinations[root] = self.destinations.get(root, 0) | 1 << number
        self.forced = dict(self.destinations)
        for number, step in reversed(list(enumerate(block.steps))):
            if not isinstance(step, View):
                self._propagate(number, step)

    def source(self, value: Instruction) -> Instruction:
        return self._sources.get(value, value)

    def passed_through(self, root: int) -> int | None:
        """The parameter that a root is, if it is one."""
        return self._parameter_numbers.get(self.roots[root])

    def unchanged(self, step: Control) -> dict[int, int]:
        """The results that are an operand whatever happens: a loop's invariants, and what every branch hands back."""
        inner, numbers = self.inner[step], range(len(step.results))
        if step.instruction.opcode == "while":
            return {number: number for number in numbers if inner[1].passed_through(number) == number}
        found = {}
        for number in numbers if inner else ():
            first = inner[0].passed_through(number)
            if first is not None and all(branch.passed_through(number) == first for branch in inner):
                found[number] = first + 1
        return found

    def handovers(self, step: Launch | Control) -> list[Handover]:
        """The (result, operand) pairs that may share a buffer, with the required aliases first."""
        if isinstance(step, Launch):
            plan = step.plan
            found = [Handover(output, operand, True) for output, operand in plan.aliases.items()]
            return found + [Handover(o, operand, False) for o, operand in plan.may_alias if o not in plan.aliases]
        unchanged = self.unchanged(step)
        if step.instruction.opcode == "while":
            return [Handover(number, number, True) for number in range(len(step.results)) if number not in unchanged]
        found = [
            Handover(root, number + 1, bool(branch.forced.get(parameter, 0) >> root & 1))
            for branch in self.inner[step]
            for number, parameter in enumerate(branch.block.computation.parameters)
            for root in set_bits(branch.destinations.get(parameter, 0))
            if root not in unchanged and step.results[root] is not None
        ]
        return sorted(found, key=lambda handover: not handover.forced)

    def _scan(self, number: int, step: Step) -> None:
        if isinstance(step, View):
            self._sources[step.result] = self.source(step.source)
            return
        operands = [self.source(operand) for operand in operands_of(step)]
        self.last_use.update(dict.fromkeys(operands, number))
        if isinstance(step, Control):
            for result, operand in self.unchanged(step).items():
                if (value := step.results[result]) is not None:
                    self._sources[value] = operands[operand]

    def _propagate(self, number: int, step: Launch | Control) -> None:
        operands, results = operands_of(step), results_of(step)
        for handover in self.handovers(step):
            result, operand = results[handover.result], self.source(operands[handover.operand])
            if result in self.destinations and self.last_use[operand] == number:
                self.destinations[operand] = self.destinations.get(operand, 0) | self.destinations[result]
                if handover.forced:
                    self.forced[operand] = self.forced.get(operand, 0) | self.forced.get(result, 0)
