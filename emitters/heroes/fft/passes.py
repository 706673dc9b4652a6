"""The steps of a transform that work on whole vectors in memory, as functions that all lengths share."""

from __future__ import annotations

from emitters.heroes.fft.butterfly import butterfly
from emitters.heroes.fft.twiddles import pass_twiddles
from emitters.values import shuffles
from emitters.values.builder import Builder, Value
from emitters.values.builder.memory import Memory
from emitters.values.builder.shared import call_shared
from emitters.values.evaluator import Evaluator
from emitters.values.number import Number


def shared_pass(
    kernel: Evaluator, source: Memory, target: Memory, lanes: int, radix: int, stride: int, left: int, inverse: bool
) -> None:
    """`stockham_step` for every butterfly of a pass, from one workspace to the other."""
    point = 2 * lanes

    def define(builder: Builder, memories: list[Memory], numbers: list[Value]) -> None:
        (source, target, *table), (run, steps) = memories, (number.max(1) for number in numbers)
        apart = run * steps

        def butterflies(reading: Value | int, writing: Value | int, twiddles: list[Number]) -> None:
            with builder.loop(0, run, point) as q:
                places = (q + reading + apart * j for j in range(radix))
                points = [Number(source.load(place + part, lanes) for part in (0, lanes)) for place in places]
                spectrum = butterfly(points, inverse)
                for k, value in enumerate(spectrum):
                    for part, vector in zip(
                        (0, lanes), (value * twiddles[k - 1] if k and twiddles else value).parts, strict=True
                    ):
                        target.store(q + writing + run * k + part, vector)

        if not table:
            butterflies(0, 0, [])
            return
        with builder.loop(0, steps) as p:
            entries = (p * (2 * radix - 2) + 2 * k for k in range(radix - 1))
            twiddles = [Number(table[0].load(entry + part) for part in (0, 1)) for entry in entries]
            butterflies(p * run, p * run * radix, twiddles)

    tables = [kernel.table(pass_twiddles(radix, left, inverse, source.dtype)).memory] if left > 1 else []
    name = f"fft_{'inverse' if inverse else 'forward'}_{source.dtype}x{lanes}_radix{radix}{'' if tables else '_last'}"
    call_shared(kernel.builder, name, [source, target, *tables], [stride * point, left], define)


def shared_transpose(
    builder: Builder,
    array: Memory,
    first: Value,
    length: int,
    slots: Memory,
    slot: int,
    spacing: int,
    lanes: int,
    scale: float | None,
) -> None:
    """Between `lanes` signals of `length` that follow each other from offset `first`, and a vector for each sample.

    Sample `n` has number `slot + n * spacing` of the `slots`. With a `scale` they go to the array, times it, and
    without one they come from it. The last tile overlaps the one before it.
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
    call_shared(builder, name, [array, slots], [first, length, slot * lanes, *factor], define)
