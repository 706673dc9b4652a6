"""The FFT emitter: mixed-radix Stockham passes with one transform in each lane, so no butterfly needs a shuffle."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from emitters.heroes.fft.butterfly import butterfly, radices
from emitters.heroes.fft.transfer import Side, Signals
from emitters.heroes.solo import STACK_BYTES, live_results, sole_hero
from emitters.ir.fusion import Fusion
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.values.builder.memory import Memory
from emitters.values.kernel import KernelBuilder
from emitters.values.number import Number
from hlo import ops
from hlo.dtypes import DType
from hlo.fourier import roots_of_unity
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, constant
from indexing.reads import delinearize
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class FftSchedule:
    """Transforms of `points` complex points, in `runs` of `run` neighbours. A work group takes `lanes` of a run."""

    points: int
    runs: int
    run: int
    lanes: int

    @property
    def blocks(self) -> int:
        return -(-self.run // self.lanes)

    @property
    def slots(self) -> int:
        """A real signal's spectrum has one more point."""
        return 2 * (self.points + 1)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("dft",), "a Fourier transform")
    if isinstance(op, Refusal):
        return op
    sides = (op.operands[0].dims, op["dimension"]), (op.dims, op["result_dimension"])
    length = max(dims[axis] for dims, axis in sides)
    points = length if len(op.operands) == len(op.shapes) else length // 2
    count = op.shape.size // op.dims[op["result_dimension"]]
    lanes = min(config.lanes(op.dtype), STACK_BYTES // (4 * points * op.dtype.bytes))
    run = count
    for dims, axis in sides:  # lanes stay within what is contiguous, and if possible within one dimension
        if (inner := math.prod(dims[axis + 1 :])) > 1:
            run = math.gcd(run, dims[-1] if dims[-1] % lanes == 0 or dims[-1] > 4 * lanes else inner)
    schedule = FftSchedule(points, count // run, run, 1 << min(lanes, run).bit_length() - 1)
    work = WorkDimensions(schedule.runs * schedule.blocks, points * points.bit_length(), (schedule.lanes,))
    return KernelPlan(fusion, op, work, schedule, scratch_bytes=2 * schedule.slots * schedule.lanes * op.dtype.bytes)


def emit(plan: KernelPlan, kernel: KernelBuilder) -> None:
    schedule: FftSchedule = plan.schedule
    op, live, lanes = plan.hero, live_results(plan.fusion), schedule.lanes
    with kernel.work_groups(plan.work.groups, 2 * plan.work.items) as group:
        run, block = delinearize(group, [schedule.runs, schedule.blocks])
        first = run * schedule.run + kernel.indices.clamped(block * lanes, 0, schedule.run - lanes)  # the last overlaps
        source = Side(kernel, op.operands, op.operands[0].dims, op["dimension"], first, lanes)
        results = [live.get(number) for number in range(len(op.shapes))]
        target = Side(kernel, results, op.dims, op["result_dimension"], first, lanes, op["divisor"])
        _transform(kernel, op, schedule, source, target)


def _transform(kernel: KernelBuilder, op: Instruction, schedule: FftSchedule, source: Side, target: Side) -> None:
    """The first and the last pass work on the arrays themselves where those have the signals side by side."""
    points, lanes, is_complex = schedule.points, schedule.lanes, len(op.operands) == len(op.shapes)
    front, back = (
        Signals(kernel, Memory.on_stack(kernel.builder, op.dtype, schedule.slots * lanes), lanes) for _ in "ab"
    )
    reads_directly = is_complex and not source.is_tiled
    writes_directly = is_complex and not target.is_tiled
    if not reads_directly:
        source.read_into(front)
    if len(op.shapes) == 1:
        _untangle(front, points, op.dtype, inverse=True)
    done = 1
    for radix in radices(points):
        reader = source if reads_directly and done == 1 else front
        writer = target if writes_directly and done * radix == points else back
        _pass(kernel, op, reader, writer, radix, done, points // (done * radix))
        front, back, done = back, front, done * radix
    if len(op.operands) == 1:
        _untangle(front, points, op.dtype, inverse=False)
    if not writes_directly:
        target.write_from(front)


def _pass(
    kernel: KernelBuilder,
    op: Instruction,
    source: Side | Signals,
    target: Side | Signals,
    radix: int,
    stride: int,
    left: int,
) -> None:
    """Split `stride` interleaved transforms of `radix * left` points into `radix` times as many of `left` points."""
    twiddles = _table(roots_of_unity(np.outer(range(left), range(1, radix)), radix * left, op["inverse"]), op.dtype)
    with kernel.loop(0, left) as p, kernel.loop(0, stride) as q:
        spectrum = butterfly([source.load(q + (p + j * left) * stride) for j in range(radix)], op["inverse"])
        for k, value in enumerate(spectrum):
            twiddled = value * _entry(kernel, twiddles, p, constant(k - 1)) if k and left > 1 else value
            target.store(q + (p * radix + k) * stride, twiddled)


def _untangle(signals: Signals, half: int, dtype: DType, inverse: bool) -> None:
    """In place, from the spectrum of a real signal's samples in pairs to that of the signal, or back."""
    kernel, weight = signals.kernel, 1.0 if inverse else 0.5
    if inverse:  # a real signal has no imaginary part at either end of its spectrum
        for end in (0, half):
            signals.store_slot(constant(2 * end + 1), kernel.builder.constant(0, dtype))
    else:
        signals.store(constant(half), signals.load(ZERO))
    turns = _table(weight * roots_of_unity(2 * np.arange(half // 2 + 1) + half, 4 * half, inverse), dtype)
    with kernel.loop(0, half // 2 + 1) as k:
        point, mirror = signals.load(k), signals.load(half - k)
        even = Number([point.re + mirror.re, point.im - mirror.im])
        odd = Number([point.re - mirror.re, point.im + mirror.im]) * _entry(kernel, turns, k)
        even = even if inverse else even.scaled(weight)
        signals.store(k, even + odd)
        signals.store(half - k, Number([even.re - odd.re, odd.im - even.im]))


def _table(values: np.ndarray, dtype: DType) -> Instruction:
    return ops.constant(np.stack([values.real, values.imag], -1), dtype)


def _entry(kernel: KernelBuilder, table: Instruction, *index: Expr) -> Number:
    return Number(kernel.value(table, (*index, constant(part))) for part in (0, 1))


EMITTER = Emitter("fft", plan, emit)
