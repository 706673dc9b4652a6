"""How often the ops of a loop run, and what the cost model makes of that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from emitters.ir.target import Target
from emitters.model.costs import op_cycles, touched
from emitters.model.machines import machine_of
from fusion.planning.iterate.independence import callees
from hlo.ir import Instruction
from hlo.passes.simplify.induction import constant_trips

_UNKNOWN_TRIPS = 10


def trips_of(loop: Instruction) -> int:
    trips = constant_trips(loop)
    return _UNKNOWN_TRIPS if trips is None else trips


def own_cycles(op: Instruction, target: Target) -> float:
    """Without those of the computations that it calls."""
    return 0 if op.kind == "control" else op_cycles(op, target)


def has_use_for_threads(cycles_of_trip: float, target: Target) -> bool:
    """Whether the kernels of one trip may be long enough to fork for themselves."""
    return cycles_of_trip > 2 * machine_of(target).thread_cycles


def repeated(instructions: Iterable[Instruction]) -> Iterator[tuple[Instruction, float]]:
    """The instructions and all that they call, each with how often it runs."""
    pending = [(op, 1.0) for op in instructions]
    while pending:
        op, times = pending.pop()
        yield op, times
        if inner := callees(op):
            times *= trips_of(op) if op.opcode == "while" else 1 / len(inner)
            pending += [(each, times) for computation in inner for each in computation.instructions]


def cycles(instructions: Iterable[Instruction], target: Target) -> float:
    """An op on less than a vector takes as long as one on a whole vector."""
    return sum(
        own * times * max(1, target.lanes(op.dtype) / touched(op).shape.size)
        for op, times in repeated(instructions)
        if (own := own_cycles(op, target))
    )
