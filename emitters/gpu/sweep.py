"""A sweep on a GPU. Each thread computes one vector of elements on its own, and neighbours take neighbouring ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from emitters.gpu.target import ALIGNMENT, gpu_of
from emitters.ir.building import groups, loop, where
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Carry, Compute, Node, Role, Schedule
from emitters.ir.statement import Statement
from emitters.ir.target import Config, Variant
from emitters.values.indices import lane, split_by_lane
from hlo.dtypes import DType
from indexing.expr import variable
from indexing.reads import delinearize, offset_in
from indexing.rounding import round_up

# Estimates. A small array needs its threads more than wide accesses, and a long body has no registers for many lanes.
_LEAST_UNROLLED = 4096
_MOST_LANES = 8
_MOST_LANE_INSTRUCTIONS = 1600


def plan_sweep(fusion: Fusion, statements: Sequence[Statement], config: Config) -> Schedule:
    """Each statement has groups of its own, in one launch. A reduction is folded by the thread that stores it."""
    parts = [(statement, _lanes(fusion, statement, config)) for statement in statements if statement.size]
    counts, gpu = [statement.size // lanes for statement, lanes in parts], gpu_of(config)
    most = max(counts, default=1)
    threads = 1 if most == 1 and gpu.has_loop_kernels else min(gpu.threads, round_up(most, gpu.subgroup))
    group = variable("group", 0, max(1, sum(-(-count // threads) for count in counts)) - 1)
    thread, first, body = variable("thread", 0, threads - 1), 0, list[Node]()
    for (statement, lanes), count in zip(parts, counts, strict=True):
        vector, within = variable("vector", 0, count - 1), variable("element", 0, lanes - 1)
        leaf: Node = Compute(statement, point := delinearize(vector * lanes + within, statement.dims))
        if statement.ranges is not None:
            sizes = [each.high + 1 for each in statement.ranges]
            step = variable("step", 0, math.prod(sizes) - 1)
            folding = loop(Role.REDUCE, step, Compute(statement, point, delinearize(step, sizes)))
            leaf = Carry(folding, Compute(statement, point))
        body += where(vector, (group - first) * threads + thread, *loop(Role.LANE, within, leaf))
        first += -(-count // threads)
    return groups([group], *loop(Role.THREAD, thread, *body))


def widest_vector(dtypes: Iterable[DType], instructions: int, config: Config) -> int:
    """The lanes of a thread whose widest element fills one access."""
    lanes = min(_MOST_LANES, ALIGNMENT // max(dtype.bytes for dtype in dtypes))
    while lanes > 1 and lanes * instructions > _MOST_LANE_INSTRUCTIONS:
        lanes //= 2
    return 1 if config.variant == Variant.SCALAR else lanes


def _lanes(fusion: Fusion, statement: Statement, config: Config) -> int:
    """The most that divide the work and lie a fixed distance apart in every array."""
    size, dims, found = statement.size, statement.dims, statement.accesses
    if size < _LEAST_UNROLLED:
        return 1
    streams = [*found.loads, *((target, write.at) for write in statement.writes for target in write.targets)]
    lanes = widest_vector((array.dtype for array, _ in streams if array.shape.size > 1), found.size, config)
    while lanes > 1:
        if size % lanes == 0:
            if next(n for n in reversed(dims) if n > 1) % lanes == 0:
                break
            point = statement.variables_at(delinearize(variable("v", 0, size // lanes - 1) * lanes + lane(lanes), dims))
            offsets = (offset_in(fusion.stored_shape(array), index).substitute(point) for array, index in streams)
            if not any(split_by_lane(offset).varying.terms for offset in offsets):
                break
        lanes //= 2
    return lanes
