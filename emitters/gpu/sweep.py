"""The loop, concatenate and dynamic-update-slice emitters. Each thread computes one vector of elements on its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from emitters.cpu.nest import Write
from emitters.gpu.folds import Folds, Partial
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import ALIGNMENT, THREADS, gpu_of
from emitters.gpu.thread_maps import GpuSchedule, Placement, below, element_of, point_at
from emitters.heroes import dynamic_update_slice
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.hero import find_hero, stage_hero
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config, Variant
from emitters.stages import folds, stage_loads, stage_writes
from emitters.values.indices import lane, split_by_lane
from emitters.values.monoid import fold_length
from hlo.dtypes import DType
from hlo.ir import Instruction
from indexing.expr import Expr, variable
from indexing.reads import identity_index, offset_in, range_sizes
from indexing.work import WorkDimensions

# Estimates. A small array needs its threads more than wide accesses, and a long body has no registers for many lanes.
_LEAST_UNROLLED = 4096
_MOST_LANES = 8
_MOST_LANE_INSTRUCTIONS = 1600


@dataclass(frozen=True)
class Sweep:
    """`writes` at each point of `dims`, by the groups from `first_group` on."""

    dims: tuple[int, ...]
    writes: tuple[Write, ...]
    unroll: int
    first_group: int = 0

    @property
    def vectors(self) -> int:
        return math.prod(self.dims) // self.unroll

    def vector(self, group: Expr, thread: Expr, threads: int) -> Expr:
        return (group - self.first_group) * threads + thread

    def at(self, vector: Expr, within: Expr) -> list[Write]:
        point = point_at(self.dims, element_of(vector, within, self.unroll, self.dims))
        return [write.substitute(point) for write in self.writes]


@dataclass(frozen=True)
class Sweeps(GpuSchedule):
    parts: tuple[Sweep, ...]

    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]:
        for part in self.parts:
            vector = part.vector(group, thread, plan.work.items)
            for write in part.at(vector, variable("s0", 0, part.unroll - 1)):
                sizes = range_sizes(write.value) if write.ranges is not None else ()
                ranges = write.ranges and identity_index([1, *sizes], "s")[1:]
                yield Placement(replace(write, ranges=ranges), [part.unroll, *sizes], [below(vector, part.vectors)])


def only_stage(fusion: Fusion) -> Stage | Refusal:
    """The stage of a fusion that has just one, computed element by element."""
    if len(fusion.stages) > 1:
        return Refusal("its stages would have to wait for each other")
    for op in fusion.instructions:
        if op.kind in ("hero", "control") and op.opcode != "get_tuple_element":
            return Refusal(f"{op.name} is a {op.opcode}, which is not computed element by element")
    return fusion.stages[0]


def widest_unroll(dtypes: Iterable[DType], instructions: int, config: Config) -> int:
    """The lanes of a thread whose widest element fills one access."""
    lanes = min(_MOST_LANES, ALIGNMENT // max(dtype.bytes for dtype in dtypes))
    while lanes > 1 and lanes * instructions > _MOST_LANE_INSTRUCTIONS:
        lanes //= 2
    return 1 if config.variant == Variant.SCALAR else lanes


def plan_loop(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    """A reduction is folded by the thread that stores it, in order."""
    stage = only_stage(fusion)
    if isinstance(stage, Refusal):
        return stage
    dims = stage.hero.dims
    writes, _ = stage_writes(stage, identity_index(dims))
    plan = _plan(fusion, find_hero(fusion), [(dims, writes)], config)
    return replace(plan, may_alias=_overwritable(fusion, stage)) if stage.hero.shape.size else plan


def plan_concatenate(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    """Each operand has groups of its own, so no thread chooses among operands."""
    stage = only_stage(fusion)
    if isinstance(stage, Refusal):
        return stage
    hero = stage_hero(stage)
    if hero.opcode != "concatenate" or folds(stage.hero) or hero.dims != stage.hero.dims:
        return Refusal(f"{hero.name} is not a concatenate")
    axis, start, parts = hero["dimension"], 0, []
    for operand in hero.operands:
        index = tuple(e + start if d == axis else e for d, e in enumerate(identity_index(operand.dims)))
        parts.append((operand.dims, stage_writes(stage, index)[0]))
        start += operand.dims[axis]
    return _plan(fusion, hero, parts, config)


def plan_update(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    """Threads cover the update alone, and write into the operand's own buffer."""
    found = dynamic_update_slice.in_place_writes(fusion)
    if isinstance(found, Refusal):
        return found
    updates, writes, aliases = found
    parts = [(write.value.dims, [write]) for write in writes]
    return replace(_plan(fusion, updates[0], parts, config), aliases=aliases)


def _plan(
    fusion: Fusion, hero: Instruction, parts: Sequence[tuple[tuple[int, ...], Sequence[Write]]], config: Config
) -> KernelPlan:
    sweeps = [Sweep(d, tuple(w), _unroll(fusion, d, w, config)) for d, w in parts if math.prod(d)]
    width = gpu_of(config).subgroup
    threads = min(THREADS, -(-max((sweep.vectors for sweep in sweeps), default=1) // width) * width)
    groups = 0
    for number, sweep in enumerate(sweeps):
        sweeps[number] = replace(sweep, first_group=groups)
        groups += -(-sweep.vectors // threads)
    work = WorkDimensions(max(1, groups), threads, (max((sweep.unroll for sweep in sweeps), default=1),))
    return KernelPlan(fusion, hero, work, Sweeps(tuple(sweeps)))


def _unroll(fusion: Fusion, dims: tuple[int, ...], writes: Sequence[Write], config: Config) -> int:
    """The most lanes that divide the work and lie a fixed distance apart in every array."""
    size = math.prod(dims)
    if size < _LEAST_UNROLLED:
        return 1
    found = trace([each for write in writes for each in write.evaluations], set(fusion.inputs))
    streams = [*found.loads, *((target, write.at) for write in writes for target in write.targets)]
    unroll = widest_unroll((array.dtype for array, _ in streams if array.shape.size > 1), found.size, config)
    while unroll > 1:
        if size % unroll == 0:
            if next(n for n in reversed(dims) if n > 1) % unroll == 0:
                break
            point = point_at(dims, element_of(variable("v", 0, size // unroll - 1), lane(unroll), unroll, dims))
            offsets = (offset_in(fusion.stored_shape(array), index).substitute(point) for array, index in streams)
            if not any(split_by_lane(offset).varying.terms for offset in offsets):
                break
        unroll //= 2
    return unroll


def _overwritable(fusion: Fusion, stage: Stage) -> tuple[tuple[int, int], ...]:
    """The (output, input) pairs where a thread reads only the elements of the input that it then writes."""
    offsets: dict[Instruction, set[Expr]] = {}
    for array, index in stage_loads(stage):
        offsets.setdefault(array, set()).add(offset_in(fusion.stored_shape(array), index))
    return tuple(
        (number, source)
        for number, output in enumerate(fusion.outputs)
        for source, array in enumerate(fusion.inputs)
        if (array.dtype, array.shape.size) == (output.dtype, output.shape.size)
        and offsets.get(array) == {offset_in(fusion.stored_shape(output), identity_index(output.dims))}
    )


def emit(plan: KernelPlan, kernel: GpuKernel) -> None:
    for part in plan.schedule.parts:
        with kernel.within(part.vector(kernel.group, kernel.thread, plan.work.items), part.vectors) as vector:
            compute_and_store(kernel, part.at(vector, lane(part.unroll)), part.unroll)


def compute_and_store(kernel: GpuKernel, writes: Sequence[Write], lanes: int) -> None:
    """All loads come before all stores, so an output may share an input's buffer."""
    if writes[0].ranges is None:
        values = {target: kernel.value(write.value, write.index) for write in writes for target in write.targets}
    else:
        reductions, length = Folds(kernel, [write.value for write in writes], lanes), fold_length(writes[0].value)

        def visit(step: Expr, partial: Partial) -> Partial:
            return kernel.update_within(step, length, partial, lambda k: reductions.step(partial, writes[0].index, k))

        values = reductions.finish(reductions.over(length, visit), writes)
    for write in writes:
        for target in write.targets:
            if target in kernel.outputs:
                kernel.outputs[target].store(write.at, values[target])
