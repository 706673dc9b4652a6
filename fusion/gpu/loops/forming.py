"""The forms of loops on a GPU, by the CPU's analysis: a tile is one element, for a thread or a group.

A loop whose kernels are to be planned for such a team gets the attribute `team`, with its number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from emitters.gpu.sort.bitonic import LONGEST_IN_THREAD
from emitters.gpu.target import THREADS, GpuTarget, gpu_of
from emitters.ir.target import Config
from emitters.model.work import repeated, touched, trips_of
from fusion.gpu.loops import rates
from fusion.planning import iterate
from fusion.planning.iterate.independence import Split, callees, nested_instructions
from fusion.planning.iterate.shrink import Tiling
from fusion.planning.iterate.stacks import counters
from hlo.ir import Computation, Instruction, map_computations
from hlo.opcodes import OPCODES
from hlo.passes.rewrite import rewrite
from indexing.reads import range_sizes

# Estimates.
_THREAD_ELEMENTS = 64  # of a value that stays in a thread's registers. A larger one costs a load and a store for each
_MEMORY_COST = 4
_GROUP_COST = 2  # of an operation whose operands are in workgroup memory, at computed indices
_MOST_THREAD_ELEMENTS = 1024
_HERO_COST = 16  # for each element of a sort, a scan or a factorisation
_LOAD_COST, _UNCACHED_LOAD_COST = 2, 16  # of a product whose team loads a factor for each multiply-add
_THREAD_ROOM, _GROUP_ROOM = 256, 16 << 10  # bytes of a value that an element keeps from one loop to the next
_MOST_ELEMENT_BYTES = 1 << 20
_MOST_CARRIES = 400  # each may be an argument of the launch


@dataclass(frozen=True)
class _Elements(Tiling):
    def describe(self, loop: Instruction) -> str:
        trips = "until it is done" if loop.attributes.get("settles") else "all trips"
        return f"its {self.extent} elements are independent, and each runs {trips}"


class _Work:
    """What each of `count` teams would do of `ops`. With a `split` they share out its axis, and else each does all."""

    def __init__(self, ops: Iterable[Instruction], count: int, gpu: GpuTarget, split: Split | None = None) -> None:
        self.count, self.gpu, self.split = count, gpu, split
        self.parts: list[tuple[float, int]] = []  # operations, and the threads that could share them
        self.steps = self.reads = self.repeated = self.whole = self.moved = 0.0
        self.largest, self.needs_group = 1, False
        for op, times in repeated(ops):
            if callees(op):
                turns = times * (trips_of(op) if op.opcode == "while" else 1)
                self.steps += turns
                self.reads += turns * (op.opcode == "case" or counters(op)[0] is None)
            elif cost := _operations(op) * times:
                self._add(op, cost, times)

    def _teams_sharing(self, value: Instruction) -> int:
        """A value that never changes has no axis, but each team makes only its own part of it."""
        if not self.split:
            return 1
        axes = self.split.axes
        return self.count if (axes[value] is not None if value in axes else self.count in value.dims) else 1

    def _add(self, op: Instruction, cost: float, times: float) -> None:
        value, terms = touched(op), math.prod(range_sizes(op)) if op.kind == "reduction" else 1
        sharing = max(map(self._teams_sharing, (op, *op.operands) if op.kind in ("reduction", "hero") else (op,)))
        elements, copies = max(1, value.shape.size // sharing), 1 if self.split else self.count
        self.whole += cost * copies
        self.repeated += cost * (sharing == 1)
        self.largest = max(self.largest, elements)
        if op.kind in ("reduction", "hero") or value is not op:
            self.steps += times
            self.moved += times * 2 * value.shape.bytes * copies
        if op.opcode in ("dot", "convolution"):
            factor = max(op.operands, key=lambda x: x.shape.bytes // self._teams_sharing(x))
            size = factor.shape.size // self._teams_sharing(factor)
            if size > _THREAD_ELEMENTS:
                cost *= _LOAD_COST if size * factor.dtype.bytes <= rates.CACHED_BYTES else _UNCACHED_LOAD_COST
        if op.opcode in ("sort", "top_k"):
            self.needs_group |= op.operands[0].dims[op.attributes.get("dimension", -1)] > LONGEST_IN_THREAD
        self.parts.append((cost / sharing, max(1, value.shape.size * terms // sharing)))

    def seconds(self, threads: int) -> float:
        operations = sum(cost * -(-width // threads) / width for cost, width in self.parts)
        if threads > 1:
            alone = operations * rates.OPERATION * _GROUP_COST + self.steps * rates.GROUP_STEP * (
                1 + (threads > self.gpu.subgroup)
            )
        elif self.needs_group or self.largest > _MOST_THREAD_ELEMENTS:
            return math.inf
        else:
            alone = operations * rates.OPERATION * (_MEMORY_COST if self.largest > _THREAD_ELEMENTS else 1)
        return alone * max(1, self.count * threads / (self.gpu.units * rates.BUSY_THREADS))

    @property
    def team(self) -> int:
        return min((1, *(THREADS >> k for k in (3, 2, 1, 0))), key=self.seconds)

    def pays(self, turns: int = 1) -> bool:
        """Against a launch for each step, in each of several `turns`."""
        busy = self.whole * rates.OPERATION / (self.gpu.units * rates.BUSY_THREADS) + self.moved * rates.DEVICE_BYTE
        return self.seconds(self.team) < busy + turns * ((self.steps + 1) * rates.LAUNCH + self.reads * rates.READ_BACK)


def _operations(op: Instruction) -> float:
    """About how many instructions all its elements take."""
    if op.kind in ("control", "source"):
        return 0
    each: float = _HERO_COST if op.kind == "hero" else OPCODES[op.opcode].cost or op.opcode.startswith("dynamic")
    return touched(op).shape.size * (math.prod(range_sizes(op)) if op.kind == "reduction" else each)


class _Policy(iterate.Policy):
    nests = False

    def tiling(self, loop: Instruction, split: Split) -> Tiling | str:
        work = _Work([loop], split.extent, gpu_of(self.config), split)
        if trips_of(loop) < 2:
            return "it makes too few trips"
        if 2 * work.repeated > work.whole:
            return "most of its work is the same for all elements"
        if len(loop.operands) > _MOST_CARRIES:
            return "it carries more arrays than one launch can take"
        if work.largest * 8 > _MOST_ELEMENT_BYTES or not work.pays():
            return "kernels over all of them use the device better than a group for each"
        alone, room = (True, _THREAD_ROOM) if work.team == 1 else (False, _GROUP_ROOM)
        return _Elements(split.extent, 1, int(alone), not self.config.strict_ieee, room, work.team)

    def spreads(self, loop: Instruction, trips: int) -> bool:
        work = _Work(loop["body"].instructions, trips, gpu_of(self.config))
        return work.largest * 8 <= _MOST_ELEMENT_BYTES and len(loop.operands) <= _MOST_CARRIES and work.pays(trips)

    def coupled(self, loop: Instruction, form: str, parallel: bool) -> tuple[Instruction, str]:
        """Sweeps and tiles in time are for a CPU's caches."""
        return loop, form


def form_loops(entry: Computation, config: Config) -> Computation:
    return _with_teams(iterate.form_loops(entry, config, _Policy), gpu_of(config))


def _with_teams(outer: Computation, gpu: GpuTarget) -> Computation:
    """A coupled loop has a team this early only if that is one thread: a group runs kernels as they are."""

    def rule(op: Instruction) -> Instruction | None:
        if not callees(op):
            return None
        if trips := op.attributes.get("parallel"):
            return (
                None
                if "team" in op.attributes
                else op.replace(team=_Work(op["body"].instructions, trips.total, gpu).team)
            )
        plain = op.opcode == "while" and not any("parallel" in inner.attributes for inner in nested_instructions(op))
        if plain and len(op.operands) <= _MOST_CARRIES and (work := _Work([op], 1, gpu)).team == 1 and work.pays():
            return op.replace(team=1)
        return op.replace(**map_computations(op.attributes, lambda inner: _with_teams(inner, gpu)))

    return rewrite(outer, rule)
