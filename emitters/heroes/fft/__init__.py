"""The FFT emitter: mixed-radix Stockham passes with one transform in each lane, so no butterfly needs a shuffle."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from emitters.heroes.fft.butterfly import radices
from emitters.heroes.fft.passes import Ahead, Pass, shared_pass
from emitters.heroes.fft.transfer import Signals, Terminal, element_indices, is_tiled
from emitters.heroes.fft.twiddles import stockham_step, untangled
from emitters.heroes.solo import STACK_BYTES, live_results, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, below, counter, groups, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Repeats, Storage
from emitters.ir.target import Config
from emitters.values.buffer import square_side
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import DType
from hlo.fourier import SignalArray, sides_of
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, constant

# A larger butterfly takes long to compile, and long enough to run to hide a copy, so it works between the workspaces.
_LARGEST_OWN_RADIX = 8
_LEAST_SHARED_POINTS = 11  # a shorter transform has one pass or two small ones, which LLVM may keep in registers
# Measured on Zen 3, with 512 points in f64. With the two workspaces 64 bytes over a multiple of 4 KB apart, loads
# waited for unrelated stores, and the passes took 1.7 times as long.
# Copying columns took 1.6 times as long in runs of 64 bytes as in runs of 128.
_SPARE_SHIFT_BYTES = 2304
_RUN_BYTES = 128
_LEAST_GATHERED_POINTS = 32  # the prefetchers follow fewer rows than this


@frozen
class _Groups:
    """The signals lie in runs of neighbours. A work group takes `blocks` of `lanes` signals each from one run."""

    run: int
    lanes: int
    blocks: int

    @property
    def count(self) -> int:
        return -(-self.run // (self.lanes * self.blocks))

    def start(self, group: Expr, block: Expr | int) -> Expr:
        """The first group is the short one. So a last block that starts early overlaps only its own group's, if any."""
        missing = self.count * self.blocks - -(-self.run // self.lanes)
        return (group * self.blocks + block - missing) * self.lanes


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("dft",), "a Fourier transform")
    if isinstance(op, Refusal):
        return op
    given, made = sides = sides_of(op)
    points, count, live = _points(sides), math.prod(made.dims) // made.length, live_results(fusion)
    own = _choose_groups(op, backend.config)
    run, lanes = own.run, own.lanes
    number, group = counter("run", count // run), counter("block", own.count)
    room = 2 * (points + 1) * lanes  # a real signal's spectrum has one more point
    spare = own.blocks * room + _SPARE_SHIFT_BYTES // op.dtype.bytes * (points >= _LEAST_SHARED_POINTS)
    memory = workspace("signals", op.dtype, spare + room)
    order = _lane_order(sides, lanes, op.dtype)

    def emit(kernel: KernelBuilder, site: Site) -> None:
        def signals(offset: Expr) -> Signals:
            return Signals(kernel, kernel.stored[memory].memory, offset, lanes)

        def block(k: Expr) -> _Block:
            first = site(number) * run + kernel.indices.clamped(own.start(site(group), k), 0, run - lanes)
            results = [live.get(n) for n in range(len(op.shapes))]
            source = Terminal(kernel, op.operands, given, first, order)
            return _Block(source, Terminal(kernel, results, made, first, order, op["divisor"]), signals(k * room))

        _transform(kernel, op, own, block, signals(constant(spare)))

    signal = counter("signal", lanes * own.blocks)
    position = own.start(group, 0) + signal

    def accesses(side: SignalArray, arrays: Iterable[Instruction]) -> list[Access]:
        indices = element_indices(side, number * run + position, counter("point", side.length))
        return [Access(array, index, (below(position, run),)) for array in arrays for index in indices]

    overlaps = run % (lanes * own.blocks) or (is_tiled(made, lanes) and made.array_dims[made.axis] % lanes)
    core = Primitive(
        f"Stockham passes of radix {', '.join(map(str, radices(points))) or 1}",
        emit, (signal, counter("point", max(given.length, made.length))),
        accesses(given, op.operands), accesses(made, live.values()),
        cycles=2 * points * points.bit_length() * own.blocks,
        repeats=Repeats.OVERLAP if overlaps else Repeats.NEVER,
        reads_first=own.blocks > 1 or not run % lanes,
    )  # fmt: skip
    schedule = groups([number, group], *allocate(Storage.SCRATCH, [memory], core))
    return KernelPlan(fusion, op, schedule, "it is a Fourier transform")


def _points(sides: Sequence[SignalArray]) -> int:
    """A real signal of twice as many samples counts as so many complex ones."""
    return max(side.length for side in sides) * min(side.parts for side in sides) // 2


def _choose_groups(op: Instruction, config: Config) -> _Groups:
    sides, size = sides_of(op), op.dtype.bytes
    points, run = _points(sides), math.prod(sides[0].dims) // sides[0].length
    lanes = min(config.lanes(op.dtype), STACK_BYTES // (4 * points * size))
    inner = {side: count for side in sides if (count := math.prod(side.dims[side.axis + 1 :])) > 1}
    for side, count in inner.items():  # lanes stay within what is contiguous, and if possible within one dimension
        last = side.dims[-1]
        is_flat = sides[0].axis == sides[1].axis or not (last % lanes == 0 or last > 4 * lanes)
        run = math.gcd(run, count if is_flat else last)
    lanes = 1 << min(lanes, run).bit_length() - 1
    if not inner or points < _LEAST_GATHERED_POINTS or sum(s.bytes for s in op.shapes) <= config.target.l2_bytes:
        return _Groups(run, lanes, 1)
    vectors = -(-run // lanes)
    most = min(vectors, 2 * STACK_BYTES // (2 * points * lanes * size) - 1)
    wanted = min(most, max(-(-_RUN_BYTES // (lanes * size * (1 + side.interleaved))) for side in inner))
    if run % lanes:  # the block that overlaps its neighbour must share a group with it, to work in place
        wanted = max(wanted, min(most, 2))
    return _Groups(run, lanes, min(range(wanted, min(2 * wanted, most + 1)), key=lambda blocks: -vectors % blocks))


def _lane_order(sides: Sequence[SignalArray], lanes: int, dtype: DType) -> Expr:
    """The signal in each lane. Between interleaved arrays it is the one that needs no shuffle across 128 bits."""
    unit, own = square_side(dtype), lane(lanes)
    if lanes <= unit or not all(side.interleaved and not is_tiled(side, lanes) for side in sides):
        return own
    half = unit // 2
    return own % unit // half * (lanes // 2) + own // unit * half + own % half


class _Block(NamedTuple):
    source: Terminal
    target: Terminal
    home: Signals


def _transform(
    kernel: KernelBuilder, op: Instruction, own: _Groups, block: Callable[[Expr], _Block], spare: Signals
) -> None:
    """Several blocks are copied in and out together, so that each visit to a row of the array takes whole cache lines.

    A single block's first and last pass work on the arrays themselves, where those have the signals side by side.
    """
    given, made = sides = sides_of(op)
    points, lanes = _points(sides), own.lanes
    passes, is_direct = radices(points), given.parts == made.parts and own.blocks == 1
    reads_directly = is_direct and not is_tiled(given, lanes) and min(passes, default=1) <= _LARGEST_OWN_RADIX
    writes_directly = is_direct and not is_tiled(made, lanes) and max(passes, default=1) <= _LARGEST_OWN_RADIX

    def copy(side: SignalArray, tiles: Callable[[_Block], None], sample: Callable[[_Block, Expr], None]) -> None:
        if is_tiled(side, lanes):
            with kernel.loop(0, own.blocks) as k:
                tiles(block(k))
            return
        blocks = [block(constant(k)) for k in range(own.blocks)]
        with kernel.loop(0, side.length) as point:
            for each in blocks:
                sample(each, point)

    if not reads_directly:
        copy(given, lambda b: b.source.read_tiles(b.home), lambda b, at: b.home.store(at, b.source.load(at)))
    with kernel.loop(0, own.blocks) as k:
        source, target, home = block(k)
        if made.parts == 1:
            _untangle(home, points, op.dtype, inverse=True)
        reader: Terminal | Signals = source if reads_directly else home
        done, aheads = 1, filter(None, [source.far_rows(1), target.far_rows(0)])
        for radix in passes:
            writer: Terminal | Signals = spare if reader is home else home
            if done * radix == points:  # the last pass writes the places that it reads, so it can work in place
                writer = target if writes_directly else home
            _pass(
                kernel, reader, writer, Pass(radix, done, points // (done * radix), op["inverse"]), next(aheads, None)
            )
            reader, done = writer, done * radix
        if given.parts == 1:
            _untangle(home, points, op.dtype, inverse=False)
    if not writes_directly:
        copy(
            made, lambda b: b.target.write_tiles(b.home), lambda b, at: b.target.store(at, b.home.load(at, made.parts))
        )


def _pass(
    kernel: KernelBuilder, source: Terminal | Signals, target: Terminal | Signals, step: Pass, ahead: Ahead | None
) -> None:
    is_long = step.radix * step.stride * step.left >= _LEAST_SHARED_POINTS
    if isinstance(source, Signals) and isinstance(target, Signals) and is_long:
        shared_pass(kernel, source.memory, (source.first, target.first), source.lanes, step, ahead)
        return
    with kernel.loop(0, step.left) as p, kernel.loop(0, step.stride) as q:
        for point, value in stockham_step(kernel, source.load, p, q, *step):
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
