"""Making a failing graph small: fewer results, fewer ops, and fewer options."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from hlo.ir import Computation, Instruction, post_order
from tools.differential.harness import Setup
from tools.differential.inputs import make_input

Results = tuple[Instruction, ...]
Case = tuple[Results, Setup]


def shrink(case: Case, first_failing: Callable[[Sequence[Case]], int | None]) -> Case:
    """`first_failing` finds the first of some cases that still fails. Those that passed before are tried last."""
    start = 0
    while True:
        candidates = list(_smaller(*case))
        start = min(start, len(candidates))
        candidates = candidates[start:] + candidates[:start]
        if (found := first_failing(candidates)) is None:
            return case
        case, start = candidates[found], (start + found) % len(candidates)


def _smaller(results: Results, setup: Setup) -> Iterator[Case]:
    for field in dataclasses.fields(setup):
        if getattr(setup, field.name) != field.default:
            yield results, dataclasses.replace(setup, **{field.name: field.default})  # type: ignore[arg-type]
    order = post_order(results)
    for number in range(len(results)) if len(results) > 1 else ():
        yield results[:number] + results[number + 1 :], setup
    for op in order if len(results) == 1 else ():
        if op is not results[0] and op.operands and len(op.shapes) == 1:
            yield (op,), setup
    for op in reversed(order):
        if op.operands and len(op.shapes) == 1:
            yield _replaced(results, op, make_input(op.shape, "small", 0)), setup
    for smaller in _bypassed(results):
        yield smaller, setup


def _bypassed(results: Results, at_hand: Results = ()) -> Iterator[Results]:
    """The results with one op, at any depth, replaced by an operand or by one of `at_hand`."""
    for op in reversed(post_order(results)):
        for other in dict.fromkeys((*op.operands, *at_hand)) if op.operands else ():
            if other.shapes == op.shapes and len(op.shapes) == 1:
                yield _replaced(results, op, other)
        if op.opcode in ("while", "fusion", "call"):
            yield from _without_idle_operands(results, op)
            for inner in _simpler(op["body"]):
                yield _replaced(results, op, op.replace(body=inner))
        for number, branch in enumerate(branches := op.attributes.get("branches", ())):
            for inner in _simpler(branch):
                yield _replaced(results, op, op.replace(branches=(*branches[:number], inner, *branches[number + 1 :])))


def _without_idle_operands(results: Results, op: Instruction) -> Iterator[Results]:
    """The results with the operands of a loop or a call dropped that nothing depends on, if it has any."""
    body, loops = op["body"], op.opcode == "while"
    picks = [each for each in post_order(results) if each.opcode == "get_tuple_element" and each.operands[0] is op]

    def used(roots: Sequence[Instruction]) -> set[int]:
        return {each["number"] for each in post_order(roots) if each.opcode == "parameter"}

    kept = {pick["index"] for pick in picks} | used(op["condition"].roots) if loops else used(body.roots)
    while loops and (more := used([body.roots[number] for number in kept]) - kept):
        kept |= more
    if not 1 < len(kept) < len(op.operands):
        return
    numbers = sorted(kept)

    def narrowed(inner: Computation, roots: Results) -> Computation:
        new = {inner.parameters[old]: inner.parameters[old].replace(number=n) for n, old in enumerate(numbers)}
        return Computation(inner.name, tuple(new.values()), _replaced_all(roots, new))

    operands = [op.operands[number] for number in numbers]
    if not loops:
        yield _replaced(results, op, op.replace(operands, body=narrowed(body, body.roots)))
        return
    loop = op.replace(
        operands,
        [operand.shape for operand in operands],
        body=narrowed(body, tuple(body.roots[number] for number in numbers)),
        condition=narrowed(op["condition"], op["condition"].roots),
    )
    yield _replaced_all(results, {pick: pick.replace([loop], index=numbers.index(pick["index"])) for pick in picks})


def _simpler(body: Computation) -> Iterator[Computation]:
    at_hand = tuple({parameter.shape: parameter for parameter in reversed(body.parameters)}.values())
    return (Computation(body.name, body.parameters, roots) for roots in _bypassed(body.roots, at_hand))


def _replaced(results: Results, old: Instruction, replacement: Instruction) -> Results:
    return _replaced_all(results, {old: replacement})


def _replaced_all(results: Results, replacements: dict[Instruction, Instruction]) -> Results:
    new = dict(replacements)
    for op in post_order(results):
        if op not in new:
            operands = tuple(new[operand] for operand in op.operands)
            new[op] = op if operands == op.operands else op.replace(operands)
    return tuple(new[result] for result in results)
