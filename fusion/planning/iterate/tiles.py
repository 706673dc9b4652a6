"""The size and the layout of a tile. They depend on the shapes and the target alone, and never on the thread count."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from emitters.ir.target import Config
from fusion.planning.iterate.fields import field_count
from fusion.planning.iterate.independence import Split, callees
from fusion.planning.iterate.shrink import Tiling
from fusion.planning.iterate.stacks import is_write_only
from fusion.planning.iterate.work import own_work, repeated, touched, trips_of
from hlo.ir import Instruction
from indexing.reads import range_sizes

MOST_PRIVATE_BYTES = 2 << 20  # of arrays that one tile holds. They lie on its thread's stack

_FIELD_LIMITS = (64, 32, 16, 8, 4, 2, 1)
_MOST_FIELD_OPS = 1600  # that holding values as fields may grow a region to
_NARROW_FIELDS = 24  # a value with at most this many elements for each of the axis wastes lanes in rows
_LEAST_ROWS = 16  # for a product with a matrix that all elements share: fewer would load it more than they use it
_ENOUGH_TILES = 32  # for the threads of a large machine
_FEW_TILES = 8
_SERIAL_TRIP_WORK = 400_000  # up to which the kernels of one trip of a tile have little use for threads
_CALL_WORK = 16_000  # that one trip of a tile needs, so that the calls of its kernels take no share of the time
_LANES_WORK = 4000  # the same in lanes, where the kernels are inlined: a shorter trip waits for the one before
_LANES_SHARED_SHARE = 64  # as below; the shared work is then on a few lanes, and mostly waits too
_SHARED_SHARE = 8  # a tile's own work is this many times what every tile repeats, if it can be


@dataclass(frozen=True)
class _Trip:
    """One trip of a loop. `own` is the work for one element of the axis, and `shared` what every tile repeats."""

    own: float
    shared: float
    narrow: float  # the part of `own` on values whose rows do not fill vectors
    state_bytes: int  # that each element carries and touches
    held_bytes: int  # that each element carries in all
    carried_bytes: int  # the same with its stacks
    shared_matrix_bytes: int
    widest: int  # bytes of an element

    @staticmethod
    def of(loop: Instruction, split: Split, lanes: int) -> _Trip:
        own = shared = narrow = 0.0
        matrices, widest, largest = {}, 4, 0
        for op, times in repeated(each for inner in callees(loop) for each in inner.instructions):
            axis, cost = split.axes.get(op), own_work(op) * times
            if op.kind == "elementwise" and op not in split.axes and split.extent in op.dims:
                axis = op.dims.index(split.extent)  # it is the same on every trip, and each tile makes its own part
            if axis is None:
                is_test = op.opcode == "reduce" and split.axes.get(op.operands[0]) is not None
                shared += 0 if is_test or op.opcode == "iota" else cost
            elif cost:
                value = (
                    touched(op)
                    if op.kind != "reduction"
                    else max((op, *op.operands), key=lambda v: v.shape.size * (split.axes.get(v) is not None))
                )
                count = value.shape.size // split.extent
                row = next((size for size in reversed(value.dims) if size > 1), 1)
                own += cost / split.extent
                narrow += cost / split.extent * (count <= _NARROW_FIELDS or row < lanes)
                widest, largest = max(widest, op.dtype.bytes), max(largest, value.shape.bytes // split.extent)
                if op.opcode in ("dot", "convolution"):
                    matrices.update({x: x.shape.bytes for x in op.operands if split.axes.get(x) is None})
        body = loop["body"]
        carries = [
            (n, p.shape.bytes // split.extent) for n, p in enumerate(body.parameters) if split.axes.get(p) is not None
        ]
        held = [size for n, size in carries if not is_write_only(loop, n)]
        return _Trip(
            own,
            shared,
            narrow,
            sum(min(size, largest) for size in held) + largest,
            sum(held),
            max(1, sum(size for _, size in carries)),
            sum(matrices.values()),
            widest,
        )


def choose_tiling(loop: Instruction, split: Split, config: Config) -> Tiling | str:
    """Or why tiles would not pay. `most_fields` is only 1 or 0 until the whole region is known."""
    target, extent = config.target, split.extent
    trip = _Trip.of(loop, split, target.vector_bytes // 4)
    lanes, stops = target.vector_bytes // trip.widest, bool(loop.attributes.get("settles"))
    if trip.own * extent <= trip.shared:
        return "most of its work is the same for all elements"
    in_lanes = extent >= lanes and 2 * trip.narrow >= trip.own
    if in_lanes:
        least = 2 * lanes if stops else 8 * lanes  # a tile that stops waits for its slowest element
        wanted = max(least, _LANES_WORK / trip.own, 0 if stops else _LANES_SHARED_SHARE * trip.shared / trip.own)
        cached = min(target.l1_bytes // trip.state_bytes, target.l2_bytes // 2 // trip.carried_bytes)
        tile = _even(
            extent, min(wanted, max(2 * lanes, cached), max(4 * lanes, extent // _FEW_TILES)), lanes, powers=True
        )
    else:
        least = _LEAST_ROWS if trip.shared_matrix_bytes else 1
        wanted = max(_CALL_WORK / trip.own, _SHARED_SHARE * trip.shared / trip.own)
        wanted = min(wanted, extent / _ENOUGH_TILES, target.l1_bytes / trip.state_bytes)
        tile = _even(extent, max(least, wanted), least if least > 1 else 1)
    count = -(-extent // tile)
    if count == 1 and not in_lanes:
        return "it has too few elements for two tiles"
    if count < _FEW_TILES and trip.own * tile > _SERIAL_TRIP_WORK:
        return "a few tiles would leave threads idle that its kernels can use"
    if count > 1 and trip.shared * count > trip.own * extent:
        return "each tile would repeat too much work that all elements share"
    if count > 1 and 2 * trip.shared_matrix_bytes > target.l2_bytes:
        return "each tile would read matrices that exceed the cache"
    if (trip.held_bytes + trip.state_bytes) * tile > MOST_PRIVATE_BYTES // 2:
        return "one tile would exceed the cache"
    if trips_of(loop) < 2:
        return "it makes too few trips"
    return Tiling(extent, tile, int(in_lanes), not config.strict_ieee)


def _even(extent: int, wanted: float, unit: int, powers: bool = False) -> int:
    """About `wanted`, in whole units, so that the last tile overlaps the one before by little."""
    if powers and extent >= _ENOUGH_TILES * wanted:  # whole steps of any unrolling
        return max(unit, 1 << int(wanted).bit_length() - 1)
    count = math.ceil(extent / max(unit, wanted // unit * unit))
    return min(extent, math.ceil(extent / count / unit) * unit)


def most_fields(axes: Iterable[Mapping[Instruction, int | None]]) -> int:
    """The greatest size of a value that may be held as fields, which depends on how much code that would make."""
    counts = [
        (field_count(op, axis), math.prod(range_sizes(op)))
        for each in axes
        for op, axis in each.items()
        if axis is not None and op.kind in ("elementwise", "reduction")
    ]
    budget = max(_MOST_FIELD_OPS, 2 * len(counts))
    fitting = (
        most for most in _FIELD_LIMITS if sum(n * terms for n, terms in counts if n <= most and terms <= most) <= budget
    )
    return next(fitting, 1)
