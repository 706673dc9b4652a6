"""Loops whose trips are independent, and so run on several threads: as of `lax.map`, or over tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emitters.ir.target import Config
from emitters.model.machines import machine_of
from emitters.model.threads import has_use_for_threads
from emitters.model.work import likely_cycles, touched
from fusion.planning.iterate.independence import changing_carries, nested_instructions
from fusion.planning.iterate.stacks import counters, rows_written
from fusion.planning.steps import Trips
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Computation, Instruction, copied
from hlo.shape import Shape

_LEAST_TRIPS = 4
_ENOUGH_TRIPS = 32  # for the threads of a large machine
_LARGEST_VALUE = 1 << 20  # bytes. A loop on larger ones may be there to save memory, and its kernels fill the threads


def parallel_loop(
    like: Instruction,
    body: Computation,
    operands: Sequence[Instruction],
    count: int,
    cycles_of_trip: float,
    overlap: bool,
) -> Instruction:
    """A counted loop of `body`, whose first parameter is the trip. With no cycles given, it is an ordinary one."""
    shapes = [parameter.shape for parameter in body.parameters]
    condition = ops.computation("trips", shapes, lambda trip, *_: ops.compare("LT", trip, ops.constant(count, S32)))
    attributes: dict[str, object] = {"condition": condition, "body": body, "form": ""}
    if cycles_of_trip:
        attributes["parallel"] = Trips(count, max(1, int(cycles_of_trip)), overlap)
    return Instruction("while", shapes, [ops.constant(0, S32), *operands], attributes, like.name, like.source)


def threads_pay(loop: Instruction, trips: int, config: Config) -> bool:
    """Whether a CPU's threads gain by sharing out the trips."""
    target, each = config.target, likely_cycles(loop["body"].instructions, config.target)
    if each * trips < machine_of(target).thread_cycles or (trips < _ENOUGH_TRIPS and has_use_for_threads(each, target)):
        return False
    computed = (op for op in nested_instructions(loop) if op.kind not in ("source", "control", "movement"))
    return all(touched(op).shape.bytes <= _LARGEST_VALUE for op in computed)


def with_parallel_trips(
    loop: Instruction, config: Config, pays: Callable[[Instruction, int], bool]
) -> Instruction | None:
    """The loop with one more carry in front, if no trip needs what another computes and `pays` agrees."""
    (trips, counting), body = counters(loop), loop["body"]
    if not trips or not _LEAST_TRIPS <= trips < 1 << 31:
        return None
    stacks = [n for n in changing_carries(loop) if body.parameters[n] not in counting]
    if not stacks or not all(rows_written(loop, n) for n in stacks):
        return None
    if not pays(loop, trips):
        return None

    trip = ops.parameter(0, Shape(S32), "trip")
    parameters = [parameter.replace(number=n + 1) for n, parameter in enumerate(body.parameters)]
    values = dict(zip(body.parameters, parameters, strict=True))
    for old, (first, step) in counting.items():  # a product that wraps is still right, since the sum does not
        offset = ops.elementwise("multiply", ops.convert(trip, old.dtype), ops.constant(abs(step), old.dtype))
        values[old] = ops.elementwise("add" if step > 0 else "subtract", ops.constant(first, old.dtype), offset)
    roots = [new if n in stacks else parameters[n] for n, new in enumerate(copied(body.roots, values))]
    following = ops.elementwise("add", trip, ops.constant(1, S32))
    operands = [
        ops.constant(found.first + trips * found.step, old.dtype) if (found := counting.get(old)) else operand
        for old, operand in zip(body.parameters, loop.operands, strict=True)
    ]
    inner = Computation(body.name, (trip, *parameters), (following, *roots))
    return parallel_loop(loop, inner, operands, trips, max(1, likely_cycles(body.instructions, config.target)), False)
