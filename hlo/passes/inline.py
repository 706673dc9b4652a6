"""Replace every call by the body that it calls."""

from __future__ import annotations

from typing import Any

from hlo.errors import FusionError
from hlo.ir import Computation, Instruction, map_computations
from hlo.provenance import Source

# Calls that each call the next twice grow exponentially. The largest real programs have some 10^5 instructions.
MAX_INSTRUCTIONS = 5_000_000


def inline(computation: Computation) -> Computation:
    """The computation with no `call` in it, or in anything nested in it."""
    order = callees_first(computation)
    sizes: dict[Computation, int] = {}
    nested = {computation}
    for each in order:
        sizes[each] = len(each.instructions)
        for instruction in _callers(each):
            if instruction.opcode == "call":
                sizes[each] += sizes[instruction["body"]]
            else:
                nested.update(instruction.computations())
    if sum(sizes[each] for each in nested) > MAX_INSTRUCTIONS:
        raise FusionError(f"{computation.name} has more than {MAX_INSTRUCTIONS} instructions once calls are inlined")
    done: dict[Computation, Computation] = {}
    for each in order:
        if each in nested:
            unchanged = all(
                caller.opcode != "call" and all(done[inner] is inner for inner in caller.computations())
                for caller in _callers(each)
            )
            done[each] = each if unchanged else _flatten(each, done)
    return done[computation]


_CALLING = frozenset((
    "call", "fusion", "while", "case", "reduce", "reduce_window", "cumulative", "select_and_scatter", "scatter", "sort",
))  # fmt: skip


def _callers(computation: Computation) -> list[Instruction]:
    return [instruction for instruction in computation.instructions if instruction.opcode in _CALLING]


def callees_first(entry: Computation) -> list[Computation]:
    """`entry` and every computation nested in it, each after those that it calls."""
    order: list[Computation] = []
    seen: set[Computation] = set()
    stack = [(entry, False)]
    while stack:
        computation, expanded = stack.pop()
        if expanded:
            order.append(computation)
        elif computation not in seen:
            seen.add(computation)
            stack.append((computation, True))
            stack += [(inner, False) for caller in _callers(computation) for inner in caller.computations()]
    return order


class _Frame:
    """One computation that is being copied, and the call that asked for it."""

    def __init__(self, body: Computation, arguments: Any, call: Instruction | None, source: Source | None) -> None:
        self.body = body
        self.call = call
        self.source = source  # of the call, as seen from the outermost computation
        self.new: dict[Instruction, Any] = dict(zip(body.parameters, arguments, strict=True))
        self.remaining = iter(body.instructions[len(body.parameters) :])
        self.effects: dict[Instruction, list[Instruction]] = {}  # of the calls that have been copied

    def ordered_effects(self) -> list[Instruction]:
        effects: list[Instruction] = []
        for effect in self.body.effects:
            effects += self.effects[effect] if effect.opcode == "call" else [self.new[effect]]
        return effects


def _flatten(computation: Computation, done: dict[Computation, Computation]) -> Computation:
    """Copy each callee's instructions once for each path of calls that leads to it."""
    stack = [_Frame(computation, computation.parameters, None, None)]
    while True:
        frame = stack[-1]
        new = frame.new
        for old in frame.remaining:
            opcode = old.opcode
            operands = [new[operand] for operand in old.operands]
            source = old.source.called_from(frame.source) if old.source else frame.source
            if opcode == "call":
                stack.append(_Frame(old["body"], operands, old, source))
                break
            if opcode == "get_tuple_element" and old.operands[0].opcode == "call":
                new[old] = operands[0][old["index"]]
                continue
            attributes = old.attributes
            if opcode in _CALLING:
                attributes = map_computations(attributes, done.__getitem__)
            new[old] = Instruction(opcode, old.shapes, operands, attributes, old.name, source)
        else:
            roots, effects = tuple(new[root] for root in frame.body.roots), frame.ordered_effects()
            stack.pop()
            if frame.call is None:
                return Computation(computation.name, computation.parameters, roots, tuple(effects))
            stack[-1].new[frame.call] = roots[0] if len(roots) == 1 else roots
            stack[-1].effects[frame.call] = effects
