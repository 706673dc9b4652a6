"""Least-significant-digit radix sort, of a row by one thread or of its chunks by several."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from emitters.heroes.sort.records import Record, Records, Table
from emitters.ir.building import allocate, below, counter, groups, in_turn, workspace
from emitters.ir.schedule import Primitive, Schedule, Storage
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane, lanes_of
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import U32, U64, DType
from hlo.frozen import frozen
from indexing.expr import Expr, constant

# Wide digits take fewer passes, but need a long row to pay for their counters. The length is an estimate.
_NARROW_DIGIT, _WIDE_DIGIT, _LONG_ROW = 8, 11, 1 << 13
_COUNT_CYCLES, _MOVE_CYCLES = 2, 5  # for each record in one pass; their sum is measured on Zen 3


class Digits(NamedTuple):
    """The keys in one word, as `count` digits of `bits` each from bit `low` up."""

    word: int
    low: int
    bits: int
    count: int  # type: ignore[assignment]

    def of(self, record: Record, number: Value | int) -> Value:
        word = record[self.word]
        shift = (word.builder.index(number) * self.bits + self.low).to(word.dtype)
        return (word >> shift & (1 << self.bits) - 1).to(INDEX)


@frozen
class Radix:
    """A sort of `length` records."""

    records: Records
    length: int

    @property
    def size(self) -> int:
        """Of its table, which holds them twice."""
        return 2 * self.length

    @cached_property
    def digits(self) -> list[Digits]:
        """For each word that holds keys, the least significant first."""
        records, found = self.records, []
        most = _WIDE_DIGIT if self.length >= _LONG_ROW else _NARROW_DIGIT
        for word, low in {field.word: field.shift for field in records.fields[: len(records.keys)]}.items():
            bits = records.bits[word] - low
            count = -(-bits // most)
            found.append(Digits(word, low, -(-bits // count), count))
        return found[::-1]

    @property
    def buckets(self) -> int:
        return 1 << max(digits.bits for digits in self.digits)

    @property
    def counter(self) -> DType:
        return U32 if self.length < 1 << 32 else U64

    @property
    def cycles(self) -> float:
        one_pass = self.length * (_COUNT_CYCLES + _MOVE_CYCLES) + 2 * self.buckets
        return one_pass * sum(digits.count for digits in self.digits)

    def finish(self, kernel: KernelBuilder, table: Table, row: Expr, first: int) -> None:
        """Sort the records that are in the table, and write the results from rank `first` on."""
        builder, length = kernel.builder, self.length
        counts = Memory.on_stack(builder, self.counter, self.buckets)
        side = [builder.index(0)]
        for digits in self.digits:

            def one_pass(number: Value, side: list[Value], digits: Digits = digits) -> list[Value]:
                source, other = table.shifted(side[0]), length - side[0]
                self._count(builder, source, 0, length, lambda record: digits.of(record, number), counts, 0)

                def move() -> list[Value]:
                    self._offsets(builder, counts, lambda bucket: (counts.load(bucket), None))
                    _move(builder, source, 0, length, lambda r: digits.of(r, number), counts, table.shifted(other))
                    return [other]

                all_equal = counts.load(digits.of(source.load(0), number)).eq(length)
                return builder.branch(all_equal, side, lambda: side, move)

            side = builder.fold(0, digits.count, 1, side, one_pass)
        self._write(kernel, table.shifted(side[0] + first), row, constant(0), self.records.rows.kept)

    def in_chunks(self, chunks: int, lanes: int) -> Schedule:
        """Several threads to a row. Each pass counts in one fork, and moves in the next."""
        records, rows, length = self.records, self.records.rows, self.records.rows.length
        words = [workspace("records", dtype, rows.count * 2 * length) for dtype in records.dtypes]
        counts = workspace("counts", self.counter, rows.count * chunks * self.buckets)
        row, chunk = counter("row", rows.count), counter("chunk", chunks)
        span, kept = (-(-size // (chunks * lanes)) * lanes for size in (length, rows.kept))
        passes = [partial(digits.of, number=number) for digits in self.digits for number in range(digits.count)]

        def table(kernel: KernelBuilder, site: Site, side: int) -> Table:
            return Table.of(kernel, words, (site(row) * 2 + side % 2) * length)

        def bounds(kernel: KernelBuilder, site: Site) -> tuple[Value, Value]:
            return kernel.indices.value(site(chunk) * span), kernel.indices.value(site(chunk + 1) * span).min(length)

        def fill(kernel: KernelBuilder, site: Site) -> None:
            for step in _vectors(kernel, site(chunk) * (span // lanes), span, length):
                table(kernel, site, 0).store(Table.at(kernel, step), records.pack(kernel, site(row), step))

        def count(side: int, kernel: KernelBuilder, site: Site) -> None:
            base, own = kernel.indices.value(site(row * chunks + chunk) * self.buckets), kernel.stored[counts].memory
            self._count(kernel.builder, table(kernel, site, side), *bounds(kernel, site), passes[side], own, base)

        def move(side: int, kernel: KernelBuilder, site: Site) -> None:
            builder, offsets = kernel.builder, Memory.on_stack(kernel.builder, self.counter, self.buckets)
            sizes = self._shared_counts(kernel, kernel.stored[counts].memory, site(row), site(chunk), chunks)
            self._offsets(builder, offsets, sizes)
            source, target = table(kernel, site, side), table(kernel, site, side + 1)
            _move(builder, source, *bounds(kernel, site), passes[side], offsets, target)

        def write(kernel: KernelBuilder, site: Site) -> None:
            ranked = table(kernel, site, len(passes)).shifted(rows.first)
            self._write(kernel, ranked, site(row), site(chunk) * (kept // lanes), kept)

        step, rank = counter("position", span), counter("rank", kept)
        reads = rows.reads(row, chunk * span + step, below(chunk * span + step, length))
        writes = rows.writes(row, chunk * kept + rank, below(chunk * kept + rank, rows.kept))
        forks = []
        for side in range(len(passes)):
            first = [Primitive("pack a chunk into records", fill, (step,), reads)] * (side == 0)
            forks.append([*first, Primitive("count a radix digit", partial(count, side), cycles=_COUNT_CYCLES * span)])
            forks.append([Primitive("move by a radix digit", partial(move, side), cycles=_MOVE_CYCLES * span)])
        forks.append([Primitive("unpack a chunk", write, (rank,), (), writes, _MOVE_CYCLES * kept)])
        return allocate(Storage.ARENA, [*words, counts], *in_turn(*(groups([row, chunk], *body) for body in forks)))

    def _shared_counts(
        self, kernel: KernelBuilder, counts: Memory, row: Expr, chunk: Expr, chunks: int
    ) -> Callable[[Value], tuple[Value, Value]]:
        """For a bucket, how many records all the chunks of a row have in it, and how many those before `chunk` have."""
        base, ours = kernel.indices.value(row * (chunks * self.buckets)), kernel.indices.value(chunk)

        def totals(bucket: Value) -> tuple[Value, Value]:
            def add(other: Value, sums: list[Value]) -> list[Value]:
                total = sums[0] + counts.load(base + other * self.buckets + bucket)
                return [total, (other < ours).select(total, sums[1])]

            total, before = kernel.builder.fold(0, chunks, 1, [kernel.builder.constant(0, self.counter)] * 2, add)
            return total, before

        return totals

    def _count(
        self,
        builder: Builder,
        source: Table,
        start: Value | int,
        stop: Value | int,
        digit: Callable[[Record], Value],
        counts: Memory,
        base: Value | int,
    ) -> None:
        lanes = min(self.buckets, builder.config.lanes(self.counter))
        with builder.loop(0, self.buckets, lanes) as bucket:
            counts.store(bucket + base, builder.constant(0, self.counter, lanes))
        with builder.loop(start, stop) as step:
            bucket = digit(source.load(step)) + base
            counts.store(bucket, counts.load(bucket) + 1)

    def _offsets(self, builder: Builder, offsets: Memory, sizes: Callable[[Value], tuple[Value, Value | None]]) -> None:
        """Where our first record of each bucket goes. `sizes` gives a bucket's size, and its part before ours."""

        def step(bucket: Value, start: list[Value]) -> list[Value]:
            size, before = sizes(bucket)
            offsets.store(bucket, start[0] if before is None else start[0] + before)
            return [start[0] + size]

        builder.fold(0, self.buckets, 1, [builder.constant(0, self.counter)], step)

    def _write(self, kernel: KernelBuilder, table: Table, row: Expr, first: Expr, span: int) -> None:
        for step in _vectors(kernel, first, span, self.records.rows.kept):
            self.records.unpack(kernel, row, step, table.load(Table.at(kernel, step), lanes_of([step])))


def _vectors(kernel: KernelBuilder, first: Expr, span: int, length: int) -> Iterator[Expr]:
    """The positions of `span` elements from vector number `first` on, as far as `length`. Each is given in a loop."""
    lanes = kernel.config.lanes(U32)
    whole, rest = divmod(length, lanes)
    for piece, width in ((range(whole), lanes), (range(whole, whole + bool(rest)), rest)):
        if piece:
            with kernel.loop(first, first + -(-span // lanes), piece) as number:
                yield number * lanes + lane(width)


def _move(
    builder: Builder,
    source: Table,
    start: Value | int,
    stop: Value | int,
    digit: Callable[[Record], Value],
    offsets: Memory,
    target: Table,
) -> None:
    with builder.loop(start, stop) as step:
        record = source.load(step)
        bucket = digit(record)
        offset = offsets.load(bucket)
        offsets.store(bucket, offset + 1)
        target.store(offset.to(INDEX), record)
