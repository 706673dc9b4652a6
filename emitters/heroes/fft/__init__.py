"""The FFT emitter: mixed-radix Stockham passes with one transform in each lane, so no butterfly needs a shuffle."""

from __future__ import annotations

import math

from emitters.heroes.fft.butterfly import radices
from emitters.heroes.fft.passes import shared_pass
from emitters.heroes.fft.transfer import Signals, Terminal
from emitters.heroes.fft.twiddles import stockham_step, untangled
from emitters.heroes.solo import STACK_BYTES, index_along, live_results, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, below, counter, groups, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Repeats, Storage
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import DType
from hlo.ir import Instruction
from indexing.expr import ZERO, constant

# A larger butterfly takes long to compile, and long enough to run to hide a copy, so it works between the workspaces.
_LARGEST_OWN_RADIX = 8
_LEAST_SHARED_POINTS = 11  # a shorter transform has one pass or two small ones, which LLVM may keep in registers


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """The signals lie in runs of neighbours, and a work group takes `lanes` of a run."""
    op = sole_hero(fusion, ("dft",), "a Fourier transform")
    if isinstance(op, Refusal):
        return op
    sides = (op.operands[0].dims, op["dimension"]), (op.dims, op["result_dimension"])
    length = max(dims[axis] for dims, axis in sides)
    points = length if len(op.operands) == len(op.shapes) else length // 2
    count = op.shape.size // op.dims[op["result_dimension"]]
    lanes = min(backend.config.lanes(op.dtype), STACK_BYTES // (4 * points * op.dtype.bytes))
    run = count
    for dims, axis in sides:  # lanes stay within what is contiguous, and if possible within one dimension
        if (inner := math.prod(dims[axis + 1 :])) > 1:
            run = math.gcd(run, dims[-1] if dims[-1] % lanes == 0 or dims[-1] > 4 * lanes else inner)
    lanes, live = 1 << min(lanes, run).bit_length() - 1, live_results(fusion)
    number, block = counter("run", count // run), counter("block", -(-run // lanes))
    # A real signal's spectrum has one more point.
    halves = [workspace(name, op.dtype, 2 * (points + 1), lanes) for name in ("front", "back")]

    def emit(kernel: KernelBuilder, site: Site) -> None:
        first = site(number) * run + kernel.indices.clamped(site(block) * lanes, 0, run - lanes)
        source = Terminal(kernel, op.operands, *sides[0], first, lanes)
        target = Terminal(kernel, [live.get(n) for n in range(len(op.shapes))], *sides[1], first, lanes, op["divisor"])
        front, back = (Signals(kernel, kernel.stored[half].memory, lanes) for half in halves)
        _transform(kernel, op, points, source, target, front, back)

    signal = counter("signal", lanes)
    own, inside = number * run + block * lanes + signal, (below(block * lanes + signal, run),)
    read, written = (index_along(dims, axis, own, counter("point", dims[axis])) for dims, axis in sides)
    core = Primitive(
        f"Stockham passes of radix {', '.join(map(str, radices(points))) or 1}",
        emit, (signal, counter("point", length)),
        [Access(operand, read, inside) for operand in op.operands],
        [Access(result, written, inside) for result in live.values()],
        cycles=2 * points * points.bit_length(),
        repeats=Repeats.OVERLAP if run % lanes or op.dims[op["result_dimension"]] % lanes else Repeats.NEVER,
    )  # fmt: skip
    schedule = groups([number, block], *allocate(Storage.SCRATCH, halves, core))
    return KernelPlan(fusion, op, schedule, "it is a Fourier transform")


def _transform(
    kernel: KernelBuilder,
    op: Instruction,
    points: int,
    source: Terminal,
    target: Terminal,
    front: Signals,
    back: Signals,
) -> None:
    """The first and the last pass work on the arrays themselves where those have the signals side by side."""
    is_complex = len(op.operands) == len(op.shapes)
    passes = radices(points)
    reads_directly = is_complex and not source.is_tiled and min(passes, default=1) <= _LARGEST_OWN_RADIX
    writes_directly = is_complex and not target.is_tiled and max(passes, default=1) <= _LARGEST_OWN_RADIX
    if not reads_directly:
        source.read_into(front)
    if len(op.shapes) == 1:
        _untangle(front, points, op.dtype, inverse=True)
    done = 1
    for radix in passes:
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
    source: Terminal | Signals,
    target: Terminal | Signals,
    radix: int,
    stride: int,
    left: int,
) -> None:
    if isinstance(source, Signals) and isinstance(target, Signals) and radix * stride * left >= _LEAST_SHARED_POINTS:
        shared_pass(kernel, source.memory, target.memory, source.lanes, radix, stride, left, op["inverse"])
        return
    with kernel.loop(0, left) as p, kernel.loop(0, stride) as q:
        for point, value in stockham_step(kernel, source.load, p, q, radix, stride, left, op["inverse"]):
            target.store(point, value)


def _untangle(signals: Signals, half: int, dtype: DType, inverse: bool) -> None:
    """In place, from the spectrum of a real signal's samples in pairs to that of the signal, or back."""
    kernel = signals.kernel
    if inverse:  # a real signal has no imaginary part at either end of its spectrum
        for end in (0, half):
            signals.store_slot(constant(2 * end + 1), kernel.builder.constant(0, dtype))
    else:
        signals.store(constant(half), signals.load(ZERO))
    with kernel.loop(0, half // 2 + 1) as k:
        low, high = untangled(kernel, signals.load(k), signals.load(half - k), k, half, inverse)
        signals.store(k, low)
        signals.store(half - k, high)


EMITTER = Emitter("fft", plan)
