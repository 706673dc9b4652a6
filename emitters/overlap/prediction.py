"""The overlap model's time for a whole kernel, as it is planned."""

from __future__ import annotations

from mlir import ir

from emitters.builder.core import new_context
from emitters.dispatch import emit_into
from emitters.kernel import KernelBuilder
from emitters.nest.nest import Nest
from emitters.overlap import model
from emitters.overlap.model import Phase, TileLoop
from emitters.overlap.schedule import chain_loop, nest_loop
from emitters.plan import KernelPlan
from emitters.target import Config
from emitters.tiled.chain import Chain

_CALL_CYCLES = 20


def predicted_cycles(plan: KernelPlan, config: Config, inlined: bool = False) -> float:
    config, schedule, fusion = config.tuned(plan.tuning), plan.schedule, plan.fusion
    if isinstance(schedule, Chain):
        cycles = chain_loop(schedule, fusion, config).cycles(schedule.transfers, config)
    elif type(schedule) is tuple and all(isinstance(part, Nest) for part in schedule):
        cycles = sum(nest_loop(nest, fusion, config).cycles(nest.transfers, config) for nest in schedule)
    else:
        cycles = _from_work_groups(plan, config)
    return cycles if inlined else _CALL_CYCLES + cycles


def _from_work_groups(plan: KernelPlan, config: Config) -> float:
    """An emitter with loops of its own kind states their cycles as it emits them."""
    with new_context(), ir.Location.unknown():
        kernel = KernelBuilder(plan, "predicted", config)
        emit_into(plan, kernel)
    traffic = sum(value.shape.bytes for value in (*plan.fusion.inputs, *plan.fusion.outputs))
    level, total = model.level_of(traffic, config.target), sum(count * cycles for count, cycles in kernel.estimates)
    return sum(
        TileLoop([Phase(count * cycles, traffic * count * cycles / total)], count, (), level).cycles(None, config)
        for count, cycles in kernel.estimates
        if count * cycles
    )
