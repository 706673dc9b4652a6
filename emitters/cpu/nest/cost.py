"""The cost of a nest under a choice of lanes and unrolling, in vector instructions. The constants are estimates."""

from __future__ import annotations

import math
from collections.abc import Sequence

from emitters.cpu.nest.axis import Axis
from emitters.cpu.nest.space import IterationSpace, Stream
from emitters.ir.backend import Backend
from emitters.ir.target import Target
from emitters.model.machines import machine_of
from emitters.values.buffer import DENSE_STRIDE, reads_squares, square_side
from emitters.values.monoid import Monoid
from indexing.expr import ZERO, Variable

LEAST_GAIN = 1.035  # that a body of twice the size has to bring, since it takes twice as long to compile
_LOOP_OVERHEAD = 1.5
_ACCUMULATOR_LATENCY = 8  # a step of a reduction takes at least this long, however little it does
_TREE_STEPS = 64
_LANE_BY_LANE = 2  # a scalar access with its insert or extract
_SQUARE_ROW = 1.5  # a load of 16 bytes with its insert, and its share of the shuffles that transpose it
_GATHERED_LANE = 4
_EXTRA_STREAM = 0.25  # each further row that one step touches competes for cache sets and prefetchers
_FAR_ACCESS = 6  # more for each cache line that a step leaves mostly unused, in an array beyond the L1 cache
_MOST_ACCESS = 1024  # for one load or store in a body, beyond which each costs dearly: 3,600 took LLVM ten seconds
_ACCUMULATOR_CODE = 10  # instructions that start one, merge its partial sums and fold its lanes
_CODE_SIZE = 2  # of each instruction in the body, so that short nests stay small and compile fast


def nest_cost(
    space: IterationSpace, axes: Sequence[Axis], width: int, backend: Backend, repeats: int
) -> tuple[float, float]:
    """The instructions that run, and the charge for its code.

    `width` is the number of lanes in one register, and `repeats` how often the nest runs.
    """
    target, writes = backend.config.target, space.statement.writes
    loops = [axis for axis in axes if not axis.unrolled]
    tiled = [axis for axis in axes if axis.tile > 1]
    unrolled = [axis for axis in axes if axis.unrolled]
    steps = math.prod(axis.steps for axis in loops)

    def runs(variables: frozenset[Variable]) -> float:
        """How often something that depends on `variables` runs, once LLVM has hoisted it."""
        count = 1.0
        for number in reversed(range(len(loops))):
            if loops[number].variable in variables:
                count = math.prod(
                    axis.size / axis.tile if axis.tile > width else axis.steps for axis in loops[: number + 1]
                )
                break
        return count * math.prod(axis.steps for axis in unrolled if axis.variable in variables)

    def registers(variables: frozenset[Variable]) -> int:
        used = [number for number, axis in enumerate(tiled) if axis.variable in variables]
        return -(-math.prod(axis.tile for axis in tiled[used[0] :]) // width) if used else 1

    total = sum(cost * runs(variables) * registers(variables) for variables, cost in space.work)
    overhead = 0.0  # instructions, besides the body's arithmetic
    for stream in space.streams:
        cost = _access_cost(stream, tiled, unrolled, loops, width, target) / _sharers(stream, space, tiled, unrolled)
        total += stream.weight * cost * runs(stream.offset.variables)
        code = cost * math.prod(axis.steps for axis in unrolled if axis.variable in stream.offset.variables)
        overhead += code
        total += max(0, code - _MOST_ACCESS) * _MOST_ACCESS
    total += _LOOP_OVERHEAD * steps
    lanes = math.prod(axis.tile for axis in tiled)
    copies = -(-lanes // width) * math.prod(axis.steps for axis in unrolled)
    idle = max(0.0, space.size - space.live * math.prod(axis.steps for axis in unrolled))
    for axis in tiled if idle else ():  # a vector that straddles a cut computes both sides
        total += steps * min(1.0, len(space.cuts(axis)) / axis.steps) * copies * idle
    if any(axis.reduced for axis in axes):
        outputs = math.prod(axis.steps for axis in axes if not axis.reduced) * len(writes)
        across = math.prod(axis.tile for axis in tiled if axis.reduced)
        folding = -(-lanes // width) + 3 * max(lanes / width, math.log2(min(across, width))) * (across > 1)
        # A long float sum is a tree of short chains, which overlap.
        is_tree = steps > _TREE_STEPS * outputs and all(Monoid.of(w.value).rounds for w in writes if w.ranges)
        total = max(total, _ACCUMULATOR_LATENCY * steps / (1 + is_tree)) + outputs * (folding + _ACCUMULATOR_LATENCY)
        accumulators = copies * sum(len(write.value.shapes) for write in writes if write.ranges is not None)
        overhead += _ACCUMULATOR_CODE * accumulators
        total += 2 * steps * max(0, accumulators - target.vector_registers * 3 // 4)
    else:
        total *= LEAST_GAIN ** math.log2(-(-lanes // width))
    ragged = math.prod(1 + bool(axis.size % axis.tile) for axis in tiled)
    price = machine_of(target).issue_width * backend.code_price
    return total, ((_CODE_SIZE + price) * space.live * copies + price * overhead) * ragged / repeats


def _sharers(stream: Stream, space: IterationSpace, tiled: Sequence[Axis], unrolled: Sequence[Axis]) -> float:
    """How many loads of a record's fields share one load of each record, in the measure of a lane-by-lane load."""
    if stream.is_store or len(tiled) != 1:
        return 1
    offset, dtype = stream.offset, stream.shape.dtype
    stride, own = offset.coefficient(tiled[0].variable), [a for a in unrolled if offset.coefficient(a.variable)]
    base = offset.substitute({axis.variable: ZERO for axis in own})
    if not reads_squares(base, stride, tiled[0].tile, dtype):
        return 1
    fields = sum(other.array is stream.array and (other.offset - offset).is_constant for other in space.streams)
    fields *= math.prod(axis.size for axis in own if abs(offset.coefficient(axis.variable)) < stride)
    return max(1, _LANE_BY_LANE / _SQUARE_ROW * min(fields, stride) / -(-stride // square_side(dtype)))


def _access_cost(
    stream: Stream, tiled: Sequence[Axis], unrolled: Sequence[Axis], loops: Sequence[Axis], width: int, target: Target
) -> float:
    offset = stream.offset
    moving = [axis for axis in tiled if axis.variable in offset.variables]
    lanes = math.prod(axis.tile for axis in tiled)
    strides = {axis.variable: abs(offset.coefficient(axis.variable)) for axis in moving}
    if any(not isinstance(atom, Variable) and not atom.variables.isdisjoint(strides) for atom, _ in offset.terms):
        return _GATHERED_LANE * lanes

    span, separate = 1, 1  # the lanes fall into `separate` runs of `span` elements
    for axis in sorted(moving, key=lambda axis: strides[axis.variable]):
        stride = strides[axis.variable]
        fields = math.prod(other.size for other in unrolled if 0 < abs(offset.coefficient(other.variable)) < stride)
        reach = max(span * fields, 1 if stream.is_store else DENSE_STRIDE)
        if separate == 1 and stride <= reach and (stride <= DENSE_STRIDE * span or stream.is_store):
            span += stride * (axis.tile - 1)
        else:
            separate *= axis.tile
    cost: float = separate * (_LANE_BY_LANE if span == 1 and separate > 1 else -(-span // width))
    apart = any(abs(offset.coefficient(axis.variable)) > 4 * width for axis in unrolled)
    cost += _EXTRA_STREAM * (separate - 1 + apart)
    if moving and span > 1:
        last = tiled[-1]
        in_order = offset.coefficient(last.variable) == 1 and (last.tile % width == 0 or span == lanes)
        if not in_order:
            sources = min(-(-span // width), strides.get(last.variable, 1))  # registers that one is picked from
            cost += -(-lanes // width) * (3 if separate > 1 and last.variable in strides else max(1, sources - 1))
    if stream.shape.bytes > target.l1_bytes and loops and span * stream.shape.dtype.bytes < 32:
        inner = abs(offset.coefficient(loops[-1].variable)) * loops[-1].tile * stream.shape.dtype.bytes
        cost += _FAR_ACCESS * separate * (inner > 64)
    return cost
