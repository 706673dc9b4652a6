"""The overlap model's time for a whole kernel, as it is planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from mlir import ir

from emitters.cpu.chain import Chain
from emitters.cpu.nest.nest import Nest
from emitters.cpu.overlap.schedule import chain_loop, nest_loop
from emitters.dispatch import emit_into
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Config
from emitters.model import overlap as model
from emitters.model.overlap import Phase, TileLoop
from emitters.values.builder.core import new_context
from emitters.values.kernel import KernelBuilder

_CALL_CYCLES = 20


def predicted_cycles(
    plan: KernelPlan, config: Config, inlined: bool = False, bandwidth: Callable[[int], float] | None = None
) -> float:
    """`bandwidth` gives one core's bytes a cycle over a working set, as measured. It replaces the model's own rates."""
    config, schedule, fusion = config.tuned(plan.tuning), plan.schedule, plan.fusion
    if isinstance(schedule, Chain):
        loops = [(chain_loop(schedule, fusion, config), schedule.transfers)]
    elif type(schedule) is tuple and all(isinstance(part, Nest) for part in schedule):
        loops = [(nest_loop(nest, fusion, config), nest.transfers) for nest in schedule]
    else:
        loops = [(loop, None) for loop in _from_work_groups(plan, config)]
    cycles = 0.0 if inlined else _CALL_CYCLES
    for loop, transfers in loops:
        if bandwidth:
            loop = replace(loop, bytes_per_cycle=bandwidth(int(sum(phase.traffic for phase in loop.phases))))
        cycles += loop.cycles(transfers, config)
    return cycles


def _from_work_groups(plan: KernelPlan, config: Config) -> list[TileLoop]:
    """An emitter with loops of its own kind states their cycles as it emits them."""
    with new_context(), ir.Location.unknown():
        kernel = KernelBuilder(plan, "predicted", config)
        emit_into(plan, kernel)
    traffic = sum(value.shape.bytes for value in (*plan.fusion.inputs, *plan.fusion.outputs))
    level, total = model.level_of(traffic, config.target), sum(count * cycles for count, cycles in kernel.estimates)
    return [
        TileLoop([Phase(count * cycles, traffic * count * cycles / total)], count, (), level)
        for count, cycles in kernel.estimates
        if count * cycles
    ]
