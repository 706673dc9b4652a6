"""The steps of a transform that work on whole vectors in memory, as functions that all lengths share."""

from __future__ import annotations

from contextlib import nullcontext
from typing import NamedTuple

from emitters.heroes.fft.butterfly import butterfly
from emitters.heroes.fft.twiddles import pass_twiddles
from emitters.ir.target import CACHE_LINE
from emitters.values import shuffles
from emitters.values.builder import Builder, Value
from emitters.values.builder.memory import Memory
from emitters.values.builder.shared import call_shared
from emitters.values.evaluator import Evaluator
from emitters.values.number import Number
from indexing.expr import Index


class Pass(NamedTuple):
    """It splits `stride` interleaved transforms of `radix * left` points."""

    radix: int
    stride: int
    left: int
    inverse: bool


class Ahead(NamedTuple):
    """Where a run starts that is needed soon, and that is as long as the signals of a pass."""

    memory: Memory
    offset: Value


def shared_pass(kernel: Evaluator, memory: Memory, places: Index, lanes: int, step: Pass, ahead: Ahead | None) -> None:
    """`stockham_step` for every butterfly of a pass, from the first of two `places` in a workspace to the second.

    Each butterfly prefetches its share of what lies `ahead`, so that the transfer overlaps the arithmetic.
    """
    (radix, stride, left, inverse), point, dtype = step, 2 * lanes, memory.dtype

    def define(builder: Builder, memories: list[Memory], numbers: list[Value]) -> None:
        (source, target), (run, steps) = numbers[:2], (number.max(1) for number in numbers[2:4])

        def load(memory: Memory, at: Value, lanes: int) -> Number:
            return Number(memory.load(at + part, lanes) for part in (0, lanes))

        with (
            builder.loop(0, steps) if left > 1 else nullcontext(builder.index(0)) as p,
            builder.loop(0, run, point) as q,
        ):
            reading, writing = source + p * run + q, target + p * run * radix + q
            for line in range(0, radix * point * bool(ahead), CACHE_LINE // dtype.bytes):
                memories[-1].prefetch(numbers[-1] + (p * run + q) * radix + line, locality=2)
            spectrum = butterfly(lambda j: load(memories[0], reading + run * steps * j, lanes), radix, inverse)
            for k, value in enumerate(spectrum):
                if k and left > 1:  # loaded here, since the registers are too few to keep the twiddle factors
                    value *= load(memories[1], p * (2 * radix - 2) + 2 * (k - 1), 1)
                for part, vector in zip((0, lanes), value.parts, strict=True):
                    memories[0].store(writing + run * k + part, vector)

    memories = [memory, *([kernel.table(pass_twiddles(radix, left, inverse, dtype)).memory] if left > 1 else [])]
    numbers: list[Value | int] = [*map(kernel.indices.value, places), stride * point, left]
    name = f"fft_{'inverse' if inverse else 'forward'}_{dtype}x{lanes}_radix{radix}{'_last' * (left == 1)}"
    if ahead:
        name, memories, numbers = f"{name}_ahead", [*memories, ahead.memory], [*numbers, ahead.offset]
    call_shared(kernel.builder, name, memories, numbers, define)


def shared_transpose(
    builder: Builder,
    array: Memory,
    first: Value,
    length: int,
    slots: Memory,
    offset: Value,
    spacing: int,
    lanes: int,
    scale: float | None,
) -> None:
    """Between `lanes` signals of `length` that follow each other from offset `first`, and a vector for each sample.

    Sample `n` lies `n * spacing` vectors after `offset` in the `slots`. With a `scale` they go to the array, times it,
    and without one they come from it. The last tile overlaps the one before it.
    """

    def define(builder: Builder, memories: list[Memory], numbers: list[Value]) -> None:
        (array, slots), (first, length, offset, *factor) = memories, numbers
        with builder.loop(0, length.max(1), lanes) as tile:
            start = tile.min(length - lanes)
            rows = [first + start + length * row for row in range(lanes)]
            columns = [offset + start * (spacing * lanes) + step * spacing * lanes for step in range(lanes)]
            source, reads, target, writes = (
                (array, rows, slots, columns) if scale is None else (slots, columns, array, rows)
            )
            for place, value in zip(writes, shuffles.transposed([source.load(at, lanes) for at in reads]), strict=True):
                target.store(place, value * factor[0] if factor else value)

    factor = [] if scale in (None, 1) else [builder.constant(scale, array.dtype)]
    name = f"fft_{'read' if scale is None else 'scale' if factor else 'write'}_{array.dtype}x{lanes}_every{spacing}"
    call_shared(builder, name, [array, slots], [first, length, offset, *factor], define)
