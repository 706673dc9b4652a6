"""The size and the layout of a tile. They depend on the shapes and the target alone, and never on the thread count.

The constants are fitted to `benchmarks/run.py -k loops` on a Zen 5.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from emitters.ir.target import Config, Target
from emitters.model.machines import machine_of
from emitters.model.threads import has_use_for_threads
from emitters.model.work import op_cycles, repeated, touched, trips_of
from fusion.planning.iterate.fields import field_count
from fusion.planning.iterate.independence import Split, callees, changing_carries
from fusion.planning.iterate.shrink import Tiling
from fusion.planning.iterate.stacks import is_write_only
from hlo.ir import Instruction
from indexing.reads import range_sizes
from indexing.rounding import round_up
from indexing.separable import separable_axes

MOST_PRIVATE_BYTES = 2 << 20  # of arrays that one tile holds. They lie on its thread's stack

_KEEP_ROWS_WHOLE = ("dynamic_slice", "dynamic_update_slice", "reshape")
_FIELD_LIMITS = (36, 16, 8, 4, 2, 1)
_MOST_FIELD_OPS = 1600  # that holding values as fields may grow a region to
_NARROW_FIELDS = 24  # a value with at most this many elements for each of the axis wastes lanes in rows
_NARROW_SHARE = 0.5  # of the work, from which vectors run across the elements
_BUSY_LANES = 0.75  # if the elements fill less of their vectors, they must fill more than rows would
_LEAST_ROWS = 16  # for a product with a matrix that all elements share: fewer would load it more than they use it
_LEAST_RUN_BYTES = 512  # of neighbouring elements, where a tile cuts across the rows of a value
_ENOUGH_TILES = 32  # for the threads of a large machine
_FEW_TILES = 8

# The cycles that one trip of a tile needs. In rows that hides the calls of its kernels. In lanes they are inlined, and
# it hides the wait for the trip before, which is longer if that trip decides whether there is another.
_ROWS_WORK, _LANES_WORK, _STOPPING_WORK = 400, 90, 90
_LEAST_WORK = 8  # in rows, even if that leaves few tiles
# The same in vectors. A lookup is a long wait. A tile that stops waits for its slowest element, and so is smaller.
_LEAST_VECTORS, _LEAST_VECTORS_WITH_LOOKUPS, _LEAST_STOPPING_VECTORS = 8, 16, 2
# A tile's own work is this many times what every tile repeats, if it can be. In lanes that is on a few of them.
_ROWS_SHARE, _LANES_SHARE = 8, 64


@dataclass
class _Trip:
    """One trip of a loop. All is for one element of the axis, but for what is `shared`, which every tile repeats."""

    is_flat: bool  # no op tells the dimensions behind the axis apart, so they are one row
    work: float = 0  # in cycles
    narrow_work: float = 0  # on values whose rows do not fill vectors
    shared_work: float = 0
    widest: int = 4  # bytes of an element
    largest: int = 0  # bytes of a value
    held: dict[Instruction, int] = field(default_factory=dict)  # the bytes of each carry that is read
    changing: set[Instruction] = field(default_factory=set)  # among those
    stacked: int = 0
    looks_up: bool = False
    shared_matrices: dict[Instruction, int] = field(default_factory=dict)
    runs: list[tuple[int, float]] = field(default_factory=list)  # of values cut across: contiguous bytes, and the work

    @property
    def touched_bytes(self) -> int:
        return max(1, self.largest + sum(min(size, self.largest) for size in self.held.values()))

    @property
    def least_for_runs(self) -> int:
        """The elements of a tile with which most of the work is on runs that are long enough."""
        total = 0.0
        for run, work in sorted(self.runs):
            if (total := total + work) > self.work / 4:
                return -(-_LEAST_RUN_BYTES // run)
        return 1

    @staticmethod
    def of(loop: Instruction, split: Split, target: Target) -> _Trip:
        tiled = (op for op, axis in split.axes.items() if axis is not None)
        trip = _Trip(is_flat=all(op.kind in ("source", "elementwise") or op.opcode in _KEEP_ROWS_WHOLE for op in tiled))
        for op, times in repeated(each for inner in callees(loop) for each in inner.instructions):
            axis, cost = split.axes.get(op), op_cycles(op, target) * times
            if op.kind == "elementwise" and op not in split.axes and split.extent in op.dims:
                axis = op.dims.index(split.extent)  # it is the same on every trip, and each tile makes its own part
            if axis is not None and op.opcode in ("dynamic_slice", "dynamic_update_slice"):
                vectors = touched(op).shape.bytes / target.vector_bytes / split.extent
                trip._add_run(op.operands[0], touched(op), axis, vectors * times / machine_of(target).issue_width)
            if axis is not None and cost:
                trip._add(op, axis, cost, split.extent, target.vector_bytes // 4)
            elif op.opcode != "iota" and (op.opcode != "reduce" or split.axes.get(op.operands[0]) is None):
                trip.shared_work += cost
        for number, carry in enumerate(loop["body"].parameters):
            if split.axes.get(carry) is not None and is_write_only(loop, number):
                trip.stacked += carry.shape.bytes // split.extent
            elif split.axes.get(carry) is not None:
                trip.held[carry] = carry.shape.bytes // split.extent
        trip.changing = trip.held.keys() & {loop["body"].parameters[number] for number in changing_carries(loop)}
        return trip

    def _add(self, op: Instruction, axis: int, cost: float, extent: int, lanes: int) -> None:
        value, along = touched(op), axis
        for operand, k in zip(op.operands, separable_axes(op)[axis], strict=True) if op.kind == "reduction" else ():
            if k is not None and operand.shape.size > value.shape.size:
                value, along = operand, k
            elif k is None and op.opcode in ("dot", "convolution"):
                self.shared_matrices[operand] = operand.shape.bytes
        row = next((size for size in reversed(value.dims) if size > 1), 1)
        row = max(row, math.prod(value.dims[along + 1 :])) if self.is_flat else row
        self.work += cost / extent
        if op.opcode not in ("scatter", "dynamic_slice", "dynamic_update_slice"):
            self._add_run(value, value, along, cost / extent)
        self.looks_up |= op.opcode == "gather"
        is_narrow = value.shape.size <= _NARROW_FIELDS * extent or row < lanes
        across, within = (size / round_up(size, lanes) for size in (extent, row))  # the shares of busy lanes
        self.narrow_work += cost / extent * (is_narrow and (across >= _BUSY_LANES or across > within))
        self.widest, self.largest = max(self.widest, op.dtype.bytes), max(self.largest, value.shape.bytes // extent)

    def _add_run(self, array: Instruction, part: Instruction, axis: int, work: float) -> None:
        if math.prod(array.dims[:axis]) > 1:
            self.runs.append((math.prod(part.dims[axis + 1 :]) * part.dtype.bytes, work))


def choose_tiling(loop: Instruction, split: Split, config: Config) -> Tiling | str:
    """Or why tiles would not pay. `most_fields` is only 1 or 0 until the whole region is known."""
    target, extent = config.target, split.extent
    trip = _Trip.of(loop, split, target)
    if trip.work * extent <= trip.shared_work:
        return "most of its work is the same for all elements"
    if not trip.changing and trips_of(loop) >= _ENOUGH_TILES:
        return "no trip hands them on to the next"
    lanes = target.vector_bytes // trip.widest
    in_lanes = extent >= lanes and trip.narrow_work >= _NARROW_SHARE * trip.work
    stops = bool(loop.attributes.get("settles"))
    tile = _lanes_tile(trip, extent, lanes, stops, target) if in_lanes else _rows_tile(trip, extent, target)
    count = -(-extent // tile)
    if count == 1 and not in_lanes:
        return "it has too few elements for two tiles"
    if count < _FEW_TILES and has_use_for_threads(trip.work * tile, target):
        return "a few tiles would leave threads idle that its kernels can use"
    if count > 1 and trip.shared_work * count > trip.work * extent:
        return "each tile would repeat too much work that all elements share"
    if count > 1 and 2 * sum(trip.shared_matrices.values()) > target.l2_bytes:
        return "each tile would read matrices that exceed the cache"
    if (sum(trip.held.values()) + trip.touched_bytes) * tile > MOST_PRIVATE_BYTES // 2:
        return "one tile would exceed the cache"
    copied = sum(trip.held[carry] for carry in trip.changing if trip.held[carry] > trip.largest)
    if count > 1 and 2 * copied / machine_of(target).l2.bytes_per_cycle > trip.work * trips_of(loop):
        return "copying their tables to a tile and back would take longer than its trips"
    if trips_of(loop) < 2:
        return "it makes too few trips"
    return Tiling(extent, tile, int(in_lanes), not config.strict_ieee)


def _lanes_tile(trip: _Trip, extent: int, lanes: int, stops: bool, target: Target) -> int:
    if stops:
        wanted = max(_LEAST_STOPPING_VECTORS * lanes, _STOPPING_WORK / trip.work)
    else:
        least = _LEAST_VECTORS_WITH_LOOKUPS if trip.looks_up else _LEAST_VECTORS
        wanted = max(least * lanes, _LANES_WORK / trip.work, _LANES_SHARE * trip.shared_work / trip.work)
    carried = max(1, sum(trip.held.values()) + trip.stacked)
    cached = max(2 * lanes, min(target.l1_bytes // trip.touched_bytes, target.l2_bytes // 2 // carried))
    spread = max(lanes, min(4 * lanes, _ROWS_WORK / trip.work), extent // _FEW_TILES)
    vectors = int(min(wanted, cached, spread)) // lanes
    return _even(extent, lanes << vectors.bit_length() - 1, lanes)  # whole steps of any unrolling


def _rows_tile(trip: _Trip, extent: int, target: Target) -> int:
    least = math.ceil(max(_LEAST_ROWS if trip.shared_matrices else 1, trip.least_for_runs, _LEAST_WORK / trip.work))
    wanted = max(_ROWS_WORK, _ROWS_SHARE * trip.shared_work) / trip.work
    wanted = min(wanted, extent / _ENOUGH_TILES, target.l1_bytes / trip.touched_bytes)
    wanted = max(least, int(wanted) // least * least)
    return wanted if extent >= _FEW_TILES * wanted else math.ceil(extent / max(1, round(extent / wanted)))


def _even(extent: int, wanted: int, unit: int) -> int:
    """Up to `wanted`, in whole units, so that the last tile overlaps the one before by little."""
    count = math.ceil(extent / wanted)
    return wanted if count >= _FEW_TILES else min(extent, math.ceil(extent / count / unit) * unit)


def most_fields(axes: Iterable[Mapping[Instruction, int | None]]) -> int:
    """The greatest size of a value that may be held as fields, which depends on how much code that would make."""
    counts = [
        (field_count(op, axis), math.prod(range_sizes(op)))
        for each in axes
        for op, axis in each.items()
        if axis is not None and op.kind in ("elementwise", "reduction")
    ]
    budget = max(_MOST_FIELD_OPS, 2 * len(counts))
    fitting = (most for most in _FIELD_LIMITS if sum(n * k for n, k in counts if max(n, k) <= most) <= budget)
    return next(fitting, 1)
