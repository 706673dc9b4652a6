"""A run of ranks of a long row, as for a median or a large top-k: find the keys at its ends, and sort only the run.

The key at a rank is found bit by bit, by counting the keys below each guess, so no order of the data is a bad case.
"""

from __future__ import annotations

from emitters.heroes.solo import each_vector, position
from emitters.heroes.sort.network import Bitonic
from emitters.heroes.sort.radix import Radix
from emitters.heroes.sort.records import Records, Table
from emitters.heroes.sort.selection import STEP, as_bits, each_hit
from emitters.ir.target import Config
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.indices import lanes_of
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import U32, U64, DType
from hlo.frozen import frozen
from indexing.expr import Expr

_SHRINK = 16  # the keys that are still in question are copied out once they are so many times fewer
# Measured on Zen 5 with normal floats: the passes before that, and the cycles of a vector, a bit and a key that is hit.
_WHOLE_PASSES, _VECTOR_CYCLES, _BIT_CYCLES, _HIT_CYCLES = 16, 1.0, 30, 8


@frozen
class Ranks:
    """`sorter` takes the run. The records have one key."""

    sorter: Bitonic | Radix
    config: Config

    @property
    def records(self) -> Records:
        return self.sorter.records

    @property
    def word(self) -> DType:
        return U32 if self.records.keys[0].bits <= 32 else U64

    @property
    def room(self) -> int:
        """For the row's keys and then for those in question, each padded to whole steps."""
        return self._spare + (self.records.rows.length // _SHRINK // STEP + 2) * STEP

    @property
    def cycles(self) -> float:
        rows, bits = self.records.rows, self.records.keys[0].bits
        one_pass = rows.length * _VECTOR_CYCLES / self.config.lanes(self.word)
        search = min(bits, _WHOLE_PASSES) * one_pass + bits * _BIT_CYCLES + rows.length / _SHRINK * _HIT_CYCLES
        return len(self._ends) * search + 8 * one_pass + rows.kept * _HIT_CYCLES + self.sorter.cycles

    @property
    def _ends(self) -> list[int]:
        """The ranks whose keys are searched for. A run from rank 0 needs no lower bound."""
        rows = self.records.rows
        return sorted({rows.first, rows.first + rows.kept - 1} - {0}) or [0]

    @property
    def _spare(self) -> int:
        return (self.records.rows.length // STEP + 2) * STEP

    def sort_row(self, kernel: KernelBuilder, table: Table, row: Expr, keys: Table) -> None:
        """`table` has room for one record more than the sorter needs."""
        records, rows, builder, ends = self.records, self.records.rows, kernel.builder, self._ends

        def encode(step: Expr) -> None:
            key = records.keys[0].encode(rows.elements(kernel, row, step))
            keys.store(Table.at(kernel, step), [key.to(self.word).splat(lanes_of([step]))])

        each_vector(kernel, rows.length, kernel.config.lanes(U32), encode)
        self._pad(builder, keys, rows.length)

        def search(number: Value, found: list[Value]) -> list[Value]:
            return [*found[2:], *self._key_at(builder, keys, number * (ends[-1] - ends[0]) + ends[0])]

        found = builder.fold(0, len(ends), 1, [builder.constant(0, self.word), builder.index(0)] * 2, search)
        low, low_rank, high, high_rank = found[2:] * 2 if rows.kept == 1 else found

        def scan(start: Value, state: list[Value]) -> list[Value]:
            def take(lane: Value, state: list[Value]) -> list[Value]:
                """Of the keys that equal an end's, the first few may lie before the run and the last few after it."""
                (count, low_rank, high_rank), (key,) = state, keys.load(start + lane)
                rank = key.eq(low).select(low_rank, key.eq(high).select(high_rank, rows.first))
                table.store(count, records.pack(kernel, row, position(kernel, start + lane, rows.length)))
                inside = (rank >= rows.first) & (rank < rows.first + rows.kept)
                return [count + _one_if(inside), low_rank + _one_if(key.eq(low)), high_rank + _one_if(key.eq(high))]

            return each_hit(_between(keys, start, rows.length, low, high), state, take)

        builder.fold(0, rows.length, STEP, [builder.index(0), low_rank, high_rank], scan)
        self.sorter.finish(kernel, table, row, 0)

    def _key_at(self, builder: Builder, keys: Table, rank: Value) -> list[Value]:
        """The key of this rank, and how many keys are below it."""
        bits, length = self.records.keys[0].bits, builder.index(self.records.rows.length)

        def decide(number: Value, state: list[Value]) -> list[Value]:
            # `tied` keys share the bits that are known. They are among the `size` keys from `base`,
            # and `dropped` lesser ones are no longer there.
            key, below, tied, base, size, dropped = state
            bit, source = builder.constant(1, self.word) << (bits - 1 - number).to(self.word), keys.shifted(base)

            def count(start: Value, total: list[Value]) -> list[Value]:
                less = as_bits(source.load(start, STEP)[0] < (key | bit))
                return [total[0] + builder.apply("math.ctpop", less).to(INDEX)]

            (less,) = builder.fold(0, size, STEP, [dropped], count)
            is_set = less <= rank
            tied = is_set.select(tied + below - less, less - below)
            found, below = is_set.select(key | bit, key), is_set.select(less, below)

            def copy_out() -> list[Value]:
                target = keys.shifted(self._spare)

                def scan(start: Value, total: list[Value]) -> list[Value]:
                    def move(lane: Value, total: list[Value]) -> list[Value]:
                        target.store(total[0], source.load(start + lane))
                        return [total[0] + 1]

                    return each_hit(_between(source, start, size, found, found | bit - 1), total, move)

                builder.fold(0, size, STEP, [builder.index(0)], scan)
                self._pad(builder, target, tied)
                return [builder.index(self._spare), tied, below]

            same, shrinks = [base, size, dropped], (tied * _SHRINK <= size) & (size > STEP)
            return [found, below, tied, *builder.branch(shrinks, same, copy_out, lambda: same)]

        zero = builder.index(0)
        return builder.fold(0, bits, 1, [builder.constant(0, self.word), zero, length, zero, length, zero], decide)[:2]

    def _pad(self, builder: Builder, keys: Table, size: Value | int) -> None:
        """With the greatest key, which no count includes."""
        keys.store(size, [builder.constant(self.word.integer_range[1], self.word, STEP)])


def _between(keys: Table, start: Value, size: Value | int, low: Value, high: Value) -> Value:
    """A bit for each key of a step that lies from `low` to `high`, and is no padding."""
    hits = as_bits(keys.load(start, STEP)[0] - low <= high - low)
    return hits & ((hits.builder.constant(1, U64) << (size - start).min(STEP).to(U64)) - 1).to(U32)


def _one_if(condition: Value) -> Value:
    return condition.select(condition.builder.index(1), 0)
