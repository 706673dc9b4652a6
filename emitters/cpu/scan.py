"""A scan on a CPU. Lanes run along what lies behind the scanned axis, in strips, or else along that axis."""

from __future__ import annotations

from emitters.heroes.tiled.scan import Scan
from emitters.ir.building import allocate, groups, workspace
from emitters.ir.schedule import Access, Loop, Primitive, Role, Schedule, Storage
from emitters.ir.target import Config
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import PRED
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, constant, of_atom, variable, variable_atom

_STRIP_BYTES = 1024  # a work group takes at least this much of each row, so that hardware prefetch gets going
_MOST_STRIP_BYTES = 8192  # so that the carries of a row stay in the L1 cache
_ENOUGH_STRIPS = 8  # or one for each thread: how the columns are dealt out changes no result
_STEP_VECTORS = 4  # along the lanes: LLVM's shuffles wait for the carried total, so one vector a step took 17 cycles
_ALONG_CYCLES, _ACROSS_CYCLES = 6, 2  # for each vector; estimates


def plan_scan(op: Instruction, config: Config) -> Schedule:
    scan = Scan(op)
    outer = variable("line", 0, scan.outer - 1)
    if scan.inner == 1:
        return _along_lanes(scan, outer, config.lanes(op.dtype))
    return _across_lanes(scan, outer, config.lanes(op.dtype), max(_ENOUGH_STRIPS, config.threads * config.threaded))


def _along_lanes(scan: Scan, outer: Expr, width: int) -> Schedule:
    """Scan each vector in log2(lanes) shifts, and then bring in the total so far, which alone is carried."""
    source, init = scan.op.operands
    wide = width * _STEP_VECTORS if 1 < width <= 16 and scan.length >= 4 * _STEP_VECTORS * width else width

    def emit(kernel: KernelBuilder, site: Site) -> None:
        def step(start: Expr, lanes: int, carry: list[Value]) -> list[Value]:
            index = scan.index(site(outer), start + lane(lanes), ZERO)
            value = kernel.value(source, index).splat(lanes)
            for half in (1 << k for k in range((lanes - 1).bit_length())):
                # The upper half of each block of 2 * half takes in the last lane of the lower half.
                lower = value.shuffle([k // half * half - 1 if k & half else k for k in range(lanes)])
                upper = kernel.builder.constant([bool(k & half) for k in range(lanes)], PRED)
                value = upper.select(scan.combine(lower, value), value)
            so_far = [part.shuffle([k % part.lanes for k in range(lanes)]) for part in carry]
            kernel.outputs[scan.op].store(index, scan.total(so_far, value))
            return scan.advance(carry, value.shuffle([lanes - 1] * width))

        whole, rest = divmod(scan.length, wide)
        carried = scan.start(kernel.value(init, ()).splat(width))
        if whole:
            carried = kernel.fold(0, whole, carried, lambda k, values: step(k * wide, wide, values))
        if rest:
            step(constant(whole * wide), rest, carried)

    along = variable("position", 0, scan.length - 1)
    index, cycles = scan.index(outer, along, ZERO), _ALONG_CYCLES * scan.length / width
    name = f"scan a line, {wide} lanes at a time"
    return groups([outer], Primitive(name, emit, (along,), [Access(source, index)], [Access(scan.op, index)], cycles))


def _across_lanes(scan: Scan, outer: Expr, width: int, wanted: int) -> Schedule:
    """Row after row, with a carry for each column in scratch."""
    op, (source, init), row_bytes = scan.op, scan.op.operands, scan.inner * scan.op.dtype.bytes
    strips = max(1, min(-(-wanted // scan.outer), row_bytes // _STRIP_BYTES), -(-row_bytes // _MOST_STRIP_BYTES))
    vectors, (whole, rest) = -(-scan.inner // width), divmod(scan.inner, width)
    span = -(-vectors // strips)
    strip = variable("strip", 0, -(-vectors // span) - 1)
    row, vector = variable_atom("row", 0, scan.length - 1), variable_atom("vector", 0, vectors - 1)
    carries = [workspace(name, op.dtype, span * width) for name in ("totals", "errors")[: scan.carries]]

    def step(lanes: int, is_first: bool) -> Primitive:
        def emit(kernel: KernelBuilder, site: Site) -> None:
            index = scan.index(site(outer), site(of_atom(row)), site(of_atom(vector)) * width + lane(lanes))
            at = kernel.indices.value(site(of_atom(vector) - strip * span) * width)
            memories = [kernel.stored[carry].memory for carry in carries]
            before = scan.start(kernel.value(init, ())) if is_first else [each.load(at, width) for each in memories]
            later = kernel.value(source, index).splat(lanes)
            after = scan.advance(before, later.shuffle([n % lanes for n in range(width)]))
            kernel.outputs[op].store(index, after[0].splat(width).shuffle(range(lanes)))
            for memory, value in zip(memories, after, strict=True):
                memory.store(at, value.splat(width))

        within = variable("column", 0, lanes - 1)
        index = scan.index(outer, of_atom(row), of_atom(vector) * width + within)
        name = "start the totals" if is_first else "add to the totals"
        return Primitive(name, emit, (within,), [Access(source, index)], [Access(op, index)], _ACROSS_CYCLES)

    def rows(bounds: range) -> Loop:
        pieces = (range(whole), width), (range(whole, vectors), rest)
        body = (
            Loop(vector, Role.SERIAL, span, (step(lanes, not bounds.start),), strip * span, within=piece)
            for piece, lanes in pieces
            if piece
        )
        return Loop(row, Role.SERIAL, scan.length, tuple(body), within=bounds)

    body = (rows(bounds) for bounds in (range(1), range(1, scan.length)) if bounds)
    return groups([outer, strip], *allocate(Storage.SCRATCH, carries, *body))
