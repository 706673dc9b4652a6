"""Sorting networks on vectors of records. No two records of a row are equal unless they are interchangeable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from emitters.heroes.solo import position
from emitters.heroes.sort.records import Record, Records, Table
from emitters.ir.target import Config
from emitters.values.builder import Builder, Value
from emitters.values.builder.memory import Memory
from emitters.values.builder.shared import call_shared
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import F64, PRED, U64
from hlo.frozen import frozen
from indexing.expr import Expr
from indexing.rounding import power_of_two_above

_HELD = 8  # vectors that go through three rounds between a load and a store
# For one vector in one round, and for each of its words when there are several. Measured on Zen 3. A vector of twice
# as many bytes takes twice as long on Zen 5.
_ROUND_CYCLES, _WORD_CYCLES, _MEASURED_BYTES = 0.6, 1.7, 32
_LEAST_SHARED = 128  # records: from here on, a size that is known only at run time costs under 3%
_NORMAL_BIT = 61  # with this as its highest bit, a word is a positive and normal f64


def comparators(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, for any size."""
    for run in (1 << k for k in range((size - 1).bit_length())):
        for gap in (run >> k for k in range(run.bit_length())):
            for start in range(gap % run, size - gap, 2 * gap):
                for low in range(start, min(start + gap, size - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap


@frozen
class Exchange:
    """Orders two records. Where the machine has no minimum of 64-bit integers, it takes that of f64 with their bits."""

    records: Records
    as_floats: bool

    @staticmethod
    def of(records: Records, config: Config) -> Exchange:
        fits = records.dtypes == [U64] and records.bits[0] <= _NORMAL_BIT
        return Exchange(records, fits and config.lanes(U64) > 1 and not config.target.has_mask_registers)

    def marked(self, record: Record) -> Record:
        """A record in the form that `ordered` takes."""
        return [record[0] | 1 << _NORMAL_BIT] if self.as_floats else record

    def unmarked(self, record: Record) -> Record:
        return [record[0] & (1 << _NORMAL_BIT) - 1] if self.as_floats else record

    def ordered(self, first: Record, second: Record) -> tuple[Record, Record]:
        if self.as_floats:
            x, y = first[0].bitcast(F64), second[0].bitcast(F64)
            return [x.min(y).bitcast(U64)], [x.max(y).bitcast(U64)]
        if len(first) == 1:
            return [first[0].min(second[0])], [first[0].max(second[0])]
        less = first[-1] < second[-1]
        for x, y in zip(first[-2::-1], second[-2::-1], strict=True):
            less = (x < y) | (x.eq(y) & less)
        return _chosen(less, first, second), _chosen(less, second, first)

    def run(self, held: list[Record], pairs: Iterable[tuple[int, int]]) -> list[Record]:
        for low, high in pairs:
            held[low], held[high] = self.ordered(held[low], held[high])
        return held


def _chosen(condition: Value, first: Record, second: Record) -> Record:
    return [condition.select(x, y) for x, y in zip(first, second, strict=True)]


def _halvings(*gaps: int) -> list[tuple[int, int]]:
    return [(low, low + gap) for gap in gaps for low in range(_HELD) if not low & gap]


@frozen
class Bitonic:
    """A bitonic sort of `length` records, padded to `size`, a power of two.

    The high bits of a rank are its lane and the low bits its vector, so nearly every round compares whole vectors.
    """

    exchange: Exchange
    length: int
    size: int
    lanes: int

    @staticmethod
    def of(records: Records, length: int, config: Config) -> Bitonic:
        size = max(_HELD, power_of_two_above(length))
        lanes = min(size // _HELD, *map(config.lanes, records.dtypes))
        return Bitonic(Exchange.of(records, config), length, size, lanes)

    @property
    def records(self) -> Records:
        return self.exchange.records

    @property
    def vectors(self) -> int:
        return self.size // self.lanes

    @property
    def cycles(self) -> float:
        levels = self.size.bit_length()
        words = self.exchange.records.dtypes
        width = max(1, self.lanes * max(word.bytes for word in words) / _MEASURED_BYTES)
        each = _ROUND_CYCLES if len(words) == 1 else len(words) * _WORD_CYCLES
        return self.vectors * levels * (levels - 1) / 2 * each * width

    def place(self, rank: Value) -> Value:
        """Where the record of this rank lies after `sort`."""
        return (rank & self.vectors - 1) * self.lanes + (rank >> self.vectors.bit_length() - 1)

    def ranked(self, table: Table, rank: Value) -> Record:
        return self.exchange.unmarked(table.load(self.place(rank)))

    def sort(self, builder: Builder, table: Table) -> None:
        levels = self.size.bit_length() - 1
        if self.size < _LEAST_SHARED:
            self._sort(builder, table, builder.index(levels))
            return

        def define(inner: Builder, memories: list[Memory], numbers: list[Value]) -> None:
            self._sort(inner, Table(tuple(memories), numbers[0]), numbers[1])

        words = "_".join(map(str, self.exchange.records.dtypes)) + "_as_floats" * self.exchange.as_floats
        call_shared(
            builder, f"bitonic_{words}x{self.lanes}", table.memories, [builder.index(table.base), levels], define
        )

    def _sort(self, builder: Builder, table: Table, levels: Value) -> None:
        """Of `2 ** levels` records. Only a short network, which is not shared, may go by its own size."""
        size, depth = builder.index(1) << levels, levels - (self.lanes.bit_length() - 1)
        with builder.loop(0, size, _HELD * self.lanes) as start:
            places = [start + k * self.lanes for k in range(_HELD)]
            held = [self.exchange.marked(table.load(place, self.lanes)) for place in places]
            self._store(table, places, self.exchange.run(held, comparators(_HELD)))
        if self.size == _HELD:
            return
        with builder.loop(4, levels + 1) as level:  # merges sorted runs into runs of 2 ** level
            if self.size >= _LEAST_SHARED or self.vectors > _HELD:
                with builder.when(level <= depth):
                    self._three_rounds(builder, table, size, level - 3, mirrored=True)
            for lane_bits in range(1, self.lanes.bit_length()):
                with builder.when(level.eq(depth + lane_bits)):
                    self._across_lanes(builder, table, size, lane_bits)
            # The last three rounds may repeat some before them, which changes nothing.
            with builder.loop(0, (level <= depth).select(level - 3, depth), 3) as done:
                left = (level <= depth).select(level - 3, depth) - done
                self._three_rounds(builder, table, size, (left - 3).max(0), mirrored=False)

    def _three_rounds(self, builder: Builder, table: Table, size: Value, shift: Value, mirrored: bool) -> None:
        """The rounds at 4, 2 and 1 times `2 ** shift` vectors apart. The first round of a merge is `mirrored`."""
        stride = builder.index(self.lanes) << shift
        with builder.loop(0, size >> _HELD.bit_length() - 1, self.lanes) as step:
            low = step & stride - 1
            block = (step - low) * _HELD
            starts = block + low, block + (stride - self.lanes - low if mirrored else low)
            places = [starts[k >= _HELD // 2] + stride * k for k in range(_HELD)]
            first = [(k, _HELD - 1 - k) for k in range(_HELD // 2)] if mirrored else _halvings(4)
            held = [table.load(place, self.lanes) for place in places]
            self._store(table, places, self.exchange.run(held, first + _halvings(2, 1)))

    def _across_lanes(self, builder: Builder, table: Table, size: Value, bits: int) -> None:
        """The rounds of a merge that span `2 ** bits` lanes."""

        def flipped(record: Record, mask: int) -> Record:
            return [word.shuffle([k ^ mask for k in range(self.lanes)]) for word in record]

        def upper(bit: int) -> Value:
            return builder.constant([bool(k >> bit & 1) for k in range(self.lanes)], PRED)

        with builder.loop(0, size >> 1, self.lanes) as start:
            places, mirror = [start, size - self.lanes - start], (1 << bits) - 1
            front, back = (table.load(place, self.lanes) for place in places)
            low, high = self.exchange.ordered(front, flipped(back, mirror))
            held = [_chosen(upper(bits - 1), high, low), flipped(_chosen(upper(bits - 1), low, high), mirror)]
            for bit in reversed(range(bits - 1)):
                pairs = [self.exchange.ordered(record, flipped(record, 1 << bit)) for record in held]
                held = [_chosen(upper(bit), high, low) for low, high in pairs]
            self._store(table, places, held)

    @staticmethod
    def _store(table: Table, places: Sequence[Value], held: Sequence[Record]) -> None:
        for place, record in zip(places, held, strict=True):
            table.store(place, record)

    def write(self, kernel: KernelBuilder, table: Table, row: Expr, first: int) -> None:
        """The results of a row, from its sorted records of rank `first` on."""
        with kernel.loop(0, self.records.rows.kept) as step:
            self.records.unpack(kernel, row, step, self.ranked(table, kernel.indices.value(step + first)))

    def finish(self, kernel: KernelBuilder, table: Table, row: Expr, first: int) -> None:
        """Sort the records that are in the table, and write the results."""
        builder, words = kernel.builder, zip(self.records.bits, self.records.dtypes, strict=True)
        if self.length < self.size:
            last = [builder.constant((1 << bits) - 1, dtype, self.lanes) for bits, dtype in words]
            if rest := -self.length % self.lanes:
                table.store(self.length, [word.shuffle(range(rest)) for word in last])
            with builder.loop(self.length + rest, self.size, self.lanes) as start:
                table.store(start, last)
        self.sort(builder, table)
        self.write(kernel, table, row, first)


def sort_side_by_side(kernel: KernelBuilder, exchange: Exchange, table: Table, first_row: Expr, lanes: int) -> None:
    """Short rows, one in each lane."""
    records, rows = exchange.records, first_row + lane(lanes)
    length, builder = records.rows.length, kernel.builder
    with builder.loop(0, length) as step:
        table.store(step * lanes, exchange.marked(records.pack(kernel, rows, position(kernel, step, length))))
    held = exchange.run([table.load(k * lanes, lanes) for k in range(length)], comparators(length))
    for k in range(records.rows.kept):
        table.store(k * lanes, held[records.rows.first + k])
    with builder.loop(0, records.rows.kept) as step:
        record = exchange.unmarked(table.load(step * lanes, lanes))
        records.unpack(kernel, rows, position(kernel, step, records.rows.kept), record)
