"""Least-significant-digit radix sort, of a row by one thread or of its chunks by several."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from emitters.heroes.sort.records import Record, Records, Table
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane, lanes_of
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import U32, U64, DType
from indexing.expr import Expr, constant
from indexing.reads import delinearize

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


@dataclass(frozen=True)
class Radix:
    records: Records

    @cached_property
    def digits(self) -> list[Digits]:
        """For each word that holds keys, the least significant first."""
        records, found = self.records, []
        most = _WIDE_DIGIT if records.rows.length >= _LONG_ROW else _NARROW_DIGIT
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
        return U32 if self.records.rows.length < 1 << 32 else U64

    @property
    def cycles(self) -> float:
        one_pass = self.records.rows.length * (_COUNT_CYCLES + _MOVE_CYCLES) + 2 * self.buckets
        return one_pass * sum(digits.count for digits in self.digits)

    def sort_row(self, kernel: KernelBuilder, table: Table, row: Expr) -> None:
        """`table` has room for two rows."""
        builder, length = kernel.builder, self.records.rows.length
        counts = Memory.on_stack(builder, self.counter, self.buckets)
        self.records.fill(kernel, table, row, length)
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
        self._write(kernel, table.shifted(side[0]), row, constant(0), self.records.rows.kept)

    def sort_in_chunks(self, kernel: KernelBuilder, chunks: int) -> None:
        """The temporaries are the words, with room for every row twice, and then each chunk's counters."""
        records, builder, rows = self.records, kernel.builder, self.records.rows
        *words, counts = (buffer.memory for buffer in kernel.temporaries)
        lanes = kernel.config.lanes(U32)

        @contextmanager
        def each_chunk(length: int, cycles: float) -> Iterator[tuple[Expr, Expr, Expr, int]]:
            span = -(-length // (chunks * lanes)) * lanes
            with kernel.work_groups(rows.count * chunks, span * cycles) as group:
                row, chunk = delinearize(group, [rows.count, chunks])
                yield row, chunk, chunk * (span // lanes), span

        def table(row: Expr, side: int) -> Table:
            return Table(tuple(words), kernel.indices.value((row * 2 + side % 2) * rows.length))

        def bounds(chunk: Expr, span: int) -> tuple[Value, Value]:
            return kernel.indices.value(chunk * span), kernel.indices.value((chunk + 1) * span).min(rows.length)

        passes = [(digits, number) for digits in self.digits for number in range(digits.count)]
        for side, (digits, number) in enumerate(passes):

            def digit(record: Record, digits: Digits = digits, number: int = number) -> Value:
                return digits.of(record, number)

            with each_chunk(rows.length, _COUNT_CYCLES) as (row, chunk, first, span):
                if side == 0:
                    for step in _vectors(kernel, first, span, rows.length):
                        table(row, 0).store(Table.at(kernel, step), records.pack(kernel, row, step))
                base = kernel.indices.value((row * chunks + chunk) * self.buckets)
                self._count(builder, table(row, side), *bounds(chunk, span), digit, counts, base)
            with each_chunk(rows.length, _MOVE_CYCLES) as (row, chunk, _, span):
                offsets = Memory.on_stack(builder, self.counter, self.buckets)
                self._offsets(builder, offsets, self._shared_counts(kernel, counts, row, chunk, chunks))
                _move(builder, table(row, side), *bounds(chunk, span), digit, offsets, table(row, side + 1))
        with each_chunk(rows.kept, _MOVE_CYCLES) as (row, _, first, span):
            self._write(kernel, table(row, len(passes)), row, first, span)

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
