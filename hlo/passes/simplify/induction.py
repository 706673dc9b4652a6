"""The counters of a while loop: how often it runs, and which values they take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hlo import ops
from hlo.ir import Instruction
from hlo.passes.simplify.arithmetic import MIRRORED
from hlo.passes.simplify.ranges import Range


class Induction(NamedTuple):
    trips: int | None
    steps: dict[int, int]  # for each carry that is a counter
    ranges: dict[int, Range]  # of those counters, inside the body


def analyze_induction(loop: Instruction, known: Callable[[Instruction], Range]) -> Induction:
    """`known` gives the bounds on the operands of `loop`."""
    steps = _steps(loop)
    counts, ranges = [], {}
    for carry, direction, (low, high) in _exit_tests(loop, steps, known):
        step, (first, last) = steps[carry], known(loop.operands[carry])
        least, greatest = loop.shapes[carry].dtype.integer_range
        if step > 0 and direction in ("LT", "LE") and (top := high - (direction == "LT")) + step <= greatest:
            ranges[carry], count = (first, max(top, first)), (top - first) // step + 1
        elif step < 0 and direction in ("GT", "GE") and (bottom := low + (direction == "GT")) + step >= least:
            ranges[carry], count = (min(bottom, last), last), (bottom - last) // step + 1
        else:
            continue
        if first == last and low == high:
            counts.append(max(count, 0))
    trips = min(counts) if len(counts) == len(conjuncts(loop["condition"].roots[0])) else None
    for carry, step in steps.items() if trips else ():
        (first, last), (least, greatest) = known(loop.operands[carry]), loop.shapes[carry].dtype.integer_range
        travel = step * ((trips or 1) - 1)
        if least <= first + travel and last + travel <= greatest:
            ranges[carry] = first + min(travel, 0), last + max(travel, 0)
    return Induction(trips, steps, ranges)


def constant_range(value: Instruction) -> Range:
    number = ops.splat_value(value)
    return value.dtype.integer_range if number is None else (int(number), int(number))


def constant_trips(loop: Instruction) -> int | None:
    """How often the body runs, if constants alone decide that."""
    return analyze_induction(loop, constant_range).trips


def conjuncts(predicate: Instruction) -> list[Instruction]:
    """The distinct tests that must all hold."""
    seen, pending = dict[Instruction, None](), [predicate]
    while pending:
        if (test := pending.pop()) not in seen:
            seen[test] = None
            pending += test.operands if test.opcode == "and" else ()
    return [test for test in seen if test.opcode != "and"]


def _steps(loop: Instruction) -> dict[int, int]:
    body, steps = loop["body"], {}
    for carry, (parameter, root) in enumerate(zip(body.parameters, body.roots, strict=True)):
        counts = root.opcode in ("add", "subtract") and root.operands[0] is parameter and root.dtype.is_integer
        if counts and not root.dims and (step := ops.splat_value(root.operands[1])) is not None:
            steps[carry] = int(step) if root.opcode == "add" else -int(step)
    return steps


def _exit_tests(
    loop: Instruction, steps: dict[int, int], known: Callable[[Instruction], Range]
) -> Iterator[tuple[int, str, Range]]:
    """(counter, direction, bounds of the limit) for each test the body relies on."""
    condition, body = loop["condition"], loop["body"]
    carries = {parameter: carry for carry, parameter in enumerate(condition.parameters)}

    def bounds(limit: Instruction) -> Range:
        if (value := ops.splat_value(limit)) is not None:
            return int(value), int(value)
        if limit in carries and body.roots[carries[limit]] is body.parameters[carries[limit]]:
            return known(loop.operands[carries[limit]])
        return limit.dtype.integer_range

    for test in conjuncts(condition.roots[0]):
        if test.opcode == "compare":
            x, y = test.operands
            for counter, direction, limit in ((x, test["direction"], y), (y, MIRRORED[test["direction"]], x)):
                if counter in carries and carries[counter] in steps and carries.get(limit) not in steps:
                    yield carries[counter], direction, bounds(limit)
                    break
