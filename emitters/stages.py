"""Scheduling and emitting one stage of a fusion, whole or a tile of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from emitters.cpu.nest import Nest, Write, emit_nest, plan_nest
from emitters.heroes.scan import Scan, emit_scan, plan_scan
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion, Stage, producer
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.values.buffer import Buffer
from emitters.values.kernel import KernelBuilder
from emitters.values.monoid import is_unrolled
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Index
from indexing.reads import identity_index, range_sizes

_loads: WeakKeyDictionary[Stage, list[tuple[Instruction, Index]]] = WeakKeyDictionary()


def folds(hero: Instruction) -> bool:
    """Whether a stage with this hero has loops that reduce."""
    return hero.kind == "reduction" and not is_unrolled(hero)


def foreign_op(fusion: Fusion) -> Refusal | None:
    """A refusal if some op of the fusion needs an emitter of its own."""
    for op in fusion.instructions:
        if op.kind in ("hero", "control") and op.opcode not in ("cumulative", "get_tuple_element"):
            return Refusal(f"{op.name} is a {op.opcode}, which is not computed element by element")
    return None


def stage_writes(stage: Stage, index: Index) -> tuple[list[Write], Index]:
    """What the stage stores at `index`, and the variables that its reductions range over."""
    if not folds(stage.hero):
        return [Write(result, index, (result,), index) for result in stage.results], ()
    ranges = identity_index(range_sizes(stage.hero), "r")
    targets = [tuple(result for result in stage.results if producer(result) is hero) for hero in stage.heroes]
    return [Write(hero, index, own, index, ranges) for hero, own in zip(stage.heroes, targets, strict=True)], ranges


def stage_loads(stage: Stage) -> list[tuple[Instruction, Index]]:
    """Each input with each index that it is read at, in terms of the results' `identity_index`."""
    if stage not in _loads:
        writes, _ = stage_writes(stage, identity_index(stage.hero.dims))
        _loads[stage] = list(trace([each for w in writes for each in w.evaluations], stage.stored).loads)
    return _loads[stage]


def plan_stage(
    stage: Stage,
    shape_of: Callable[[Instruction], Shape],
    config: Config,
    tiles: bool,
    origin: Index = (),
    dims: tuple[int, ...] | None = None,
) -> Nest:
    """The nest over a stage's results, or over their tile of `dims` at `origin`. It follows the layout in memory."""
    shape = shape_of(stage.results[0])
    local = identity_index(shape.dims if dims is None else dims)
    writes, ranges = stage_writes(stage, tuple(a + b for a, b in zip(origin, local, strict=True)) if origin else local)
    points = [local[d] for d in reversed(shape.minor_to_major)]
    repeats = max(1, stage.hero.shape.size // math.prod(dims)) if dims else 1
    return plan_nest(points, ranges, writes, stage.stored, shape_of, config, tiles, repeats)


def plan_in_sequence(fusion: Fusion, hero: Instruction, config: Config, tiles: bool) -> KernelPlan:
    """Each stage in full, one after another, with the values between them in temporaries."""
    schedule = tuple(
        plan_scan(stage.hero, config)
        if stage.hero.opcode == "cumulative"
        else plan_stage(stage, fusion.stored_shape, config, tiles)
        for stage in fusion.stages
    )
    last = schedule[-1]
    pairs = last.overwritable if len(schedule) == 1 and isinstance(last, Nest) else ()
    return KernelPlan(
        fusion, hero, last.work, schedule,
        may_alias=argument_numbers(fusion, pairs),
        temporaries=tuple(fusion.stored_shape(r) for r in fusion.results if r not in fusion.outputs),
    )  # fmt: skip


def emit_in_sequence(plan: KernelPlan, kernel: KernelBuilder) -> None:
    fusion = plan.fusion
    inner = [result for result in fusion.results if result not in fusion.outputs]
    buffers: Mapping[Instruction, Buffer] = {**kernel.outputs, **dict(zip(inner, kernel.temporaries, strict=True))}
    for stage, schedule in zip(fusion.stages, plan.schedule, strict=True):
        if isinstance(schedule, Scan):
            emit_scan(kernel, schedule, buffers[stage.hero])
        else:
            emit_nest(kernel, schedule, buffers)
        kernel.stored.update((result, buffers[result]) for result in stage.results)


def argument_numbers(fusion: Fusion, pairs: tuple[tuple[Instruction, Instruction], ...]) -> tuple[tuple[int, int], ...]:
    """The (output, input) numbers of those `pairs` that are an output and an input of the fusion."""
    outputs, inputs = fusion.outputs, fusion.inputs
    return tuple((outputs.index(a), inputs.index(b)) for a, b in dict.fromkeys(pairs) if a in outputs and b in inputs)
