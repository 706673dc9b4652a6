"""Cumulative sums, products, maxima and the like, in linear time along any axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.monoid import commutative_opcodes
from hlo.dtypes import F32, F64, PRED
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Expr, Index, constant
from indexing.reads import delinearize
from indexing.work import WorkDimensions

_STRIP_BYTES = 1024  # a work group takes at least this much of each row, so that hardware prefetch gets going
_MOST_STRIP_BYTES = 8192  # so that the carries of a row stay in the L1 cache
_MOST_STRIPS = 8
SHORT_CHAIN = 32  # roundings in a row that need no remedy
_STEP_VECTORS = 4  # along the lanes: LLVM's shuffles wait for the carried total, so one vector a step took 17 cycles


@dataclass(frozen=True)
class Scan:
    """The array seen as [outer, length, inner]. Lanes run along `inner` in `strips`, or else along `length`."""

    op: Instruction
    outer: int
    length: int
    inner: int
    lanes: int
    strips: int

    @property
    def span(self) -> int:
        """The vectors in one row of a strip."""
        return -(-self.inner // (self.lanes * self.strips))

    @property
    def work(self) -> WorkDimensions:
        if self.inner == 1:
            return WorkDimensions(self.outer, -(-self.length // self.lanes), (self.lanes, 1))
        return WorkDimensions(self.outer * self.strips, self.length * self.span, (1, self.lanes))

    def index(self, outer: Expr, step: Expr, inner: Expr) -> Index:
        dims, axis = self.op.dims, self.op["dimension"]
        step = self.length - 1 - step if self.op["reverse"] else step
        return (*delinearize(outer, dims[:axis]), step, *delinearize(inner, dims[axis + 1 :]))

    def combine(self, earlier: Value, later: Value) -> Value:
        return elemental.call(self.op["body"], [later, earlier] if self.op["reverse"] else [earlier, later])[0]

    def start(self, init: Value) -> list[Value]:
        """A carry is the total so far. That of a long float sum has its rounding error too, as in Kahan summation."""
        return [init, init.like(0)] if is_compensated(self.op) else [init]

    def total(self, carry: list[Value], later: Value) -> Value:
        return self.combine(carry[0], later - carry[1] if carry[1:] else later)

    def advance(self, carry: list[Value], later: Value) -> list[Value]:
        if not carry[1:]:
            return [self.combine(carry[0], later)]
        addend = later - carry[1]
        total = carry[0] + addend
        error = total - carry[0] - addend
        return [total, (abs(error) < math.inf).select(error, 0)]


def is_compensated(op: Instruction) -> bool:
    return (
        op.dtype in (F32, F64)
        and op.dims[op["dimension"]] > SHORT_CHAIN
        and commutative_opcodes(op["body"]) == ("add",)
    )


def plan_scan(op: Instruction, config: Config) -> Scan:
    axis = op["dimension"]
    outer, inner = math.prod(op.dims[:axis]), math.prod(op.dims[axis + 1 :])
    wanted = -(-_MOST_STRIPS // outer)
    row = inner * op.dtype.bytes
    strips = max(1, min(wanted, row // _STRIP_BYTES), -(-row // _MOST_STRIP_BYTES))
    lanes = config.lanes(op.dtype)
    long = inner == 1 and 1 < lanes <= 16 and op.dims[axis] >= 4 * _STEP_VECTORS * lanes
    return Scan(op, outer, op.dims[axis], inner, lanes * _STEP_VECTORS if long else lanes, strips)


def emit_scan(kernel: KernelBuilder, scan: Scan, output: Buffer) -> None:
    elements = scan.length * scan.inner / scan.strips
    cycles = elements / kernel.config.lanes(scan.op.dtype) * (6 if scan.inner == 1 else 2)
    with kernel.work_groups(scan.outer * scan.strips, cycles) as group:
        outer, strip = delinearize(group, [scan.outer, scan.strips])
        if scan.inner == 1:
            _along_lanes(kernel, scan, output, outer)
        else:
            _across_lanes(kernel, scan, output, outer, strip)


def _along_lanes(kernel: KernelBuilder, scan: Scan, output: Buffer, outer: Expr) -> None:
    """Scan each vector in log2(lanes) shifts, and then bring in the total so far, which alone is carried."""
    source, init = scan.op.operands

    def step(start: Expr, lanes: int, carry: list[Value]) -> list[Value]:
        index = scan.index(outer, start + lane(lanes), ZERO)
        value = kernel.value(source, index).splat(lanes)
        for half in (1 << k for k in range((lanes - 1).bit_length())):
            # The upper half of each block of 2 * half takes in the last lane of the lower half.
            lower = value.shuffle([k // half * half - 1 if k & half else k for k in range(lanes)])
            upper = kernel.builder.constant([bool(k & half) for k in range(lanes)], PRED)
            value = upper.select(scan.combine(lower, value), value)
        output.store(index, scan.total([part.shuffle([k % part.lanes for k in range(lanes)]) for part in carry], value))
        return scan.advance(carry, value.shuffle([lanes - 1] * carry[0].lanes))

    whole, rest = divmod(scan.length, scan.lanes)
    carried = scan.start(kernel.value(init, ()).splat(kernel.config.lanes(scan.op.dtype)))
    if whole:
        carried = kernel.fold(0, whole, carried, lambda k, values: step(k * scan.lanes, scan.lanes, values))
    if rest:
        step(constant(whole * scan.lanes), rest, carried)


def _across_lanes(kernel: KernelBuilder, scan: Scan, output: Buffer, outer: Expr, strip: Expr) -> None:
    """Row after row, with a carry for each column in scratch."""
    source, init = scan.op.operands
    start = scan.start(kernel.value(init, ()))
    carries = [kernel.scratch(Shape(scan.op.dtype, (scan.span * scan.lanes,))).memory for _ in start]
    whole, rest = divmod(scan.inner, scan.lanes)

    def row(step: Expr) -> None:
        for piece, lanes in ((range(whole), scan.lanes), (range(whole, whole + bool(rest)), rest)):
            if piece:
                with kernel.loop(strip * scan.span, (strip + 1) * scan.span, piece) as k:
                    index = scan.index(outer, step, k * scan.lanes + lane(lanes))
                    at = kernel.indices.value((k - strip * scan.span) * scan.lanes)
                    before = start if step is ZERO else [carry.load(at, scan.lanes) for carry in carries]
                    later = kernel.value(source, index).splat(lanes)
                    after = scan.advance(before, later.shuffle([n % lanes for n in range(scan.lanes)]))
                    output.store(index, after[0].splat(scan.lanes).shuffle(range(lanes)))
                    for carry, value in zip(carries, after, strict=True):
                        carry.store(at, value.splat(scan.lanes))

    row(ZERO)
    if scan.length > 1:
        with kernel.loop(1, scan.length) as step:
            row(step)
